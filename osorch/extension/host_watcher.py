"""Watches the hosts of a server's projects, and restarts one that exited with unfinished work."""

import asyncio
import math
import os
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from logging import Logger
from pathlib import Path
from typing import Any

from osorch.client import hosts
from osorch.concurrency import BackgroundTasks
from osorch.contracts.discovery import BUSY_FILE, STORE_DIRECTORY, HostConnectionInfo
from osorch.contracts.errors import OsorchError
from osorch.extension.projects import ProjectIndex, ProjectSummary
from osorch.extension.upstream import fetch_events

_POLL_INTERVAL_SECONDS = 1.0
_SEARCH_INTERVAL_SECONDS = 30
_MAX_BACKOFF_SECONDS = 300
_EVENTS_TIMEOUT_SECONDS = 60
_DEBOUNCE_SECONDS = 0.02

type _HostStates = dict[Path, tuple[HostConnectionInfo | None, bool]]
"""Each project's running host, and whether the project has unfinished work."""


class HostWatcher:
    def __init__(self, root: Path, activity_times: dict[str, datetime], log: Logger) -> None:
        self.projects = ProjectIndex(root)
        self.busy_projects: list[Path] = []
        self.listeners: set[Callable[[dict[str, Any]], None]] = set()
        """Each receives a change's `project`, and the `runs` that changed, or None for any."""
        self.tasks = BackgroundTasks()
        self._activity_times, self._log = activity_times, log
        self._watched: dict[Path, HostConnectionInfo] = {}
        self._starting: dict[Path, asyncio.Task[HostConnectionInfo]] = {}
        self._backoffs: dict[Path, tuple[float, float]] = {}
        """The earliest time of each host's next restart, and the delay that gave it."""
        self._search: asyncio.Task[None] | None = None
        self._searched_at = -math.inf

    async def list_projects(self) -> list[ProjectSummary]:
        await self._search_projects()
        return await asyncio.to_thread(self.projects.list_summaries)

    async def ensure_host(self, project: Path) -> HostConnectionInfo:
        host = await asyncio.to_thread(hosts.find_host, project)
        if not host:
            if project not in self._starting:
                task = self.tasks.start_task(asyncio.to_thread(hosts.ensure_host, project))
                task.add_done_callback(lambda _: self._starting.pop(project))
                self._starting[project] = task
            host = await asyncio.shield(self._starting[project])
        self._watch_host(project, host)
        return host

    def start_polling(self) -> None:
        self.tasks.start_task(self._poll_forever())

    async def _poll_forever(self) -> None:
        await asyncio.sleep(_POLL_INTERVAL_SECONDS)  # The server's own start has priority.
        await self._search_projects()
        while True:
            try:
                self._apply_states(await asyncio.to_thread(self._read_states))
            except OSError as error:
                self._log.warning("osorch cannot read the state of its projects: %s", error)
            await asyncio.sleep(_POLL_INTERVAL_SECONDS)

    async def _search_projects(self) -> None:
        if not self._search or time.monotonic() - self._searched_at > _SEARCH_INTERVAL_SECONDS:
            self._searched_at = time.monotonic()
            self._search = self.tasks.start_task(asyncio.to_thread(self.projects.search_root))
        await asyncio.shield(self._search)

    def _read_states(self) -> _HostStates:
        return {
            project: (
                self._watched.get(project) or hosts.find_host(project),
                os.path.exists(project / STORE_DIRECTORY / BUSY_FILE),
            )
            for project in self.projects.list_paths()
        }

    def _apply_states(self, states: _HostStates) -> None:
        self.busy_projects = [path for path, (host, is_busy) in states.items() if host and is_busy]
        if self.busy_projects:  # Idle cullers, including JupyterHub's, read this in `/api/status`.
            self._activity_times["osorch"] = datetime.now(UTC)
        for project, (host, is_busy) in states.items():
            if host:
                self._watch_host(project, host)
            if not is_busy:
                self._backoffs.pop(project, None)
            elif not host and project not in self._starting:
                not_before, delay = self._backoffs.get(project, (0, _POLL_INTERVAL_SECONDS))
                if time.monotonic() >= not_before:
                    delay = min(2 * delay, _MAX_BACKOFF_SECONDS)
                    self._backoffs[project] = (time.monotonic() + delay, delay)
                    self.tasks.start_task(self._restart_host(project))

    async def _restart_host(self, project: Path) -> None:
        self._log.info("osorch: starting the host of %s, which has unfinished work", project)
        try:
            await self.ensure_host(project)
        except OsorchError as error:
            self._log.warning("osorch: %s", error)

    def _watch_host(self, project: Path, host: HostConnectionInfo) -> None:
        if self._watched.get(project) != host:
            self._watched[project] = host
            self.tasks.start_task(self._follow_events(project, host))

    async def _follow_events(self, project: Path, host: HostConnectionInfo) -> None:
        with suppress(OsorchError):
            page = await fetch_events(host, after=None)
            self._notify_listeners(project, None)
            while True:
                page = await fetch_events(host, page["cursor"], _EVENTS_TIMEOUT_SECONDS)
                if root_ids := {event["root_id"] for event in page["events"]}:
                    self._notify_listeners(project, sorted(root_ids))
                    await asyncio.sleep(_DEBOUNCE_SECONDS)
        if self._watched.get(project) == host:
            del self._watched[project]

    def _notify_listeners(self, project: Path, root_ids: list[str] | None) -> None:
        for listener in list(self.listeners):
            listener({"project": str(project), "runs": root_ids})
