"""Plain-text formatting. All text from a child passes through `escape_controls` before display."""

import re
from collections.abc import Iterable, Mapping, Sequence

from osorch.formats.text import strip_colors, truncate_end

_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_STATE_LABELS = {"created": "queued", "dispatching": "starting"}


def escape_controls(text: object) -> str:
    """Escape the characters that move a terminal's cursor, command it, or reorder its text."""
    uncolored = strip_colors(str(text)).replace("\r\n", "\n")
    return _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], uncolored)


def format_line(text: object, width: int | None = None) -> str:
    line = " ".join(escape_controls(text).split())
    return line if width is None else truncate_end(line, width)


def format_table(rows: Iterable[Sequence[str]]) -> str:
    """Align the columns. Each cell must already be a single line."""
    rows = list(rows)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths, strict=False)).rstrip() for row in rows)


def format_state_counts(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{n:,} {_STATE_LABELS.get(state, state)}" for state, n in counts.items() if n)
