"""Evaluates, without running anything, the path expressions in a notebook's code.

The result is a heuristic that only selects files. A path that it misses is absent from the
workspace, and the notebook's own error then names it.
"""

import ast
import os
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import islice, product
from pathlib import Path

from osorch.formats.cells import CODE_MAGICS, PARSE_ERRORS, parse_cell_strictly

UNKNOWN = "\0"
"""In a path, stands for text that is known only at run time."""
_MAX_VALUES = 1000
_MAX_STRING_LENGTH = 10_000
_OS_PATH_CALLS = ("join", "dirname", "abspath", "realpath", "normpath", "expanduser")
_IDENTITY_CALLS = ("str", "fspath", "resolve", "absolute", "as_posix", *_OS_PATH_CALLS[2:])
_SYS_PATH_CALLS = ("sys.path.append", "sys.path.insert", "sys.path.extend")
_JOIN_CALLS = ("Path", "PurePath", "PosixPath", "joinpath", "join")
_LISTING_CALLS = ("listdir", "scandir", "iterdir", "walk")
_FORMAT_FIELD = re.compile(r"\{([^{}:!]*+)[^{}]*+\}")
_R_STRING = r""""[^"\n]*"|'[^'\n]*'"""
_R_CALL = re.compile(rf"\b(file\.path|here|paste0|setwd)\(((?:{_R_STRING}|[^()\"'])*)\)")

Values = set[str]


@dataclass(frozen=True)
class ImportReference:
    module: str
    directory: Path | None = None
    """The base directory of a relative import."""
    script_directory: Path | None = None
    """The directory of the importing file, which is on `sys.path` if that runs as a script."""


def _combine_values(parts: Iterable[Values], *, as_path: bool = False) -> Values:
    combinations = list(islice(product(*parts), _MAX_VALUES + 1))
    if len(combinations) > _MAX_VALUES:
        return {UNKNOWN}
    return {os.path.join("", *items) if as_path else "".join(items) for items in combinations}


def _get_parents(values: Values) -> Values:
    parents = (os.path.join(value, "..") for value in values)
    return {UNKNOWN if UNKNOWN in parent else os.path.normpath(parent) for parent in parents}


