"""The startup time of the magics, the CLI and the server extension."""

import json
import socket
import statistics
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

from benchmarks.common import build_row, compare_timings, open_scratch_project

BIN_DIRECTORY = Path(sys.executable).parent
PEER = "`import jupyter_client`"
TIMED_CELL_SCRIPT = """
import time
from IPython.core.interactiveshell import InteractiveShell
shell = InteractiveShell.instance()
start = time.perf_counter()
shell.run_cell({!r}).raise_error()
print(time.perf_counter() - start)
"""


def get_output(*command):
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def time_cell(cell):
    outputs = (get_output(sys.executable, "-c", TIMED_CELL_SCRIPT.format(cell)) for _ in range(7))
    return statistics.median(float(output.split()[-1]) for output in outputs)


def time_server_start(enabled):
    """Return the seconds until the server answers a request."""
    path = Path("server.sock").resolve()
    config = {"ServerApp": {"jpserver_extensions": {"osorch": enabled}, "allow_root": True}}
    Path("server.json").write_text(json.dumps(config))
    command = [BIN_DIRECTORY / "jupyter-server", "--config=server.json", f"--sock={path}"]
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            while True:
                assert server.poll() is None
                with suppress(OSError), socket.socket(socket.AF_UNIX) as client:
                    client.connect(str(path))
                    client.sendall(b"GET /osorch/api/projects HTTP/1.0\r\nHost: localhost\r\n\r\n")
                    status = client.recv(12)[-3:]
                    assert (status == b"404") != enabled, status
                    return time.perf_counter() - start
                time.sleep(0.003)
        finally:
            server.terminate()


def run_benchmark():
    with open_scratch_project() as project:
        project.connect().delegate([{"code": "1"}] * 8)
        tree_seconds, peer_seconds = compare_timings(
            lambda: "completed" in get_output(BIN_DIRECTORY / "osorch", "tree"),
            lambda: not get_output(sys.executable, "-c", "import jupyter_client"),
            repeats=9,
        )
        starts = [(time_server_start(True), time_server_start(False)) for _ in range(9)]
        with_osorch, without_osorch = map(statistics.median, zip(*starts, strict=True))
        return [
            build_row(
                "`%load_ext osorch`",
                time_cell("%load_ext osorch"),
                PEER,
                time_cell("import jupyter_client"),
            ),
            build_row("`osorch tree`, warm, whole process", tree_seconds, PEER, peer_seconds),
            build_row(
                "Jupyter server start, whole process",
                with_osorch,
                "without the extension",
                without_osorch,
            ),
        ]
