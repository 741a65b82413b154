"""Finds the numbers in text, and those that prose reports as findings."""

import math
import re
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

_SUPERSCRIPTS = str.maketrans("⁰¹²³⁴⁵⁶⁷⁸⁹⁻⁺\u2212", "0123456789-+-")
_SEPARATORS = "[,\u202f\u2009\xa0]"
_MINUS = r"\-\u2212\u2013"
_NUMBER = re.compile(
    rf"""(?<![\w.])
    (?P<sign>(?<![)%\]{_MINUS}])[+{_MINUS}])?[$€£]?
    (?P<digits>(?:[1-9]\d{{0,2}}(?:{_SEPARATORS}\d{{3}}){{1,6}}(?!\d)|\d{{1,40}})(?:\.\d{{1,40}})?
        |\.\d{{1,40}})(?!\d)
    (?:[eE](?P<e>[-+\u2212]?\d{{1,3}})(?!\d)
      |\s?(?:[x*\u00d7·]|\\times|\\cdot)\s?10
        (?:(?:\^|\*\*)[{{(]?(?P<power>[-+\u2212]?\d{{1,3}})[}})]?
          |(?P<raised>[⁻⁺]?[⁰¹²³⁴-⁹]{{1,3}})))?
    """,
    re.VERBOSE | re.ASCII,
)
_BARE_NUMBER = re.compile(
    r"(?<![\w.])-?(?:\d{1,40}(?:\.\d{0,40})?|\.\d{1,40})(?:[eE][-+]?\d{1,3})?"
)
_MONTH = r"(?:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)(?:[a-z]{0,6})"
_NON_QUANTITY = re.compile(
    "|".join(
        [
            r"https?://\S+",
            r"\b\d{4}-\d\d-\d\d(?:[T ][\d:.]{5,18}Z?)?|\b\d\d?/\d\d?/\d{2,4}\b",
            rf"\b\d\d? {_MONTH} \d{{4}}|\b{_MONTH} \d\d?, \d{{4}}",
            r"\b\d\d?:\d\d(?::\d\d)?\b",
            r"\b\d{1,4}(?:\.\d{1,4}){2,6}\b",  # A version.
            r"(?<![\w.-])[\w.-]{1,200}\.[a-z][a-z0-9]{0,7}\b",  # A file.
            r"\b[^\W\d]\w{0,40}(?:-\d[\w.]{0,20}){1,8}",  # COVID-19
            r"\b(?=[0-9a-f]{0,63}[a-df])[0-9a-f]{7,64}\b",
            r"^[ \t>*_]{0,20}(?:\d{1,3}[.)]|\(\d\d?\)|#{1,6} \d{1,2}(?:\.\d{1,2})?\.?)[*_]{0,2}\s",
            r"(?<=\s)\(\d\)(?=\s\w)|\[\d{1,3}\]|#\d+",
        ]
    ),
    re.MULTILINE,
)
_LABEL = re.compile(
    r"\b(?:table|fig\.?|figure|section|chapter|appendix|step|cell|line|page|p\.|eq\.?|equation|"
    r"model|phase|stage|wave|visit|round|type|part|item|option|version|python|"
    r"pandas|numpy|scipy|statsmodels|seed|id)s? $",
    re.IGNORECASE,
)
_DOTTED_LABELS = (
    "table", "fig", "section", "chapter", "eq", "version", "python", "pandas", "numpy", "scipy",
    "statsmodels",
)  # fmt: skip
_LEVEL = re.compile(
    r"\s?\\?%[\s*_-]{0,4}(?:[\w-]+ ){0,2}?(?:CIs?|CrI|HDI|HPD|PI|C\.I\.|confidence|credible|"
    r"prediction|uncertainty|intervals?|level|significance)\b",
    re.IGNORECASE,
)
_LEVELS = {1, 5, 10, 50, 68, 80, 89, 90, 94, 95, 97.5, 99, 99.9}
_THRESHOLDS = {0.1, 0.05, 0.01, 0.005, 0.001, 0.0001}
_PERCENT = re.compile(
    rf"(?:\s?(?:[{_MINUS}]|to|and|±)\s?[-\u2212]?[\d.]+)?\s?(?:\\?%|per ?cent|pp\b)", re.IGNORECASE
)
_DECIMAL_COMMA = re.compile(r",(\d\d?)(?![.,]?\d)")
_SCALE = re.compile(r"(?:\s(thousand|million|billion)|(k|K|M|bn|B))\b")
_SCALES = {"thousand": 3, "k": 3, "million": 6, "m": 6, "billion": 9, "bn": 9, "b": 9}
_UNIT = re.compile(r"(?:[kmµμnc]?[gml]|m?s|lbs?|min|h|x|pp|mmHg|[kMG]?(?:B|Hz)|[kKM]|bn)\b")
_WORK_NOUN = re.compile(
    r"\s(?:[\w-]+ )?(?:cells?|steps?|files?|figures?|plots?|tables?|models?|methods?|children|"
    r"approach(?:es)?|checks?|attempts?|ways?|things?|decimals?|findings?|issues?|estimators?)\b"
)
_SAMPLE_NOUN = re.compile(
    r"\s(?:rows|records|observations|participants|patients|subjects|people)\b"
)
_APPROXIMATION = re.compile(
    r"(?:about|around|roughly|approx\.?|approximately|nearly|almost|some|[~≈])\s?$", re.IGNORECASE
)
_ABOVE = re.compile(r"(?:over|above|more than|at least|[>≥]=?)\s?$", re.IGNORECASE)
_BELOW = re.compile(r"(?:under|below|less than|fewer than|at most|[<≤]=?)\s?$", re.IGNORECASE)