class PathAnalyzer:
    """Variables are shared by all sources, and keep every value that was assigned to them."""

    def __init__(
        self,
        working_directory: Path,
        project_root: Path,
        on_import: Callable[[ImportReference], None],
    ) -> None:
        self._project_root, self._on_import = project_root, on_import
        self._aliases: dict[str, str] = {}
        self.working_directories: Values = {str(working_directory)}
        self.paths: Values = set()
        """Strings that may be paths or globs."""
        self.listed_paths: Values = set()
        """Globs and directories whose entries the code lists."""
        self.directories: Values = set()
        """Directories that the code creates, enters or imports from, without listing them."""
        self.import_paths: Values = set()
        self.imports: list[ImportReference] = []
        self._variables: dict[str, Values] = {}
        self._loaded_names: set[str] = set()
        self._notebook_names: set[str] = set()
        self._functions: list[tuple[ast.FunctionDef | ast.AsyncFunctionDef, Path | None]] = []
        self._file: Path | None = None
        self._overrides = False

    def add_python(self, source: str, file: Path | None = None, *, overrides: bool = False) -> None:
        """With `overrides`, assignments replace earlier values, as injected parameters do."""
        self._file, self._overrides = file, overrides
        try:
            for statement in parse_cell_strictly(source).body:
                self._visit_node(statement)
        except PARSE_ERRORS:
            self.add_other_language(source)

    def add_other_language(self, source: str) -> None:
        def add_call(call: re.Match[str]) -> str:
            arguments = re.findall(rf"\s*({_R_STRING}|[^,]+)", call[2])
            parts = [{text[1:-1] if text[0] in "\"'" else UNKNOWN} for text in arguments]
            if call[1] == "here":
                self.paths |= self._join_to_root(parts)
            elif call[1] == "setwd":
                self._change_directory(_combine_values(parts, as_path=True))
            else:
                self.paths |= _combine_values(parts, as_path=call[1] == "file.path")
            return ""

        remainder = _R_CALL.sub(add_call, source)
        self.paths |= {literal[1:-1] for literal in re.findall(_R_STRING, remainder)}

    def add_command(self, command: str) -> None:
        """Add a shell command or a magic's line, where IPython expands `{name}` and `$name`."""
        words = re.findall(r"[^\s'\"=;<>|&]+", command)
        for previous, word in zip(["", *words], words, strict=False):
            tokens = re.split(r"\$?\{([^{}]*)\}|\$(\w+)", word)
            values = _combine_values(
                self._load_variable(token) if index % 3 else {token}
                for index, token in enumerate(tokens)
                if token
            )
            if previous == "cd":
                self._change_directory(values)
            elif previous == "-m":
                self.imports += [ImportReference(f"{word}.__main__")]
            else:
                self.paths |= values | ({f"{word}.py"} if previous == "run" else set())

    def analyze_functions(self) -> None:
        """Analyze function bodies, which may use variables that were assigned after them."""
        self._overrides = False
        while self._functions:
            function, self._file = self._functions.pop()
            for argument in ast.walk(function.args):
                if isinstance(argument, ast.arg):
                    self._variables.setdefault(argument.arg, set()).add(UNKNOWN)
            self._visit_children(function)
        for name in self._notebook_names - self._loaded_names:
            self.paths |= self._variables[name]

    def _load_variable(self, name: str) -> Values:
        self._loaded_names.add(name)
        values = self._variables.get(name) or self._variables.get(self._aliases.get(name, ""))
        return values or {UNKNOWN}

    def _join_to_root(self, parts: Iterable[Values]) -> Values:
        self.directories.add(root := str(self._project_root))
        return _combine_values([{root}, *parts], as_path=True)

    def _change_directory(self, values: Values) -> None:
        paths = _combine_values([self.working_directories, values], as_path=True)
        self.directories |= paths
        self.working_directories |= {
            os.path.normpath(path) for path in paths if UNKNOWN not in path
        }

    def _assign_values(self, target: ast.AST, values: Values) -> None:
        if not isinstance(target, ast.Name):
            self.paths |= values
            return
        previous = set() if self._overrides else self._variables.get(target.id, set())
        self._variables[target.id] = previous | values
        if not self._file:
            self._notebook_names.add(target.id)

    def _visit_node(self, node: ast.AST) -> None:
        match node:
            case ast.Expr(ast.Constant()):
                pass  # A docstring.
            case ast.Assign(targets, value):
                values = self._evaluate_node(value)
                for target in targets:
                    self._assign_values(target, values)
            case ast.AnnAssign(target, _, ast.expr() as value):
                self._assign_values(target, self._evaluate_node(value))
            case ast.For(target, iterable) | ast.comprehension(target, iterable):
                self._assign_values(target, self._evaluate_node(iterable))
                for statement in (*getattr(node, "body", ()), *getattr(node, "orelse", ())):
                    self._visit_node(statement)
            case ast.While(test, body):
                for _ in range(3):  # `root = root.parent` until a marker exists.
                    for inner in (test, *body):
                        self._visit_node(inner)
                above_project = set(map(str, self._project_root.parents))
                for values in self._variables.values():
                    values -= above_project
            case ast.Import(aliases):
                self._add_imports([alias.name for alias in aliases])
            case ast.ImportFrom(module, aliases, level):
                self._add_imports([f"{module or ''}.{alias.name}" for alias in aliases], level)
                for alias in aliases:
                    self._aliases[alias.asname or alias.name] = alias.name
            case ast.FunctionDef() | ast.AsyncFunctionDef():
                self._functions.append((node, self._file))
            case ast.expr():
                self.paths.update(self._evaluate_node(node))
            case _:
                self._visit_children(node)

    def _add_imports(self, modules: Iterable[str], level: int = 0) -> None:
        file, overrides = self._file, self._overrides
        parents = file.parents if file else ()
        directory = parents[level - 1] if 0 < level <= len(parents) else None
        for module in modules:
            self.imports.append(ImportReference(module, directory, file and file.parent))
            # Immediately, because the importing code goes on to use the module's variables.
            self._on_import(self.imports[-1])
            self._file, self._overrides = file, overrides

    def _visit_children(self, node: ast.AST) -> None:
        children = list(ast.iter_child_nodes(node))
        for child in sorted(children, key=lambda child: not isinstance(child, ast.comprehension)):
            self._visit_node(child)

    def _evaluate_node(self, node: ast.expr) -> Values:
        """Return the possible values of `node`. Parts that it cannot fold are added to `paths`."""
        match node:
            case ast.Constant(str() as text) if len(text) <= _MAX_STRING_LENGTH:
                return {text}
            case ast.Name("__file__") if self._file:
                return {str(self._file)}
            case ast.Name(name):
                return self._load_variable(name)
            case ast.JoinedStr(parts):
                return _combine_values(map(self._evaluate_node, parts))
            case ast.FormattedValue(value):
                return self._evaluate_node(value)
            case ast.BinOp(left, ast.Div() | ast.Add() as operator, right):
                operands = [self._evaluate_node(left), self._evaluate_node(right)]
                if isinstance(left, ast.List) or isinstance(right, ast.List):
                    return operands[0] | operands[1]
                return _combine_values(operands, as_path=isinstance(operator, ast.Div))
            case ast.BinOp(ast.Constant(str() as template), ast.Mod(), right):
                self._visit_node(right)
                return {re.sub(r"%(\(\w+\))?[-#0 +\d.]*[a-z]", UNKNOWN, template)}
            case (
                ast.List(items)
                | ast.Tuple(items)
                | ast.Set(items)
                | ast.Dict(_, items)
                | ast.BoolOp(_, items)
            ):
                return {value for item in items for value in self._evaluate_node(item)} or {UNKNOWN}
            case ast.IfExp(test, body, orelse):
                self._visit_node(test)
                return self._evaluate_node(body) | self._evaluate_node(orelse)
            case ast.Subscript(ast.Attribute(value, "parents"), ast.Constant(int() as index)):
                values = self._evaluate_node(value)
                for _ in range(min(index, 20) + 1):
                    values = _get_parents(values)
                return values
            case ast.Subscript(value, key):
                if not isinstance(key, ast.Constant):  # A column's name is not a file's.
                    self._visit_node(key)
                return self._evaluate_node(value)
            case ast.Attribute(value, "parent"):
                return _get_parents(self._evaluate_node(value))
            case ast.Attribute(value, "parents"):
                self._evaluate_node(value)
                self.directories.add(str(self._project_root))
                return {UNKNOWN}
            case ast.Attribute(_, "pardir"):
                return {".."}
            case ast.Attribute(value, name) if name in self._variables:
                self._visit_node(value)
                return self._load_variable(name) | {UNKNOWN}
            case ast.Call() if (result := self._evaluate_call(node)) is not None:
                return result
        self._visit_children(node)
        return {UNKNOWN}

    def _evaluate_call(self, call: ast.Call) -> Values | None:
        name = getattr(call.func, "attr", None) or getattr(call.func, "id", "")
        receiver = call.func.value if isinstance(call.func, ast.Attribute) else None
        receiver_name = getattr(receiver, "attr", None) or getattr(receiver, "id", "")
        is_module = receiver_name in ("os", "osp", "pathlib", "glob", "site") or (
            name in _OS_PATH_CALLS and call.args
        )
        operands = [receiver, *call.args] if receiver and not is_module else call.args

        def evaluate_path() -> Values:
            parts = [self._evaluate_node(operand) for operand in operands]
            return _combine_values(parts or [{"."}], as_path=True)

        if name == "format" and receiver:
            return self._evaluate_format(receiver, call)
        if name == "join" and isinstance(receiver, ast.Constant):
            return None
        if name in _JOIN_CALLS or (name in _IDENTITY_CALLS and len(operands) == 1):
            return evaluate_path()
        if name in ("cwd", "getcwd"):
            return set(self.working_directories)
        if name == "home" and not call.args:
            return {"~"}
        if name == "dirname":
            return _get_parents(evaluate_path())
        if name == "here":
            return self._join_to_root(map(self._evaluate_node, call.args))
        if name in ("glob", "iglob", "rglob", *_LISTING_CALLS):
            if name in _LISTING_CALLS:
                operands = operands[:1]
            roots = [keyword.value for keyword in call.keywords if keyword.arg == "root_dir"]
            parts = [self._evaluate_node(operand) for operand in roots + operands]
            parts[-1:-1] = [{"**"}] if name == "rglob" else []
            parts += [{"*"}] if name in _LISTING_CALLS else []
            self.listed_paths |= _combine_values(parts, as_path=True)
        elif name in ("import_module", "__import__") and call.args:
            self._add_imports(self._evaluate_node(call.args[0]) - {UNKNOWN})
        elif name == "chdir":
            self._change_directory(evaluate_path())
        elif name in ("mkdir", "makedirs", "is_dir", "isdir", "print"):
            for operand in operands:
                self.directories.update(self._evaluate_node(operand))
        elif call.args and (name == "addsitedir" or ast.unparse(call.func) in _SYS_PATH_CALLS):
            self.import_paths |= self._evaluate_node(call.args[-1])
        elif name in ("run_line_magic", "run_cell_magic", "system", "getoutput"):
            self._add_magic(name, call)
        else:
            return None
        return {UNKNOWN}

    def _evaluate_format(self, template: ast.expr, call: ast.Call) -> Values:
        arguments = {str(index): self._evaluate_node(node) for index, node in enumerate(call.args)}
        arguments |= {
            str(keyword.arg): self._evaluate_node(keyword.value) for keyword in call.keywords
        }
        values: Values = set()
        for text in self._evaluate_node(template):
            values |= _combine_values(
                arguments.get(token or str(index // 2), {UNKNOWN}) if index % 2 else {token}
                for index, token in enumerate(_FORMAT_FIELD.split(text))
            )
        return values

    def _add_magic(self, name: str, call: ast.Call) -> None:
        texts = [min(self._evaluate_node(argument), default="") for argument in call.args]
        if name.endswith("_magic") and texts and texts[0] in CODE_MAGICS:
            self.add_python(texts[-1], self._file)
        else:
            self.add_command(" ".join(texts))
