import ast
import subprocess
import sys

import pytest

from osorch.formats import cells


def test_only_parse_cell_translates_magics():
    assert cells.parse_python("%time f()") is None
    assert "run_line_magic" in ast.unparse(cells.parse_cell("%time f()"))
    assert ast.unparse(cells.parse_without_magics("files = !ls\nx = 1")) == "pass\nx = 1"


@pytest.mark.parametrize("source", ["def (", "a\0", "(" * 1000, "-" * 100_000 + "1"], ids=len)
@pytest.mark.parametrize(
    "parse", [cells.parse_python, cells.parse_cell, cells.parse_without_magics]
)
def test_invalid_source_parses_to_none(parse, source):
    assert parse(source) is None


def test_parsing_emits_no_syntax_warning(recwarn):
    assert cells.parse_cell(r"'\d'") and not recwarn


def test_parsing_valid_python_does_not_import_ipython():
    script = (
        "import sys; from osorch.formats import cells; cells.parse_cell('x = 1')\n"
        "cells.parse_without_magics('%ls'); print('IPython' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False\n"


def test_find_imports_lists_nested_but_not_relative_imports():
    tree = cells.parse_cell("import a.b as c\nfrom . import d\ndef f():\n    from e import g")

    assert list(cells.find_imports(tree)) == ["a.b", "e", "e.g"]


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("a, b = 1, 2\nif a:\n    c += 1", {"a", "b", "c"}),
        ("def f():\n    local = 1\n[item for item in ()]", set()),
        ("n.draws <- 10", {"n.draws"}),
        ("%time f()\nalpha: float = 1\nbeta == 2", {"alpha"}),
    ],
)
def test_find_assigned_names(source, expected):
    assert cells.find_assigned_names(source) == expected
