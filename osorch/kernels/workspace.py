"""Stages inputs in a child's working directory, checks them, and removes them at the end.

The child may modify the directory concurrently, so the host uses descriptors and follows no link.
"""

import asyncio
import contextlib
import fcntl
import os
import shutil
import stat
import threading
from collections.abc import Iterator, Sequence
from itertools import groupby
from pathlib import Path, PurePosixPath
from typing import BinaryIO

from osorch.contracts import limits
from osorch.contracts.errors import KernelError
from osorch.formats.files import CREATE_FLAGS, open_directory
from osorch.kernels.file_changes import IGNORED_DIRECTORIES, ChangeTracker, walk_subtree
from osorch.kernels.input_layout import InputLayout, LayoutEntry
from osorch.kernels.port import KernelInput

_FICLONE = 0x40049409

type Identity = tuple[int, int, int]


def _get_identity(status: os.stat_result) -> Identity:
    """An inode number alone would also match a new file that reuses it."""
    return status.st_ino, status.st_mtime_ns, status.st_size


def _restore_access(path: str, depth: int = 0) -> None:
    with contextlib.suppress(OSError):
        mode = os.lstat(path).st_mode
        required_bits = 0o700 if stat.S_ISDIR(mode) else 0o400 if stat.S_ISREG(mode) else 0
        if mode & required_bits != required_bits:
            os.chmod(path, mode | required_bits)
        if stat.S_ISDIR(mode) and depth < limits.FOLDER_DEPTH:
            for entry in list(os.scandir(path)):
                if not entry.is_symlink():
                    _restore_access(entry.path, depth + 1)


def _copy_file(entry: LayoutEntry, directory: int, name: str) -> None:
    with (
        open(entry.source, "rb") as source,
        open(os.open(name, CREATE_FLAGS, 0o600, dir_fd=directory), "wb") as target,
    ):
        try:
            fcntl.ioctl(target, _FICLONE, source.fileno())
        except OSError:
            if entry.method == "clone":
                os.unlink(name, dir_fd=directory)
                entry.method = "link"
                return
            shutil.copyfileobj(source, target)
            target.flush()
        entry.method, status = "copy", os.fstat(source.fileno())
        os.fchmod(target.fileno(), 0o555 if status.st_mode & 0o111 else 0o444)
        # Tools compare an index's mtime with its data's.
        os.utime(target.fileno(), ns=(status.st_atime_ns, status.st_mtime_ns))


