"""Infers from source code which files it may read or write."""

import ast
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, Literal

from osorch.formats.cells import parse_python

_WRITING_FUNCTIONS = re.compile(r"write\w*|to_\w+|save\w*|dump\w*")
# These take a filename, and do not access the file's content.
_NAMING_FUNCTIONS = re.compile(
    r"add|delegate|export|print|append|extend|update|get|dict|exists|is_\w+|unlink|remove|mkdir|"
    r"makedirs|touch|len|run_cell_magic|run_line_magic|cli|run|check_\w+|rmtree|chdir"
)
_FORWARDING_FUNCTIONS = {"Path", "join", "joinpath", "str", "resolve", "expanduser", "fspath"}
_FORWARDING_FUNCTIONS |= {"abspath", "list", "tuple", "sorted", "enumerate", "zip"}

VariableScope = tuple[str, Mapping[str, Any]]
"""A running function's name and variables. The name is empty for globals."""
_Access = Literal["read", "write", "name"] | None
"""What code does with a filename. None if it only derives another filename from it."""


class FileMentions:
    def __init__(self) -> None:
        self.written_names: set[str] = set()
        self._read_names: set[str] = set()
        self._read_variables: set[str] = set()
        self._read_variables_by_function: dict[str, set[str]] = defaultdict(set)
        self._names_by_variable: dict[str, set[str]] = defaultdict(set)
        self._derived_variables: dict[str, set[str]] = defaultdict(set)
        self._functions: dict[str, dict[str | int | None, _Access]] = {}
        """Each defined function's access to its parameters, by name and by index."""

    def scan_source(self, source: str) -> None:
        if tree := parse_python(source):
            with suppress(RecursionError):
                self._visit_node(tree, None, ())

    def _visit_node(self, node: ast.AST, access: _Access, targets: Sequence[str]) -> None:
        if isinstance(node, ast.Constant) and isinstance(node.value, str):
            self._visit_literal(node.value, access, targets)
        elif isinstance(node, ast.Name) and access == "read":
            self._read_variables.add(node.id)
        elif isinstance(node, ast.Name):
            self._derived_variables[node.id].update(targets)
        elif isinstance(node, ast.Call):
            self._visit_call(node, access, targets)
        elif isinstance(node, ast.Return | ast.Yield | ast.YieldFrom) and node.value:
            self._visit_node(node.value, None, ["return"])
        elif isinstance(node, ast.Assign | ast.For | ast.comprehension):
            patterns = node.targets if isinstance(node, ast.Assign) else [node.target]
            value = node.value if isinstance(node, ast.Assign) else node.iter
            parts = (*ast.walk(pattern) for pattern in patterns)
            variables = [part.id for part in parts if isinstance(part, ast.Name)]
            for child in ast.iter_child_nodes(node):
                self._visit_node(child, None, variables if child is value else ())
        else:
            if isinstance(node, ast.FunctionDef):
                self._visit_function(node)
            for child in ast.iter_child_nodes(node):
                self._visit_node(child, access, targets)

    def _visit_call(self, call: ast.Call, access: _Access, targets: Sequence[str]) -> None:
        has_starred = any(isinstance(argument, ast.Starred) for argument in call.args)
        parameters = {} if has_starred else self._functions.get(getattr(call.func, "id", ""), {})
        keywords = ((keyword.arg, keyword) for keyword in call.keywords)
        default_access = _classify_call(call)
        for key, child in [(None, call.func), *enumerate(call.args), *keywords]:
            child_access = parameters.get(key, default_access) or access
            self._visit_node(child, child_access, targets if child_access is None else ())

    def _visit_function(self, function: ast.FunctionDef) -> None:
        """Passing a filename to a function that only writes or adds the file is not a read."""
        body = FileMentions()
        body._functions = dict(self._functions)
        for statement in function.body:
            body._visit_node(statement, None, ())
        self._read_variables_by_function[function.name].update(body._read_variables)
        positional = [*function.args.posonlyargs, *function.args.args]
        accesses: dict[str | int | None, _Access] = {
            parameter.arg: body._classify_variable(parameter.arg)
            for parameter in (*positional, *function.args.kwonlyargs)
        }
        accesses.update(enumerate([accesses[parameter.arg] for parameter in positional]))
        self._functions[function.name] = {} if function.decorator_list else accesses

    def _classify_variable(self, variable: str) -> _Access:
        reachable = [variable]
        for name in reachable:
            reachable += self._derived_variables[name].difference(reachable)
        if self._read_variables.intersection(reachable):
            return "read"
        return None if "return" in reachable else "name"

    def _visit_literal(self, text: str, access: _Access, targets: Sequence[str]) -> None:
        # A SQL query names its files in single quotes.
        names = {text, *re.findall(r"'([^'\n]{1,255})'", text if access == "read" else "")}
        names = {name for name in names if 0 < len(name) < 1024 and not {"\0", "\n"} & {*name}}
        if access == "read":
            self._read_names |= names
        elif access == "write":
            self.written_names |= names
        for target in targets:
            self._names_by_variable[target].update(names)

    def find_read_files(self, scopes: Sequence[VariableScope]) -> Iterator[str]:
        """Yield existing files. A variable contributes its assigned literals and current value."""
        names = {*self._names_by_variable[variable] for variable in self._read_variables}
        names |= self._read_names
        for function, variables in scopes:
            for variable in self._read_variables_by_function.get(function, self._read_variables):
                value: Any = variables.get(variable)
                for item in value[:1000] if type(value) in (list, tuple) else [value]:
                    if isinstance(item, os.PathLike) or (type(item) is str and len(item) < 1024):
                        names.add(str(item))
        return filter(os.path.isfile, map(os.path.expanduser, sorted(names)))


def _classify_call(call: ast.Call) -> _Access:
    name = str(getattr(call.func, "attr", None) or getattr(call.func, "id", ""))
    if name in _FORWARDING_FUNCTIONS:
        return None
    arguments = [*call.args, *(keyword.value for keyword in call.keywords)]
    modes = [str(argument.value) for argument in arguments if isinstance(argument, ast.Constant)]
    opens_to_write = name == "open" and any(re.fullmatch("[wax][bt]?", mode) for mode in modes)
    if opens_to_write or _WRITING_FUNCTIONS.fullmatch(name):
        return "write"
    return "name" if _NAMING_FUNCTIONS.fullmatch(name) else "read"
