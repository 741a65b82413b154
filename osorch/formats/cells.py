"""Parses cells, and lists the names that they assign or import. Nothing is executed."""

import ast
import re
import warnings
from collections.abc import Iterator
from contextlib import suppress

lazy from IPython.core.inputtransformer2 import TransformerManager

PARSE_ERRORS = (SyntaxError, ValueError, RecursionError, MemoryError)
CODE_MAGICS = ("time", "timeit", "capture", "prun")
"""The magics whose last argument is Python source."""
_MAGIC_LINE = re.compile(r"^([ \t]*)(?:[\w, ]+=\s*)?[%!?].*", re.MULTILINE)
_ASSIGNMENT = re.compile(r"^([^\W\d][\w.]*)\s*(?::[^=\n]+)?(?:=(?!=)|<-)", re.MULTILINE)
_R_ASSIGNMENT = re.compile(r"^([\w.]+)\s*<-", re.MULTILINE)
_NESTED_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.comprehension)


def parse_python(source: str) -> ast.Module | None:
    """Return the syntax tree of `source`, or None unless it is Python without IPython syntax."""
    with suppress(*PARSE_ERRORS), warnings.catch_warnings(action="ignore"):
        return ast.parse(source)
    return None


def parse_cell_strictly(source: str) -> ast.Module:
    """Parse `source`, with magics as calls on `get_ipython()`. Raise one of `PARSE_ERRORS`."""
    with warnings.catch_warnings(action="ignore"):
        with suppress(SyntaxError):  # IPython is slow to import, and most cells do not need it.
            return ast.parse(source)
        return ast.parse(TransformerManager().transform_cell(source))


def parse_cell(source: str) -> ast.Module | None:
    """Return the result of `parse_cell_strictly`, or None if `source` is invalid."""
    with suppress(*PARSE_ERRORS):
        return parse_cell_strictly(source)
    return None


def parse_without_magics(source: str) -> ast.Module | None:
    """Parse each magic line as `pass`, which preserves line numbers and never imports IPython."""
    return parse_python(source) or parse_python(_MAGIC_LINE.sub(r"\1pass", source))


def find_imports(tree: ast.AST) -> Iterator[str]:
    """Yield the absolute imports at any depth. `from a import b` yields "a" and "a.b"."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            yield from (node.module, *(f"{node.module}.{alias.name}" for alias in node.names))


def find_assigned_names(source: str) -> set[str]:
    """Return the global variables that `source` assigns, in Python, R or a similar language."""
    if not (tree := parse_python(source)):
        return set(_ASSIGNMENT.findall(source))
    names = set(_R_ASSIGNMENT.findall(source))  # R's `x <- 1` is a comparison in Python.
    pending: list[ast.AST] = [tree]
    while pending:
        node = pending.pop()
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            names.add(node.id)
        elif not isinstance(node, _NESTED_SCOPES):
            pending += ast.iter_child_nodes(node)
    return names
