"""Scripts and text notebooks as children."""

import json
import os
from pathlib import Path

import jupytext
import nbformat
import papermill
import pytest

from osorch.contracts.errors import PreflightError
from tests.provenance.studies import run_osorch, run_papermill, write_file
from tests.tools import CONDA, require

WRITE_LEVEL = "open('level.txt', 'w').write(str(level));"
QUARTO_DOCUMENT = f"""\
---
title: Levels
jupyter: python3
---

```{{python}}
#| tags: [parameters]
level = 0.5
```

```{{python}}
#| eval: false
level = 'skipped'
```

```{{python}}
#| error: true
1 / 0
```

```{{python}}
{WRITE_LEVEL}
```
"""
FIT_SCRIPT = '''\
"""Fit a model."""
from __future__ import annotations

import argparse, os, sys
from pathlib import Path

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--learning-rate", type=float, default=1.0)
parser.add_argument("--sizes", type=int, nargs="+")
parser.add_argument("-v", "--verbose", action="store_true")
parser.add_argument("label")
if __name__ == "__main__":
    args = parser.parse_args()
    learning_rate = args.learning_rate
os.chdir("/")
import sibling

[vars(args), Path(__file__).name, sys.argv[0], Path(__file__).is_file(), sibling.VALUE]
'''


def build_notebook(*cells):
    return nbformat.v4.new_notebook(
        cells=[nbformat.v4.new_code_cell(code, metadata={"tags": tags}) for code, *tags in cells]
    )


def read_level(result):
    assert result.status == "completed", result.error
    return result.artifacts["level.txt"].path.read_text()


def assert_reproducible(session, notebook_name):
    session.export("run")
    rerun = run_osorch("rerun", "run")
    assert rerun.returncode == 0, rerun.stdout + rerun.stderr
    process, output = run_papermill(f"run/notebooks/{notebook_name}.ipynb", cwd=".")
    assert process.returncode == 0, output


