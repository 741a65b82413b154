"""Plans as YAML or JSON text, with the line number of every field.

Scalars follow YAML 1.2, in which `1e-3` is a number and a date is a string. A scalar that other
versions parse differently is rejected where it could change a result.
"""

import json
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import yaml

from osorch.contracts import limits
from osorch.contracts.errors import InvalidRequest, LimitExceeded

FieldPath = tuple[str | int, ...]

_MAX_CHARACTERS = 16 * limits.MIB
_MAX_VALUES = 200_000
_EMITTER_WIDTH = 80
_FREE_FORM_FIELDS = {"parameters", "output_schema"}
_PROSE_FIELDS = {"task", "goal", "task_summary", "title", "description"}
_TYPED_FIELDS = {"seed", "cpus", "gpus", "memory", "version", "contract_version", "max_workers"} | {
    *("min_success_ratio", "max_corrections", "turns", "seconds", "tokens", "cost_usd", "children"),
    *("required", "review", "review_required", "replay", "synthesis", "strict_adapter"),
}
_CONSTANTS: dict[str, Any] = {"true": True, "false": False, "null": None, "~": None, "": None}
_CONSTANTS |= {".inf": math.inf, "+.inf": math.inf, "-.inf": -math.inf, ".nan": math.nan}
_INTEGER = re.compile(r"[-+]?(0|[1-9][0-9]{0,999})")
_FLOAT = re.compile(r"[-+]?((0|[1-9][0-9]*)(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?")
_AMBIGUOUS = re.compile(
    r"yes|no|on|off|none|[-+]?(0[0-9][0-9.]*|0[xob][0-9a-f]+|[0-9]+(_[0-9]+)+(\.[0-9]*)?|inf|nan)",
    re.IGNORECASE,
)
_Loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


@dataclass
class PlanDocument:
    data: Any = None
    lines: dict[FieldPath, int] = field(default_factory=dict)

    def find_line(self, path: FieldPath) -> int | None:
        """Return the line number of the field at `path`, or of its nearest enclosing field."""
        prefixes = (path[:end] for end in range(len(path), -1, -1))
        return next((self.lines[prefix] for prefix in prefixes if prefix in self.lines), None)


def check_size(text: str) -> None:
    if len(text) > _MAX_CHARACTERS:
        raise LimitExceeded("The plan exceeds the limit of 16 MiB. Pass data in `files`.")


def is_json(text: str) -> bool:
    return text.removeprefix("\ufeff").lstrip().startswith(("{", "//", "/*"))


def parse_plan(text: str) -> PlanDocument:
    check_size(text)
    text = text.removeprefix("\ufeff")
    if not is_json(text):
        return _YamlParser(text).parse_document()
    try:
        data = json.loads(text)
    except json.JSONDecodeError as error:
        quote = _quote_line(text.split("\n"), error.lineno)
        message = f"line {error.lineno}: This is not JSON: {error.msg}.{quote}"
        raise InvalidRequest(message) from None
    except RecursionError, ValueError:
        raise LimitExceeded("The plan nests too deeply, or has too long a number.") from None
    # Except for tabs and some escapes, JSON is YAML, whose parser finds lines and duplicate keys.
    escaped = text.encode("ascii", "backslashreplace").decode().replace("\x7f", "\\x7f")
    yaml_text = re.sub(r"\\u(?=[dD][89a-fA-F])", "u", escaped.replace("\t", " "))
    return PlanDocument(data, _YamlParser(yaml_text, infer_types=False).parse_document().lines)


def _quote_line(lines: list[str], number: int) -> str:
    """Quote a line with escapes, which make a tab or a no-break space visible."""
    return "".join(f" The line is {line[:80]!r}." for line in lines[number - 1 : number] if line)


def _resolve_scalar(text: str) -> Any:
    if text.lower() in _CONSTANTS:
        return _CONSTANTS[text.lower()]
    if _INTEGER.fullmatch(text):
        return int(text)
    return float(text) if _FLOAT.fullmatch(text) else text


