"""Reports the root's code, and the files that it has read, to the host.

A value that the root computes is frozen in an export. If one of these files changes, whatever used
the value is stale. An audit hook detects the files opened after `connect`; earlier ones, and those
that a compiled library opens, are inferred from the code.
"""

import os
import site
import sys
import time
import weakref
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any
lazy import linecache

from osorch.client import frontend
from osorch.client.channel import SessionChannel
from osorch.client.file_mentions import FileMentions, VariableScope
from osorch.contracts.discovery import STORE_DIRECTORY

_MAX_FILES = 10_000
_MAX_SCRIPT_LENGTH = 1_000_000
_NON_DATA_SUFFIXES = (".py", ".pyc", ".so", ".pth", ".ttf", ".otf", ".afm", ".mplstyle")
_PACKAGE_PREFIX = str(Path(__file__).parents[1]) + os.sep
_SOFTWARE_PREFIXES = (
    _PACKAGE_PREFIX,
    *("/proc/", "/sys/", "/dev/", "/etc/", "/usr/", "/lib", "/System/"),
    *(os.path.join(path, "") for path in (sys.prefix, sys.base_prefix, site.getusersitepackages())),
)
_PROCESS_KEY = os.urandom(4).hex()

_traces: weakref.WeakSet[RootTrace] = weakref.WeakSet()
_traces_by_run: dict[str, RootTrace] = {}


def _on_audit(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "open" and isinstance(arguments[0], str | os.PathLike):
        # An exception here would fail the user's own `open`.
        with suppress(Exception):
            if not arguments[2] & (os.O_WRONLY | os.O_CREAT | os.O_DIRECTORY):
                caller = sys._getframe().f_back
                if not (caller and caller.f_code.co_filename.startswith(_PACKAGE_PREFIX)):
                    record_read(arguments[0])


@cache
def _install_audit_hook() -> None:
    sys.addaudithook(_on_audit)


def record_read(path: str | os.PathLike[str]) -> None:
    path = os.path.abspath(path)
    if _traces and not (path.startswith(_SOFTWARE_PREFIXES) or path.endswith(_NON_DATA_SUFFIXES)):
        for trace in list(_traces):
            if len(trace.read_paths) < _MAX_FILES:
                trace.read_paths[path] = None


def start_tracing(channel: SessionChannel) -> None:
    """Record this process as the root of the channel's run."""
    channel.trace = trace = _traces_by_run.get(channel.id) or RootTrace()
    if frontend.get_shell():  # A notebook connects again with each execution of its first cell.
        _traces_by_run[channel.id] = trace
    _install_audit_hook()


def _get_process_start_time() -> float:
    with suppress(OSError):
        uptime = time.clock_gettime(getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC))
        ticks = Path("/proc/self/stat").read_text().rpartition(")")[2].split()[19]
        # Rounded up, or a file that was written just before would seem to be this process's.
        return time.time() - uptime + (int(ticks) + 1) / os.sysconf("SC_CLK_TCK")
    return 0


class RootTrace:
    def __init__(self) -> None:
        self.read_paths: dict[str, None] = {}
        self._cell_keys: set[str] = set()
        self._unsent_cells: dict[str, str] = {}
        self._sent_reads: set[tuple[str, int]] = set()
        self._mentions = FileMentions()
        _traces.add(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()

    def record_added_artifact(self, channel: SessionChannel, id: str, path: Path | None) -> None:
        """`path` is None for a value. A file counts as computed if this process wrote it."""
        self._collect_code()
        if path is None or self._is_written_by_process(path):
            self.send_changes(channel, computed_id=id)

    def _is_written_by_process(self, path: Path) -> bool:
        if any(Path(name).resolve() == path.resolve() for name in self._mentions.written_names):
            return True
        members = [path, *path.iterdir()] if path.is_dir() else [path]
        return any(member.lstat().st_mtime >= _get_process_start_time() for member in members)

    def send_changes(
        self, channel: SessionChannel, *, computed_id: str | None = None, reads: bool = True
    ) -> None:
        scopes = self._collect_code()
        mtimes = self._find_new_reads(scopes) if reads else {}
        if self._unsent_cells or mtimes or computed_id:
            channel.call("record_root", cells=self._unsent_cells, read=[*mtimes], made=computed_id)
            self._unsent_cells = {}
            self._sent_reads |= mtimes.items()

    def _find_new_reads(self, scopes: list[VariableScope]) -> dict[str, int]:
        """Return the mtime of each data file that has not been reported with that mtime."""
        for path in self._mentions.find_read_files(scopes):
            record_read(path)
        mtimes = {}
        for path in list(self.read_paths):
            is_hidden = any(part.startswith(".") for part in Path(path).parts)
            with suppress(OSError, ValueError):
                is_data = not is_hidden or f"/{STORE_DIRECTORY}/objects/" in path
                mtime = os.stat(path).st_mtime_ns
                is_new = (path, mtime) not in self._sent_reads
                if is_new and (is_data or path.startswith(os.getcwd())):
                    mtimes[os.fsencode(path).decode(errors="replace")] = mtime
        return {path: mtime for path, mtime in mtimes.items() if not os.path.isdir(path)}

    def _collect_code(self) -> list[VariableScope]:
        """Record the code that has executed, and return the scopes that it can access."""
        if shell := frontend.get_shell():
            history = shell.history_manager
            for number, source in enumerate(history.input_hist_raw):
                if source and (key := f"{_PROCESS_KEY}-{number}") not in self._cell_keys:
                    self._add_cell(key, source, history.input_hist_parsed[number])
            return [("", shell.user_ns)]
        scopes: list[VariableScope] = []
        frame = sys._getframe().f_back
        while frame:
            filename = frame.f_code.co_filename
            if not filename.startswith((*_SOFTWARE_PREFIXES, "<frozen")):
                scopes += [(frame.f_code.co_name, frame.f_locals), ("", frame.f_globals)]
                if (key := f"{_PROCESS_KEY}-{os.path.basename(filename)}") not in self._cell_keys:
                    self._add_cell(key, source := _read_script(filename), source)
            frame = frame.f_back
        return scopes

    def _add_cell(self, key: str, source: str, python_source: str) -> None:
        self._cell_keys.add(key)
        if source:
            self._unsent_cells[key] = source.encode(errors="replace").decode()
            self._mentions.scan_source(python_source)


def _read_script(filename: str) -> str:
    if filename == "<string>" and "-c" in sys.orig_argv[:-1]:
        return sys.orig_argv[sys.orig_argv.index("-c") + 1]
    return "".join(linecache.getlines(filename))[:_MAX_SCRIPT_LENGTH]
