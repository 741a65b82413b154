"""The manual is current, and its links resolve."""

import re
from collections import Counter
from itertools import pairwise
from urllib.parse import unquote, urlsplit

import pytest

from tests.docs.pages import NOTEBOOKS, PAGES, get_filename, parse_markdown
from tests.docs.reference import regenerate_tables


def find_anchors(path):
    """Yield the anchors that GitHub gives a page's headings."""
    tokens, counts = parse_markdown(path), Counter()
    for opening, heading in pairwise(tokens):
        if opening.type == "heading_open":
            text = "".join(part.content for part in heading.children)
            anchor = re.sub(r"[^\w\- ]", "", text.lower()).replace(" ", "-")
            yield f"{anchor}-{counts[anchor]}" if counts[anchor] else anchor
            counts[anchor] += 1


def find_links(path):
    for token in parse_markdown(path):
        for part in token.children or ():
            if link := part.attrs.get("href") or part.attrs.get("src"):
                yield link


def find_broken_links(path):
    for link in find_links(path):
        parts = urlsplit(link)
        target = path.parent / unquote(parts.path) if parts.path else path
        if not parts.scheme and (
            not target.exists() or (parts.fragment and parts.fragment not in find_anchors(target))
        ):
            yield link


@pytest.mark.parametrize("path", PAGES + NOTEBOOKS, ids=get_filename)
def test_relative_links_and_anchors_resolve(path):
    assert list(find_broken_links(path)) == []


def test_missing_page_image_or_anchor_is_detected(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# The child's `seed`\n\n[a](#the-childs-seed) [b](page.md#seed) ![c](c.png)\n\n"
        "| x |\n| --- |\n| [d](gone.md) |\n"
    )
    assert list(find_broken_links(page)) == ["page.md#seed", "c.png", "gone.md"]


def test_readme_links_to_every_page():
    readme, *manual = PAGES
    linked = {readme.parent / urlsplit(link).path for link in find_links(readme)}
    assert [page.name for page in manual if page not in linked] == []


def test_generated_tables_are_current():
    for page in PAGES:
        text = page.read_text(encoding="utf-8")
        assert text == regenerate_tables(text), "Run `python -m tests.docs.reference`."
