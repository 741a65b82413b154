import asyncio
import contextlib
import os
import socket
import subprocess
import sys

import psutil
import pytest

from osorch.kernels.input_layout import InputLayout
from osorch.kernels.local import LocalPlacement
from osorch.kernels.port import KernelInput
from osorch.sandbox.self_test import probe_mode
from tests.projects import is_alive, wait_until

START_DETACHED_PROCESS = (
    "import subprocess; subprocess.Popen('setsid sleep 600 &', shell=True).wait()"
)


def list_sleep_processes(parent):
    descendants = filter(is_alive, parent.children(recursive=True))
    return [process for process in descendants if process.name() == "sleep"]


def test_self_test_finds_no_gap(harness):
    confinement = harness.run_async(harness.placement.get_confinement())

    assert (confinement.mode, confinement.gaps) == (harness.mode, [])


def test_probe_detects_every_gap_when_unconfined(default_harness):
    confinement = default_harness.run_async(probe_mode("off", default_harness.runtime_directory))

    assert confinement.gaps == ["files", "network", "sockets", "signals"]


def test_private_files_are_unreadable_even_if_on_path(harness):
    secrets = [
        harness.project / "secret",
        harness.create_directory() / "sibling",
        harness.runtime_directory / "token",
    ]
    for path in secrets:
        path.write_text("secret")

    for path in (*secrets, f"/proc/{os.getpid()}/environ"):
        assert "session.add" in harness.run_cells(f"open({str(path)!r}).read()").error
    listing = f"import subprocess; subprocess.getoutput('ls {harness.project}')"
    assert "secret" not in harness.run_cells(listing).value


@pytest.mark.parametrize(
    "change",
    [
        "open('d/in.txt', 'w')",
        "os.chmod('d/in.txt', 0o777)",
        "os.utime('d/in.txt', (0, 0))",
        "os.remove('d/in.txt')",
        "os.rename('d/in.txt', 'other')",
        "os.rename('d', 'other')",
    ],
)
def test_input_cannot_be_modified(harness, change):
    kernel_input = harness.create_input("d/in.txt", "data")
    before = kernel_input.path.stat()

    result = harness.run_cells("import os; open('d/in.txt').read()", change, inputs=[kernel_input])

    assert len(result.cells) == 2 and "read-only" in result.error
    assert (kernel_input.path.read_text(), kernel_input.path.stat().st_ctime_ns) == (
        "data",
        before.st_ctime_ns,
    )
    assert result.filenames in ([], ["other"]) and not (result.workspace / "other").is_file()


def test_read_only_child_cannot_write(harness):
    assert "permission_profile" in harness.run_cells("open('x', 'w')", writable=False).error


def test_network_requires_its_profile_and_excludes_unix_sockets(harness):
    allowed, denied = (harness.runtime_directory / name for name in ("own", "other"))
    unix = "import os, socket; socket.socket(socket.AF_UNIX).connect({})"
    with (
        socket.create_server(("127.0.0.1", 0)) as server,
        socket.create_server(str(allowed), family=socket.AF_UNIX),
        socket.create_server(str(denied), family=socket.AF_UNIX),
        socket.create_server(f"\0{denied}", family=socket.AF_UNIX),
    ):
        tcp = f"import socket; socket.create_connection({server.getsockname()}); 1"

        assert 'permission_profile="network"' in harness.run_cells(tcp).error
        assert harness.run_cells(tcp, network=True).value == 1
        for address in (str(denied), f"\0{denied}"):
            assert harness.run_cells(unix.format(repr(address)), network=True).error
        host = unix.format("os.environ['OSORCH_SOCKET']") + "; import osorch; osorch.__name__"
        assert harness.run_cells(host, host_socket=allowed).value == "osorch"


def test_signals_reach_only_descendants(harness):
    source = "import subprocess; p = subprocess.Popen(['sleep', '60']); p.terminate(); p.wait()"

    assert harness.run_cells(source).value == -15
    assert harness.run_cells(f"import os; os.kill({os.getpid()}, 0)").error


