"""Compares JSON data."""

import json
from itertools import zip_longest
from pathlib import Path
from typing import Any

from osorch.provenance.compare.diff import MAX_EXACT_INTEGER, Diff, IncomparableError, read_bounded
from osorch.provenance.compare.text import iter_lines


def parse_json(text: str | bytes) -> Any:
    return json.loads(text, object_pairs_hook=_build_object)


def _build_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(members := dict(pairs)) < len(pairs):
        raise IncomparableError("an object repeats a key")
    return members


def compare_json_files(old: Path, new: Path, diff: Diff) -> None:
    compare_values(parse_json(read_bounded(old)), parse_json(read_bounded(new)), diff)
    diff.ignore_aspect("spacing or the order of keys")


def compare_json_lines(old_path: Path, new_path: Path, diff: Diff) -> None:
    for number, (old, new) in enumerate(zip_longest(iter_lines(old_path), iter_lines(new_path)), 1):
        if old is None or new is None:
            return diff.add_difference(f"line {number} was {'added' if new else 'removed'}")
        if old != new:
            with diff.enter_location(f"line {number}"):
                compare_values(parse_json(old), parse_json(new), diff)
    return diff.ignore_aspect("spacing or the order of keys")


def compare_values(old: Any, new: Any, diff: Diff, location: str = "$") -> None:
    if isinstance(old, dict) and isinstance(new, dict):
        for key in old | new:
            member = f"{location}.{key}" if str(key).isidentifier() else f"{location}[{key!r}]"
            if key in old and key in new:
                compare_values(old[key], new[key], diff, member)
            else:
                diff.add_difference(f"{member} was {'added' if key in new else 'removed'}")
    elif isinstance(old, list | tuple) and isinstance(new, list | tuple):
        diff.check_equal(f"length of {location}", len(old), len(new))
        for index, pair in enumerate(zip(old, new, strict=False)):
            compare_values(*pair, diff, f"{location}[{index}]")
    elif not is_tolerance_applicable(old, new):
        if type(old) is not type(new) or old != new:
            diff.add_change(location, old, new)
    elif old != new and (old == old or new == new):  # Two NaNs are equal.
        if diff.is_within_tolerance(old, new):
            diff.ignore_rounding()
        else:
            diff.add_change(location, old, new)


def is_tolerance_applicable(old: Any, new: Any) -> bool:
    """Return True for two floats, or a float and an unequal int: R writes 1 and 1.0000000001."""
    types = {type(old), type(new)}
    if types == {int, float}:
        return old != new and all(abs(number) < MAX_EXACT_INTEGER for number in (old, new))
    return types == {float}
