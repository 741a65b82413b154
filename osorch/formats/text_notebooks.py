"""Converts scripts and Markdown notebooks to nbformat data, in this process, through jupytext.

It calls no external program, and loads no jupytext configuration file.
"""

import ast
import os
import re
from importlib.util import decode_source
from typing import Any

lazy import jupytext
lazy from jupytext import formats

from osorch.formats.cells import parse_python
from osorch.formats.notebook_writer import Notebook, build_code_cell

_MARKDOWN_SUFFIXES = (".md", ".markdown", ".myst", ".mystnb", ".mnb")
SUFFIXES = (".py", *_MARKDOWN_SUFFIXES)
# jupytext runs an external program for these formats.
_EXTERNAL_FORMAT_HINTS = {
    "marimo": "Convert it with `marimo export ipynb`",
    "pandoc": "Convert it with `jupytext --to ipynb`",
    "quarto": "Rename it to .qmd",
}
_LIGHT_CELL_MARKER = re.compile(r"^# ?(\+|region|\{\{\{) .*\btags ?=", re.MULTILINE)

SCRIPT_KEY = "osorch_script"
"""The notebook metadata key that holds the script's filename."""
SETUP_TAG = "osorch-script-setup"
_IPYTHON_GLOBALS = ("exit", "quit", "open", "In", "Out")

_SETUP_SOURCE = """\
def _set_up_script(filename):
    import os, sys

    globals()["__file__"] = os.path.abspath(filename)
    sys.path.insert(0, os.getcwd())
    sys.argv = [filename]
    # IPython would strip `>>> ` from lines, also inside the script's strings.
    transforms = get_ipython().input_transformers_cleanup
    transforms[:] = [step for step in transforms if type(step).__name__ != "PromptStripper"]
{}

_set_up_script({!r})
del _set_up_script"""
_OPTIONS_SOURCE = """\
    for name, (flag, kind) in {!r}.items():
        value = globals().get(name)
        values = value if isinstance(value, list) else [value]
        if value is None:
            continue
        if kind in ("store_true", "store_false"):
            if value not in (True, False):
                raise ValueError(f"The parameter {{name}} must be True or False, not {{value!r}}.")
            sys.argv += [flag] if value == (kind == "store_true") else []
        elif kind == "BooleanOptionalAction":
            sys.argv.append(flag if value else f"--no-{{flag[2:]}}")
        elif kind == "count":
            sys.argv += [flag] * value
        elif kind == "positional":
            sys.argv += map(str, values)
        elif kind == "nargs":
            sys.argv += [flag, *map(str, values)]
        else:
            sys.argv += [f"{{flag}}={{item}}" for item in (values if kind == "append" else [value])]
"""


def get_suffix(filename: str) -> str:
    return os.path.splitext(filename)[1].lower()


def convert_text(content: bytes, filename: str) -> Notebook:
    suffix = get_suffix(filename)
    if suffix != ".py":
        return _convert_markdown(content.decode("utf-8-sig"), suffix)
    text = decode_source(content)
    declared_format = formats.read_format_from_metadata(text, suffix)
    format_name = declared_format or formats.guess_format(text, suffix)[0]
    has_cells = (
        declared_format
        or format_name not in ("light", "sphinx")
        or formats.read_metadata(text, suffix)
        or _LIGHT_CELL_MARKER.search(text)
    )
    if not has_cells:
        return _add_script_context({"cells": [build_code_cell(text)], "metadata": {}}, filename)
    if format_name == "sphinx" and not declared_format:  # Guessed from rows of `#` alone.
        format_name = "light"
    # Without jupytext's header, it is a script for an editor, and `# rm *.tmp` is only a comment.
    options = {} if formats.read_metadata(text, suffix) else {"comment_magics": False}
    notebook = _parse_text(text, suffix, format_name, **options)
    notebook["cells"] = _merge_indented_cells(notebook["cells"])
    return _add_script_context(notebook, filename)


def _parse_text(text: str, suffix: str, format_name: str, **options: bool) -> Notebook:
    if hint := _EXTERNAL_FORMAT_HINTS.get(format_name):
        raise ValueError(f"the {format_name} format is not supported. {hint}")
    # With no format name, jupytext also detects the cell markers of the light format.
    explicit_format = {} if format_name == "light" else {"format_name": format_name}
    if formats.guess_format(text, suffix)[0] != format_name:
        explicit_format = {"format_name": format_name}
    return dict(jupytext.reads(text, {"extension": suffix, **explicit_format, **options}))


