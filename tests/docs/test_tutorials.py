"""The tutorials run, and show what their prose says that they show."""

import nbformat
import pytest

from tests.docs.pages import NOTEBOOKS, ROOT, get_filename

EXPECTED_OUTPUTS = {
    # Fisher counted 863 totals on each side.
    "start": ["1,726 of 32,768", "p = 0.0527", "NameError", "gain of -67: p = 0.006"],
    "sweep": ["Identical: True", "['pairs-25', 'pairs-40', 'pairs-50']", "80% by 30 pairs"],
    "agents": ["With all pairs: 20.9. Without the two: 33.0.", "sum(gains) / len(gains)"],
    "rerun": ["from: means.json", "report.html", "intact", "2 identical", "1 of 2 executed"],
}


def get_output_text(notebook):
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    return "".join(output.get("text") or output.data.get("text/plain", "") for output in outputs)


@pytest.mark.parametrize("name", EXPECTED_OUTPUTS)
def test_a_tutorial_runs(runner, name):
    notebook = nbformat.read(ROOT / "notebooks" / f"{name}.ipynb", 4)
    runner.execute_notebook(notebook, name)
    output_text = get_output_text(notebook)
    assert [text for text in EXPECTED_OUTPUTS[name] if text not in output_text] == [], output_text


@pytest.mark.parametrize("path", NOTEBOOKS, ids=get_filename)
def test_a_notebook_is_stored_without_outputs(path):
    notebook = nbformat.read(path, 4)
    nbformat.validate(notebook)
    assert not any(cell.get("outputs") or cell.get("execution_count") for cell in notebook.cells)
