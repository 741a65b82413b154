"""Copies matplotlib's font index, which takes seconds to rebuild in a new HOME."""

import contextlib
import os
import shutil
from pathlib import Path

_PATTERN = "fontlist-*.json"
_CACHE = Path(".cache", "matplotlib")


def _get_user_cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "matplotlib")


def _copy_missing(source_directory: Path, target_directory: Path) -> None:
    with contextlib.suppress(OSError):  # Without it, matplotlib builds another.
        for path in source_directory.glob(_PATTERN):
            if not (target_directory / path.name).exists():
                target_directory.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(path, target_directory / path.name)


def copy_font_lists(home: Path) -> None:
    _copy_missing(_get_user_cache(), home / _CACHE)


def save_font_lists(template_home: Path) -> None:
    """Never call it on a child's HOME, whose content is untrusted."""
    _copy_missing(template_home / _CACHE, _get_user_cache())
