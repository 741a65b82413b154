"""A notebook run as a child gives the outputs that stock nbclient gives."""

import json
import re

import nbformat
import pytest
from nbclient import NotebookClient
from nbclient.exceptions import CellTimeoutError

CELLS = [
    "print('out')\n1 + 1",
    "_ * 2, Out[1]",
    "",
    "from IPython.display import SVG, clear_output\nprint('gone')\nclear_output()\nprint('kept é')",
    "print('stays')\nclear_output(wait=True)",
    "handle = display('old', display_id=True)\nSVG('<svg></svg>')",
    "handle.update('new')",
    ("raise SystemError", "skip-execution"),
    ("input('name')", "raises-exception"),
    "import logging\nlogging.basicConfig(level='INFO')\nlogging.info('told')",
    ("1 / 0", "raises-exception"),
    "get_ipython().history_manager.hist_file",
    "import ipywidgets\narea = ipywidgets.Output()\nslider = ipywidgets.IntSlider()\narea",
    "print('cell')\nwith area:\n    print('a')\n    clear_output(wait=True)\n    print('b')",
    "with area:\n    display(slider)\n    raise ValueError('inside')\nslider.value = 7",
    "ipywidgets.Image(value=b'bytes');",
    "%%capture held\nprint('held')",
    "held.stdout",
    "import asyncio\nawait asyncio.sleep(0, 'awaited')",
]


def write_notebook(path, cells):
    tagged_sources = ([cell] if isinstance(cell, str) else cell for cell in cells)
    code_cells = [
        nbformat.v4.new_code_cell(source, metadata={"tags": tags})
        for source, *tags in tagged_sources
    ]
    notebook = nbformat.v4.new_notebook(cells=code_cells)
    nbformat.write(notebook, path)
    return notebook


def normalize_data(data):
    """Remove random ids, and tracebacks, which name the kernel's own files."""
    text = re.sub("[0-9a-f]{32}", "ID", json.dumps(data))
    return json.loads(text, object_hook=lambda mapping: mapping | {"traceback": None})


def list_outputs(notebook):
    return normalize_data([(cell.execution_count, cell.outputs) for cell in notebook.cells])


def list_widgets(notebook):
    [widget_state] = notebook.metadata.widgets.values()
    return sorted(
        json.dumps(normalize_data(model), sort_keys=True)
        for model in widget_state["state"].values()
    )


def execute_with_nbclient(path, cells, attempt_count=3):
    """The stock client and kernel occasionally hang on these cells, with no osorch involved."""
    try:
        return NotebookClient(
            write_notebook(path, cells), coalesce_streams=True, timeout=45
        ).execute()
    except CellTimeoutError:
        if attempt_count == 1:
            raise
        return execute_with_nbclient(path, cells, attempt_count - 1)


def test_outputs_and_widget_state_match_nbclient(session):
    expected = execute_with_nbclient("n.ipynb", CELLS)
    result = session.delegate({"notebook": "n.ipynb"})
    assert result.status == "completed", result.error
    actual = result.notebook.load()
    nbformat.validate(actual)
    assert list_outputs(actual) == list_outputs(expected)
    assert list_widgets(actual) == list_widgets(expected)


@pytest.mark.parametrize("source", ["raise KeyboardInterrupt", "raise SystemExit(2)", "1 +"])
def test_a_cell_that_stops_the_notebook_keeps_its_error(session, source):
    write_notebook("n.ipynb", [source, "print('never')"])
    result = session.delegate({"notebook": "n.ipynb"})
    first, second = result.notebook.load().cells
    assert (result.status, first.outputs[0].output_type, second.outputs) == ("failed", "error", [])
