"""A kernel's copy of one run's tree, which a thread refreshes even while a cell is running."""

import functools
import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from osorch.client import hosts
from osorch.client.text_tree import merge_nodes
from osorch.client.transport import HostTransport
from osorch.contracts.discovery import WATCHER
from osorch.contracts.errors import NotFound, OsorchError

_POLL_TIMEOUT_SECONDS = 10
_POLL_INTERVAL_SECONDS = 0.5


class TreeCache:
    def __init__(self, project: Path, root_id: str) -> None:
        self.nodes: dict[str, Any] = {}
        """Parents first. It is replaced and never mutated, so any thread may read it."""
        self.pending: list[Any] = []
        self._project, self._root_id, self._revision = project, root_id, 0
        self._transport = HostTransport(project, client=WATCHER)
        self._lock = threading.Lock()
        self._listeners: list[Callable[[], bool]] = []

    def fetch_changes(self, timeout: float = 0) -> None:
        fields = {"root_id": self._root_id, "after": self._revision, "timeout": timeout}
        tree = self._transport.call("tree", fields)
        with self._lock:
            if tree["revision"] > self._revision:
                self.nodes = merge_nodes(self.nodes, tree["nodes"])
                self.pending, self._revision = tree["pending"], tree["revision"]

    def try_fetch_changes(self) -> None:
        """Ignore errors, since a stale view must not fail the user's cell."""
        with suppress(OsorchError):
            if hosts.find_host(self._project):
                self.fetch_changes()

    def add_listener(self, listener: Callable[[], bool]) -> None:
        """Call `listener` after each change, until it returns False."""
        with self._lock:
            self._listeners.append(listener)
            if len(self._listeners) == 1:
                threading.Thread(target=self._watch_tree, name="osorch-tree", daemon=True).start()

    def _watch_tree(self) -> None:
        notified_nodes = None
        while True:
            time.sleep(_POLL_INTERVAL_SECONDS)
            try:
                # Watching neither starts a host nor keeps one alive.
                if self.nodes is notified_nodes and hosts.find_host(self._project):
                    self.fetch_changes(_POLL_TIMEOUT_SECONDS)
                listeners = list(self._listeners) if self.nodes is not notified_nodes else []
                notified_nodes = self.nodes
                finished = [listener for listener in listeners if not listener()]
            except OsorchError as error:
                finished = list(self._listeners) if isinstance(error, NotFound) else []
            with self._lock:
                self._listeners = [other for other in self._listeners if other not in finished]
                if not self._listeners:
                    return


get_tree_cache = functools.cache(TreeCache)
os.register_at_fork(after_in_child=get_tree_cache.cache_clear)
