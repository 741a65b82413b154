"""An export that a release wrote verifies, traces and reruns with the released values."""

import json
import os
import subprocess
import sys

import nbformat
import pytest

from tests.released.checks import assert_rerun_matches, find_differences, run_cli
from tests.tools import CONDA

# For each child, the files that its notebook must reproduce byte for byte.
NOTEBOOK_FILES = {
    "scale": ["total.txt"],
    "forked-workers": [],
    "values": ["result.array.npy"],
    "agent": ["weighted.txt"],
    "parent": [],
}


def run_papermill(project, notebook_path, output_path, *arguments):
    """Execute a notebook with papermill's default engine, and return the text that it printed."""
    process = subprocess.run(
        [sys.executable, "-m", "papermill", notebook_path, output_path, *arguments],
        cwd=project.path,
        env=os.environ | project.variables,
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stderr[-3000:]
    cells = nbformat.read(output_path, as_version=4).cells
    return "".join(output.get("text", "") for cell in cells for output in cell.get("outputs", ()))


def test_every_export_verifies(new_project, exports_directory, expected):
    for name in expected["reruns"]:
        assert run_cli(new_project, "verify", exports_directory / name)["faults"] == []


def test_verify_names_a_modified_artifact(new_project, exports_directory):
    artifact_path = exports_directory / "study/artifacts/scale/total.txt"
    artifact_path.unlink()
    artifact_path.write_text("0")

    report = run_cli(new_project, "verify", exports_directory / "study", exit_status=1)

    assert "artifacts/scale/total.txt" in json.dumps(report["faults"])


def test_why_returns_the_released_lineage(new_project, exports_directory, expected):
    for filename, lineage in expected["why"].items():
        actual = run_cli(new_project, "why", filename, "--export", exports_directory / "study")
        assert list(find_differences(lineage, actual)) == []


@pytest.mark.parametrize("name", ["study", "rerun", "engine.zip"])
def test_rerun_gives_the_released_verdicts_and_values(
    new_project, exports_directory, expected, name
):
    rerun = run_cli(new_project, "rerun", exports_directory / name)

    assert_rerun_matches(rerun, expected["reruns"][name])


def test_r_rerun_gives_the_released_draws(new_project, exports_directory, expected, r_kernel):
    rerun = run_cli(new_project, "rerun", exports_directory / "r")

    assert_rerun_matches(rerun, expected["reruns"]["r"])


def test_changed_parameter_reruns_the_same_dependants(new_project, exports_directory, expected):
    arguments = ["rerun", exports_directory / "study", "-p", "factor", "3"]

    rerun = run_cli(new_project, *arguments, exit_status=1)

    assert_rerun_matches(rerun, expected["changed_rerun"])


def test_plan_notebook_runs_under_stock_papermill(
    new_project, exports_directory, expected, tmp_path
):
    notebook_path, output_directory = exports_directory / "study/plan.ipynb", tmp_path / "output"
    arguments = ["-p", "osorch_output", output_directory]

    printed = run_papermill(new_project, notebook_path, tmp_path / "out.ipynb", *arguments)

    child_count = len(expected["reruns"]["study"]["children"])
    assert f"{child_count} of {child_count} executed" in printed
    assert run_cli(new_project, "verify", output_directory)["faults"] == []
    for filename in ("scale/total.txt", "agent/weighted.txt", "notebook/result.json"):
        released_path = exports_directory / "study/artifacts" / filename
        assert (output_directory / "artifacts" / filename).read_text() == released_path.read_text()


@pytest.mark.parametrize("name", NOTEBOOK_FILES)
def test_child_notebook_runs_under_stock_papermill(new_project, exports_directory, tmp_path, name):
    notebook_path = exports_directory / f"study/notebooks/{name}.ipynb"

    printed = run_papermill(new_project, notebook_path, tmp_path / "out.ipynb")

    for output in ["structured output", *NOTEBOOK_FILES[name]]:
        assert f"{output}: identical" in printed


def test_r_child_notebook_runs_under_stock_papermill(
    new_project, exports_directory, tmp_path, r_kernel, monkeypatch
):
    # The kernelspec runs the `R` on PATH, and the notebook its `python3`, which must have osorch.
    for directory in (str(CONDA / "bin"), os.path.dirname(sys.executable)):
        monkeypatch.setenv("PATH", directory, prepend=os.pathsep)
    notebook_path = exports_directory / "r/notebooks/r-sample.ipynb"

    printed = run_papermill(new_project, notebook_path, tmp_path / "out.ipynb")

    assert "structured output: identical" in printed
