"""The differences that a comparison has collected, and the rule for equivalent numbers."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from osorch.contracts.limits import MIB
from osorch.contracts.manifest import Tolerance

MAX_DIFFERENCES = 20
MAX_IN_MEMORY_BYTES = 256 * MIB
"""Tables, arrays and text are streamed, and may be larger."""
MAX_UNPACKED_BYTES = 4096 * MIB
MAX_EXACT_INTEGER = 2**53
"""A float represents every integer up to this, so an integral one may be a count or an id."""


class DifferenceLimitReached(Exception):
    """Ends a comparison that has collected `MAX_DIFFERENCES`."""


class IncomparableError(Exception):
    """The files cannot be compared as data, so they count as different."""


@dataclass
class Diff:
    tolerance: Tolerance
    differences: list[str] = field(default_factory=list)
    """One message per difference, with its location and both values."""
    ignored_aspects: dict[str, None] = field(default_factory=dict)
    """An ordered set of what differs without making the files different."""
    locations: list[str] = field(default_factory=list)
    unpacked_bytes: int = 0

    @property
    def verdict(self) -> Literal["identical", "equivalent", "different"]:
        if self.differences:
            return "different"
        return "equivalent" if self.ignored_aspects else "identical"

    @property
    def note(self) -> str | None:
        aspects = "; ".join(self.ignored_aspects)
        return f"Equal apart from {aspects}." if self.verdict == "equivalent" else None

    def add_difference(self, message: str) -> None:
        if len(self.differences) == MAX_DIFFERENCES - 1:
            self.differences.append("and more")
            raise DifferenceLimitReached
        message = ": ".join([*self.locations, message])
        self.differences.append(message.encode(errors="replace").decode())

    def add_change(self, location: str, old: Any, new: Any) -> None:
        old_excerpt, new_excerpt = _format_excerpts(old, new)
        self.add_difference(f"{location}: {old_excerpt} became {new_excerpt}")

    def check_equal(self, location: str, old: Any, new: Any) -> bool:
        if old != new:
            self.add_change(location, old, new)
        return bool(old == new)

    def ignore_aspect(self, aspect: str) -> None:
        self.ignored_aspects[aspect] = None

    def ignore_rounding(self) -> None:
        bounds = f"relative {self.tolerance.relative:g}, absolute {self.tolerance.absolute:g}"
        self.ignore_aspect(f"numbers within tolerance ({bounds})")

    def get_max_error(self, old: Any) -> Any:
        return self.tolerance.absolute + self.tolerance.relative * abs(old)

    def is_within_tolerance(self, old: float, new: float) -> bool:
        """Return whether two unequal numbers are equivalent. Counts and ids never are."""
        if all(abs(number) <= MAX_EXACT_INTEGER and number == int(number) for number in (old, new)):
            return False
        return bool(abs(new - old) <= self.get_max_error(old) < float("inf"))

    @contextmanager
    def enter_location(self, location: str) -> Iterator[None]:
        self.locations.append(location)
        try:
            yield
        finally:
            self.locations.pop()

    def count_unpacked(self, byte_count: int) -> None:
        self.unpacked_bytes += byte_count
        if self.unpacked_bytes > MAX_UNPACKED_BYTES:
            raise IncomparableError(f"it unpacks to over {MAX_UNPACKED_BYTES // MIB} MiB")


def read_bounded(path: Path) -> bytes:
    if path.stat().st_size > MAX_IN_MEMORY_BYTES:
        raise IncomparableError(f"it is over {MAX_IN_MEMORY_BYTES // MIB} MiB")
    return path.read_bytes()


def find_first_difference(old: str | bytes, new: str | bytes) -> int:
    low, high = 0, min(len(old), len(new))
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if old[low:middle] == new[low:middle] else (low, middle - 1)
    return low


def _format_excerpts(old: Any, new: Any, width: int = 80) -> list[str]:
    """Return the repr of both values, truncated around their first difference."""
    texts = [repr(old), repr(new)]
    start = find_first_difference(*texts)
    start = 0 if start < width - 20 else start - 30
    return [
        "…" * bool(start) + text[start : start + width] + "…" * (len(text) > start + width)
        for text in texts
    ]
