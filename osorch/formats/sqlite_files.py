"""Copies a SQLite database whose content is partly in its `-wal` or `-journal` file.

SQLite opens only a private copy of these files, so the original is never locked or modified.
"""

import os
import shutil
import tempfile
import time
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path
from typing import BinaryIO
lazy import sqlite3

from osorch.contracts.errors import InvalidRequest

SiblingOpener = Callable[[str], BinaryIO]
"""Opens the file whose name is the database's plus a suffix, which may be empty."""

LOG_SUFFIXES = ("-wal", "-journal")
SIDECAR_SUFFIXES = (*LOG_SUFFIXES, "-shm")
MIN_PAGE_BYTES = 512
_DATABASE_MAGIC = b"SQLite format 3\0"
_JOURNAL_MAGIC = bytes.fromhex("d9d505f920a163d7")
_FORMAT_VERSIONS_OFFSET = 18
_WAL_FORMAT_VERSIONS, _ROLLBACK_FORMAT_VERSIONS = b"\2\2", b"\1\1"
_WAL_HEADER_BYTES = 32
_MAX_DIRECTORY_PATH_BYTES = 400
_MAX_ATTEMPTS = 20
_RETRY_TIMEOUT_SECONDS = 30


def create_opener(path: str | Path) -> SiblingOpener:
    """SQLite keeps the sidecar files beside the target of a symbolic link."""

    def open_file(suffix: str) -> BinaryIO:
        flags = os.O_RDONLY | os.O_NONBLOCK
        return open(os.open(os.path.realpath(path) + suffix, flags), "rb")

    return open_file


def _read_header(open_file: SiblingOpener, suffix: str) -> bytes:
    try:
        with open_file(suffix) as file:
            return file.read(_WAL_HEADER_BYTES) or b""
    except FileNotFoundError:
        return b""


def has_pending_log(open_file: SiblingOpener) -> bool:
    """Whether this is a database whose main file alone may be incomplete or inconsistent."""
    return _read_header(open_file, "").startswith(_DATABASE_MAGIC) and (
        bool(_read_header(open_file, "-wal"))
        or _read_header(open_file, "-journal").startswith(_JOURNAL_MAGIC)
    )


def is_wal_mode(path: Path) -> bool:
    header = _read_header(create_opener(path), "")
    return header.startswith(_DATABASE_MAGIC) and header.startswith(
        _WAL_FORMAT_VERSIONS, _FORMAT_VERSIONS_OFFSET
    )


def disable_wal_mode(path: Path) -> None:
    """A reader of a WAL database must create files beside it. `path` has no pending log."""
    with path.open("r+b") as file:
        file.seek(_FORMAT_VERSIONS_OFFSET)
        file.write(_ROLLBACK_FORMAT_VERSIONS)


def write_snapshot(open_file: SiblingOpener, target: Path, display_name: str) -> None:
    """Write the committed content to `target` as a single file that is not in WAL mode."""
    # SQLite cannot open a path of more than about 500 bytes.
    is_short = len(os.fsencode(target.parent.resolve())) < _MAX_DIRECTORY_PATH_BYTES
    deadline = time.monotonic() + _RETRY_TIMEOUT_SECONDS
    for attempt in range(_MAX_ATTEMPTS):
        time.sleep(0.01 * attempt)
        with tempfile.TemporaryDirectory(dir=target.parent if is_short else None) as directory:
            copy = Path(directory, "database")
            if _copy_with_logs(open_file, copy):
                _apply_logs(copy, display_name)
                shutil.move(copy, target)
                return
        if time.monotonic() > deadline:
            break
    raise InvalidRequest(
        f"The SQLite database {display_name} changed during each attempt to copy it. Pause the "
        "program that writes it, or add a copy made with `VACUUM INTO`."
    )


def _copy_with_logs(open_file: SiblingOpener, copy: Path) -> bool:
    """Return whether the copies are consistent with each other."""
    signature = _read_change_signature(open_file)
    for suffix in ("", *LOG_SUFFIXES):
        with (
            suppress(*[FileNotFoundError] if suffix else []),
            open_file(suffix) as source,
            open(f"{copy}{suffix}", "wb") as target,
        ):
            shutil.copyfileobj(source, target)
    return signature == _read_change_signature(open_file)


def _read_change_signature(open_file: SiblingOpener) -> object:
    # Until the log restarts under a new header, it holds every page that a checkpoint writes.
    if wal_header := _read_header(open_file, "-wal"):
        return wal_header
    with open_file("") as file:
        status = os.fstat(file.fileno())
        header = file.read(_WAL_HEADER_BYTES)  # It has the counter of commits.
    return header, status.st_size, status.st_mtime_ns, _read_header(open_file, "-journal")


def _apply_logs(copy: Path, display_name: str) -> None:
    hint = "Open and close it with SQLite, then add it again."
    with suppress(OSError), open(f"{copy}-journal", "rb") as journal:
        journal.seek(-len(_JOURNAL_MAGIC), os.SEEK_END)
        # Such a journal ends in the path of a super-journal, which SQLite would delete.
        if journal.read() == _JOURNAL_MAGIC:
            raise InvalidRequest(
                f"{display_name} has an unfinished transaction over several databases. {hint}"
            )
    try:
        with closing(sqlite3.connect(copy)) as connection:
            connection.execute("PRAGMA trusted_schema = OFF")
            connection.execute("PRAGMA synchronous = OFF")
            connection.execute("PRAGMA journal_mode = DELETE")
    except sqlite3.Error as error:
        raise InvalidRequest(
            f"The log of the SQLite database {display_name} cannot be applied: {error}. {hint}"
        ) from None
