"""Heuristics for whether an agent computed what it reports, or typed it as literals.

`authored_texts` maps artifact ids to the text of authored files and of other agents' typed results.
"""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from osorch.contracts.results import ResultOrigin
from osorch.contracts.transcript import Entry
from osorch.rules.literals import COMPUTED, LiteralFlow, Literals
from osorch.rules.prose_numbers import (
    NumberSet,
    find_json_numbers,
    find_reported_numbers,
    find_text_numbers,
)

_CONVENTIONAL_LEVELS = {0, 1, 0.01, 0.025, 0.05, 0.1, 0.9, 0.95, 0.975, 0.99, 90, 95, 99}
"""Levels and thresholds, which a result may state beside what it computed."""
_TEXT_MIME_TYPES = ("text/plain", "text/markdown", "text/latex", "application/json")
_ESCAPES = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|\\[nt]|^<(?:Figure|IPython)[^\n]*>$")
_UNKNOWN = sentinel("_UNKNOWN")
MAX_FLAGGED_NUMBERS = 50


def classify_origin(
    expression: str,
    entries: Sequence[Entry],
    value: Any = _UNKNOWN,
    authored_texts: Mapping[str, str] | None = None,
) -> ResultOrigin:
    """Return "typed" if all of `value` is literal, or if any finding in it is."""
    flow = LiteralFlow()
    for entry in entries:
        _analyze_entry(flow, entry, authored_texts or {})
    literals, _ = flow.analyze_cell(expression)
    if literals.is_constant or literals.has_unknown:
        return "typed"
    suspects = literals.numbers - flow.settings - _CONVENTIONAL_LEVELS
    if value is not _UNKNOWN:
        suspects = frozenset(_select_literals(find_json_numbers(value, labels=False), suspects))
    return "typed" if suspects else "computed"


def find_unsupported_numbers(
    prose: str,
    entries: Sequence[Entry],
    *,
    inputs: Iterable[Any] = (),
    values: Iterable[Any] = (),
    authored_texts: Mapping[str, str] | None = None,
) -> list[str]:
    """Return the numbers in `prose`, as written, that match no result or output of the session.

    `inputs` are what it received, such as its task. `values` are results computed elsewhere.
    """
    if not (reported := list(find_reported_numbers(prose))):
        return []
    flow, evidence, last_value = LiteralFlow(), [*find_json_numbers([*inputs, *values])], COMPUTED
    for entry in entries:
        value, displayed = _analyze_entry(flow, entry, authored_texts or {})
        if entry.kind == "cell":
            last_value = value
            evidence += _find_computed_outputs(entry.data.outputs, displayed)
        elif entry.kind == "result" and not (last_value.is_constant or last_value.has_unknown):
            submitted = set(find_json_numbers(entry.data.value))
            evidence += submitted.difference(_select_literals(submitted, last_value.numbers))
        elif entry.kind == "prompt" and entry.data.reason == "task":
            evidence += find_json_numbers(entry.text)
    supported = NumberSet(evidence)
    flagged = (
        number.text
        for number in reported
        if not (number.matches_any(supported) or number.value in flow.settings)
    )
    return list(dict.fromkeys(flagged))[:MAX_FLAGGED_NUMBERS]


def _analyze_entry(
    flow: LiteralFlow, entry: Entry, authored_texts: Mapping[str, str]
) -> tuple[Literals, Literals]:
    """Update `flow`. For a cell, return the literals in its value and in its outputs."""
    if entry.kind == "cell":
        files_before = dict(flow.files)
        literals = flow.analyze_cell(entry.data.source, is_certain=entry.data.status == "ok")
        for filename in entry.data.files:
            if flow.files.get(filename) is files_before.get(filename):
                flow.files.pop(filename, None)
        return literals
    if entry.kind == "authored":
        flow.analyze_file(entry.data.filename, authored_texts.get(entry.data.artifact_id or ""))
    elif entry.kind == "input" and (text := authored_texts.get(entry.data.artifact_id)) is not None:
        flow.analyze_file(entry.data.filename, text, entry.data.variable)
    return COMPUTED, COMPUTED


def _is_literal(number: float, unit: float, magnitudes: NumberSet) -> bool:
    """A literal also matches after rounding, unless it was rounded to an integer."""
    tolerance = unit / 2 if unit < 1 else 0
    return magnitudes.has_between(abs(number) - tolerance, abs(number) + tolerance)


def _select_literals(numbers: Iterable[float], literals: Iterable[float]) -> Iterator[float]:
    magnitudes = NumberSet(map(abs, literals))
    for number in numbers:
        unit = 1 if number.is_integer() else next(find_text_numbers(repr(number)), (0, 0))[1]
        # A float32 preserves seven digits of a literal.
        if _is_literal(number, max(unit, min(0.1, abs(number) * 2e-7)), magnitudes):
            yield number


def _find_computed_outputs(outputs: list[dict[str, Any]], literals: Literals) -> Iterator[float]:
    """Tracebacks are ignored, since they quote the source."""
    if literals.has_unknown:
        return
    magnitudes = NumberSet(map(abs, literals.numbers))
    for output in outputs:
        for content in (output.get("text"), *map(output.get("data", {}).get, _TEXT_MIME_TYPES)):
            text = _ESCAPES.sub(" ", str(content or ""))
            for number, unit in find_text_numbers(text):
                if not _is_literal(number, unit, magnitudes):
                    yield number
            for percent in re.findall(r"(?<![\d.])-?\d{1,20}(?:\.\d{1,20})?(?=%)", text):
                if not _is_literal(float(percent), 1, magnitudes):
                    yield float(percent) / 100
