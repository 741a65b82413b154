"""Static data-flow analysis of the numeric literals in a session's code.

It over-approximates which literals a value contains. Callers check that against the actual value.
"""

import ast
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from osorch.formats.cells import parse_python
from osorch.rules.prose_numbers import find_json_numbers


def _split_names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_PASS_THROUGH_CALLS = _split_names(
    """float int str repr bool abs round format list tuple set dict sorted reversed zip enumerate
    iter next copy deepcopy Decimal Fraction array asarray float32 float64 int32 int64 item tolist
    astype squeeze tensor Series DataFrame from_dict to_dict to_list to_numpy to_string to_markdown
    to_frame set_index reset_index rename get pop keys values items join strip split splitlines
    replace decode encode dumps loads load safe_load loadtxt literal_eval eval open Path read
    readline readlines read_text read_csv read_json read_table StringIO SimpleNamespace Markdown
    HTML Latex c numeric double integer character frame tibble unlist signif paste paste0 sprintf
    toJSON fromJSON readLines csv invisible identity"""
)
"""Calls that return their arguments' data. An R name, such as as.numeric, matches by its suffix."""
_DISPLAY_CALLS = _split_names("print pprint display cat message write info warning writeLines")
_WRITE_CALLS = _split_names(
    "dump write write_text writelines to_csv to_json savetxt save write_json"
)
_MUTATING_CALLS = _split_names("append extend insert update setdefault add")
_CODE_SUFFIXES = (".py", ".r")
_R_ASSIGNMENT = re.compile(r"(^|;)([ \t]*[^\W\d][\w.$\[\]\"']{0,200}[ \t]*)<<?-", re.MULTILINE)
_MAX_SOURCE_CHARACTERS = 1_000_000
_MAX_NUMBERS = 10_000


@dataclass(frozen=True)
class Literals:
    """The literals that a value may contain."""

    numbers: frozenset[float] = frozenset()
    is_constant: bool = False
    """No part of the value was computed."""
    has_unknown: bool = False
    """The value contains literal text whose numbers are unknown."""
    texts: frozenset[str] = frozenset()
    """Its short strings, which may be filenames."""


COMPUTED = Literals()


def _merge_literals(parts: Iterable[Literals]) -> Literals:
    operands = list(parts)
    numbers = frozenset().union(*(part.numbers for part in operands))
    texts = frozenset().union(*(part.texts for part in operands))
    has_too_many = len(numbers) > _MAX_NUMBERS
    return Literals(
        frozenset() if has_too_many else numbers,
        all(part.is_constant for part in operands),
        has_too_many or any(part.has_unknown for part in operands),
        texts if len(texts) < 20 else frozenset(),
    )


def _mark_computed(*parts: Literals) -> Literals:
    return _merge_literals([*parts, COMPUTED])


def _scan_text(text: str | None) -> Literals:
    return Literals(frozenset(find_json_numbers(text)), is_constant=True, has_unknown=text is None)


