"""Finds the projects that a server serves, without starting a host."""

import json
import os
import time
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import TypedDict

from jupyter_core.paths import jupyter_data_dir, jupyter_runtime_dir

from osorch.client.hosts import find_host
from osorch.contracts.discovery import STORE_DIRECTORY, find_project, is_served
from osorch.contracts.errors import Forbidden, NotFound

_MAX_WALK_DEPTH = 4
_MAX_WALK_ENTRIES = 50_000
_WALK_TIMEOUT_SECONDS = 2
_SKIPPED_NAMES = frozenset({"node_modules", "site-packages", "__pycache__", "conda-meta", "pkgs"})


class ProjectSummary(TypedDict):
    path: str
    name: str
    folder: str | None
    changed: float
    live: bool


def has_store(project: Path) -> bool:
    return os.path.isdir(project / STORE_DIRECTORY)


class ProjectIndex:
    """Every method reads the disk, which may be slow, so callers use a thread."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._projects: frozenset[Path] = frozenset()
        # Saves, for later servers, the projects that are too deep for the walk.
        self._cache_path = Path(jupyter_data_dir(), "osorch", "projects.jsonl")

    def resolve_project(self, path: str) -> Path:
        """Return the project of the directory `path`, which is absolute or relative to the root."""
        with suppress(OSError, ValueError, RuntimeError):
            directory = (self._root / path).resolve()
            if not is_served(directory, self._root):
                raise Forbidden(f"{path!r} is outside this server's root. Start Jupyter above it.")
            if os.path.isdir(directory):
                return find_project(directory)
        raise NotFound(f"{path!r} is not a directory of this server.")

    def list_paths(self) -> list[Path]:
        """Return the indexed projects, and those that hosts' connection files name."""
        for connection_file in Path(jupyter_runtime_dir()).glob("osorch-*.json"):
            with suppress(OSError, ValueError, KeyError, TypeError):
                project = Path(json.loads(connection_file.read_bytes())["project"])
                if self._add_project(project) and project not in self._read_cache():
                    self._cache_path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                    with self._cache_path.open("a") as cache_file:
                        print(json.dumps(str(project)), file=cache_file)
        return sorted(filter(has_store, self._projects))

    def list_summaries(self) -> list[ProjectSummary]:
        return [self._summarize_project(project) for project in self.list_paths()]

    def search_root(self) -> None:
        for project in (find_project(self._root), *self._read_cache(), *self._walk_root()):
            self._add_project(project)

    def _summarize_project(self, project: Path) -> ProjectSummary:
        is_under_root, changed = project.is_relative_to(self._root), 0.0
        with suppress(OSError):
            changed = (project / STORE_DIRECTORY).stat().st_mtime
        return ProjectSummary(
            path=str(project),
            name=project.name or "/",
            folder="/".join(project.relative_to(self._root).parts) if is_under_root else None,
            changed=changed,
            live=bool(find_host(project)),
        )

    def _add_project(self, path: Path) -> bool:
        is_new = path not in self._projects and has_store(path) and is_served(path, self._root)
        if is_new:
            self._projects |= {path}
        return is_new

    def _read_cache(self) -> list[Path]:
        with suppress(OSError, ValueError, TypeError):
            return [Path(json.loads(line)) for line in self._cache_path.read_bytes().splitlines()]
        return []

    def _walk_root(self) -> Iterator[Path]:
        """Search breadth first, within limits: a home directory can hold millions of files."""
        deadline, entry_count = time.monotonic() + _WALK_TIMEOUT_SECONDS, 0
        queue = deque([(str(self._root), 0)])
        while queue and entry_count < _MAX_WALK_ENTRIES and time.monotonic() < deadline:
            directory, depth = queue.popleft()
            with suppress(OSError), os.scandir(directory) as entries:
                for entry in islice(entries, _MAX_WALK_ENTRIES // 10):
                    entry_count += 1
                    is_skipped = entry.name.startswith(".") or entry.name in _SKIPPED_NAMES
                    if entry.name == STORE_DIRECTORY:
                        yield Path(directory)
                    elif (
                        depth < _MAX_WALK_DEPTH
                        and not is_skipped
                        and entry.is_dir(follow_symlinks=False)
                    ):
                        queue.append((entry.path, depth + 1))
