"""Validates filenames that are relative to a workspace or an export."""

import re

from osorch.contracts.errors import InvalidRequest

_MAX_COMPONENT_BYTES = 255


def check_filename(name: str) -> str:
    """Return `name`, unless it could lead out of its directory or no file system accepts it."""
    if not is_safe_relative_path(name):
        raise InvalidRequest(f"{name!r} is no usable name: give a relative path without '..'.")
    if not is_utf8(name) or max(map(len, name.encode().split(b"/"))) > _MAX_COMPONENT_BYTES:
        raise InvalidRequest(f"{name!r} is no usable name: use UTF-8, and at most 255 bytes.")
    return name


def is_safe_relative_path(name: str) -> bool:
    return {"", ".", ".."}.isdisjoint(name.split("/")) and "\0" not in name


def is_utf8(name: str) -> bool:
    """Return False for a name that `os.fsdecode` produced from invalid UTF-8."""
    return not re.search("[\ud800-\udfff]", name)
