"""The manual's examples run as they are printed. `examples.py` has the marks for pages."""

import pytest
from nbclient.exceptions import CellExecutionError

from tests.docs.examples import build_cells, build_notebook
from tests.docs.pages import PAGES, get_filename


@pytest.mark.parametrize(
    "page", [page for page in PAGES if any(build_cells(page))], ids=get_filename
)
def test_page_examples_run(runner, page):
    notebook = build_notebook(page)
    runner.execute_notebook(notebook, page.name)
    assert all(cell.execution_count for cell in notebook.cells if cell.source.strip())


def test_failing_example_is_detected(runner, tmp_path):
    page = tmp_path / "wrong.md"
    page.write_text(
        "<!-- run\nfaulty = {'code': '1 / 0'}\n-->\n\n"
        "<!-- fails -->\n```python\nsession.delegate(faulty)\n```\n\n"
        "<!-- not run: a fragment -->\n```python\nundefined\n```\n\n"
        "```python\nsession.delegate(faulty)\n```\n"
    )
    with pytest.raises(AssertionError, match=r"wrong.md:15:(?s:.*)ZeroDivisionError"):
        runner.execute_notebook(build_notebook(page), page.name)


def test_invalid_setting_is_detected(runner, tmp_path):
    page = tmp_path / "misspelt.md"
    page.write_text('```json\n{"Osorch": {"agents": {"claude": {"modle": "opus"}}}}\n```\n')
    with pytest.raises(CellExecutionError, match=r"AssertionError(?s:.*)modle"):
        runner.execute_notebook(build_notebook(page), page.name)
