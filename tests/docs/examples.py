"""Turns a page of the manual into a notebook of its examples.

Blocks of `python` run in one kernel after `stage.py`, and `sh` blocks in its directory. Settings
are loaded as the host loads them, and other `json` and `yaml` is parsed. Comments, which readers do
not see, say the rest:

    <!-- run                  hidden Python: set-up for what follows, or a check of what came before
    child = ...
    -->
    <!-- not run: WHY -->     the next block is a fragment, so only its syntax is checked
    <!-- file: NAME -->       the next block is saved under this name
    <!-- fails -->            in the next block a child or a command fails, as the page means it to
"""

import re

from nbformat.v4 import new_code_cell, new_notebook

from tests.docs.pages import ROOT, parse_markdown

MARK = re.compile(r"<!--\s*(run|not run|file|fails)\b:?\s*(.*?)\s*-->", re.DOTALL)
STAGE = f"""import sys
sys.path.append({str(ROOT)!r})
from tests.docs.stage import examples, osorch, session
sys.path.pop()
"""
LANGUAGES = {"python", "sh", "json", "yaml"}
PROSE = {"text", "mermaid"}


def build_source(language, text, marks):
    if "file" in marks:
        return f"examples.save({marks['file']!r}, {text!r})"
    if re.search(r'^c\.Osorch\.|^\{\s*"Osorch"', text, re.MULTILINE):
        return f"examples.load_as_settings({language!r}, {text!r})"
    if "not run" in marks or language in ("json", "yaml"):
        return f"examples.check_syntax({language!r}, {text!r})"
    if language == "sh":
        return f"examples.run_shell({text!r}, fails={'fails' in marks})"
    return text


def build_cells(page):
    marks = {}
    for token in parse_markdown(page):
        location = f"{page.name}:{token.map and token.map[0] + 1}"
        if token.type == "html_block" and (mark := MARK.fullmatch(token.content.strip())):
            if mark[1] == "run":
                yield new_code_cell(mark[2], metadata={"location": location})
            else:
                marks[mark[1]] = mark[2]
        elif token.type == "fence":
            assert token.info in LANGUAGES | PROSE or "not run" in marks, (
                f"{location}: name one of {sorted(LANGUAGES | PROSE)}, or mark the block `not run`."
            )
            if token.info in LANGUAGES:
                source = build_source(token.info, token.content, marks)
                yield new_code_cell(
                    source, metadata={"location": location, "fails": "fails" in marks}
                )
            marks = {}
        else:
            assert not marks, f"{location}: a mark must stand right before its block."


def build_notebook(page):
    stage = new_code_cell(STAGE)
    return new_notebook(cells=[stage, *build_cells(page)])
