"""Notebooks of export format 1 import modules that no longer exist, and must still run."""

import shutil

import pytest

from tests.provenance.studies import FORMAT_1_EXPORT, run_papermill


@pytest.mark.parametrize(
    ("filename", "expected"),
    [
        ("notebooks/add.ipynb", "structured output: identical"),
        ("notebooks/scale.ipynb", "structured output: identical"),
        ("plan.ipynb", "Every result was reproduced."),
    ],
)
def test_notebook_runs_under_stock_papermill(session, tmp_path, filename, expected):
    shutil.unpack_archive(FORMAT_1_EXPORT, tmp_path / "run")

    process, output = run_papermill(tmp_path / "run" / filename, cwd=session.project)

    assert process.returncode == 0, process.stderr[-3000:]
    assert expected in output
