"""Finds the files that were written in a directory tree, at a cost proportional to the writes.

A file counts as written when its stat signature changes. A small tree is scanned whole. In a large
one inotify selects the files to compare, and a periodic full scan finds what it missed.
"""

import asyncio
import contextlib
import heapq
import os
import stat
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from pathlib import Path

lazy from inotify_simple import INotify, flags, masks

from osorch.contracts import limits
from osorch.formats.files import TreeEntry, walk_tree

IGNORED_DIRECTORIES = frozenset({"__pycache__", ".ipynb_checkpoints"})
_MAX_SMALL_TREE_ENTRIES = 200
_MAX_UNOBSERVED_FILES = 64
_FULL_SCAN_INTERVAL_RATIO = 50
"""The periodic full scan is due after this multiple of its own duration."""
_FILE_CLOCK = 5  # CLOCK_REALTIME_COARSE, the source of file timestamps on Linux.


def _is_tracked_directory(name: str) -> bool:
    is_ignored = name.rpartition("/")[2] in IGNORED_DIRECTORIES
    return not is_ignored and name.count("/") < limits.FOLDER_DEPTH


def walk_subtree(
    root: Path, name: str, on_directory: Callable[[int, str], None] | None = None
) -> Iterator[TreeEntry]:
    """Walk the directory `name` under `root`, or `root` for "", except for cache directories."""
    return walk_tree(root, name, should_descend=_is_tracked_directory, on_directory=on_directory)


class ChangeTracker:
    def __init__(self, root: Path, is_input: Callable[[str, os.stat_result], bool]) -> None:
        self._root, self._is_input = root, is_input
        self.unwatchable_directories: list[str] = []
        """Scanned on every call, because writes there may cause no event."""
        self._signatures: dict[str, tuple[int, int, int, int]] = {}
        self._newest_ctime_ns = 0
        self._is_large = self._is_closed = False
        self._lock = threading.Lock()
        self._inotify: INotify | None = None
        self._watch_prefixes: dict[int, str] = {}
        self._needs_full_scan = True
        self._next_scan_time = 0.0
        self._touched: set[str] = set()
        self._new_directories: set[str] = set()
        # A write through a memory map causes no event, so open files are always compared.
        self._open_counts: Counter[str] = Counter()
        self._unobserved_files: list[str] = []
        """The largest files that may have been opened before their directory was watched."""

    async def find_written(self) -> list[str]:
        """Return the files written since the last call."""
        if not self._is_large:
            entries = list(islice(walk_subtree(self._root, ""), _MAX_SMALL_TREE_ENTRIES + 1))
            if len(entries) <= _MAX_SMALL_TREE_ENTRIES:
                return self._replace_signatures(entries)
            self._is_large = True
        return await asyncio.to_thread(self._find_written_in_large_tree)

    def get_touched(self) -> set[str] | None:
        """Return the names with events since `find_written`, or None if any may have changed."""
        if not self._lock.acquire(blocking=False):
            return None
        try:
            self._read_events()
            return None if self._needs_full_scan else set(self._touched)
        finally:
            self._lock.release()

    async def wait_for_clock_tick(self) -> None:
        """Wait until a write would get a later timestamp than the last one seen."""
        while sys.platform == "linux" and (
            0 <= self._newest_ctime_ns - time.clock_gettime_ns(_FILE_CLOCK) < 20_000_000
        ):
            await asyncio.sleep(0.001)

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            self._stop_watching()

    def _stop_watching(self) -> None:
        if self._inotify:
            self._inotify.close()
        self._inotify, self._needs_full_scan = None, True

    def _add_watch(self, descriptor: int, prefix: str) -> None:
        mask = masks.ALL_EVENTS & ~flags.ACCESS
        try:
            if self._inotify:
                watch = self._inotify.add_watch(f"/proc/self/fd/{descriptor}", mask)
                self._watch_prefixes[watch] = prefix
        except OSError:  # The user's limit on watches is reached.
            self._stop_watching()

    def _read_events(self) -> None:
        for watch, mask, _, name in self._inotify.read(timeout=0) if self._inotify else ():
            if mask & flags.Q_OVERFLOW:
                self._needs_full_scan = True
                self._open_counts.clear()
            elif name:
                self._record_event(self._watch_prefixes[watch] + name, mask)

    def _record_event(self, name: str, mask: int) -> None:
        if not mask & flags.ISDIR:
            self._touched.add(name)
            if mask & flags.OPEN:
                self._open_counts[name] += 1
            elif mask & masks.CLOSE and self._open_counts[name] > 1:
                self._open_counts[name] -= 1
            elif mask & (masks.CLOSE | flags.DELETE | flags.MOVED_FROM):
                del self._open_counts[name]
        elif mask & (masks.MOVE | flags.ATTRIB):
            self._needs_full_scan = True
        elif mask & flags.CREATE and _is_tracked_directory(name):
            self._new_directories.add(name)

    def _find_written_in_large_tree(self) -> list[str]:
        with self._lock:
            self._read_events()
            touched, self._touched = self._touched, set()
            new_directories, self._new_directories = self._new_directories, set()
            if self._needs_full_scan or time.monotonic() > self._next_scan_time:
                return self._scan_tree()
            statuses = {
                name: status
                for directory in (*new_directories, *self.unwatchable_directories)
                for name, _, status in walk_subtree(self._root, directory, self._add_watch)
            }
            scanned = list(statuses)
            for name in touched.union(self._open_counts, self._unobserved_files):
                try:
                    statuses[name] = os.lstat(f"{self._root}/{name}")
                except OSError:
                    self._signatures.pop(name, None)
            written = self._update_signatures(statuses)
            self._add_unobserved_files(scanned)
            return written

    def _scan_tree(self) -> list[str]:
        if sys.platform == "linux" and not (self._inotify or self._is_closed):
            with contextlib.suppress(OSError):
                self._inotify = INotify()
        self._needs_full_scan = not self._inotify
        start_time = time.monotonic()
        written = self._replace_signatures(walk_subtree(self._root, "", self._add_watch))
        self._add_unobserved_files(list(self._signatures))
        duration = time.monotonic() - start_time
        self._next_scan_time = start_time + duration * _FULL_SCAN_INTERVAL_RATIO
        return written

    def _add_unobserved_files(self, names: list[str]) -> None:
        candidates = (
            (self._signatures[name][2], name)
            for name in {*names, *self._unobserved_files}
            if name in self._signatures
        )
        largest = heapq.nlargest(_MAX_UNOBSERVED_FILES, candidates)
        self._unobserved_files = [name for size, name in largest if size]

    def _replace_signatures(self, entries: Iterable[TreeEntry]) -> list[str]:
        statuses = {name: status for name, _, status in entries}
        for name in self._signatures.keys() - statuses.keys():
            del self._signatures[name]
        return self._update_signatures(statuses)

    def _update_signatures(self, statuses: dict[str, os.stat_result]) -> list[str]:
        written = []
        for name, status in statuses.items():
            if not stat.S_ISREG(status.st_mode) or self._is_input(name, status):
                self._signatures.pop(name, None)
                continue
            signature = status.st_ctime_ns, status.st_mtime_ns, status.st_size, status.st_ino
            if self._signatures.get(name) != signature:
                self._signatures[name] = signature
                written.append(name)
        ctimes = (self._signatures[name][0] for name in written)
        self._newest_ctime_ns = max(ctimes, default=self._newest_ctime_ns)
        return sorted(os.fsencode(name).decode(errors="replace") for name in written)
