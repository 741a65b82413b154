"""`papermill --engine osorch` behaves as papermill does."""

import io
import json
import os
from pathlib import Path

import nbformat
import papermill
import pytest
from nbclient.exceptions import CellTimeoutError, DeadKernelError

from osorch.client.papermill import inputs
from osorch.client.papermill.progress import get_new_text
from osorch.contracts.errors import InvalidRequest, PreflightError
from tests.client.papermill.commands import run_module
from tests.tools import CONDA, require

pytestmark = pytest.mark.usefixtures("session")


def write_notebook(*cells):
    notebook = nbformat.v4.new_notebook()
    notebook.metadata.kernelspec = {"name": "python3", "display_name": "P", "language": "python"}
    notebook.cells.append(nbformat.v4.new_markdown_cell("# Title"))
    for cell in cells:
        source, *tags = [cell] if isinstance(cell, str) else cell
        notebook.cells.append(nbformat.v4.new_code_cell(source, metadata={"tags": tags}))
    nbformat.write(notebook, "in.ipynb")


def run_notebook(*cells, engine_name="osorch", **options):
    write_notebook(*cells)
    return papermill.execute_notebook(
        "in.ipynb", "out.ipynb", engine_name=engine_name, progress_bar=False, **options
    )


def read_output():
    notebook = nbformat.read("out.ipynb", as_version=4)
    nbformat.validate(notebook)
    return notebook


def summarize_cells(notebook):
    return [
        (
            cell.source,
            cell.get("execution_count"),
            cell.metadata.get("papermill", {}).get("status"),
            cell.metadata.get("papermill", {}).get("exception"),
            [{**output, "traceback": None} for output in cell.get("outputs", ())],
        )
        for cell in notebook.cells
    ]


def test_outputs_parameters_and_errors_are_those_of_the_stock_engine():
    Path("data.txt").write_text("5")
    cells = [
        ("alpha = 1", "parameters"),
        "print(alpha * int(open('data.txt').read()))\nshown = display('first', display_id=True)",
        "",
        ("1 / 0", "skip-execution"),
        "shown.update('second')\nalpha",
        "raise ValueError('no')",
        "print('never')",
    ]
    notebooks = []
    for engine in (None, "osorch"):
        with pytest.raises(papermill.PapermillExecutionError, match=r"In \[5\]"):
            run_notebook(*cells, engine_name=engine, parameters={"alpha": 3})
        notebooks.append(summarize_cells(read_output()))
    assert notebooks[1] == notebooks[0]
    assert "15\n" in str(read_output().cells[4].outputs[0].text)


def test_the_command_line_reads_and_writes_the_working_directory():
    Path("data").mkdir()
    Path("figures").mkdir()
    Path("data/a.txt").write_text("1")
    Path("log.txt").write_text("old\n")
    Path("helper.py").write_text("FACTOR = 10")
    Path(".secret").write_text("hidden")
    os.utime("data/a.txt", (1, 1))
    write_notebook(
        ("name = 'x'", "parameters"),
        "import glob, os, helper\nassert not os.path.exists('.secret')",
        "total = helper.FACTOR * sum(int(open(p).read()) for p in glob.glob('data/*'))",
        "print(total, file=open(f'figures/{name}.txt', 'w'))",
        "print(name, file=open('log.txt', 'a'))",
    )
    for name in ("one", "one"):
        arguments = ["in.ipynb", "out.ipynb", "--engine", "osorch", "-p", "name", name]
        run_module("papermill", *arguments)
    assert Path("figures/one.txt").read_text() == "10\n"
    assert Path("log.txt").read_text() == "old\none\none\n"
    assert os.stat("data/a.txt").st_mtime == 1
    assert read_output().metadata.papermill.parameters == {"name": "one"}


