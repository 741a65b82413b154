"""Reads, writes, walks and hashes files in directories that untrusted code can modify."""

import ctypes
import errno
import fcntl
import hashlib
import os
import shutil
import stat
import subprocess
import sys
from collections import deque
from collections.abc import Callable, Container, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, Literal

from osorch.contracts import limits
from osorch.contracts.discovery import STORE_DIRECTORY
from osorch.contracts.errors import InvalidRequest, LimitExceeded
from osorch.formats import sqlite_files
from osorch.formats.filenames import check_filename

CREATE_FLAGS = os.O_WRONLY | os.O_CREAT | os.O_EXCL
_READ_FLAGS = os.O_RDONLY | os.O_NONBLOCK  # Without O_NONBLOCK, opening a FIFO would hang.
_DIRECTORY_FLAGS = _READ_FLAGS | os.O_DIRECTORY | os.O_NOFOLLOW
_MAX_PENDING_CHUNKS = 8
_MIN_FILES_FOR_SYNCFS = 500

type TreeEntry = tuple[str, int, os.stat_result]
"""A relative path, a descriptor that is open until the walk resumes, and the path's status."""


@dataclass(frozen=True)
class Content:
    kind: Literal["file", "folder"]
    sha256: str
    size: int


@dataclass(frozen=True)
class FileSource:
    """A path to read. If `beneath` is set, `path` is relative to it and no link is followed."""

    path: str | Path
    beneath: Path | None = None

    @contextmanager
    def open_descriptor(self) -> Iterator[int]:
        if self.beneath:
            with open_parent(self.beneath, str(self.path)) as (directory, name):
                descriptor = os.open(name, _READ_FLAGS | os.O_NOFOLLOW, dir_fd=directory)
        else:
            descriptor = os.open(self.path, _READ_FLAGS)
        with closing_descriptor(descriptor):
            yield descriptor

    def open_sibling(self, suffix: str) -> BinaryIO:
        """Open the file whose name is `path` plus `suffix`."""
        if not self.beneath:
            return sqlite_files.create_opener(self.path)(suffix)
        with FileSource(f"{self.path}{suffix}", self.beneath).open_descriptor() as descriptor:
            return open(os.dup(descriptor), "rb")

    def read_bytes(self, max_bytes: int) -> bytes:
        with self.open_descriptor() as descriptor:
            status = os.fstat(descriptor)
            if not stat.S_ISREG(status.st_mode):
                raise InvalidRequest(f"{self.path} is not a regular file.")
            if (size := status.st_size) > max_bytes:
                raise LimitExceeded(f"{self.path} has {size} bytes; the limit is {max_bytes}.")
            with open(descriptor, "rb", closefd=False) as file:
                return file.read(max_bytes)


@contextmanager
def closing_descriptor(descriptor: int) -> Iterator[int]:
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def open_regular_file(path: str | Path, directory: int | None = None) -> BinaryIO:
    """Open `path`, relative to the descriptor `directory`. Raise OSError for a link or a FIFO."""
    descriptor = os.open(path, _READ_FLAGS | os.O_NOFOLLOW, dir_fd=directory)
    if not stat.S_ISREG(os.fstat(descriptor).st_mode):
        os.close(descriptor)
        raise OSError("it is not a regular file")
    return open(descriptor, "rb")


@contextmanager
def open_directory(
    root: str | Path, components: Sequence[str], on_create: Callable[[str], object] | None = None
) -> Iterator[int]:
    """Open the directory `components` under `root`, without following any link.

    With `on_create`, missing directories are created, and it receives their relative paths.
    """
    descriptor = os.open(root, _DIRECTORY_FLAGS)
    try:
        for depth, component in enumerate(components, 1):
            if on_create:
                with suppress(FileExistsError):
                    os.mkdir(component, dir_fd=descriptor)
                    on_create("/".join(components[:depth]))
            parent, descriptor = descriptor, os.open(component, _DIRECTORY_FLAGS, dir_fd=descriptor)
            os.close(parent)
        yield descriptor
    finally:
        os.close(descriptor)


@contextmanager
def open_parent(root: Path, relative: str, *, create: bool = False) -> Iterator[tuple[int, str]]:
    """Yield the descriptor of the parent of `relative`, and the last component of `relative`."""
    *components, name = check_filename(relative).split("/")
    # `root` is trusted, and the trailing "." allows it to be a link.
    with open_directory(f"{root}/.", components, (lambda _: None) if create else None) as directory:
        yield directory, name


def write_beneath(root: Path, relative: str, content: bytes) -> None:
    with open_parent(root, relative, create=True) as (directory, name):
        with suppress(FileNotFoundError):
            os.unlink(name, dir_fd=directory)
        with open(os.open(name, CREATE_FLAGS, 0o644, dir_fd=directory), "wb") as file:
            file.write(content)


