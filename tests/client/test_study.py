"""The NHEFS study gives the book's figures as a command, under papermill and in a server."""

import json
import os
import shutil
import subprocess
import sys
import urllib.request
from contextlib import contextmanager
from pathlib import Path

import nbformat
import psutil
from jupyter_client import BlockingKernelClient
from jupyter_core.paths import jupyter_runtime_dir

from tests.client.helpers import SLEEP_CODE
from tests.projects import wait_until

NOTEBOOK = Path(__file__).parents[2] / "notebooks" / "nhefs.ipynb"
FIGURES = {"crude": 2.5406, "ipw": 3.4405, "standardisation": 3.5174}
PRINTED = "".join(f"{method:16} {estimate} kg\n" for method, estimate in FIGURES.items())


def test_the_demo_computes_the_figures_and_exports_its_run(project):
    process = project.run_cli("demo", ".", "--json")
    assert process.returncode == 0, process.stderr
    outcome = json.loads(process.stdout)
    rows = outcome["estimates"]
    assert {method: round(row["estimate"], 4) for method, row in rows.items()} == FIGURES
    assert all(0 < row["low"] < row["estimate"] < row["high"] < 5 for row in rows.values())
    assert Path(outcome["figure"]).read_bytes().startswith(b"\x89PNG")
    assert Path(outcome["export"], "plan.ipynb").is_file()


def test_demo_overwrites_no_user_file(project):
    (project.path / "estimators.py").write_text("mine")
    assert project.run_cli("demo", ".").returncode == 2
    assert (project.path / "estimators.py").read_text() == "mine"


def test_papermill_runs_the_notebook(session):
    small_run_flags = ["-p", "batches", "2", "-p", "resamples", "3"]
    subprocess.run(
        [sys.executable, "-m", "papermill", NOTEBOOK, "out.ipynb", *small_run_flags], check=True
    )
    cells = nbformat.read("out.ipynb", 4).cells
    outputs = [output for cell in cells for output in cell.get("outputs", [])]
    assert PRINTED in "".join(output.get("text", "") for output in outputs)
    assert any("image/png" in output.get("data", {}) for output in outputs)


@contextmanager
def start_jupyter_server(project):
    """Start a server in the working directory, and yield a function that calls its REST API."""
    command = [sys.executable, "-m", "jupyter_server", "--allow-root", "--port=0", "--ip=127.0.0.1"]
    with subprocess.Popen(command, env=os.environ | project.variables) as process:

        def call_api(method, route, body):
            headers = {"Authorization": f"token {server['token']}"}
            url, data = f"{server['url']}api/{route}", json.dumps(body).encode()
            with opener.open(urllib.request.Request(url, data, headers, method=method)) as response:
                return json.loads(response.read() or "null")

        try:
            opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            file = Path(jupyter_runtime_dir(), f"jpserver-{process.pid}.json")
            server = json.loads(wait_until(lambda: file.exists() and file.read_text()))
            wait_until(lambda: psutil.Process(process.pid).net_connections("tcp"))
            yield call_api
        finally:
            process.terminate()


@contextmanager
def connect_to_kernel(kernel_id):
    client = BlockingKernelClient()
    client.load_connection_file(Path(jupyter_runtime_dir(), f"kernel-{kernel_id}.json"))
    client.start_channels(hb=False)  # One late heartbeat would count as the kernel's death.
    try:
        client.wait_for_ready(60)
        yield client
    finally:
        client.stop_channels()


def execute_cells(kernel_id, *sources):
    """Return what the cells print."""
    messages = []
    with connect_to_kernel(kernel_id) as client:
        for source in sources:
            reply = client.execute_interactive(source, output_hook=messages.append, timeout=120)
            assert reply["content"]["status"] == "ok", reply["content"]
    return "".join(message["content"].get("text", "") for message in messages)


def test_a_servers_notebook_finds_its_run_after_a_rename_and_a_restart(session, shared_project):
    shutil.copy(NOTEBOOK, "nhefs.ipynb")
    parameters, *cells = [
        c.source for c in nbformat.read(NOTEBOOK, 4).cells if c.cell_type == "code"
    ]
    print_run_code = "import osorch; s = osorch.connect(); print(s.id, len(s.children()))"
    with start_jupyter_server(shared_project) as call_api:
        untitled = {"type": "notebook", "path": "Untitled.ipynb", "name": "Untitled.ipynb"}
        opened = call_api("POST", "sessions", untitled)
        kernel = opened["kernel"]["id"]
        call_api(
            "PATCH", f"sessions/{opened['id']}", {"path": "nhefs.ipynb", "name": "nhefs.ipynb"}
        )
        assert PRINTED in execute_cells(kernel, parameters, "batches, resamples = 1, 3", *cells)
        before = execute_cells(kernel, print_run_code)
        call_api("POST", f"kernels/{kernel}/restart", {})
        assert execute_cells(kernel, print_run_code) == before
        assert before.endswith(" 5\n")
        assert execute_cells(
            call_api("POST", "sessions", untitled)["kernel"]["id"], print_run_code
        ).endswith(" 0\n")


def test_notebook_shows_progress_and_an_interrupt_leaves_the_child_running(session, shared_project):
    with start_jupyter_server(shared_project) as call_api:
        kernel = call_api("POST", "kernels", {})["id"]
        execute_cells(kernel, "%load_ext osorch")
        interrupts = []

        def interrupt_on_progress(message):
            if not interrupts and "0/1 ended" in str(message["content"].get("data")):
                interrupts.append(call_api("POST", f"kernels/{kernel}/interrupt", {}))

        with connect_to_kernel(kernel) as client:
            cell = f"%%delegate --name slow\n{SLEEP_CODE}"
            reply = client.execute_interactive(
                cell, allow_stdin=False, output_hook=interrupt_on_progress, timeout=60
            )
        assert "%collect" in "".join(reply["content"]["traceback"])
        states = "a = %collect slow --timeout 0\nb = %stop_child slow\nprint(a.status, b.status)"
        assert execute_cells(kernel, states) == "running cancelled\n"