class NumberSet:
    """A set of numbers that can be searched at a given precision."""

    def __init__(self, numbers: Iterable[float]) -> None:
        self._sorted = sorted({number for number in numbers if math.isfinite(number)})

    def has_between(self, low: float, high: float) -> bool:
        tolerance = 1e-12 * max(abs(low), abs(high))
        index = bisect_left(self._sorted, low - tolerance)
        return index < len(self._sorted) and self._sorted[index] <= high + tolerance


@dataclass(frozen=True)
class ReportedNumber:
    text: str
    value: float
    intervals: list[tuple[float, float]]
    """The ranges of values that round to `text`."""

    def matches_any(self, numbers: NumberSet) -> bool:
        return any(numbers.has_between(*interval) for interval in self.intervals)


def _parse_match(match: re.Match[str]) -> tuple[float, float]:
    """Return the value of `match`, and the place value of its last digit."""
    digits = re.sub(_SEPARATORS, "", match["digits"])
    power = int((match["e"] or match["power"] or match["raised"] or "0").translate(_SUPERSCRIPTS))
    sign = "-" if match["sign"] and match["sign"] != "+" else ""
    return float(f"{sign}{digits}e{power}"), float(f"1e{power - len(digits.partition('.')[2])}")


def find_text_numbers(text: str) -> Iterator[tuple[float, float]]:
    """Yield every number that `text` may denote, with the place value of its last digit."""
    for match in _NUMBER.finditer(text):
        yield _parse_match(match)
        if "," in match["digits"]:  # A thousands separator, or a row of a CSV file.
            for part in _BARE_NUMBER.findall(match[0]):
                yield float(part), 10.0 ** -len(part.partition(".")[2])


def find_json_numbers(value: Any, *, labels: bool = True) -> Iterator[float]:
    """Yield the numbers in JSON data and its strings. `labels` includes integers like "age 65+"."""
    pending = [value]
    while pending:
        item = pending.pop()
        if isinstance(item, dict):
            pending += [*item, *item.values()]
        elif isinstance(item, list | tuple):
            pending += item
        elif isinstance(item, str):
            yield from (number for number, unit in find_text_numbers(item) if labels or unit < 1)
        elif type(item) in (int, float) and abs(item) < 1e308:
            yield float(item)


