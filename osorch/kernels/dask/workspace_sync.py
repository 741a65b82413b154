"""Finds the changes in a worker's workspace since the host's copy was last updated."""

import os
import stat
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

from osorch.contracts import limits
from osorch.contracts.errors import LimitExceeded
from osorch.formats.filenames import is_utf8
from osorch.formats.files import FileSource
from osorch.kernels.dask.rpc import Payload
from osorch.kernels.dask.transfer import read_records
from osorch.kernels.file_changes import walk_subtree
from osorch.rules.output_globs import is_selected_output

_DIRECTORY, _SPECIAL, _UNKNOWN = "directory", "special", "unknown"
# A file that is newer than this could be written again and keep its timestamp.
_RESOLUTION_NS = 20_000_000
_COARSE_RESOLUTION_NS = 2_000_000_000

type InputPredicate = Callable[[str, os.stat_result], bool]


@dataclass
class WorkspaceSync:
    """Its methods block, and follow no link: the child may be changing the workspace meanwhile."""

    workspace: Path
    globs: list[str] | None
    _synced: dict[str, object] = field(default_factory=dict)

    def mark_synced(self) -> None:
        self._synced = self._scan_workspace(lambda name, status: False, ())

    def read_changes(
        self, is_input: InputPredicate, required: Collection[str], *, final: bool
    ) -> Iterator[Payload]:
        """`required` names files to send regardless of `globs`. `final`: the child has ended."""
        current, previous = self._scan_workspace(is_input, required), self._synced
        # Until the stream ends, the host may have either version of each file.
        self._synced = dict.fromkeys(previous.keys() | current.keys(), _UNKNOWN)
        for name, signature in previous.items():
            is_same_type = (signature == _DIRECTORY) == (current.get(name) == _DIRECTORY)
            if is_utf8(name) and (current.get(name, _SPECIAL) == _SPECIAL or not is_same_type):
                yield {"kind": "removed", "name": name}
        for name, signature in current.items():
            if signature != _UNKNOWN and previous.get(name) == signature:
                continue
            if signature == _SPECIAL:
                yield {"kind": "skipped", "name": name}
                continue
            with ExitStack() as stack:
                try:
                    file = stack.enter_context(FileSource(name, self.workspace).open_descriptor())
                except OSError:
                    if final:
                        raise
                    current[name] = _UNKNOWN  # The child has just moved it, or changed its mode.
                else:
                    yield from read_records(name, file, hashed=True)
        self._synced = current

    def _scan_workspace(
        self, is_input: InputPredicate, required: Collection[str]
    ) -> dict[str, object]:
        os.listdir(self.workspace)  # `walk_subtree` would treat an unreadable root as empty.
        entries: list[tuple[int, str, object]] = []
        for name, _, status in walk_subtree(self.workspace, ""):
            is_selected = name in required or is_selected_output(name, self.globs)
            if is_selected and not is_input(name, status):
                size = status.st_size if stat.S_ISREG(status.st_mode) else -1
                entries.append((size, name, _get_signature(status) if is_utf8(name) else _SPECIAL))
            if len(entries) > limits.FILES_PER_FOLDER:
                raise LimitExceeded(
                    f"The child left over {limits.FILES_PER_FOLDER} files. Archive them."
                )
        # Smallest first, so that a file that does not fit on the host's disk blocks no other.
        return {name: signature for _, name, signature in sorted(entries)}


def _get_signature(status: os.stat_result) -> object:
    if not stat.S_ISREG(status.st_mode):
        return _DIRECTORY if stat.S_ISDIR(status.st_mode) else _SPECIAL
    resolution_ns = _RESOLUTION_NS if status.st_ctime_ns % 10**9 else _COARSE_RESOLUTION_NS
    if time.time_ns() - status.st_ctime_ns < resolution_ns:
        if status.st_size < limits.MIB:
            return _UNKNOWN
        time.sleep(resolution_ns / 1e9)  # Cheaper than sending it twice.
    return status.st_ctime_ns, status.st_mtime_ns, status.st_size, status.st_ino
