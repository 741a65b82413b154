"""SQLite databases among artifacts: detecting live ones, and making them readable read-only."""

import os
import shutil
import stat
import tempfile
from collections.abc import Iterator
from pathlib import Path

from osorch.contracts import limits
from osorch.contracts.errors import InvalidRequest
from osorch.formats import files, sqlite_files, units
from osorch.formats.files import Content, FileSource

MAX_COPIED_DIRECTORY_BYTES = 1024 * limits.MIB
"""A directory that was passed by reference is copied only up to this size."""


def _list_files(path: Path) -> Iterator[tuple[Path, os.stat_result]]:
    """Yield `path` with its status, or each regular file under it."""
    with FileSource(path).open_descriptor() as descriptor:
        status = os.fstat(descriptor)
        is_directory = stat.S_ISDIR(status.st_mode)
        members = files.walk_members(descriptor, follow=True) if is_directory else [("", 0, status)]
        for name, _, status in members:
            if stat.S_ISREG(status.st_mode):
                yield path / name, status


def find_live_database(path: Path) -> Path | None:
    """Return a database at or under `path` that has a pending log."""
    for member, status in _list_files(path):
        if files.is_live_database(FileSource(member), status):
            return member
    return None


def _is_too_large_to_copy(path: Path) -> bool:
    size = sum(status.st_size for _, status in _list_files(path))
    return path.is_dir() and size > MAX_COPIED_DIRECTORY_BYTES


def requires_copy(path: Path) -> bool:
    """A reference to a live database would omit its log, and change with the next checkpoint."""
    database = find_live_database(path)
    if database and _is_too_large_to_copy(path):
        raise InvalidRequest(
            f"The SQLite database {database} has changes in its -wal or -journal file, and {path} "
            f"has over {units.format_size(MAX_COPIED_DIRECTORY_BYTES)}. Close the database's "
            "connections, or pass copy=True."
        )
    return database is not None


def measure_as_stored(path: Path) -> Content:
    """Return the hash that `path` would have as an artifact."""
    if not find_live_database(path):
        return files.hash_content(FileSource(path))
    with tempfile.TemporaryDirectory(prefix="osorch-") as directory:
        copy = Path(directory, "copy")
        return files.hash_content(FileSource(path), copy, snapshot_databases=True)


def write_rollback_copy(path: Path, target: Path, *, by_reference: bool) -> Content | None:
    """Copy `path` with its databases out of WAL mode. Return None if no copy is made."""
    databases = [
        member
        for member, status in _list_files(path)
        if files.may_be_database(status) and sqlite_files.is_wal_mode(member)
    ]
    if not databases or (by_reference and _is_too_large_to_copy(path)):
        return None
    if path.is_dir():
        files.hash_content(FileSource(path), target, snapshot_databases=True)
    else:
        shutil.copyfile(path, target)
    for database in databases:
        copy = target / database.relative_to(path)
        sqlite_files.disable_wal_mode(copy)
        for suffix in sqlite_files.SIDECAR_SUFFIXES:
            Path(f"{copy}{suffix}").unlink(missing_ok=True)
    return files.hash_content(FileSource(target))