def _convert_markdown(text: str, suffix: str) -> Notebook:
    text = text.replace("\r\n", "\n")
    format_name = formats.read_format_from_metadata(text, suffix)
    if not format_name:
        # jupytext's own guess takes any `:::` line, such as a MyST admonition, for pandoc.
        is_myst = suffix not in (".md", ".markdown") or re.search(r"`{3,} ?\{code-cell\}", text)
        format_name = "myst" if is_myst else "markdown"
    if format_name == "myst":
        suffix = ".md"
    notebook = _parse_text(text, suffix, format_name)
    code_cells = [cell for cell in notebook["cells"] if cell["cell_type"] == "code"]
    if not code_cells:
        raise ValueError(
            "it has no code cells. Put the code in ```python blocks, "
            "or pass the text as an agent's `task`"
        )
    if any("load" in cell["metadata"] for cell in code_cells):
        raise ValueError("a cell has the `load` option. Replace it with `%run -i FILE`")
    metadata = notebook["metadata"]
    if language := metadata.get("jupytext", {}).get("main_language"):
        metadata.setdefault("language_info", {"name": language})
    return notebook


def _merge_indented_cells(cells: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Editors allow `# %%` inside a function or an `if` block, which must stay one statement."""
    merged: list[dict[str, Any]] = []
    last_code_cell: dict[str, Any] | None = None
    for cell in cells:
        if cell["cell_type"] == "code":
            first_statement = re.search(r"^([ \t]*)[^\s#]", cell["source"], re.MULTILINE)
            if last_code_cell and first_statement and first_statement[1]:
                last_code_cell["source"] += "\n\n" + cell["source"]
                continue
            last_code_cell = cell
        merged.append(cell)
    return merged


def _add_script_context(notebook: Notebook, filename: str) -> Notebook:
    """Prepend a cell that sets `__file__`, `sys.argv` and `sys.path[0]` as `python SCRIPT` does.

    It is an ordinary cell, so reruns and exported notebooks need no special case.
    """
    filename = os.path.basename(filename)
    metadata = {**notebook["metadata"], SCRIPT_KEY: filename}
    cells = list(notebook["cells"])
    code_cells = [cell for cell in cells if cell["cell_type"] == "code"]
    # A `parameters` cell receives the parameters itself, and may already use `__file__`.
    tags = {*cell["metadata"].get("tags", ()) for cell in code_cells}
    options = {} if "parameters" in tags else find_options([cell["source"] for cell in code_cells])
    source = _SETUP_SOURCE.format(_OPTIONS_SOURCE.format(options) if options else "", filename)
    return notebook | {
        "cells": [build_code_cell(source, tags=[SETUP_TAG]), *cells],
        "metadata": metadata,
    }


def find_options(sources: list[str]) -> dict[str, tuple[str, str]]:
    """Return the flag and kind of each argparse argument by its `dest`, positionals first."""
    calls: list[ast.Call] = []
    for source in sources:
        # The kernel reports a syntax error, unless it is IPython syntax.
        nodes = ast.walk(tree) if (tree := parse_python(source)) else ()
        cell_calls = (node for node in nodes if isinstance(node, ast.Call))
        calls += sorted(cell_calls, key=lambda call: call.lineno)
    options = {}
    for call in calls:
        flags = [str(arg.value) for arg in call.args if isinstance(arg, ast.Constant)]
        if not flags or getattr(call.func, "attr", "") != "add_argument":
            continue
        keywords: dict[str | None, Any] = {
            keyword.arg: getattr(keyword.value, "attr", getattr(keyword.value, "value", None))
            for keyword in call.keywords
        }
        flag = next((flag for flag in flags if flag.startswith("--")), flags[0])
        name = str(keywords.get("dest") or flag.lstrip("-").replace("-", "_"))
        kind = "nargs" if "nargs" in keywords else str(keywords.get("action") or "store")
        if name not in _IPYTHON_GLOBALS:
            options[name] = flag, kind if flag.startswith("-") else "positional"
    return dict(sorted(options.items(), key=lambda option: option[1][1] != "positional"))