class Workspace:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.inputs: dict[str, KernelInput] = {}
        self.entries: dict[str, LayoutEntry] = {}
        """The files and overlays of the inputs, by filename."""
        self._statuses: dict[str, os.stat_result] = {}
        """The status of each copy and mount point when it was created."""
        self._identities: set[Identity] = set()
        self._overlays: list[LayoutEntry] = []
        self._reported_overlay_changes: set[tuple[str, Identity]] = set()
        self._created_directories: set[str] = set()
        self.tracker = ChangeTracker(path, self.is_input)
        # A cancelled start leaves its staging thread running while `clean_up` begins.
        self._staging_lock = threading.Lock()
        self._is_cleaned_up = False

    @contextlib.contextmanager
    def _open_parent(self, filename: str) -> Iterator[tuple[int, str]]:
        *components, name = PurePosixPath(filename).parts or ("..",)
        if {"..", "/"} & {*components, name} or "\0" in filename:
            raise KernelError(f"The input name {filename!r} leads out of the workspace.")
        with open_directory(self.path, components, self._created_directories.add) as directory:
            yield directory, name

    def create_file(self, filename: str) -> BinaryIO:
        with self._open_parent(filename) as (directory, name):
            return open(os.open(name, CREATE_FLAGS, 0o644, dir_fd=directory), "wb")

    async def stage_inputs(
        self, inputs: Sequence[KernelInput], layout: InputLayout, *, overwrite: bool = False
    ) -> None:
        """`overwrite` replaces existing files, such as those of a kernel whose host was killed."""

        def stage_all() -> None:
            for kernel_input in inputs:
                with self._staging_lock:
                    if not self._is_cleaned_up:
                        self._stage_input(kernel_input, layout, overwrite)

        if inputs:
            await asyncio.to_thread(stage_all)

    def _stage_input(self, kernel_input: KernelInput, layout: InputLayout, overwrite: bool) -> None:
        filename = kernel_input.filename
        try:
            if filename in self.inputs:
                self._remove_input(filename)
            entries = layout.build_entries(kernel_input)
            for _, siblings in groupby(entries, lambda entry: entry.filename.rpartition("/")[0]):
                self._create_entries(list(siblings), overwrite=overwrite)
            self.inputs[filename] = kernel_input
        except OSError as error:
            raise KernelError(
                f"Cannot put the input {filename!r} in the workspace: {error.strerror}. "
                "Check that it still exists, and that nothing else there has its name."
            ) from None

    def _remove_input(self, filename: str) -> None:
        for entry in list(self.entries.values()):
            is_member = f"{entry.filename}/".startswith(f"{filename}/")
            if is_member and entry.method in ("link", "copy"):
                with self._open_parent(entry.filename) as (directory, name):
                    os.unlink(name, dir_fd=directory)
                del self.entries[entry.filename]

    def _create_entries(self, siblings: Sequence[LayoutEntry], *, overwrite: bool) -> None:
        if siblings[0].method == "mount_in_overlay":  # The overlay supplies the mount points.
            self.entries |= {entry.filename: entry for entry in siblings}
            return
        with self._open_parent(siblings[0].filename) as (directory, _):
            for entry in siblings:
                name = entry.filename.rpartition("/")[2]
                try:
                    self._create_entry(entry, directory, name)
                except FileExistsError:
                    if not overwrite:
                        raise
                    os.unlink(name, dir_fd=directory)
                    self._create_entry(entry, directory, name)

    def _create_entry(self, entry: LayoutEntry, directory: int, name: str) -> None:
        if entry.method in ("copy", "clone"):
            _copy_file(entry, directory, name)
        if entry.method == "link":
            os.symlink(entry.source, name, dir_fd=directory)
        elif entry.method == "mount" and not os.path.isdir(entry.source):
            os.close(os.open(name, CREATE_FLAGS, 0o644, dir_fd=directory))
        elif entry.method != "copy":
            try:
                os.mkdir(name, dir_fd=directory)
            except FileExistsError:  # It may hold the outputs of an earlier kernel.
                if not stat.S_ISDIR(os.lstat(name, dir_fd=directory).st_mode):
                    raise
            self._created_directories.add(entry.filename)
        if entry.method in ("copy", "mount"):
            self._statuses[entry.filename] = status = os.lstat(name, dir_fd=directory)
            self._identities.add(_get_identity(status))
        if entry.method == "overlay":
            self._overlays.append(entry)
            self.tracker.unwatchable_directories.append(entry.filename)
        if entry.method != "directory":
            self.entries[entry.filename] = entry

    def get_copy_inodes(self) -> list[int]:
        copies = (name for name, entry in self.entries.items() if entry.method == "copy")
        return [self._statuses[name].st_ino for name in copies]

    def is_input(self, filename: str, status: os.stat_result) -> bool:
        """Whether the entry `filename`, whose `status` is from lstat, belongs to an input."""
        if stat.S_ISDIR(status.st_mode):
            return False
        entry = self.entries.get(filename)
        return (
            _get_identity(status) in self._identities
            or bool(entry and entry.method in ("link", "copy"))
            or bool(self._overlays and self._stat_overlay_source(filename))
        )

    def _stat_overlay_source(self, filename: str) -> os.stat_result | None:
        for overlay in self._overlays:
            if filename.startswith(f"{overlay.filename}/"):
                with contextlib.suppress(OSError):
                    return os.lstat(overlay.source + filename[len(overlay.filename) :])
        return None

    def restore_modified_inputs(self) -> list[str]:
        """Return the input files that were removed, moved or changed, and restore what can be."""
        touched = self.tracker.get_touched()
        names = self.entries if touched is None else sorted(touched & self.entries.keys())
        modified = [name for name in names if not self._is_intact(self.entries[name])]
        for entry in (self.entries[name] for name in modified):
            if entry.method in ("link", "copy"):  # The source itself is never modified.
                with contextlib.suppress(OSError):
                    self._create_entries([entry], overwrite=True)
        return modified + self._find_overlay_changes()

    def _is_intact(self, entry: LayoutEntry) -> bool:
        path = f"{self.path}/{entry.filename}"
        try:
            if entry.method == "link":
                return os.readlink(path) == entry.source
            if entry.method == "overlay":
                return stat.S_ISDIR(os.lstat(path).st_mode)
            # A mount point itself cannot be moved, only a directory around it.
            if entry.method != "copy" and (entry.method != "mount" or "/" not in entry.filename):
                return True
            status, expected = os.lstat(path), self._statuses[entry.filename]
        except OSError:
            return False
        has_same_mode = status.st_mode == expected.st_mode
        return has_same_mode and _get_identity(status) == _get_identity(expected)

    def _find_overlay_changes(self) -> list[str]:
        """An overlay copies a file on write, and marks a removal with a device node."""
        changed = []
        for overlay in self._overlays:
            for filename, _, status in walk_subtree(self.path, overlay.filename):
                source = not stat.S_ISDIR(status.st_mode) and self._stat_overlay_source(filename)
                change = filename, _get_identity(status)
                if not source or change in self._reported_overlay_changes:
                    continue
                if _get_identity(source)[1:] != change[1][1:] or source.st_mode != status.st_mode:
                    self._reported_overlay_changes.add(change)
                    changed.append(filename)
        return changed

    def clean_up(self) -> None:
        """Leave only the files that the child wrote, and make them readable. It must be dead."""
        with self._staging_lock:
            self._is_cleaned_up = True
        self.tracker.close()
        _restore_access(str(self.path))
        targets = {entry.source for entry in self.entries.values() if entry.method == "link"}
        for filename, directory, status in walk_subtree(self.path, ""):
            name, is_staged = filename.rpartition("/")[2], _get_identity(status) in self._identities
            with contextlib.suppress(OSError):
                if not stat.S_ISDIR(status.st_mode):
                    if self.is_input(filename, status) or (
                        stat.S_ISLNK(status.st_mode)
                        and os.readlink(name, dir_fd=directory) in targets
                    ):
                        os.unlink(name, dir_fd=directory)
                elif name in IGNORED_DIRECTORIES:
                    shutil.rmtree(name, dir_fd=directory)
                elif is_staged or filename in self._created_directories:
                    os.rmdir(name, dir_fd=directory)