def find_reported_numbers(prose: str) -> Iterator[ReportedNumber]:
    text = _NON_QUANTITY.sub(lambda match: "\0" * len(match[0]), prose)
    text = re.sub(r"(?<![^\W_])_+|_+(?![^\W_])", lambda match: "*" * len(match[0]), text)
    consumed = 0
    for match in _NUMBER.finditer(text):
        start, end = match.span()
        before, after = text[max(0, start - 30) : start], text[end : end + 60]
        decimals = None if before.endswith(("(", "[", ",")) else _DECIMAL_COMMA.match(after)
        if start < consumed or (not decimals and _is_incidental(match, before, after)):
            continue
        (value, unit), spelling = _parse_match(match), match[0]
        if decimals and match["digits"].isdigit():
            spelling, after, consumed = (
                spelling + decimals[0],
                after[decimals.end() :],
                end + decimals.end(),
            )
            value = math.copysign(float(f"{match['digits']}.{decimals[1]}"), value)
            unit = 10.0 ** -len(decimals[1])
        intervals = [_compute_interval(value, unit, before)]
        if _PERCENT.match(after):
            intervals.append((intervals[0][0] / 100, intervals[0][1] / 100))
            spelling += "%" * after.startswith("%")
        elif scale := _SCALE.match(after):
            factor = 10 ** _SCALES[(scale[1] or scale[2]).lower()]
            intervals.append((intervals[0][0] * factor, intervals[0][1] * factor))
        # "Lost 3.4 kg" reports -3.4, and a dash after a number may mark a range.
        if not match["sign"] or (re.search(r"\d\s$", before) and match["sign"] != "+"):
            intervals += [(-high, -low) for low, high in intervals]
        yield ReportedNumber(spelling, value, intervals)


def _compute_interval(value: float, unit: float, before: str) -> tuple[float, float]:
    above, below = _ABOVE.search(before), _BELOW.search(before)
    if above or below or _APPROXIMATION.search(before):
        while unit >= 1 and value and math.isfinite(value) and value % (unit * 10) == 0:
            unit *= 10
    return value - unit * (1 if below else 0.5), value + unit * (1 if above else 0.5)


def _is_incidental(match: re.Match[str], before: str, after: str) -> bool:
    value, digits = _parse_match(match)[0], match["digits"]
    is_integer = match[0].isdigit()
    if re.match(r"(?:st|nd|rd|th)\b|[^\W\d_]*[\d_]", after) and re.match(r"\w", after):
        return True  # An ordinal, or a name such as 2x2.
    if is_integer and (
        (re.match(r"[^\W\d]", after) and not _UNIT.match(after)) or re.match(r"0\d", digits)
    ):
        return True
    if value in _LEVELS and (_LEVEL.match(after) or before.upper().endswith(("CI ", "CI("))):
        return after.lstrip(" \\").startswith("%")
    if value in _THRESHOLDS and re.search(r"(?:[<>≤≥]=?|(?:alpha|\u03b1) ?=?)\s?$", before):
        return True
    if _PERCENT.match(after):
        return False
    if (label := _LABEL.search(before)) and not match["sign"]:
        return is_integer or label[0].lower().startswith(_DOTTED_LABELS)
    if not is_integer:
        return False
    is_count = before.rstrip().endswith("=") or _SAMPLE_NOUN.match(after)
    is_year = len(digits) == 4 and 1900 <= value <= 2099 and not is_count
    return (
        is_year
        or bool(len(digits) == 2 and re.search(rf"\b(?:19|20)\d\d[{_MINUS}/]$", before))
        or bool(value <= 12 and _WORK_NOUN.match(after))
        or bool(before.endswith("per ") and digits.rstrip("0") == "1")
        or (value <= 1 and not _UNIT.match(after.lstrip()))  # "Excludes 0", "between 0 and 1".
    )
