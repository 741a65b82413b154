"""Copies the files that an agent writes with its native tools to the workspace.

They are copied one way only, through the host's `write_file`, which checks and records them.
Hidden files are skipped, because agents store their settings in those.
"""

import asyncio
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from osorch.backends.launch import ProgramRun
from osorch.concurrency import import_in_thread
from osorch.contracts import limits
from osorch.formats.files import open_regular_file, walk_tree

_MAX_FILE_BYTES = limits.REQUEST_BYTES // 8


class FileSync:
    def __init__(self, run: ProgramRun) -> None:
        self._run, self._directory = run, run.working_directory
        self._mtimes: dict[str, int] = {}
        self._lock = asyncio.Lock()

    def is_synced_path(self, name: str) -> bool:
        path = (self._directory / name).resolve()
        return _is_visible(path.relative_to(self._directory, walk_up=True))

    def skip_existing_files(self) -> None:
        """Treat the current files as copied, since a cell may have changed the copies."""
        for _ in self._read_changed_files():
            pass

    async def copy_changes(self) -> None:
        async with self._lock:
            changes = self._read_changed_files()
            while change := await asyncio.to_thread(lambda: next(changes, None)):
                if error := await self._copy_file(*change):
                    self._run.emit_event("warning", f"The file {change[0]} was not kept: {error}")

    async def _copy_file(self, name: str, content: bytes) -> str | None:
        """Return the reason if the file was not copied."""
        if len(content) > _MAX_FILE_BYTES:
            return f"it is over {_MAX_FILE_BYTES} bytes. Write it from a cell."
        try:
            text = content.decode()
        except UnicodeError:
            return "it is not UTF-8 text. Write it from a cell."
        host_tools = await import_in_thread("osorch.backends.host_tools")
        async with host_tools.connect_host_tools(self._run.tools) as host:
            result = await host.call_tool("write_file", {"path": name, "content": text})
        return result.content[0].text if result.is_error else None

    def _read_changed_files(self) -> Iterator[tuple[str, bytes]]:
        """No link is followed, because the host can read files that the agent must not."""
        for name, parent, status in walk_tree(self._directory, should_descend=_is_visible):
            if _is_visible(name) and self._mtimes.get(name) != status.st_mtime_ns:
                with suppress(OSError), open_regular_file(Path(name).name, parent) as file:
                    self._mtimes[name] = status.st_mtime_ns
                    yield name, file.read(_MAX_FILE_BYTES + 1)


def _is_visible(path: str | Path) -> bool:
    """Return whether the relative `path` has no hidden component, such as `..`."""
    return not any(part.startswith(".") for part in Path(path).parts)
