"""Selects a child's output files by the globs in its request's `outputs`."""

import re
from collections.abc import Sequence
from fnmatch import fnmatchcase
from functools import lru_cache
from itertools import accumulate


@lru_cache(maxsize=1024)
def _split_pattern(pattern: str) -> list[str]:
    expanded = re.sub(r"(?<![^/])\*\*(?=[^/])", "**/*", pattern.removeprefix("./").rstrip("/"))
    return expanded.split("/")


def match_glob(pattern: str, filename: str) -> bool:
    """`*` stays within a directory, and `**` crosses them. No pattern takes exponential time."""
    names, indexes = filename.split("/"), [0]
    for part in _split_pattern(pattern):
        if part == "**":
            indexes = list(range(indexes[0], len(names) + 1))
        else:
            indexes = [
                index + 1
                for index in indexes
                if index < len(names) and (names[index] == part or fnmatchcase(names[index], part))
            ]
        if not indexes:
            return False
    return indexes[-1] == len(names)


def is_selected_output(filename: str, globs: Sequence[str] | None) -> bool:
    """Return whether a glob matches `filename` or one of its parent directories."""
    prefixes = accumulate(filename.split("/"), "{}/{}".format)
    return globs is None or any(match_glob(pattern, path) for path in prefixes for pattern in globs)


def format_skipped_output(filename: str) -> str:
    return f"{filename!a} was not kept: only regular files with UTF-8 names are."
