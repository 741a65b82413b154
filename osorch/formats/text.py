"""Formats counts, truncates text, and removes terminal escape sequences from it."""

import re

_COLOR_CODE = re.compile(r"\x1b\[[0-9;]*m")
_ESCAPE_SEQUENCE = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b]*(?:\x07|\x1b\\)|[@-_]?)")
_MAX_MARKER_LENGTH = 40


def format_count(count: int, singular: str, plural: str = "") -> str:
    return f"{count:,} {singular if count == 1 else plural or singular + 's'}"


def truncate_end(text: str, max_length: int) -> str:
    return text if len(text) <= max_length else text[: max_length - 1] + "…"


def truncate_middle(text: str, max_length: int, *, count_marker: bool = False) -> str:
    """Keep both ends of `text`, because a traceback's cause and a log's outcome come last.

    The marker between them counts against `max_length` only with `count_marker`.
    """
    if len(text) <= max_length:
        return text
    half = max(max_length - (_MAX_MARKER_LENGTH if count_marker else 0), 2) // 2
    return f"{text[:half]}\n[{len(text) - 2 * half:,} characters left out]\n{text[-half:]}"


def strip_colors(text: str) -> str:
    """Remove color and style codes, but no other escape sequence."""
    return _COLOR_CODE.sub("", text)


def strip_escape_sequences(text: str) -> str:
    """Remove every escape sequence, including cursor movements and hyperlinks."""
    return _ESCAPE_SEQUENCE.sub("", text)