def test_close_kills_detached_processes(harness):
    kernel = harness.start_kernel()
    harness.execute_cells(kernel, START_DETACHED_PROCESS)
    wait_until(lambda: list_sleep_processes(psutil.Process()))
    processes = list_sleep_processes(psutil.Process())

    harness.run_async(kernel.close())

    assert not any(map(is_alive, processes))


def test_killing_the_host_leaves_no_process(harness):
    script = f"""
import asyncio, subprocess, sys
from pathlib import Path
from osorch.contracts.execution import CallerEnvironment
from osorch.kernels.local import LocalPlacement
from osorch.kernels.port import KernelLaunch
async def main(state, work):
    runtime_directory = Path({str(harness.runtime_directory)!r})
    placement = LocalPlacement(state, runtime_directory, [], {harness.mode!r})
    caller = CallerEnvironment(python=sys.executable, directory=str(work))
    kernel = await placement.start_kernel(KernelLaunch(caller, work, 1))
    prefix = await placement.build_command_prefix()
    subprocess.Popen([*prefix, "sh", "-c", "setsid sleep 600 & wait"])
    async for cell in kernel.execute_cells([{START_DETACHED_PROCESS!r}, "while True: pass"]): pass
asyncio.run(main(*map(Path, sys.argv[1:])))
"""
    host = psutil.Popen(
        [sys.executable, "-c", script, harness.create_directory(), harness.create_directory()]
    )
    try:
        wait_until(lambda: len(list_sleep_processes(host)) == 2)
        processes = host.children(recursive=True)
    finally:
        host.kill()
        host.wait()

    wait_until(lambda: not any(map(is_alive, processes)))


def test_command_prefix_confines_any_program(harness):
    workspace, secret = harness.create_directory(), harness.project / "secret"
    secret.write_text("secret")
    prefix = harness.run_async(harness.placement.build_command_prefix(writable=[workspace]))
    script = f"echo ok > a; cat a; cat {secret}; ln -s {secret} b && cat b; exit 3"

    result = subprocess.run(
        [*prefix, "sh", "-c", script], cwd=workspace, capture_output=True, text=True
    )

    assert (result.returncode, result.stdout) == (3, "ok\n")


def test_links_in_a_cloned_state_directory_are_not_followed(tmp_path):
    (tmp_path / "target").mkdir()
    (tmp_path / "state").mkdir()
    (tmp_path / "state/scratch").symlink_to(tmp_path / "target")

    LocalPlacement(tmp_path / "state", tmp_path / "run", [], "off")

    assert not (tmp_path / "state/scratch").is_symlink() and (tmp_path / "target").is_dir()


def test_cancelled_start_leaves_no_file_or_process(default_harness):
    default_harness.run_cells("1")
    before = set(psutil.Process().children(recursive=True))

    async def cancel_after(seconds):
        launch = default_harness.build_launch(
            inputs=[default_harness.create_input("in.txt", "data")]
        )
        start_task = asyncio.create_task(default_harness.placement.start_kernel(launch))
        await asyncio.sleep(seconds)
        start_task.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await (await start_task).close()
        return list(launch.workspace.iterdir())

    assert not any(default_harness.run_async(cancel_after(step / 1000)) for step in range(20))
    wait_until(lambda: set(psutil.Process().children(recursive=True)) <= before)
    assert default_harness.run_cells("1").value == 1


def test_write_beside_a_linked_input_names_the_remedy(get_harness, monkeypatch):
    monkeypatch.setattr(InputLayout, "_assign_copies", lambda self, files: None)
    harness = get_harness("landlock")
    code = "import os; open(os.path.realpath('stored') + '.fai', 'w')"

    assert (
        "copy the input"
        in harness.run_cells(code, inputs=[harness.create_input("stored", "acgt")]).error
    )


def test_restarted_kernel_keeps_outputs_in_an_input_directory(harness):
    directory = harness.create_input("x.bam", "reads").path.parent
    launch = harness.build_launch(inputs=[KernelInput("data", directory, "")])
    for code in ("open('data/index', 'w').close()", "open('data/index'), open('data/stored')"):
        kernel = harness.run_async(harness.placement.start_kernel(launch))
        [cell] = harness.execute_cells(kernel, code)
        harness.run_async(kernel.close())
        assert cell.status == "ok", cell.error
    assert os.listdir(launch.workspace / "data") == ["index"]
