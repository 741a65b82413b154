"""Expands `--each` into one request per combination of values."""

import hashlib
import itertools
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from osorch.client import text
from osorch.contracts import limits
from osorch.contracts.errors import InvalidRequest, LimitExceeded
from osorch.guest.values import detect_format

MAX_COMBINATIONS = 100_000
_SEED_COUNT = 2**31


def split_assignments(assignments: Sequence[str]) -> dict[str, str]:
    """Return the source text of each `--each NAME=LIST`, by name."""
    sources: dict[str, str] = {}
    for assignment in assignments:
        name, _, source = (part.strip() for part in assignment.partition("="))
        if not (name.isidentifier() and source):
            raise InvalidRequest(
                f"--each takes NAME=LIST with no space around the sign, such as "
                f"alpha=[0.1,1], not {assignment!r}."
            )
        if name in sources:
            raise InvalidRequest(f"--each names {name} twice. Put its values in one list.")
        sources[name] = source
    return sources


def expand_request(request: dict[str, Any], grid: Mapping[str, Sequence[Any]]) -> list[Any]:
    """Return a request per combination in `grid`, the last name varying fastest, or `request`."""
    if not grid:
        return [request]
    _check_grid(request, grid)
    requests = []
    label_counts: Counter[str] = Counter()
    used_seeds: set[int] = set()
    for combination in itertools.product(*grid.values()):
        parameters = dict(zip(grid, combination, strict=True))
        label = ", ".join(
            f"{name}={type(value).__name__ if detect_format(value) else str(value)}"
            for name, value in parameters.items()
        )
        label_counts[label] += 1
        suffix = f" #{label_counts[label]}" if label_counts[label] > 1 else ""
        name = f"{request['name']}[{label}]" if "name" in request else label
        child = request | {
            "name": text.format_line(name, limits.NAME_CHARACTERS - len(suffix)) + suffix,
            "parameters": {**request.get("parameters", {}), **parameters},
        }
        if isinstance(request.get("seed"), int) and 0 <= request["seed"] < _SEED_COUNT:
            # From the values, not the index, so that a longer list reuses a shorter one's work.
            child["seed"] = _derive_seed(ascii((request["seed"], label + suffix)), used_seeds)
        requests.append(child)
    return requests


def _check_grid(request: Mapping[str, Any], grid: Mapping[str, Sequence[Any]]) -> None:
    for name, values in grid.items():
        if not values:
            raise InvalidRequest(f"--each {name} has no values, so no child would run.")
        if name in request.get("parameters", {}) or name in request.get("inputs", {}):
            raise InvalidRequest(f"{name} is set by --each and by another option. Keep one.")
    if math.prod(map(len, grid.values())) > MAX_COMBINATIONS:
        raise LimitExceeded(
            f"--each gives more than {MAX_COMBINATIONS:,} combinations. Use shorter lists, "
            "and let each child take several values."
        )


def _derive_seed(key: str, used_seeds: set[int]) -> int:
    seed = int.from_bytes(hashlib.sha256(key.encode()).digest()[:4]) % _SEED_COUNT
    while seed in used_seeds:
        seed = (seed + 1) % _SEED_COUNT
    used_seeds.add(seed)
    return seed
