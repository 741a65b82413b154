"""Notebooks as Jupyter, Colab, papermill and old versions of IPython saved them."""

import json
from pathlib import Path

import nbformat
import pytest

import osorch

WRITE_RESULT = "import json; json.dump(alpha, open('result.json', 'w'))"


def build_cell(source, **metadata):
    return {"cell_type": "code", "source": source, "metadata": metadata}


def save_notebook(*cells, **fields):
    name = "mes données 数据.ipynb"
    Path(name).write_text(json.dumps({"nbformat": 4, "cells": cells} | fields), "utf-8-sig")
    return name


@pytest.mark.parametrize("version", [2, 3])
def test_an_old_format_runs_with_parameters(session, version):
    old = getattr(nbformat, f"v{version}")
    cells = [old.new_code_cell(WRITE_RESULT), old.new_text_cell("markdown", "Notes")]
    notebook = old.new_notebook(worksheets=[old.new_worksheet(cells=cells)])
    Path("old.ipynb").write_text(old.writes_json(notebook))

    result = session.delegate({"notebook": "old.ipynb", "parameters": {"alpha": 3}})

    assert result.structured_output == 3
    nbformat.validate(result.notebook.load())


def test_foreign_metadata_is_dropped_from_the_executed_notebook(session):
    cell = build_cell(
        WRITE_RESULT, tags=["a", "a"], collapsed=None, papermill={"status": "failed"}, id="x"
    )
    name = save_notebook(cell, metadata={"kernelspec": {"name": "Python3"}, "colab": {}})

    executed = session.delegate({"notebook": name, "parameters": {"alpha": 3}}).notebook.load()

    nbformat.validate(executed)
    assert set(executed.cells[-1].metadata) == {"tags", "id", "osorch"}


def test_parameters_replace_those_of_an_earlier_run_as_in_papermill(session, shared_project):
    name = save_notebook(
        build_cell("a = b = 1", tags=["parameters"]),
        build_cell("a = b = 100", tags=["injected-parameters"]),
        build_cell(f"alpha = a + b\n{WRITE_RESULT}"),
    )

    results = session.delegate([{"notebook": name, "parameters": p} for p in ({"a": 2}, {})])
    session.export("run")
    rerun = json.loads(shared_project.run_cli("rerun", Path("run").absolute(), "--json").stdout)

    assert [result.structured_output for result in results] == [3, 200]
    assert [child["verdict"] for child in rerun["children"]] == ["identical"] * 2


def test_a_parameter_that_a_later_cell_assigns_again_is_flagged(session):
    name = save_notebook(
        build_cell("alpha = 1", tags=["parameters"]), build_cell("%time 1\nalpha = 2")
    )

    [warning] = session.delegate({"notebook": name, "parameters": {"alpha": 5}}).warnings

    assert "'alpha' is assigned again in cell 2" in warning


@pytest.mark.parametrize(
    ("cells", "fields", "cause"),
    [
        ([], {"metadata": {"kernelspec": {"name": "conda-env-theirs-py"}}}, "python3"),
        ([], {"metadata": {"language_info": {"name": "R"}}}, "is in R and names no kernelspec"),
        ([], {"nbformat": 5}, "nbformat"),
        ([build_cell("'\ud83d'")], {}, "is not a notebook"),
        ([{"cell_type": "code"}], {}, "cells.0.source"),
    ],
)
def test_invalid_notebook_is_rejected_in_preflight(session, cells, fields, cause):
    with pytest.raises(osorch.PreflightError, match=cause):
        session.delegate({"notebook": save_notebook(*cells, **fields)})


def test_kernel_override_is_recorded(session):
    name = save_notebook(build_cell("1"), metadata={"kernelspec": {"name": "conda-env-theirs-py"}})

    result = session.delegate({"notebook": name, "kernel": "python3"})

    assert result.notebook.load().metadata.kernelspec.name == "python3"


def test_a_shell_command_that_fails_is_flagged(session):
    name = save_notebook(
        build_cell("def f(status):\n    !exit {status}\nf(3); f(0)"), build_cell("!true")
    )

    result = session.delegate({"notebook": name})

    assert result.warnings == ["`exit 3` exited with 3, and the code went on."]