class _YamlParser:
    def __init__(self, text: str, *, infer_types: bool = True) -> None:
        self._infer_types, self._source_lines = infer_types, text.splitlines()
        self._events: Iterator[Any] = yaml.parse(text, _Loader)
        self._document = PlanDocument()
        self._anchors: dict[str, tuple[Any, int]] = {}
        """Values and their sizes. A scalar stays an event, as its type depends on its field."""
        self._size = 0

    def parse_document(self) -> PlanDocument:
        try:
            for event in self._events:
                if isinstance(event, yaml.NodeEvent):
                    if self._document.data is not None:
                        raise _build_error(event, "A second document starts here. Remove it.")
                    self._document.data = self._parse_value(event, ())
        except yaml.MarkedYAMLError as error:
            mark = error.problem_mark or error.context_mark
            line = mark.line + 1 if mark else 1
            raise InvalidRequest(
                f"line {line}: This is not YAML: {error.problem}. Indent with spaces, and quote "
                "text that contains ': ' or starts with a character such as * or [."
                + _quote_line(self._source_lines, line)
            ) from None
        except (yaml.YAMLError, UnicodeError) as error:
            raise InvalidRequest(f"This is not YAML: {error}. Save the plan as UTF-8.") from None
        if not isinstance(self._document.data, dict):
            raise InvalidRequest("line 1: A plan is a mapping, with `phases` or `workers`.")
        return self._document

    def _parse_value(self, event: Any, path: FieldPath) -> Any:
        self._document.lines.setdefault(path, _get_line(event))
        size_before = self._size
        if len(path) > limits.JSON_DEPTH:
            raise _build_error(event, f"The plan nests deeper than {limits.JSON_DEPTH} levels.")
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise _build_error(event, f"*{event.anchor} names no earlier anchor. Quote a glob.")
            value, size = self._anchors[event.anchor]
            self._add_size(event, size)
            return self._parse_scalar(value, path) if isinstance(value, yaml.ScalarEvent) else value
        if event.tag:
            raise _build_error(event, f"The tag {event.tag} is not read. Quote it if it is text.")
        self._add_size(event, 1 + len(getattr(event, "value", "")) // 100)
        if isinstance(event, yaml.ScalarEvent):
            value = self._parse_scalar(event, path)
        elif isinstance(event, yaml.SequenceStartEvent):
            items = enumerate(self._iterate_members())
            value = [self._parse_value(item, (*path, index)) for index, item in items]
        else:
            value = self._parse_mapping(path)
        if event.anchor:
            anchored = event if isinstance(event, yaml.ScalarEvent) else value
            self._anchors[event.anchor] = anchored, self._size - size_before
        return value

    def _add_size(self, event: Any, size: int) -> None:
        self._size += size
        if self._size > _MAX_VALUES:
            raise _build_error(event, f"The plan has over {_MAX_VALUES:,} values. Use `files`.")

    def _iterate_members(self) -> Iterator[Any]:
        while not isinstance(event := next(self._events), yaml.CollectionEndEvent):
            yield event

    def _parse_mapping(self, path: FieldPath) -> dict[str, Any]:
        members: dict[str, Any] = {}
        inherited: dict[str, Any] = {}
        for key in self._iterate_members():
            if not isinstance(key, yaml.ScalarEvent):
                raise _build_error(key, "A key must be text. Quote text that starts with { or [.")
            self._add_size(key, len(key.value) // 100)
            member_path = (*path, key.value)
            if key.value in members:
                first_line = self._document.lines[member_path]
                raise _build_error(key, f"{key.value!r} is also on line {first_line}. Remove one.")
            self._document.lines[member_path] = _get_line(key)
            value = self._parse_value(next(self._events), member_path)
            if key.value != "<<" or key.style:
                members[key.value] = value
                continue
            for base in value if isinstance(value, list) else [value]:
                if not isinstance(base, dict):
                    raise _build_error(key, "<< takes a mapping, or a list of them.")
                for name in base:
                    inherited.setdefault(name, base[name])
        return inherited | members

    def _parse_scalar(self, event: Any, path: FieldPath) -> Any:
        text, field_name = event.value, path[-1] if path else None
        if not self._infer_types:
            return text
        is_free_form = not _FREE_FORM_FIELDS.isdisjoint(path)
        if field_name == "code" and not is_free_form:
            self._check_code(event)
        if event.style:
            return text
        if field_name in _PROSE_FIELDS and not is_free_form:
            self._check_prose(event)
        value = _resolve_scalar(text)
        if not (is_free_form or value is None or field_name in _TYPED_FIELDS):
            return text
        if is_free_form and _AMBIGUOUS.fullmatch(text):
            raise _build_error(
                event,
                f'YAML readers disagree on {text}. Write "{text}" for text, or else true, false, '
                "null or a plain number.",
            )
        return value

    def _check_code(self, event: Any) -> None:
        first, last = event.start_mark.line, event.end_mark.line
        is_folded = event.style == ">" and last - first > 2
        if is_folded or (not event.style and last > first and not self._is_wrapped(first, last)):
            raise _build_error(event, "YAML would join these lines. Start them with `code: |`.")

    def _check_prose(self, event: Any) -> None:
        end = event.end_mark
        if event.value and self._source_lines[end.line].startswith(" #", end.column):
            raise _build_error(
                event,
                "YAML would drop the rest of this text, from the #. Quote the text, or put two "
                "spaces before a comment.",
            )

    def _is_wrapped(self, first: int, last: int) -> bool:
        """Whether lines `first` to `last` are one long line that a YAML emitter wrapped."""
        return all(
            len(" ".join([line, *next_line.split()[:1]])) > _EMITTER_WIDTH
            for line, next_line in pairwise(self._source_lines[first : last + 1])
        )


def _get_line(event: Any) -> int:
    return int(event.start_mark.line) + 1


def _build_error(event: Any, message: str) -> InvalidRequest:
    return InvalidRequest(f"line {_get_line(event)}: {message}")


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_text(self, text: str) -> Any:
        needs_quotes = _resolve_scalar(text) != text or _AMBIGUOUS.fullmatch(text)
        style = "|" if "\n" in text else '"' if needs_quotes else None
        if re.search("[\x85\u2028\u2029]", text):
            style = '"'
        return self.represent_scalar("tag:yaml.org,2002:str", text, style)


_Dumper.add_representer(str, _Dumper.represent_text)


def dump_yaml(data: Any) -> str:
    """Return text that `parse_plan` parses to the same data."""
    return yaml.dump(data, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=2**30)
