"""One SQLite connection, with group commits.

All writes between two `await`s are committed together: as soon as a task waits for the commit, and
otherwise within `_COMMIT_DELAY_SECONDS`. A commit survives a crash of the host. To survive a power
failure the log must also be synced. A thread does that, so a slow disk blocks only waiting tasks.
SQLite itself syncs the log and the database around a checkpoint, and the log's header on reuse.
"""

import asyncio
import os
import sqlite3
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from osorch.contracts.errors import DamagedStore, InvalidRequest, StoreError
from osorch.formats import files
from osorch.store.codec import decode_json
lazy from osorch.store.migration import migrate_store

FORMAT_VERSION = 2
_APPLICATION_ID = int.from_bytes(b"osor")
_SCHEMA_PATH = Path(__file__).with_name("schema.sql")
_COMMIT_DELAY_SECONDS = 0.01
# Event loop iterations that a requested commit waits, so that almost finished tasks share it.
_BATCHING_ITERATIONS = 4


class Database:
    def __init__(self, path: Path, *, was_used: bool) -> None:
        self._path, self._log_path = path, Path(f"{path}-wal")
        self._loop = asyncio.get_running_loop()
        self._deferred_writes: dict[Hashable, Callable[[], None]] = {}
        self._commit_timer: asyncio.TimerHandle | None = None
        self._is_commit_requested = False
        self._committed = asyncio.Event()
        self._commit_count = self._synced_commit_count = 0
        self._sync_executor = ThreadPoolExecutor(1)
        self._sync_task: asyncio.Task[None] | None = None
        self.failure: asyncio.Future[StoreError] = self._loop.create_future()
        """Set when the store fails. Memory may then be ahead of the disk, so the host must exit."""
        try:
            self._connection = open_connection(path, was_used=was_used)
            # Kept open, since a write error reaches only the descriptors that were open when it was
            # first reported, and SQLite ignores an error during its automatic checkpoint.
            self._log_descriptor = os.open(self._log_path, os.O_RDONLY)
        except (sqlite3.Error, OSError) as error:
            raise _convert_error(error, path) from error

    def fetch_rows(self, sql: str, *arguments: Any) -> list[Any]:
        """Deferred writes are visible only after `flush_deferred`."""
        return self._execute_sql(sql, arguments)

    def fetch_value(self, sql: str, *arguments: Any) -> Any:
        """Return the first column of the first row, or None."""
        rows = self._execute_sql(sql, arguments)
        return rows[0][0] if rows else None

    def fetch_column(self, sql: str, *arguments: Any) -> list[Any]:
        return [value for [value] in self._execute_sql(sql, arguments)]

    def fetch_records[T](self, record_type: type[T], sql: str, *arguments: Any) -> list[T]:
        return [decode_json(record_type, body) for [body] in self._execute_sql(sql, arguments)]

    def fetch_record[T](self, record_type: type[T], sql: str, *arguments: Any) -> T | None:
        return next(iter(self.fetch_records(record_type, sql, *arguments)), None)

    def execute_write(self, sql: str, *arguments: Any) -> None:
        if not self._connection.in_transaction:
            self._execute_sql("BEGIN", ())
            self._schedule_commit()
        self._execute_sql(sql, arguments)

    def insert_row(self, table: str, *values: Any) -> None:
        self.execute_write(f"INSERT INTO {table} VALUES ({','.join('?' * len(values))})", *values)

    def defer_write(self, key: Hashable, write: Callable[[], None]) -> None:
        """Call only the latest `write` of each `key`, before the next commit."""
        self._deferred_writes[key] = write
        self._schedule_commit()

    def flush_deferred(self) -> None:
        while self._deferred_writes:
            self._deferred_writes.popitem()[1]()

    async def wait_until_synced(self) -> None:
        """Return once all earlier writes are on disk."""
        await self.wait_until_committed()
        target_commit_count = self._commit_count
        while self._synced_commit_count < target_commit_count:
            self._sync_task = self._sync_task or asyncio.create_task(self._sync_commits())
            await asyncio.shield(self._sync_task)
            self._raise_if_failed()

    async def wait_until_committed(self) -> None:
        if self._commit_timer:
            if not self._is_commit_requested:
                self._is_commit_requested = True
                self._commit_after(_BATCHING_ITERATIONS)
            await self.wait_for_next_commit()
        self._raise_if_failed()

    async def wait_for_next_commit(self) -> None:
        await self._committed.wait()

    def close(self) -> None:
        self._commit_writes()
        self._sync_executor.shutdown()
        os.close(self._log_descriptor)
        self._connection.close()

    def _raise_if_failed(self) -> None:
        if self.failure.done():
            raise self.failure.result()

    async def _sync_commits(self) -> None:
        commit_count = self._commit_count
        try:
            await self._loop.run_in_executor(self._sync_executor, self._sync_log)
            self._synced_commit_count = commit_count
        except OSError as error:
            if not self.failure.done():
                self.failure.set_result(_convert_error(error, self._path))
        finally:
            self._sync_task = None

    def _sync_log(self) -> None:
        files.sync_descriptor(self._log_descriptor)
        self._log_path.stat()  # Syncing a deleted log succeeds, but persists nothing.

    def _execute_sql(self, sql: str, arguments: tuple[Any, ...]) -> list[Any]:
        self._raise_if_failed()
        try:
            return self._connection.execute(sql, arguments).fetchall()
        except OverflowError:
            raise InvalidRequest("A number in the request is too large for 64 bits.") from None
        except sqlite3.DatabaseError as error:
            self.failure.set_result(_convert_error(error, self._path))
            raise self.failure.result() from error

    def _schedule_commit(self) -> None:
        if not self._commit_timer:
            self._commit_timer = self._loop.call_later(_COMMIT_DELAY_SECONDS, self._commit_writes)

    def _commit_after(self, iteration_count: int) -> None:
        if iteration_count:
            self._loop.call_soon(self._commit_after, iteration_count - 1)
        else:
            self._is_commit_requested = False
            self._commit_writes()

    def _commit_writes(self) -> None:
        if not self._commit_timer:
            return
        try:
            self.flush_deferred()
            if self._connection.in_transaction:
                self._execute_sql("COMMIT", ())
                self._commit_count += 1
        except StoreError:
            pass  # `wait_until_committed` raises it in every waiting task.
        finally:
            self._commit_timer.cancel()
            self._commit_timer = None
            self._committed.set()  # Wakes the current waiters, even though it is cleared at once.
            self._committed.clear()


