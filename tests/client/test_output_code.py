"""The code that `-o` adds keeps a cell's meaning and its readability."""

import ast

import pytest
from hypothesis import given
from hypothesis import strategies as st
from IPython.core.inputtransformer2 import TransformerManager

from osorch.client.magics.output_code import build_python_code

transform = TransformerManager().transform_cell
STATEMENTS = [
    "x = 1",
    "é = 'é'; é * 2",
    "(1 +\n 2)  # x = 3",
    "1 + \\\n  3",
    "'''a\n%time\n\f'''",
    "for x in [4]:\n    x",
    "{'x': 5}",
    "6, 7;",
    "",
    "# comment",
]


@given(st.lists(st.sampled_from(STATEMENTS), max_size=4), st.sampled_from(["\n", "\r\n"]))
def test_added_code_returns_the_variable_or_the_last_expression(statements, line_end):
    source = line_end.join(statements)
    shell = type("Shell", (), {"displayhook": staticmethod(lambda value: None)})

    def evaluate_cell(code):
        namespace, module = {"get_ipython": lambda: shell}, ast.parse(transform(code))
        is_expression = module.body and isinstance(module.body[-1], ast.Expr)
        last = ast.unparse(module.body.pop()) if is_expression else "None"
        exec(ast.unparse(module), namespace)
        return eval(last, namespace), namespace

    expected, namespace = evaluate_cell(source)
    if "x" in namespace or expected == {"x": 5}:
        expected = {"x": namespace.get("x", expected)}
    assert evaluate_cell(build_python_code(source, ["x"], transform))[0] == expected


@pytest.mark.parametrize(
    ("source", "expected_start"),
    [
        ("\n%time x = 1\nx + 1  # why\n", "\n%time x = 1\n_last_value = x + 1  # why\n\n#"),
        ("!ls\n%time f()", "!ls\n_last_value = %time f()\n\n#"),
        (
            "%%time\nx = 1\nx\n",
            '_last_value = get_ipython().run_cell_magic(\'time\', \'\', """\\\nx = 1\nx\n""")\n',
        ),
        ("x = (", "x = ("),
    ],
)
def test_source_stays_readable(source, expected_start):
    assert build_python_code(source, ["x"], transform).startswith(expected_start)
