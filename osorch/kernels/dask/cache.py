"""A worker's copies of inputs, by hash. Every host and child on the worker shares them."""

import asyncio
import secrets
import shutil
from collections import Counter, defaultdict
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from pathlib import Path

from osorch.contracts.errors import KernelError, OsorchError
from osorch.formats import files
from osorch.kernels.dask.rpc import Payload
from osorch.kernels.dask.transfer import ROOT_NAME, FileReceiver, run_in_thread
from osorch.store.objects import ObjectStore

_RESERVED_BYTES = 5 << 30
_RESERVED_FRACTION = 0.1


class InputCache:
    def __init__(self, directory: Path) -> None:
        directory.mkdir(mode=0o700, parents=True)
        self.directory = directory
        self._cached: dict[str, None] = {}
        """The least recently used hash comes first."""
        self.pin_counts: Counter[str] = Counter()
        """A copy is not evicted while its count is positive."""
        self._locks: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._local_hashes: dict[Path, tuple[str, str]] = {}

    async def resolve_input(
        self, sha256: str, host_path: Path, executable: bool, download: AsyncGenerator[Payload]
    ) -> Path:
        """Return this worker's path for the pinned content that the host has at `host_path`.

        `download` is the host's `send_input` stream, which is started only if necessary.
        """
        path = self.directory / sha256
        async with aclosing(download), self._locks[sha256]:
            # A system's cleanup of old temporary files may have deleted the copy.
            if sha256 not in self._cached or not path.exists():
                if await run_in_thread(self._hash_local_path, host_path) == sha256:
                    return host_path
                await self._download_input(download, sha256)
            self._cached[sha256] = self._cached.pop(sha256, None)
        if executable and path.is_file():
            path.chmod(0o555)
        return path

    def _hash_local_path(self, path: Path) -> str | None:
        """A file at the host's path may be the host's file, or another with the same name."""
        with suppress(OSError, OsorchError):
            stat_signature = ObjectStore.compute_stat_signature(path, by_reference=True)
            if (cached := self._local_hashes.get(path)) and cached[0] == stat_signature:
                return cached[1]
            sha256 = files.hash_content(files.FileSource(path)).sha256
            if stat_signature:
                self._local_hashes[path] = stat_signature, sha256
            return sha256
        return None

    async def _download_input(self, download: AsyncGenerator[Payload], sha256: str) -> None:
        size = (await anext(download))["size"]
        await self._evict_copies(size)
        if size > (free_bytes := shutil.disk_usage(self.directory).free):
            raise KernelError(
                f"An input has {size} bytes, and the worker's disk has {free_bytes} free. "
                "Start the worker with a larger --local-directory."
            )
        staging = self.directory / f"staging-{secrets.token_hex(8)}"
        staging.mkdir()
        receiver = FileReceiver(staging)
        try:
            await receiver.receive_files(download)
            await run_in_thread(self._commit_copy, staging / ROOT_NAME, sha256, receiver)
        finally:
            await run_in_thread(files.remove_path, staging)

    def _commit_copy(self, path: Path, sha256: str, receiver: FileReceiver) -> None:
        is_file, source = path.is_file(), files.FileSource(path)
        if sha256 != (receiver.last_sha256 if is_file else files.hash_content(source).sha256):
            raise KernelError(
                f"An input did not reach the worker with its hash, {sha256[:12]}. "
                "If it was modified meanwhile, add it again."
            )
        for member in [path] if is_file else filter(Path.is_file, path.rglob("*")):
            member.chmod(member.stat().st_mode & 0o555)
        files.remove_path(self.directory / sha256)
        path.rename(self.directory / sha256)

    async def _evict_copies(self, required_bytes: int) -> None:
        for sha256 in list(self._cached):
            disk = shutil.disk_usage(self.directory)
            if disk.free - required_bytes > min(_RESERVED_BYTES, disk.total * _RESERVED_FRACTION):
                return
            if sha256 in self._cached and not self.pin_counts[sha256]:
                del self._cached[sha256]
                discarded = self.directory / f"discarded-{secrets.token_hex(8)}"
                with suppress(FileNotFoundError):
                    (self.directory / sha256).rename(discarded)
                await asyncio.to_thread(files.remove_path, discarded)
