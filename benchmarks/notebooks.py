"""Notebooks of 20 cells beside papermill and ploomber-engine, warm and cold."""

import multiprocessing
import secrets
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from pathlib import Path

import nbformat

from benchmarks.common import (
    CONCURRENCY,
    build_row,
    compare_timings,
    open_scratch_project,
    time_call,
)

BIN_DIRECTORY = Path(sys.executable).parent


def write_notebooks(count, cells=20):
    paths = []
    for index in range(count):
        seed = secrets.randbelow(10**6)
        sources = [f"import numpy as np, pandas as pd\nrng = np.random.default_rng({seed})"]
        sources += [
            f"frame = pd.DataFrame(rng.normal(size=(500, 4)))\nprint({step}, frame.mean().sum())"
            for step in range(cells - 1)
        ]
        notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(s) for s in sources])
        notebook.metadata.kernelspec = {
            "name": "python3",
            "display_name": "Python",
            "language": "python",
        }
        paths.append(str(Path(f"study-{cells}-{index}.ipynb").resolve()))
        nbformat.write(notebook, paths[-1])
    return paths


def read_printed_text(path):
    cells = nbformat.read(path, 4).cells
    return "".join(output.get("text", "") for cell in cells for output in cell.outputs)


def run_papermill(path):
    import papermill

    papermill.execute_notebook(path, path + ".out.ipynb", progress_bar=False)
    return read_printed_text(path + ".out.ipynb")


def run_ploomber(path):
    import ploomber_engine

    ploomber_engine.execute_notebook(path, path + ".out.ipynb", progress_bar=False)
    return read_printed_text(path + ".out.ipynb")


def import_peers():
    import papermill  # noqa: F401
    import ploomber_engine  # noqa: F401


def time_peer(engine, paths):
    """In new processes with the engine imported, so that, like children, they share no state."""
    context = multiprocessing.get_context("spawn")
    barrier, semaphore = context.Barrier(len(paths) + 1), context.Semaphore(CONCURRENCY)
    with ProcessPoolExecutor(len(paths), context, _initialize_worker, (barrier, semaphore)) as pool:
        futures = [pool.submit(_run_with_semaphore, engine, path) for path in paths]
        barrier.wait()
        seconds, values = time_call(lambda: [future.result() for future in futures])
    return seconds, values


def _initialize_worker(barrier, semaphore):
    global _semaphore
    _semaphore = semaphore
    import_peers()
    barrier.wait()


def _run_with_semaphore(engine, path):
    with _semaphore:
        return engine(path)


def run_papermill_cli(paths):
    def run_notebook(path):
        subprocess.run(
            [BIN_DIRECTORY / "papermill", path, path + ".out.ipynb"],
            check=True,
            capture_output=True,
        )

    with ThreadPoolExecutor(CONCURRENCY) as pool:
        list(pool.map(run_notebook, paths))
    return [read_printed_text(path + ".out.ipynb") for path in paths]


def time_cold_start(paths):
    script = (
        "import osorch, sys\n"
        "for r in osorch.connect().delegate([{'notebook': p} for p in sys.argv[1:]]):\n"
        "    print(r.response, end='\\0')"
    )
    with open_scratch_project():
        seconds, process = time_call(
            lambda: subprocess.run(
                [sys.executable, "-c", script, *paths], check=True, capture_output=True, text=True
            )
        )
    return seconds, process.stdout.split("\0")[:-1]


def run_benchmark():
    rows = []
    with open_scratch_project() as project:
        session = project.connect()

        def run_osorch(paths):
            return [r.response for r in session.delegate([{"notebook": path} for path in paths])]

        run_osorch(write_notebooks(1, cells=2))
        for count, cells in ((1, 20), (8, 20), (1, 200)):
            paths = write_notebooks(count, cells)
            osorch_seconds, expected = sorted(
                time_call(partial(run_osorch, paths)) for _ in range(3)
            )[1]
            peers = {}
            for name, engine in (
                ("papermill's API", run_papermill),
                ("ploomber-engine", run_ploomber),
            ):
                peers[name], values = sorted(time_peer(engine, paths) for _ in range(3))[1]
                assert values == expected
            faster = min(peers, key=peers.get)
            rows.append(
                build_row(
                    f"{count} x {cells}-cell notebook, warm", osorch_seconds, faster, peers[faster]
                )
            )
        for count in (1, 8):
            paths = write_notebooks(count)
            osorch_seconds, expected = sorted(time_cold_start(paths) for _ in range(3))[1]
            peer_seconds, _ = compare_timings(
                partial(run_papermill_cli, paths), expected.copy, repeats=3
            )
            rows.append(
                build_row(
                    f"{count} x 20-cell notebook, cold, whole process",
                    osorch_seconds,
                    "papermill CLI",
                    peer_seconds,
                )
            )
    return rows
