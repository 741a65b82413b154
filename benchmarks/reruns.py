"""Executing an export again beside the papermill CLI: all of it, and after one input changed."""

import json
import secrets
import statistics
import subprocess
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import nbformat
from nbformat.v4 import new_code_cell, new_notebook

import osorch
from benchmarks.common import CONCURRENCY, build_row, open_scratch_project, time_call
from benchmarks.notebooks import BIN_DIRECTORY

CELLS = [
    "import json, numpy as np, pandas as pd\n"
    "rng, totals = np.random.default_rng(int(open('seed.txt').read())), []",
    *["totals.append(pd.DataFrame(rng.normal(size=(500, 4))).mean().sum())\nprint(totals[-1])"]
    * 18,
    "open('result.json', 'w').write(json.dumps(totals));",
]
KERNEL = {"name": "python3", "display_name": "Python", "language": "python"}


class Study:
    """Equal children of 20 cells, each with an input of its own, and their export."""

    def __init__(self, session, count):
        self.notebook = Path("study.ipynb").resolve()
        cells = [new_code_cell(source) for source in CELLS]
        nbformat.write(new_notebook(cells=cells, metadata={"kernelspec": KERNEL}), self.notebook)
        self.directories = [Path(f"{count}-{index}").resolve() for index in range(count)]
        requests = []
        for directory in self.directories:
            seed = session.add(write_new_seed(directory), name=f"seed-{directory.name}.txt")
            requests.append({"notebook": str(self.notebook), "inputs": {"seed.txt": seed}})
        self.export = session.export(f"run-{count}", session.delegate(requests))

    def run_papermill(self, inputs):
        def run_notebook(directory):
            command = [BIN_DIRECTORY / "papermill", self.notebook, "out.ipynb"]
            subprocess.run(command, cwd=directory, check=True, capture_output=True)
            return json.loads((directory / "result.json").read_text())

        with ThreadPoolExecutor(CONCURRENCY) as pool:
            return list(pool.map(run_notebook, self.directories))

    def run_sdk(self, inputs):
        return self._get_outputs(osorch.rerun(self.export, inputs=inputs), inputs)

    def run_cli(self, inputs):
        options = [f"--input={name}={path}" for name, path in inputs.items()]
        command = [BIN_DIRECTORY / "osorch", "rerun", self.export, "--json", *options]
        return self._get_outputs(
            json.loads(subprocess.run(command, capture_output=True).stdout), inputs
        )

    def _get_outputs(self, result, inputs):
        children = result["children"]
        assert sum(child["executed"] for child in children) == len(inputs or children)
        return [child["structured_output"] for child in children]


def write_new_seed(directory):
    directory.mkdir(exist_ok=True)
    (directory / "seed.txt").write_text(str(secrets.randbelow(10**9)))
    return directory / "seed.txt"


def compare_reruns(work, study, inputs, repeats):
    """Alternate the three runners, check that their results are equal, and report medians."""
    runners = {"SDK": study.run_sdk, "CLI": study.run_cli, "papermill": study.run_papermill}
    seconds = {name: [] for name in runners}
    for _ in range(repeats):
        results = {name: time_call(partial(runner, inputs)) for name, runner in runners.items()}
        for name, (duration, outputs) in results.items():
            assert outputs == results["papermill"][1], name
            seconds[name].append(duration)
    medians = {name: statistics.median(duration) for name, duration in seconds.items()}
    peer_seconds = medians.pop("papermill")
    return [
        build_row(f"{work}, {name}, warm", osorch_seconds, "papermill CLI", peer_seconds)
        for name, osorch_seconds in medians.items()
    ]


def measure_size(session, factor, repeats):
    study = Study(session, 8 * factor)
    osorch.rerun(study.export)  # A warm host has loaded the code for this.
    rows = compare_reruns(f"Rerun {8 * factor} x 20-cell notebook", study, {}, repeats)
    study = Study(session, 20 * factor)
    changed_directory = study.directories[7]
    inputs = {f"seed-{changed_directory.name}.txt": write_new_seed(changed_directory)}
    return rows + compare_reruns(
        f"Rerun after 1 of {20 * factor} inputs changed", study, inputs, repeats
    )


def run_benchmark():
    with open_scratch_project() as project:
        session = project.connect()
        return measure_size(session, 1, repeats=3) + measure_size(session, 10, repeats=1)
