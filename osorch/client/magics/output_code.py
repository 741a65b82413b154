"""Extends a cell so that its value is the `-o` variables that exist when it has run.

The value is a mapping by name. If a single variable does not exist, the value is that of the cell's
last expression, wrapped only where it would look like such a mapping. If it is an input that the
cell does not visibly change, the mapping holds both, and the caller chooses. The added code uses
nothing of osorch, since exports record it.
"""

import ast
import re
from collections.abc import Callable, Container, Sequence
from contextlib import suppress

from osorch.formats.cells import PARSE_ERRORS

LAST_VALUE = "_last_value"
_PYTHON_WITH_FALLBACK = """\
if "{name}" in globals():
    get_ipython().displayhook({last})
    {last} = {{"{name}": {name}}}
elif isinstance({last}, dict) and [*{last}] == ["{name}"]:
    {last} = {{"{name}": {last}}}
{last}"""
_R_WITH_FALLBACK = """\
invisible(
  if ("{name}" %in% ls(globalenv())) list(`{name}` = `{name}`)
  else if (identical(names(.Last.value), "{name}")) list(`{name}` = .Last.value)
  else .Last.value
)"""
_R_CHANGE = (
    r"\b{name}\b.*(<-|:=|%<>%)|^\s*{name}([$[].*?)?\s*=(?!=)|->>?\s*{name}\b"
    r"|\b(assign|source|load|set[A-Za-z]*)\("
)
_R_TOKEN = re.compile(r""""(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'|`[^`]*`|#[^\n]*|.""", re.DOTALL)
_R_CONTINUATION = re.compile(r"([-+*/^~,|&<>=%$])\s*\n")
_R_STATEMENT = re.compile(r"<-|->|(?<![=!<>])=(?!=)|^\s*(library|require|source|assign)\b")


def build_python_code(
    source: str, names: Sequence[str], transform: Callable[[str], str], inputs: Container[str] = ()
) -> str:
    """`transform` converts IPython syntax to Python."""
    try:
        python = transform(source)
        statements = ast.parse(python).body
    except PARSE_ERRORS:
        return source  # The child reports the syntax error, with its location.
    # Rewritten cells are tried from most to least readable. Each must parse as `python` does.
    candidates = [source, _expand_cell_magic(source, statements), python]
    if not (statements and isinstance(statements[-1], ast.Expr)):
        epilogue = _build_python_mapping(names)
    else:
        is_ambiguous = (
            len(names) == 1 and names[0] in inputs and not _mutates_variable(names[0], statements)
        )
        epilogue = _build_python_epilogue(names, is_ambiguous)
        epilogue += ";" * _ends_in_semicolon(python, statements[-1])
        candidates = [_assign_last_expression(cell, transform) for cell in candidates]
        statements[-1] = ast.Assign([ast.Name(LAST_VALUE, ast.Store())], statements[-1].value)
    expected = [ast.dump(statement) for statement in statements + ast.parse(epilogue).body]
    for candidate in candidates:
        code = _append_epilogue(candidate, names, epilogue)
        with suppress(SyntaxError):
            if expected == [ast.dump(statement) for statement in ast.parse(transform(code)).body]:
                break
    return code


def _build_python_mapping(names: Sequence[str]) -> str:
    if len(names) == 1:
        return f'{{"{names[0]}": {names[0]}}} if "{names[0]}" in globals() else None'
    return f"{{name: globals()[name] for name in {list(names)} if name in globals()}}"


def _mutates_variable(name: str, statements: Sequence[ast.stmt]) -> bool:
    """Return whether `statements` may assign or mutate `name`, even to an equal value."""
    for statement in statements:
        for node in ast.walk(statement):
            is_target = isinstance(getattr(node, "ctx", None), ast.Store | ast.Del)
            is_call_for_effect = (
                isinstance(node, ast.Expr)
                and node is not statements[-1]
                and not re.match(r"(print|display)\(", ast.unparse(node))
            )
            if (is_target or is_call_for_effect) and re.search(rf"\b{name}\b", ast.unparse(node)):
                return True
    return False


def _build_python_epilogue(names: Sequence[str], is_ambiguous: bool) -> str:
    if is_ambiguous:
        mapping = f'{{"{names[0]}": {names[0]}, "{LAST_VALUE}": {LAST_VALUE}}}'
        return f"get_ipython().displayhook({LAST_VALUE})\n{mapping}"
    if len(names) == 1:
        return _PYTHON_WITH_FALLBACK.format(name=names[0], last=LAST_VALUE)
    return f"get_ipython().displayhook({LAST_VALUE})\n{_build_python_mapping(names)}"


def _append_epilogue(source: str, names: Sequence[str], epilogue: str) -> str:
    return f"{source.rstrip()}\n\n# Added by `-o {','.join(names)}`.\n{epilogue}"


def _ends_in_semicolon(python: str, statement: ast.stmt) -> bool:
    line = python.encode().splitlines()[(statement.end_lineno or 0) - 1]
    return line[statement.end_col_offset :].lstrip().startswith(b";")


def _assign_last_expression(source: str, transform: Callable[[str], str]) -> str:
    """Count lines from the end, since `transform` drops leading lines and joins continued ones."""
    with suppress(SyntaxError, IndexError):
        python = transform(source)
        statement = ast.parse(python).body[-1]
        lines = source.rstrip().encode().splitlines(keepends=True)
        index = statement.lineno - 1 - len(python.rstrip().encode().splitlines())
        line, column = lines[index], statement.col_offset
        lines[index] = line[:column] + f"{LAST_VALUE} = ".encode() + line[column:]
        return b"".join(lines).decode(errors="replace")
    return source


def _expand_cell_magic(source: str, statements: Sequence[ast.stmt]) -> str:
    """A cell magic would take the added code as part of its body, so it becomes a call."""
    match statements:
        case [ast.Expr(ast.Call(args=[name, line, ast.Constant(str(body))]))]:
            escaped = body.replace("\\", "\\\\").replace('"""', r"\"\"\"")
            arguments = f'{ast.unparse(name)}, {ast.unparse(line)}, """\\\n{escaped}"""'
            return f"get_ipython().run_cell_magic({arguments})"
    return source


def build_r_code(source: str, names: Sequence[str], inputs: Container[str] = ()) -> str:
    if len(names) == 1 and _ends_in_r_expression(source):
        if names[0] in inputs and not re.search(_R_CHANGE.format(name=names[0]), source, re.M):
            return source
        return _append_epilogue(source, names, _R_WITH_FALLBACK.format(name=names[0]))
    quoted = ", ".join(f'"{name}"' for name in names)
    epilogue = f"mget(intersect(c({quoted}), ls(globalenv())), globalenv())"
    if len(names) == 1:
        epilogue = f"if ({quoted} %in% ls(globalenv())) list(`{names[0]}` = `{names[0]}`)"
    return _append_epilogue(source, names, f"invisible({epilogue})")


def _ends_in_r_expression(source: str) -> bool:
    """In R an assignment has a value too, which must not be loaded under another name."""
    top_level, depth = [], 0
    for token in _R_TOKEN.findall(source):
        depth += (token in "([{") - (token in ")]}")
        if depth == 0 and token[0] != "#":
            top_level.append(token if len(token) == 1 else "_")
    statements = re.split(r"[\n;]", _R_CONTINUATION.sub(r"\1", "".join(top_level)))
    last_statement = next(filter(str.strip, reversed(statements)), None)
    return last_statement is not None and not _R_STATEMENT.search(last_statement)