def remove_beneath(root: Path, relative: str) -> None:
    with (
        suppress(FileNotFoundError, NotADirectoryError),
        open_parent(root, relative) as (directory, name),
    ):
        if stat.S_ISDIR(os.lstat(name, dir_fd=directory).st_mode):
            shutil.rmtree(name, dir_fd=directory)
        else:
            os.unlink(name, dir_fd=directory)


def walk_tree(
    root: Path,
    subdirectory: str = "",
    *,
    should_descend: Callable[[str], bool],
    on_directory: Callable[[int, str], None] | None = None,
) -> Iterator[TreeEntry]:
    """Yield each entry with its parent's descriptor, and a directory after its contents.

    It follows no link, and skips what is missing or unreadable. Paths are relative to `root`.
    `on_directory` receives each directory's descriptor and path prefix before it is listed.
    """

    def walk_directory(directory: int, prefix: str) -> Iterator[TreeEntry]:
        if on_directory:
            on_directory(directory, prefix)
        with os.scandir(directory) as entries:
            for entry in entries:
                relative = prefix + entry.name
                try:
                    status = entry.stat(follow_symlinks=False)
                    if stat.S_ISDIR(status.st_mode) and should_descend(relative):
                        child = os.open(entry.name, _DIRECTORY_FLAGS, dir_fd=directory)
                        with closing_descriptor(child):
                            yield from walk_directory(child, f"{relative}/")
                except OSError:
                    continue
                yield relative, directory, status

    components = subdirectory.split("/") if subdirectory else []
    with suppress(OSError), open_directory(root, components) as descriptor:
        yield from walk_directory(descriptor, subdirectory and f"{subdirectory}/")


def walk_members(
    root: int, *, follow: bool, excluded: Container[str] = (), include_stores: bool = False
) -> Iterator[TreeEntry]:
    """Yield each member of an artifact with its own descriptor, depth first and sorted by name.

    Unlike `walk_tree`, it raises for a member that cannot be opened.
    """
    flags = _READ_FLAGS if follow else _READ_FLAGS | os.O_NOFOLLOW

    def walk_directory(directory: int, prefix: str) -> Iterator[TreeEntry]:
        if prefix.count("/") > limits.FOLDER_DEPTH:
            raise LimitExceeded(f"{prefix[:200]} nests too deeply. Check it for a loop of links.")
        for name in sorted(os.listdir(directory)):
            if prefix + name in excluded or (name == STORE_DIRECTORY and not include_stores):
                continue
            try:
                member = os.open(name, flags, dir_fd=directory)
            except OSError as error:
                raise OSError(error.errno, error.strerror, prefix + name) from None
            with closing_descriptor(member):
                status = os.fstat(member)
                yield prefix + name, member, status
                if stat.S_ISDIR(status.st_mode):
                    yield from walk_directory(member, f"{prefix}{name}/")

    for index, entry in enumerate(walk_directory(root, "")):
        if index >= limits.FILES_PER_FOLDER:
            raise LimitExceeded(
                f"A directory may hold at most {limits.FILES_PER_FOLDER} files. Archive it."
            )
        yield entry


def hash_content(
    source: FileSource,
    copy_to: Path | None = None,
    *,
    snapshot_databases: bool = False,
    include_stores: bool = False,
) -> Content:
    """Hash a file or directory, and copy it to `copy_to` in the same pass.

    A directory's hash is that of its listing: for each member, depth first and sorted by name, its
    own hash (`folder` for a directory), a space, its relative path and a NUL.

    With `snapshot_databases`, a SQLite database and its pending log become one file in the copy.
    """

    def hash_file(file: FileSource, descriptor: int, target: Path | None) -> Content:
        if target and snapshot_databases and is_live_database(file, os.fstat(descriptor)):
            sqlite_files.write_snapshot(file.open_sibling, target, str(file.path))
            name = str(file.path).removeprefix(f"{source.path}/")
            sidecars.update(name + suffix for suffix in sqlite_files.SIDECAR_SUFFIXES)
            return hash_content(FileSource(target))
        return _hash_regular_file(descriptor, str(file.path), target)

    sidecars: set[str] = set()
    with source.open_descriptor() as root:
        if not stat.S_ISDIR(os.fstat(root).st_mode):
            return hash_file(source, root, copy_to)
        if copy_to:
            copy_to.mkdir()
        listing, size = hashlib.sha256(b"osorch folder\0"), 0
        for relative, member, status in walk_members(
            root, follow=not source.beneath, excluded=sidecars, include_stores=include_stores
        ):
            target, digest = copy_to / relative if copy_to else None, "folder"
            if not stat.S_ISDIR(status.st_mode):
                file = FileSource(f"{source.path}/{relative}", source.beneath)
                content = hash_file(file, member, target)
                digest, size = content.sha256, size + content.size
            elif target:
                target.mkdir()
            listing.update(os.fsencode(f"{digest} {relative}\0"))
        return Content("folder", listing.hexdigest(), size)