def test_large_file_is_passed_by_reference_and_replaced_content_is_stored(monkeypatch, caplog):
    monkeypatch.setattr(inputs, "MAX_COPIED_FILE_BYTES", 3)
    Path("large.txt").write_text("large")
    Path("unseen.txt").write_text("precious")
    stdout = io.StringIO()
    code = "print(open('large.txt').read())\nopen('unseen.txt', 'a').write('new');"
    run_notebook(code, files=["large.*"], stdout_file=stdout)
    assert stdout.getvalue() == "large\n"
    assert Path("unseen.txt").read_text() == "new"
    assert Path(caplog.messages[-1].split(" is at ")[1][:-1]).read_text() == "precious"


def test_an_r_notebook_changes_files_too(monkeypatch):
    kernels = require(CONDA / "share" / "jupyter" / "kernels" / "ir", "IRkernel").parent
    monkeypatch.setenv("JUPYTER_PATH", str(kernels.parent))
    Path("log.txt").write_text("old\n")
    notebook = run_notebook("cat('new', file = 'log.txt', append = TRUE)\n6 * 7", kernel_name="ir")
    assert notebook.cells[1].outputs[0].data["text/plain"] == "[1] 42"
    assert Path("log.txt").read_text() == "old\nnew"


def test_exit_zero_ends_the_notebook_without_an_error():
    notebook = run_notebook("import sys\nsys.exit(0)", "print('never')")
    assert notebook.cells[2].outputs == []


def test_dead_kernel_and_cell_timeout_raise_and_keep_earlier_outputs():
    with pytest.raises(DeadKernelError):
        run_notebook("print('before')", "import os\nos._exit(1)")
    assert read_output().cells[1].outputs[0].text == "before\n"
    with pytest.raises(CellTimeoutError):
        run_notebook(
            "open('made.txt', 'w').close()", "import time\ntime.sleep(600)", execution_timeout=2
        )
    assert read_output().cells[2].metadata.papermill.status == "failed"
    assert Path("made.txt").exists()


def test_invalid_executions_are_rejected_with_the_cause(monkeypatch):
    with pytest.raises(InvalidRequest, match="relative to the working directory"):
        run_notebook(("path = ''", "parameters"), parameters={"path": "/tmp/lost.csv"})
    with pytest.raises(PreflightError, match="python3"):
        run_notebook("1", kernel_name="absent")
    monkeypatch.setattr(inputs, "MAX_FILES", 0)
    Path("a").touch()
    with pytest.raises(InvalidRequest, match="OSORCH_PAPERMILL_FILES"):
        run_notebook("open('a')")


def test_copied_files_are_inputs_and_not_results(session):
    private = os.urandom(4).hex() + "!"  # The root's code, which is this file, is exported too.
    Path("patients.csv").write_text(private)
    Path("result.json").write_text("109")
    Path("same.txt").write_text("9")
    notebook = run_notebook("open('same.txt', 'w').write(str(len(open('patients.csv').read())));")
    child = notebook.metadata.osorch.session_id

    for options in (["--withhold-inputs"], ["--withhold", "patients*"]):
        run_module("osorch", "export", "run", child, *options)
        paths = filter(Path.is_file, Path("run").rglob("*"))
        assert not any(private.encode() in path.read_bytes() for path in paths)
    manifest = json.loads(Path("run/manifest.json").read_text())
    results = [artifact for artifact in manifest["artifacts"] if artifact["session"] == child]
    assert [artifact["name"] for artifact in results] == ["same.txt"]
    assert manifest["sessions"][1]["structured_output"] is None
    assert Path("patients.csv").read_text() == private
    run_module("osorch", "export", "run", child)
    run_module("osorch", "rerun", "run")
    run_module("papermill", "run/notebooks/in.ipynb", "out.ipynb")
    with pytest.raises(InvalidRequest, match="Leave out --engine"):
        papermill.execute_notebook("run/plan.ipynb", "out.ipynb", engine_name="osorch")


@pytest.mark.parametrize(
    ("logged", "current", "expected"),
    [
        ("start\n", "start\n10%", "10%"),
        ("start\n10%", "start\n100%\ndone\n", "\r100%\ndone\n"),
        ("a\n10%\nb", "a\n20%\nb", "\n20%\nb"),
    ],
)
def test_rewritten_lines_are_logged_again(logged, current, expected):
    assert get_new_text(logged, current) == expected
