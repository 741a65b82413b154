"""The static output of a delegating cell, where no widget can be displayed."""

import nbclient
import nbformat
import pytest
from nbconvert import HTMLExporter

UNSAFE_NAME = "<script>alert(1)</script>"
LOOP = f"""
session = osorch.connect()
for name in ["first", {UNSAFE_NAME!r}]:
    last = session.delegate({{"name": name, "code": "1"}})
"""
NO_WIDGETS = "import sys; sys.modules['anywidget'] = None"


class InteractiveClient(nbclient.NotebookClient):
    """Sets `allow_stdin`, as an interactive front end does."""

    async def async_execute_cell(self, *arguments, **options):
        self.kc.allow_stdin = True
        return await super().async_execute_cell(*arguments, **options)


@pytest.mark.parametrize(
    ("client", "setup"), [(nbclient.NotebookClient, ""), (InteractiveClient, NO_WIDGETS)]
)
def test_cell_saves_one_static_tree_of_only_its_children(session, client, setup):
    second_delegation = "_ = session.delegate({'name': 'again', 'code': '2'})"
    sources = [f"import osorch\n{setup}", LOOP, second_delegation, "session.tree()"]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, sources)))
    client(notebook, kernel_name="python3").execute()

    [loop], [later], [full_tree] = (cell.outputs for cell in notebook.cells[1:])
    assert set(loop.data) == set(full_tree.data) == {"text/plain", "text/html"}
    assert "2 completed" in loop.data["text/plain"]
    assert UNSAFE_NAME in loop.data["text/plain"]
    assert "1 completed" in later.data["text/plain"]
    assert "3 completed" in full_tree.data["text/html"]
    assert "widgets" not in notebook.metadata
    page, _ = HTMLExporter(template_name="basic").from_notebook_node(notebook)
    assert "&lt;script&gt;alert(1)" in page
    assert UNSAFE_NAME not in page
