"""How a client finds a project's host, and the protocol on its socket.

The host holds a lock on `.osorch/lock`, and names itself in `.osorch/host.json` (a `HostNotice`).
That points to a `HostConnectionInfo` file in Jupyter's runtime directory, which only the owner can
read. `python -m osorch.host PROJECT` starts a host. It writes one line to standard output and
closes it: `{"ready": true}`, `{"ready": false}` if another host has the lock, or `{"error": ...}`.

An operation is `POST /api/NAME?session=ID` with a JSON body. An error is `{"error": ...}` in the
form of `OsorchError.to_wire`. `GET /api/events` streams server-sent events.
"""

import os
from dataclasses import dataclass
from pathlib import Path

from osorch.contracts.errors import StoreError

STORE_DIRECTORY = ".osorch"
NOTICE_FILE = "host.json"
LOG_FILE = "host.log"
BUSY_FILE = "busy"
"""Present while children are queued or running. With no host, it means that one is needed."""

MAX_PROJECT_PATH_BYTES = 512 - len(f"/{STORE_DIRECTORY}/store.sqlite-journal")
"""SQLite opens no database whose journal's resolved path has more than 512 bytes."""

SOCKET_VARIABLE = "OSORCH_SOCKET"
"""Set in a child's kernel: the socket that is valid only for its session, and needs no key."""
HOST_PYTHON_VARIABLE = "OSORCH_HOST_PYTHON"
"""Set by the server extension, so that a kernel of any environment starts the server's host."""
SERVER_ROOT_VARIABLE = "OSORCH_SERVER_ROOT"
"""Set by the server extension, so that a kernel knows whether the page can reach its project."""

PING_ROUTE = "/ping"
"""Needs no key, and answers with no content once the host's pending writes are on disk."""

CLIENT_HEADER = "Osorch-Client"
"""Names the interface: `sdk` or `cli`. These get NaN and Infinity as Python writes them, where
other clients get strings."""
WATCHER = "watcher"
"""A client whose calls do not keep an idle host from exiting."""


@dataclass(frozen=True)
class HostNotice:
    machine: str
    pid: int
    project: str
    connection_file: str


@dataclass(frozen=True)
class HostConnectionInfo:
    project: str
    pid: int
    socket: str
    key: str
    """Sent as `Authorization: Bearer KEY`."""
    version: str


def find_project(start: Path) -> Path:
    """Return the nearest directory at or above `start` that has a store, else `start`."""
    start = start.resolve()
    candidates = (start, *start.parents)
    return next((path for path in candidates if (path / STORE_DIRECTORY).is_dir()), start)


def check_project_path(project: Path) -> None:
    if (length := len(os.fsencode(project))) > MAX_PROJECT_PATH_BYTES:
        raise StoreError(
            f"The project path {project} is too long: it has {length} bytes, and SQLite's limit "
            f"on path length allows {MAX_PROJECT_PATH_BYTES}. Move the project, or pass a shorter "
            "directory as --project or connect(project=...). Symbolic links are resolved first."
        )


def reject_special_file(path: Path) -> None:
    """In a cloned store, a link could redirect the host's writes, and a FIFO could block it."""
    if path.is_symlink() or path.is_fifo() or path.is_char_device() or path.is_block_device():
        raise StoreError(
            f"{path} is a link or a special file, and osorch creates none there. Remove it."
        )


def is_served(directory: Path, root: Path) -> bool:
    """A Jupyter server serves what is at or under its root, and the root's own project."""
    return directory.is_relative_to(root) or directory == find_project(root)
