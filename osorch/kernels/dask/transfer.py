"""Converts files to a stream of small batches, and back.

A batch's `records` describe files and directories. Its `data` is the files' concatenated bytes.
"""

import asyncio
import hashlib
import os
import secrets
import shutil
import stat
from collections.abc import AsyncGenerator, Callable, Iterable, Iterator
from contextlib import aclosing, suppress
from pathlib import Path
from typing import BinaryIO

from osorch.contracts.errors import KernelError
from osorch.contracts.limits import MIB
from osorch.formats import files
from osorch.kernels.dask.rpc import Payload

ROOT_NAME = "content"
"""The name under which `read_tree` sends its file or directory."""

_BATCH_BYTES = 2 * MIB
_BATCH_RECORDS = 500


async def run_in_thread[*Arguments, T](function: Callable[[*Arguments], T], *args: *Arguments) -> T:
    """Like `to_thread`, but a cancelled caller waits for `function`, so that it can clean up."""
    task = asyncio.create_task(asyncio.to_thread(function, *args))
    try:
        return await asyncio.shield(task)
    except asyncio.CancelledError:
        await asyncio.gather(task, return_exceptions=True)
        raise


def read_records(name: str, descriptor: int, *, hashed: bool = False) -> Iterator[Payload]:
    """Yield the records of an open file or directory. Bytes appended meanwhile are not sent."""
    status = os.fstat(descriptor)
    if stat.S_ISDIR(status.st_mode):
        yield {"kind": "directory", "name": name}
        return
    if not stat.S_ISREG(status.st_mode):
        raise OSError(f"{name} is not a regular file")
    yield {"kind": "file", "name": name, "size": status.st_size}
    digest, remaining_bytes = hashlib.sha256(), status.st_size
    while chunk := os.read(descriptor, min(remaining_bytes, _BATCH_BYTES)):
        remaining_bytes -= len(chunk)
        if hashed:
            digest.update(chunk)
        yield {"kind": "bytes", "length": len(chunk), "data": chunk}
    sha256 = digest.hexdigest() if hashed else None
    yield {"kind": "end", "sha256": sha256, "executable": bool(status.st_mode & 0o111)}


def read_tree(path: Path) -> Iterator[Payload]:
    """Yield the records of a file or directory on the host, read as the store reads it."""
    with files.FileSource(path).open_descriptor() as root:
        yield from read_records(ROOT_NAME, root)
        if os.path.isdir(root):
            for name, descriptor, _ in files.walk_members(root, follow=True):
                yield from read_records(f"{ROOT_NAME}/{name}", descriptor)


def _read_batch(records: Iterator[Payload]) -> Payload:
    headers, chunks, size = [], [], 0
    for record in records:
        headers.append(record)
        if "data" in record:
            chunks.append(record.pop("data"))
            size += record["length"]
        if size >= _BATCH_BYTES or len(headers) >= _BATCH_RECORDS:
            break
    return {"records": headers, "data": b"".join(chunks)}


async def batch_records(records: Iterable[Payload]) -> AsyncGenerator[Payload]:
    iterator = iter(records)
    while (batch := await run_in_thread(_read_batch, iterator))["records"]:
        yield batch


class FileReceiver:
    """Creates only regular files and directories, only beneath `root`, and each file atomically."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._partial_path = root / f".part-{secrets.token_hex(8)}"
        self._file: BinaryIO | None = None
        self.last_sha256: str | None = None
        self.skipped: list[str] = []
        """The names of the sender's links and special files."""

    async def receive_files(self, batches: AsyncGenerator[Payload]) -> None:
        try:
            async with aclosing(batches):
                async for batch in batches:
                    await run_in_thread(self._write_batch, batch)
        finally:
            if self._file:
                with suppress(OSError):
                    self._file.close()
                self._partial_path.unlink(missing_ok=True)

    def _write_batch(self, batch: Payload) -> None:
        data = memoryview(batch["data"])
        for record in batch["records"]:
            match record:
                case {"kind": "removed", "name": name}:
                    files.remove_beneath(self._root, name)
                case {"kind": "skipped", "name": name}:
                    self.skipped.append(name)
                case {"kind": "directory", "name": name}:
                    with files.open_parent(self._root, f"{name}/_", create=True):
                        pass
                case {"kind": "file", "name": name, "size": size}:
                    self._begin_file(name, size)
                case {"kind": "bytes", "length": length} if self._file:
                    chunk, data = data[:length], data[length:]
                    self._digest.update(chunk)
                    self._file.write(chunk)
                case {"kind": "end", "sha256": sha256, "executable": executable}:
                    self._commit_file(sha256, executable)

    def _begin_file(self, name: str, size: int) -> None:
        if size > _BATCH_BYTES and size > (free_bytes := shutil.disk_usage(self._root).free):
            raise KernelError(
                f"{name!r} has {size} bytes, and the destination disk has {free_bytes} free. "
                "Free some space, or narrow `outputs`."
            )
        self._name, self._digest, self._file = name, hashlib.sha256(), self._partial_path.open("xb")

    def _commit_file(self, sha256: str | None, executable: bool) -> None:
        assert self._file
        self._file.close()
        self.last_sha256 = self._digest.hexdigest()
        if sha256 not in (None, self.last_sha256):
            raise KernelError(f"{self._name!r} was corrupted in transfer. Run the child again.")
        self._partial_path.chmod(0o755 if executable else 0o644)
        with files.open_parent(self._root, self._name, create=True) as (directory, name):
            os.rename(self._partial_path, name, dst_dir_fd=directory)
        self._file = None