@pytest.mark.parametrize("text_format", ["py:percent", "py:light", "md:markdown", "md:myst"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_parameters_follow_the_parameters_cell(session, text_format, newline):
    notebook = build_notebook(("level = 0.5", "parameters"), ("%env A=1",), (WRITE_LEVEL,))
    notebook.metadata.jupytext = {"notebook_metadata_filter": "-all", "main_language": "python"}
    path = Path(f"analysis.{text_format[:2]}")
    path.write_text(jupytext.writes(notebook, text_format), "utf-8-sig", newline=newline)

    result = session.delegate({"notebook": str(path), "parameters": {"level": 0.9}})

    assert (read_level(result), result.warnings) == ("0.9", [])
    with pytest.raises(PreflightError, match="no parameter 'levle'"):
        session.delegate({"notebook": str(path), "parameters": {"levle": 0.9}})


def test_cli_sweeps_a_percent_script_and_ignores_jupytext_configuration(session):
    write_file(".jupytext.py", "open('executed', 'w').close()")
    write_file(
        "a.py", '# %% tags=["parameters"]\nlevel = 0\n# %%\nif 1:\n    # %%\n    x = level\nx'
    )

    process = run_osorch("delegate", "a.py", "--each", "level=1,2", "--json")

    results = json.loads(process.stdout)["results"]
    assert [result["structured_output"] for result in results] == [1, 2]
    assert not Path("executed").exists()


def test_script_context_survives_export_and_rerun(session):
    Path("scripts").mkdir()
    write_file("scripts/sibling.py", "VALUE = 7")
    write_file("scripts/fit.py", FIT_SCRIPT)
    parameters = {"learning_rate": -0.1, "sizes": [1, 2], "verbose": True, "label": "a b"}

    result = session.delegate(
        {"notebook": "scripts/fit.py", "name": "fit", "parameters": parameters}
    )

    assert result.structured_output == [parameters, "fit.py", "fit.py", True, 7], result.error
    assert result.warnings == []
    assert_reproducible(session, "fit")
    rerun = json.loads(run_osorch("rerun", "run", "-p", "label", "new", "--json").stdout)
    assert rerun["children"][0]["structured_output"][0]["label"] == "new"


def test_script_with_a_process_pool_and_an_exit_status_is_reproduced(session):
    source = """\
import multiprocessing, sys

def square(x):
    return x * x

def main():
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        with open("level.txt", "w") as file:
            file.write(str(pool.map(square, [3])))
    return 0

if __name__ == "__main__":
    sys.exit(main())
"""

    result = session.delegate({"notebook": write_file("pool.py", source), "name": "pool"})

    assert read_level(result) == "[9]"
    assert_reproducible(session, "pool")


def test_overwritten_script_parameter_gives_a_warning(session):
    script = write_file("fit.py", "alpha = 1\nalpha")

    result = session.delegate({"notebook": script, "parameters": {"alpha": 2}})

    [warning] = result.warnings
    assert "'alpha' is assigned again in fit.py" in warning


def test_plan_track_runs_a_script(session):
    write_file("sibling.py", "VALUE = 7")
    write_file("fit.py", "import sibling\nprint(__file__[-6:], sibling.VALUE, file=open('a', 'w'))")
    track = {"id": "fit", "notebook": "fit.py"}
    plan = {"task_summary": "Fit", "phases": [{"id": "first", "delegations": [track]}]}

    process = run_osorch("run", write_file("plan.yaml", json.dumps(plan)))

    assert process.returncode == 0, process.stdout + process.stderr
    [artifact] = json.loads(run_osorch("show", "fit", "--json").stdout)["result"]["artifacts"]
    assert Path(artifact["path"]).read_text() == "fit.py 7\n"


def test_parameters_follow_the_first_parameters_cell_as_in_papermill(session):
    cells = [("a = 1", "parameters"), ("level = 2 * a", "parameters"), (WRITE_LEVEL,)]
    nbformat.write(build_notebook(*cells), "in.ipynb")
    options = {"parameters": {"a": 5}, "kernel_name": "python3", "language": "python"}
    papermill.execute_notebook("in.ipynb", None, progress_bar=False, **options)

    result = session.delegate({"notebook": "in.ipynb", "parameters": {"a": 5}})

    assert read_level(result) == Path("level.txt").read_text() == "10"


@pytest.mark.parametrize(
    ("filename", "content", "expected"),
    [
        ("notes.md", b"# Notes\n\n::: note\nText\n:::\n", "no code cells"),
        ("a.md", b"```{code-cell} python\n:load: a.py\n```\n", "`load` option"),
        ("a.md", b"caf\xe9", "Save it as UTF-8"),
        ("a.py", b"import marimo\napp = marimo.App()\n", "marimo export ipynb"),
    ],
)
def test_unsupported_document_is_rejected(session, filename, content, expected):
    Path(filename).write_bytes(content)
    with pytest.raises(PreflightError, match=expected):
        session.delegate({"notebook": filename})


@pytest.mark.parametrize("isolation", ["namespaces", "landlock"])
def test_quarto_document_runs_without_project_configuration(project, monkeypatch, isolation):
    quarto = require(CONDA / "bin" / "quarto", "Quarto")
    monkeypatch.setenv("PATH", f"{os.environ['PATH']}:{quarto.parent}")
    project.configure(isolation=isolation)
    write_file("_quarto.yml", "project:\n  pre-render: touch executed\n")
    request = {"notebook": write_file("a.qmd", QUARTO_DOCUMENT), "name": "a"}

    with project.connect() as session:
        assert read_level(session.delegate(request | {"parameters": {"level": 2}})) == "2"
        assert not Path("executed").exists()
        assert_reproducible(session, "a")
        write_file("a.qmd", QUARTO_DOCUMENT + "\n```{r}\n1\n```\n")
        with pytest.raises(PreflightError, match="code cells in python, r"):
            session.delegate(request)


def test_missing_quarto_is_named(shared_project, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with shared_project.connect() as session, pytest.raises(PreflightError, match="needs Quarto"):
        session.delegate({"notebook": write_file(str(tmp_path / "a.qmd"), QUARTO_DOCUMENT)})


def test_script_keeps_its_strings_and_comments_and_its_threads_finish(session):
    Path("plain.py").write_text(
        "# %%\nimport threading\n# cd ..\n"
        "threading.Timer(0.3, lambda: open('late.txt', 'w').close()).start()\n"
        "# %%\ntext = '''\n>>> 1\n... 2\n'''\ntext"
    )

    result = session.delegate({"notebook": "plain.py"})

    assert (result.value, list(result.artifacts)) == ("\n>>> 1\n... 2\n", ["late.txt"])


def test_unused_script_parameter_gives_a_warning(session):
    Path("fit.py").write_text("rate * 2")

    result = session.delegate({"notebook": "fit.py", "parameters": {"rate": 1, "lr": 2}})

    [warning] = result.warnings
    assert "'lr'" in warning and "no effect" in warning
