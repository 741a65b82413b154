"""Decides how each file of an input appears in a workspace.

Tools write an index beside their input, often after resolving symbolic links. So the directories
of an input are real and writable, and its files are regular files as far as that is cheap.
"""

import os
import stat
from collections import Counter
from dataclasses import dataclass
from typing import Literal

from osorch.contracts import limits
from osorch.contracts.discovery import STORE_DIRECTORY
from osorch.kernels.port import KernelInput

MAX_MOUNTED_FILES = 128
MAX_COPIED_FILES = 1000
MAX_COPIED_BYTES = 64 * limits.MIB
MAX_LISTED_ENTRIES = 50_000
# Exempt from the limits, so that one large input does not turn all others into links.
_MIN_FILES_PER_INPUT = 16
_SMALL_FILE_BYTES = 64 * 1024
# SQLite resolves links, and cannot read a WAL database without creating files beside it.
_SQLITE_SUFFIXES = (".db", ".db3", ".sqlite", ".sqlite3", ".gpkg", ".mbtiles")


@dataclass(slots=True)
class LayoutEntry:
    filename: str
    source: str
    method: Literal["directory", "link", "copy", "clone", "mount", "overlay", "mount_in_overlay"]
    """`clone` is a copy where the file system shares extents, and a link elsewhere."""
    size: int = 0


class InputLayout:
    """The limits above apply to all inputs of one instance together. It reads the disk."""

    def __init__(self, mode: str, *, writable: bool) -> None:
        self._mode, self._writable = mode, writable
        self._remaining_mounts = MAX_MOUNTED_FILES
        self._remaining_copies, self._remaining_bytes = MAX_COPIED_FILES, MAX_COPIED_BYTES

    def build_entries(self, kernel_input: KernelInput) -> list[LayoutEntry]:
        """Return the entries of `kernel_input`, each directory before its contents."""
        source = os.path.realpath(kernel_input.path)
        status = os.stat(source)
        has_namespaces = self._mode == "namespaces"
        root = LayoutEntry(kernel_input.filename, source, "mount" if has_namespaces else "link")
        if self._mode != "off" and (kernel_input.format or not self._writable):
            return [root]
        if not stat.S_ISDIR(status.st_mode):
            root.size = status.st_size
            if not has_namespaces:
                self._assign_copies([root])
            return [root]
        max_entries = limits.FILES_PER_FOLDER if self._mode == "off" else MAX_LISTED_ENTRIES
        entries = _list_directory(root, max_entries)
        files = _sort_by_priority([entry for entry in entries or () if entry.method != "directory"])
        if not has_namespaces:
            self._assign_copies(files)
            return entries or [root]
        mounted = files[: max(self._remaining_mounts, _MIN_FILES_PER_INPUT)]
        self._remaining_mounts -= len(mounted)
        needs_overlay = not entries or len(mounted) < len(files)
        for entry in mounted:
            entry.method = "mount_in_overlay" if needs_overlay else "mount"
        if entries and not needs_overlay:
            return entries
        root.method = "overlay"
        return [root, *mounted]

    def _assign_copies(self, files: list[LayoutEntry]) -> None:
        if self._mode == "off":  # Nothing would stop a write through a link.
            for entry in files:
                entry.method = "copy"
            return
        for entry in files[: max(self._remaining_copies, _MIN_FILES_PER_INPUT)]:
            self._remaining_copies -= 1
            if entry.filename.lower().endswith(_SQLITE_SUFFIXES):
                entry.method = "copy"
            elif entry.size <= max(self._remaining_bytes, _SMALL_FILE_BYTES):
                entry.method = "copy"
                self._remaining_bytes -= entry.size
            else:
                entry.method = "clone"


def _list_directory(root: LayoutEntry, max_entries: int) -> list[LayoutEntry] | None:
    """Follow links, as the input's hash does. Return None for over `max_entries` entries."""
    entries = [LayoutEntry(root.filename, root.source, "directory")]
    for parent in entries:
        if parent.method != "directory":
            continue
        with os.scandir(parent.source) as listing:
            for member in listing:
                filename = f"{parent.filename}/{member.name}"
                if member.name == STORE_DIRECTORY:
                    continue
                if member.is_dir():
                    entries.append(LayoutEntry(filename, member.path, "directory"))
                else:
                    entries.append(
                        LayoutEntry(filename, member.path, "link", member.stat().st_size)
                    )
                if len(entries) > max_entries:
                    return None
    return entries


def _sort_by_priority(files: list[LayoutEntry]) -> list[LayoutEntry]:
    """Databases first, then rare suffixes: the one .bam file among thousands of images."""
    suffixes = {entry.filename: entry.filename.rpartition(".")[2] for entry in files}
    suffix_counts = Counter(suffixes.values())
    return sorted(
        files,
        key=lambda entry: (
            not entry.filename.lower().endswith(_SQLITE_SUFFIXES),
            suffix_counts[suffixes[entry.filename]] if "." in entry.filename else len(files),
            entry.filename,
        ),
    )