def open_connection(path: Path, *, was_used: bool) -> sqlite3.Connection:
    """A store that `was_used` is never recreated, since `gc` would then delete all its objects."""
    # SQLite would delete the log of an empty file.
    if was_used and not (path.exists() and path.stat().st_size):
        raise DamagedStore.from_cause(f"{path} is empty or missing")
    connection = sqlite3.connect(path, isolation_level=None, timeout=0)
    try:
        _prepare_schema(connection, path, was_used)
    except BaseException:
        connection.close()  # Rolls back an unfinished migration.
        raise
    return connection


def _prepare_schema(connection: sqlite3.Connection, path: Path, was_used: bool) -> None:
    execute = connection.execute
    # With an exclusive lock the log needs no shared memory, which does not work on NFS.
    execute("PRAGMA locking_mode = EXCLUSIVE")
    execute("PRAGMA trusted_schema = OFF")
    [version] = execute("PRAGMA user_version").fetchone()
    if version > FORMAT_VERSION:
        raise StoreError(
            f"{path} has format {version}, and this osorch reads up to {FORMAT_VERSION}. "
            "Upgrade osorch. The store was not changed."
        )
    is_new = not (version or execute("SELECT 1 FROM sqlite_master").fetchone())
    if is_new and was_used:
        raise DamagedStore.from_cause(f"{path} holds no records, as when its -wal file is lost")
    if not is_new and execute("PRAGMA application_id").fetchone() != (_APPLICATION_ID,):
        raise DamagedStore.from_cause(f"{path} is another program's database")
    # In a cloned store, these could insert rows that appear to come from this host.
    if execute("SELECT 1 FROM sqlite_master WHERE type NOT IN ('table', 'index')").fetchone():
        raise DamagedStore.from_cause(f"{path} has triggers or views, and osorch creates none")
    execute("PRAGMA journal_mode = WAL")
    execute("PRAGMA fullfsync = ON")  # On macOS, a plain fsync stops at the drive's cache.
    execute("PRAGMA synchronous = NORMAL")
    if version == FORMAT_VERSION:
        return
    if is_new:
        connection.executescript(f"BEGIN; {_SCHEMA_PATH.read_text()}")
    else:
        execute("BEGIN")
        try:
            migrate_store(connection)
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise DamagedStore.from_cause(f"{path} has an invalid record: {error!r}") from error
    execute(f"PRAGMA application_id = {_APPLICATION_ID}")
    execute(f"PRAGMA user_version = {FORMAT_VERSION}")
    execute("COMMIT")


def _convert_error(error: Exception, path: Path) -> StoreError:
    """Return the `StoreError` for an SQLite or OS error on the store at `path`."""
    error_name = getattr(error, "sqlite_errorname", "")
    if error_name.startswith(("SQLITE_CORRUPT", "SQLITE_NOTADB", "SQLITE_ERROR")):
        return DamagedStore.from_cause(f"{path}: {error}")
    if error_name.startswith("SQLITE_BUSY"):
        hint = "Close the program that has it open."
    else:
        hint = "Check that the disk has free space and the directory is writable, then retry."
    return StoreError(f"The store {path} failed: {error}. {hint}")
