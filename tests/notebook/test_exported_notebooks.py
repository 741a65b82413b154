"""The notebooks of a new export depend only on `osorch.notebook`."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

import osorch.notebook

NESTED_CODE = """\
import osorch
session = osorch.connect()
first, second = session.delegate([{"name": "one", "code": "1"}, {"name": "two", "code": "2"}])
first.value + second.value + offset + sum(numbers)
"""


@pytest.fixture(scope="module")
def export_path(shared_project):
    with shared_project.connect() as session:
        request = {"name": "total", "code": NESTED_CODE, "parameters": {"offset": 4}}
        result = session.delegate(request | {"artifact_ids": [session.add([5, 6], name="numbers")]})
        assert result.value == 18
        return Path(session.export(shared_project.path / "notebook-export"))


def test_notebooks_name_no_other_osorch_module(export_path):
    paths = [export_path / "plan.ipynb", *export_path.glob("notebooks/*.ipynb")]
    cells = [*json.loads(path.read_text())["cells"] for path in paths]
    code = "\n".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code")

    assert set(re.findall(r"\bosorch\.\w+", code.replace(NESTED_CODE, ""))) == {"osorch.notebook"}


def test_child_notebook_loads_inputs_and_resolves_nested_calls(export_path, tmp_path):
    command = ["-m", "papermill", export_path / "notebooks/total.ipynb", tmp_path / "out.ipynb"]

    process = subprocess.run([sys.executable, *command], capture_output=True, text=True)

    assert process.returncode == 0, process.stderr[-3000:]
    assert "structured output: identical" in (tmp_path / "out.ipynb").read_text()


def test_names_that_archived_notebooks_call_exist():
    child_methods = {"start", "receive", "take", "check", "forget_variables"}

    assert child_methods | {"load_value", "seed_generators"} <= set(dir(osorch.notebook.Child))
    assert {"run", "show", "conclude"} <= set(dir(osorch.notebook.Plan))
    assert callable(osorch.notebook.load)