def hash_untrusted_path(path: Path) -> str:
    """Return the hash of everything in `path`. Raise OSError for a link or any other failure."""
    try:
        return hash_content(FileSource(path.name, path.parent), include_stores=True).sha256
    except (InvalidRequest, LimitExceeded) as error:
        raise OSError(str(error)) from None


def is_live_database(source: FileSource, status: os.stat_result) -> bool:
    # A member of a child's directory may have a name that `check_filename` rejects.
    with suppress(InvalidRequest):
        return may_be_database(status) and sqlite_files.has_pending_log(source.open_sibling)
    return False


def may_be_database(status: os.stat_result) -> bool:
    """A SQLite database is a whole number of pages, so most files need no further check."""
    size = status.st_size
    return stat.S_ISREG(status.st_mode) and size > 0 and size % sqlite_files.MIN_PAGE_BYTES == 0


def _hash_regular_file(descriptor: int, name: str, copy_to: Path | None) -> Content:
    before = os.fstat(descriptor)
    if not stat.S_ISREG(before.st_mode):
        raise InvalidRequest(f"{name} is neither a file nor a directory. Save its data to a file.")
    if copy_to:
        with copy_to.open("xb") as target:
            content = _hash_stream(descriptor, target)
        copy_to.chmod(0o755 if before.st_mode & 0o111 else 0o644)
    else:
        content = _hash_stream(descriptor, None)
    after = os.fstat(descriptor)
    if (before.st_size, before.st_mtime_ns) != (after.st_size, after.st_mtime_ns):
        raise InvalidRequest(f"{name} changed while it was read. Add it once it is complete.")
    return content


def _hash_stream(descriptor: int, target: BinaryIO | None) -> Content:
    digest, size = hashlib.sha256(), 0
    writes: deque[Future[int]] = deque()
    with ThreadPoolExecutor(1) as writer:  # It starts its thread only for a second chunk.
        while chunk := os.read(descriptor, limits.MIB):
            if target and size:
                writes.append(writer.submit(target.write, chunk))
            elif target:
                target.write(chunk)
            digest.update(chunk)
            size += len(chunk)
            if len(writes) > _MAX_PENDING_CHUNKS:
                writes.popleft().result()
        for write in writes:
            write.result()
    return Content("file", digest.hexdigest(), size)


def sync_path(path: Path) -> None:
    with FileSource(path).open_descriptor() as descriptor:
        sync_descriptor(descriptor)


def sync_descriptor(descriptor: int) -> None:
    if sys.platform == "darwin":  # On macOS, fsync does not flush the drive's cache.
        fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
    else:
        os.fsync(descriptor)


def sync_paths(paths: Sequence[Path]) -> None:
    """Sync `paths`, which share one file system. One syncfs is faster than many fsyncs."""
    if len(paths) < _MIN_FILES_FOR_SYNCFS or sys.platform != "linux":
        for path in paths:
            sync_path(path)
        return
    with FileSource(paths[0]).open_descriptor() as descriptor:
        if ctypes.CDLL(None, use_errno=True).syncfs(descriptor):
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def remove_path(path: Path) -> None:
    """Remove a file or a tree, even one that is unreadable or too deep for `rmtree`."""
    if path.is_symlink() or not path.is_dir():
        path.unlink(missing_ok=True)
        return
    try:
        shutil.rmtree(path)
    except OSError as error:  # `rmtree` keeps a descriptor open for each level.
        if error.errno not in (errno.EACCES, errno.EPERM, errno.EMFILE):
            raise
        subprocess.run(["chmod", "-R", "u+rwX", path.absolute()], capture_output=True)
        subprocess.run(["rm", "-rf", path.absolute()], capture_output=True)


def convert_os_error(error: OSError, path: str | Path) -> InvalidRequest:
    hints = {
        errno.ENOENT: "Check the name, and that no link is broken.",
        errno.ELOOP: "Links are not followed here; name the file itself.",
        errno.ENOSPC: "Free some space, or add a large file with copy=False.",
        errno.EDQUOT: "Free some space, or add a large file with copy=False.",
    }
    member = f" ({error.filename})" if not str(path).endswith(str(error.filename or "")) else ""
    hint = hints.get(error.errno or 0, "Check its permissions.")
    return InvalidRequest(f"Cannot use {path}{member}: {error.strerror}. {hint}")