class LiteralFlow:
    """Tracks the literals in the variables and files of one kernel."""

    def __init__(self) -> None:
        self.variables: dict[str, Literals] = {}
        self.files: dict[str, Literals] = {}
        self.settings: set[float] = set()
        """Literals that configured a computation, such as a number of draws."""
        self._outputs: list[Literals] = []
        self._returns: list[Literals] = []
        self._may_skip = False

    def analyze_file(self, filename: str, text: str | None, variable: str | None = None) -> None:
        if filename.lower().endswith(_CODE_SUFFIXES):
            self.analyze_cell(text or "", is_certain=False)
            return
        self.files[filename] = _scan_text(text)
        if variable:
            self.variables[variable] = self.files[filename]

    def analyze_cell(self, source: str, *, is_certain: bool = True) -> tuple[Literals, Literals]:
        """Return the literals in a cell's value, and those in all its outputs.

        Unless `is_certain`, the cell may have stopped at any statement.
        """
        self._outputs, self._may_skip, value = [], not is_certain, COMPUTED
        if magic := re.match(r"\s*%%(?:write)?file +(?:-a +)?(\S+)\n", source):
            self.analyze_file(magic[1], source[magic.end() :])
            return COMPUTED, COMPUTED
        # Unanalyzed code may have assigned any variable, at an unknown point in the cell.
        if re.search(r"%run |\b(?:exec|source)\(", source):
            self.variables = {name: _mark_computed(old) for name, old in self.variables.items()}
            self._may_skip = True
        try:
            for statement in self._parse_statements(source[:_MAX_SOURCE_CHARACTERS]):
                value = self._visit_statement(statement)
        except RecursionError:
            value = Literals(_scan_text(source).numbers)
        return value, _mark_computed(value, *self._outputs)

    def _parse_statements(self, source: str) -> Iterator[ast.stmt]:
        """Parse simple R as Python by rewriting its operators. Skip the lines that do not parse."""
        if commands := re.findall(r"(?m)^[ \t]*!?(?:echo|printf|cat|head) (.*)", source):
            text = "\n".join(commands)
            self._outputs.append(_scan_text(text))
            self._outputs += [self.files.get(word, COMPUTED) for word in text.split()]
        source = re.sub(r"(?m)^([ \t]*)(?:%time |[%!](?=[%\w]).*)", r"\1", source)
        if _R_ASSIGNMENT.search(source) or not parse_python(source):
            source = re.sub(r"(?<=\w)(?:\$|::)(?=\w)", ".", _R_ASSIGNMENT.sub(r"\1\2=", source))
            source = re.sub(r"\bas\.|(?<=\d)L\b", "", source)
            source = re.sub(r"\b(TRUE|FALSE)\b", lambda match: match[0].title(), source)
        if module := parse_python(source):
            yield from module.body
            return
        lines, index = [line.strip() for line in source.splitlines()], 0
        while index < len(lines):
            for end in range(index + 1, min(index + 12, len(lines)) + 1):
                if module := parse_python("\n".join(lines[index:end])):
                    yield from module.body
                    index = end
                    break
            else:
                for name in re.findall(r"(\w+)\s*(?:=(?!=)|<-)", lines[index][:1000]):
                    self._assign_target(ast.Name(name), COMPUTED, is_certain=False)
                index += 1

    def _visit_statement(self, statement: ast.AST) -> Literals:
        match statement:
            case ast.Expr(value):
                return self._trace_value(value)
            case ast.Assign([ast.Tuple(targets)], ast.Tuple(values)) if len(targets) == len(values):
                operands = [self._trace_value(value) for value in values]
                for target, assigned in zip(targets, operands, strict=True):
                    self._assign_target(target, assigned)
            case ast.Assign(targets, value):
                assigned = self._trace_value(value)
                for target in targets:
                    self._assign_target(target, assigned)
            case ast.AnnAssign(target, value=ast.expr() as value):
                self._assign_target(target, self._trace_value(value))
            case ast.AugAssign(target, op, value):
                self._assign_target(target, self._trace_value(ast.BinOp(target, op, value)))
            case ast.Return(ast.expr() as value):
                self._returns.append(self._trace_value(value))
            case ast.FunctionDef(name, body=body) | ast.ClassDef(name, body=body):
                self._visit_definition(name, body, statement)
            case ast.With(items, body):
                for item in items:
                    self._assign_target(item.optional_vars, self._trace_value(item.context_expr))
                for inner in body:
                    self._visit_statement(inner)
            case _:
                self._visit_branches(statement)
        return COMPUTED

    def _visit_branches(self, statement: ast.AST) -> None:
        may_skip, self._may_skip = self._may_skip, True
        if isinstance(statement, ast.For):
            element = _mark_computed(self._trace_value(statement.iter))
            self._assign_target(statement.target, element, is_certain=True)
        for child in ast.iter_child_nodes(statement):
            visit = self._trace_value if isinstance(child, ast.expr) else self._visit_statement
            visit(child)
        self._may_skip = may_skip

    def _visit_definition(self, name: str, body: list[ast.stmt], definition: ast.AST) -> None:
        """Model a function by its return values, and a class by its arguments."""
        outer, outer_returns = self.variables, self._returns
        self.variables, self._returns = dict(outer), []
        for node in ast.walk(definition):
            if isinstance(node, ast.arg):
                self.variables.pop(node.arg, None)
        for inner in body:
            self._visit_statement(inner)
        for key, literals in outer.items():  # It may mutate outer variables.
            if self.variables.get(key) is not literals:
                outer[key] = _mark_computed(literals)
        has_one_return = len(self._returns) == 1
        outer[f"{name}()"] = self._returns[0] if has_one_return else _mark_computed(*self._returns)
        self.variables, self._returns = outer, outer_returns

    def _assign_target(
        self, target: ast.AST | None, value: Literals, is_certain: bool | None = None
    ) -> None:
        match target:
            case ast.Name(name):
                if self._may_skip if is_certain is None else not is_certain:
                    value = _mark_computed(value, self.variables.get(name, COMPUTED))
                self.variables[name] = value
            case ast.Subscript(base) | ast.Attribute(base):
                merged = _merge_literals([self._trace_value(base), value])
                self._assign_target(base, merged, is_certain)
            case ast.Tuple(parts) | ast.List(parts):
                for part in parts:
                    self._assign_target(part, value, is_certain)

    def _trace_value(self, node: ast.AST) -> Literals:
        match node:
            case ast.Constant(str(text)):
                names = frozenset([text.removeprefix("./")] if len(text) < 300 else [])
                return replace(_scan_text(text), texts=names)
            case ast.Constant(value):
                return Literals(frozenset(find_json_numbers(value)), is_constant=True)
            case ast.Name(name):
                return self.variables.get(name, COMPUTED)
            case ast.Attribute(ast.Name(module), name) if module not in self.variables:
                return Literals(self.variables.get(name, COMPUTED).numbers)  # An authored module.
            case ast.Subscript(base, ast.Constant() | ast.UnaryOp()):
                return self._trace_value(base)
            case ast.Subscript(base, key):
                literals = self._trace_value(base)
                return literals if self._trace_value(key).is_constant else _mark_computed(literals)
            case ast.Attribute(base, name):
                return COMPUTED if name in ("shape", "size") else self._trace_value(base)
            case ast.FormattedValue(inner) | ast.Starred(inner) | ast.UnaryOp(operand=inner):
                return self._trace_value(inner)
            case ast.keyword(value=inner) | ast.Lambda(body=inner):
                return self._trace_value(inner)
            case ast.NamedExpr(target, inner):
                self._assign_target(target, assigned := self._trace_value(inner))
                return assigned
            case ast.Dict(keys, values):
                traced_keys = map(self._trace_value, filter(None, keys))
                key_literals = (replace(key, numbers=frozenset()) for key in traced_keys)
                return _merge_literals([*key_literals, *map(self._trace_value, values)])
            case ast.List(parts) | ast.Tuple(parts) | ast.Set(parts) | ast.JoinedStr(parts):
                return _merge_literals(map(self._trace_value, parts))
            case ast.BinOp(left, operator, right):
                combined = _merge_literals(map(self._trace_value, [left, right]))
                if combined.texts or isinstance(operator, ast.BitOr):
                    return combined
                # 6 * 7 is a computation. 4.1 + 0 is not, and still has 4.1 as its value.
                return _keep_fractions(combined)
            case ast.Call():
                return self._visit_call(node)
            case ast.Compare(left, _, others):
                self._record_settings(map(self._trace_value, [left, *others]), fractions=True)
                return COMPUTED
            case ast.comprehension(target, source):
                element = _mark_computed(self._trace_value(source))
                self._assign_target(target, element, is_certain=False)
                return COMPUTED
        inner_nodes = reversed([*ast.iter_child_nodes(node)])  # Generators come before elements.
        return _mark_computed(*map(self._trace_value, inner_nodes))

    def _record_settings(self, arguments: Iterable[Literals], *, fractions: bool) -> None:
        for number in (*literals.numbers for literals in arguments):
            if number.is_integer() or (fractions and abs(number) < 1):
                self.settings.add(number)

    def _visit_call(self, call: ast.Call) -> Literals:
        name = getattr(call.func, "attr", None) or getattr(call.func, "id", "")
        base = call.func.value if isinstance(call.func, ast.Attribute) else None
        is_module = isinstance(base, ast.Name) and base.id not in self.variables
        positional = [self._trace_value(argument) for argument in call.args]
        keywords = [self._trace_value(argument) for argument in call.keywords]
        if name in ("round", "signif", "get", "pop"):  # Digits and keys do not reach the value.
            positional = positional[:1] if is_module or not base else positional[1:]
            keywords = []
        receiver = [] if base is None or is_module else [self._trace_value(base)]
        arguments = _merge_literals([*receiver, *positional, *keywords])
        definition = self.variables.get(f"{name}()") or (None if base else self.variables.get(name))
        if name in _DISPLAY_CALLS:
            self._outputs.append(arguments)
        if name in _WRITE_CALLS:
            self._record_write(arguments)
        elif name in _MUTATING_CALLS and base:
            self._assign_target(base, arguments)
        elif definition:
            self._record_settings([arguments], fractions=True)
            if arguments.is_constant and not arguments.numbers:
                return definition
            return _mark_computed(definition, _keep_fractions(arguments))
        elif name in _PASS_THROUGH_CALLS:
            return self._pass_through(name, arguments, bool(receiver or positional or keywords))
        elif name not in _DISPLAY_CALLS:
            self._record_settings(positional, fractions=False)
            self._record_settings(keywords, fractions=True)
            for argument in call.args:  # The call may have mutated it.
                if isinstance(argument, ast.Name) and (old := self.variables.get(argument.id)):
                    self.variables[argument.id] = old if old.numbers else _mark_computed(old)
            if len(positional) == 1:
                return _keep_fractions(_mark_computed(*positional))
        return COMPUTED

    def _pass_through(self, name: str, arguments: Literals, has_arguments: bool) -> Literals:
        reads = name in ("open", "Path", "load", "loadtxt", "fromJSON", "csv") or "read" in name
        is_inline_data = arguments.has_unknown or (name == "fromJSON" and arguments.numbers)
        if reads and arguments.texts and not is_inline_data:
            contents = [self.files[text] for text in arguments.texts if text in self.files]
            return replace(_merge_literals(contents or [COMPUTED]), texts=arguments.texts)
        return arguments if has_arguments or name in ("list", "dict", "set") else COMPUTED

    def _record_write(self, arguments: Literals) -> None:
        content = Literals(arguments.numbers, has_unknown=arguments.has_unknown)
        for filename in arguments.texts:
            if re.search(r"\.[A-Za-z]\w*$", filename):
                self.files[filename] = content


def _keep_fractions(arguments: Literals) -> Literals:
    """Return what an unknown function may pass through. Equal integers would be coincidence."""
    return Literals(frozenset(number for number in arguments.numbers if not number.is_integer()))
