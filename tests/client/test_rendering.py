"""What a notebook shows of a result."""

import base64
import re

import pytest

FIGURES = """
from IPython.display import display
for figure in ['QUJD', '"><script>', 'QQ==', 'QQ==', 'QQ==']:
    display({'image/png': figure}, raw=True)
"""


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        ("raise ValueError('X has NaN.\\nSee the manual.')", "ValueError: X has NaN."),
        ("try: 1 / 0\nexcept Exception: {}['k']", "KeyError: 'k'"),
        ("x = )", "SyntaxError: unmatched ')'"),
        ("import os; os._exit(3)", "The kernel exited with code 3."),
    ],
)
def test_a_row_names_the_cause_of_a_failure(session, code, cause):
    results = session.delegate([{"code": code}])
    for listing in (results, session.children()):
        assert repr(listing).splitlines()[2].endswith(f"  {cause}")


def test_listing_omits_the_empty_artifacts_column(session):
    results = session.delegate([{"code": "open('a.txt', 'w').close()"}])
    assert "artifacts" in repr(results)
    assert repr(session.children()).splitlines()[1].split() == ["name", "state", "time"]


def test_frame_is_displayed_instead_of_its_marker(session):
    frame = "import pandas as pd; frame = pd.DataFrame({'dose': ['<b>high']})\n"
    whole, inside = session.delegate({"code": frame + end} for end in ("frame", "{'a': frame}"))
    assert "0  &lt;b&gt;high" in whole._repr_html_()
    assert 'value: {"a": <frame>}' in repr(inside)


def test_a_childs_first_figures_are_shown_as_images_only(session):
    html = session.delegate({"code": FIGURES})._repr_html_()
    first, *others = re.findall('src="data:image/png;base64,([^"]*)">', html)
    assert (base64.b64decode(first), len(others)) == (b"ABC", 3)
    assert "1 more figure." in html
    assert "<script>" not in html
