"""An agent's private home directory: its settings, and a link to the user's login."""

import json
import os
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from osorch.contracts.errors import BackendError


def write_private_file(path: Path, content: bytes, mode: int = 0o600) -> None:
    """Replace `path` atomically, without following a link."""
    descriptor, temporary_path = tempfile.mkstemp(dir=path.parent)
    with open(descriptor, "wb") as stream:
        stream.write(content)
        os.fchmod(descriptor, mode)
    os.replace(temporary_path, path)


def create_directory(home: Path, name: str | Path) -> Path:
    directory = home / name
    if not directory.resolve().is_relative_to(home):
        raise BackendError(f"{directory} links out of the agent's home. Retry the child.")
    directory.mkdir(0o700, parents=True, exist_ok=True)
    return directory


def write_settings(home: Path, name: str, content: str | Mapping[str, Any]) -> None:
    if not isinstance(content, str):
        content = "".join(_format_toml(content)) if name.endswith(".toml") else json.dumps(content)
    create_directory(home, Path(name).parent)
    write_private_file(home / name, content.encode())


def _format_toml(table: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    for key, value in table.items():
        dotted_key = prefix + _format_toml_value(key)
        if isinstance(value, dict):
            yield from _format_toml(value, dotted_key + ".")
        else:
            yield f"{dotted_key} = {_format_toml_value(value)}\n"


def _format_toml_value(value: object) -> str:
    """TOML accepts JSON's scalars and arrays, except for surrogate escapes and a bare DEL."""
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")


class SharedLogin:
    """The user's login file, linked into a private home directory.

    Renewing a login revokes its old refresh token, so a copy or its original would be logged out.
    """

    def __init__(self, original: Path, home: Path, name: Path) -> None:
        self.original = original.resolve()
        self._link = create_directory(home, name.parent) / name.name
        self.release_link()
        self._link.symlink_to(self.original)

    def release_link(self) -> None:
        """Remove the link. If the program replaced it with a newer login, update `original`."""
        link = self._link
        if link.parent.resolve() != link.parent:
            return
        is_replaced = link.is_file() and not link.is_symlink() and self.original.exists()
        if is_replaced and link.stat().st_mtime_ns > self.original.stat().st_mtime_ns:
            write_private_file(self.original, link.read_bytes())
        link.unlink(missing_ok=True)
