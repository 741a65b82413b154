"""Callers and children in environments that are not the host's."""

import os
import subprocess
import sys
from pathlib import Path

import pandas as pd

import osorch
from tests.client.helpers import run_cell
from tests.tools import CONDA, TOOLS, require


def test_a_python_with_osorch_but_none_of_its_dependencies_delegates(project, tmp_path):
    environment_directory = require(TOOLS / "ipykernel-only", "The ipykernel-only environment")
    python = environment_directory / "bin" / "python"
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "osorch").symlink_to(Path(osorch.__file__).parent)
    variables = {"PYTHONPATH": str(tmp_path / "site"), "OSORCH_HOST_PYTHON": sys.executable}
    code = """if True:
        from IPython import InteractiveShell
        shell = InteractiveShell.instance()
        shell.run_cell("%load_ext osorch")
        shell.run_cell("%%delegate -o prefix\\nimport sys\\nprefix = sys.prefix")
        print(shell.user_ns["prefix"])
    """
    environment = os.environ | project.variables | variables
    printed = subprocess.check_output([python, "-c", code], env=environment, text=True)
    assert Path(printed.splitlines()[-1]).samefile(environment_directory)


def test_connect_in_an_older_python_names_the_required_version_and_the_kernel_field():
    python = require(CONDA / "bin" / "python", "The conda environment")
    command = [python, "-c", "import osorch; osorch.connect"]

    process = subprocess.run(
        command, cwd=Path(osorch.__file__).parents[1], capture_output=True, text=True
    )

    assert "needs Python 3.15" in process.stderr and "`kernel`" in process.stderr


def test_r_cell_receives_and_returns_variables(shell, monkeypatch):
    require(CONDA / "bin" / "Rscript", "R")
    monkeypatch.setenv("JUPYTER_PATH", str(CONDA / "share" / "jupyter"))
    monkeypatch.setenv("CONDA_PREFIX", str(CONDA))
    monkeypatch.setenv("PATH", f"{CONDA / 'bin'}:{os.environ['PATH']}")
    trial = pd.DataFrame({"dose": pd.Categorical(["low", "high"], ["low", "high"], ordered=True)})
    shell.push({"trial": trial})
    code = "same <- trial\ntop = as.character(max(trial$dose))"
    result = run_cell(shell, f"%%delegate --kernel ir -i trial -o same -o top\n{code}")
    assert shell.user_ns["top"] == "high", result.error
    pd.testing.assert_frame_equal(shell.user_ns["same"], trial)
    run_cell(shell, "%%delegate --kernel ir -i trial -o trial\nsubset(trial, dose == 'low')")
    assert len(shell.user_ns["trial"]) == 1
    [warning] = run_cell(shell, "%%delegate --kernel ir\nlog(-1)").warnings
    assert "NaNs produced" in warning
    for code, expected in [
        ("assign('x', 5); 333", 5),
        ("5 -> x", 5),
        ("f <- function() x <- 5\nsum(a = 300,\n  33)  # x <- 1", 333),
        ("list(x = 5)", {"x": 5}),
    ]:
        result = run_cell(shell, f"%%delegate --kernel ir -o x\n{code}")
        assert shell.user_ns["x"] == expected, result
    assert run_cell(shell, "%%delegate --kernel ir -o x\ny <-\n  5") == shell.user_ns["x"]
    for code in ("stop('no good')", f"f <- function(x) stop('no good'); f('{'long' * 30}')"):
        failed = run_cell(shell, f"%%delegate --kernel ir\n{code}")
        cause = run_cell(shell, "%children")[failed.id].error
        assert cause.startswith("Error") and cause.endswith(": no good")
