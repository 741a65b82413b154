"""Content-addressed files and directories. Every method blocks, and is thread-safe."""

import hashlib
import os
import re
import secrets
import stat
import time
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from operator import attrgetter
from pathlib import Path

import psutil

from osorch.contracts import limits
from osorch.contracts.errors import DamagedStore, InvalidRequest
from osorch.contracts.results import FreedCounts
from osorch.formats import files, sqlite_files
from osorch.formats.files import Content, FileSource

# A second write within one tick can leave a file's timestamps unchanged.
_CLOCK_TICK_NS = 2 * 10**9
_FINE_CLOCK_TICK_NS = 20 * 10**6
_MAX_SYNCED_COPY_BYTES = 16 * limits.MIB
# Part of each stat signature, since a power failure can damage a file without changing its stat.
_BOOT_TIME = psutil.boot_time()
_SUFFIXES = re.compile(r"(\.[A-Za-z0-9]{1,10}){1,2}$")
_OBJECT_LOCATION = re.compile(r"objects/[0-9a-f]{2}/[0-9a-f]{64}[.A-Za-z0-9]*")
_get_stat_fields = attrgetter("st_ino", "st_size", "st_mtime_ns")


@dataclass(frozen=True)
class StoredObject:
    content: Content
    location: str
    """`objects/...` in the store; for a reference, a path that is absolute or in the project."""
    stat_signature: str | None
    """Changes whenever the content may have changed. None means that it must be hashed again."""


class ObjectStore:
    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._staging_directory = directory / "staging"
        files.remove_path(self._staging_directory)
        self._staging_directory.mkdir()

    def resolve_location(self, location: str, *, by_reference: bool) -> Path:
        if by_reference:
            return self._directory.parent / location
        if not _OBJECT_LOCATION.fullmatch(location):
            raise DamagedStore.from_cause(f"it has the invalid object location {location!r}")
        return self._directory / location

    def create_staging_path(self) -> Path:
        return self._staging_directory / secrets.token_hex(8)

    def copy_in(self, source: FileSource, filename: str) -> StoredObject:
        staged = self.create_staging_path()
        try:
            content = files.hash_content(source, staged, snapshot_databases=True)
            # The original remains, so a long wait for the disk would protect nothing.
            is_large_copy = content.size > _MAX_SYNCED_COPY_BYTES and not source.beneath
            return self._commit_object(staged, content, filename, durable=not is_large_copy)
        finally:
            files.remove_path(staged)

    def move_in(self, path: Path, filename: str) -> StoredObject:
        """Store a file that no process writes any more, without copying it if possible."""
        source = FileSource(path.name, path.parent)
        status = path.lstat()
        if status.st_nlink > 1 or not stat.S_ISREG(status.st_mode):
            return self.copy_in(source, filename)
        path.chmod(stat.S_IMODE(status.st_mode) | 0o400)
        if files.is_live_database(source, status):
            return self.copy_in(source, filename)
        return self._commit_object(path, files.hash_content(source), filename)

    def write_bytes(self, data: bytes, filename: str) -> StoredObject:
        staged = self.create_staging_path()
        try:
            staged.write_bytes(data)
            content = Content("file", hashlib.sha256(data).hexdigest(), len(data))
            return self._commit_object(staged, content, filename)
        finally:
            staged.unlink(missing_ok=True)

    def create_reference(self, path: Path) -> StoredObject:
        path, project = path.resolve(), self._directory.parent
        if self._directory.is_relative_to(path) or path.is_relative_to(self._directory):
            raise InvalidRequest(
                f"A reference to {path} would expose the store. Pass a subdirectory."
            )
        signature = self.compute_stat_signature(path, by_reference=True)
        location = path.relative_to(project) if path.is_relative_to(project) else path
        return StoredObject(files.hash_content(FileSource(path)), str(location), signature)

    @staticmethod
    def compute_stat_signature(path: Path, *, by_reference: bool) -> str | None:
        statuses = [("", path.stat())]
        if stat.S_ISDIR(statuses[0][1].st_mode):
            with FileSource(path).open_descriptor() as descriptor:
                members = files.walk_members(descriptor, follow=True)
                statuses += [(name, status) for name, _, status in members]
        elif files.may_be_database(statuses[0][1]):
            for suffix in sqlite_files.LOG_SUFFIXES:
                with suppress(OSError):
                    statuses.append((suffix, os.stat(f"{path.resolve()}{suffix}")))
        newest_ctime = max(status.st_ctime_ns for _, status in statuses)
        tick = _FINE_CLOCK_TICK_NS if newest_ctime % 10**9 else _CLOCK_TICK_NS
        if by_reference and time.time_ns() - newest_ctime < tick:
            return None
        fields = [
            (name, *_get_stat_fields(status), by_reference and status.st_ctime_ns)
            for name, status in statuses
        ]
        return hashlib.sha256(repr([_BOOT_TIME, fields]).encode()).hexdigest()[:32]

    def remove_unreferenced(
        self, referenced: Collection[str], candidates: Collection[str] | None = None
    ) -> FreedCounts:
        """Delete the objects at locations not in `referenced`: all, or only `candidates`."""
        freed = FreedCounts()
        for path in self._directory.glob("objects/*/*"):
            location = str(path.relative_to(self._directory))
            if location not in referenced and (candidates is None or location in candidates):
                members = path.rglob("*") if path.is_dir() else [path]
                freed.bytes += sum(member.lstat().st_size for member in members if member.is_file())
                freed.objects += 1
                self._remove_object(path)
        return freed

    def _remove_object(self, path: Path) -> None:
        # Renamed first, so that an interruption never leaves a partial directory under a hash.
        files.remove_path(path.rename(self.create_staging_path()))

    def _commit_object(
        self, staged: Path, content: Content, filename: str, *, durable: bool = True
    ) -> StoredObject:
        # The suffix is preserved, because many readers choose a format by it.
        suffixes = _SUFFIXES.search(filename)
        name = content.sha256 + (suffixes.group() if suffixes else "")
        location = f"objects/{name[:2]}/{name}"
        target = self._directory / location
        if not self._verify_object(target, content):
            members = [*staged.rglob("*"), staged] if content.kind == "folder" else [staged]
            for member in members:
                _make_read_only(member)
            if durable:
                files.sync_paths(members)
            target.parent.mkdir(parents=True, exist_ok=True)
            try:
                staged.rename(target)
            except OSError:
                # Another thread may have stored the same directory.
                if not self._verify_object(target, content):
                    raise
            if durable:
                files.sync_path(target.parent)
        elif content.kind == "file" and staged.stat().st_mode & 0o111:
            target.chmod(0o555)
        signature = self.compute_stat_signature(target, by_reference=False)
        return StoredObject(content, location, signature)

    def _verify_object(self, target: Path, content: Content) -> bool:
        """Return whether `target` has `content`. Delete it if it is damaged."""
        if not os.path.lexists(target):
            return False
        if not target.is_symlink() and files.hash_content(FileSource(target)) == content:
            return True
        self._remove_object(target)
        return False


def _make_read_only(path: Path) -> None:
    status = path.stat()
    if stat.S_ISREG(status.st_mode):
        path.chmod(0o555 if status.st_mode & 0o111 else 0o444)
    # Backdated, so that any later write changes the stat signature.
    backdated_ns = time.time_ns() - _CLOCK_TICK_NS
    os.utime(path, ns=(backdated_ns, backdated_ns))
