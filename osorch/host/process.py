"""The host's life: open the store, build the components, recover, serve, and exit when idle."""

import asyncio
import gc
import logging
import os
import resource
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil
from jupyter_core.paths import jupyter_config_dir, jupyter_data_dir, jupyter_runtime_dir

from osorch.contracts.errors import StoreError
from osorch.contracts.operations import OPERATIONS
from osorch.contracts.results import PARKED, TERMINAL
from osorch.contracts.settings import Settings, count_usable_cpus
from osorch.host.bindings import bind_handlers
from osorch.host.config import load_settings
from osorch.host.dispatch import Dispatcher
from osorch.host.lockfile import HEARTBEAT_SECONDS, HostLock
from osorch.host.mcp.endpoint import McpEndpoint
from osorch.host.rest import Api
from osorch.host.sockets import Sockets
from osorch.kernels.dask.keys import find_key_files
from osorch.kernels.dask.placement import DaskPlacement
from osorch.kernels.local import LocalPlacement, list_gpus
from osorch.plans.assembly import Plans
from osorch.plans.policy import PlanModePolicy
from osorch.plans.workflow import WorkflowRegistry
from osorch.provenance.export.exporter import Exporter
from osorch.provenance.rerun.rerunner import Rerunner
from osorch.rules.admission import Capacity
from osorch.service.assembly import Service
from osorch.service.placements import Placements
from osorch.store.project import Store
from osorch.store.records import PROJECT_SCOPE

log = logging.getLogger(__name__)


class _RedactingFormatter(logging.Formatter):
    def __init__(self, redact: Callable[[str], str]) -> None:
        super().__init__("%(asctime)s %(levelname)s %(name)s: %(message)s")
        self._redact = redact

    def format(self, record: logging.LogRecord) -> str:
        return self._redact(super().format(record))


async def serve_project(project: Path, lock: HostLock, on_ready: Callable[[], None]) -> None:
    settings = load_settings()
    store = Store(project, lock.load_install_secret())
    handler = logging.StreamHandler()
    handler.setFormatter(_RedactingFormatter(store.redactor))
    logging.basicConfig(handlers=[handler])
    # Each kernel holds about a dozen descriptors here, and the usual limit is 1,024.
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard_limit, 65_536), hard_limit))
    await _Host(settings, store, lock).serve_clients(on_ready)


class _Host:
    def __init__(self, settings: Settings, store: Store, lock: HostLock) -> None:
        self._store, self._lock, self._idle_seconds = store, lock, settings.idle_seconds
        # Kernels and agents are clients of the host that starts them, so they get its API late.
        self._sockets = Sockets(lock.socket_directory, lambda: api)
        self._mcp = McpEndpoint(store, lambda: api)
        placements = _create_placements(settings, store, lock.socket_directory)
        memory, gpus = psutil.virtual_memory().total, tuple(list_gpus(os.environ))
        capacity = Capacity(settings.max_running, count_usable_cpus(), memory, gpus)
        self._service = service = Service(
            placements,
            capacity,
            self._mcp,
            self._sockets.serve_kernel,
            lambda tree, lifecycle: PlanModePolicy(WorkflowRegistry(store, tree), lifecycle),
        )
        tree, artifacts, runs = service.tree, service.artifacts, service.runs
        rerunner = Rerunner(
            store, tree, artifacts, runs, placements, service.lifecycle, service.spawner, capacity
        )
        self._plans = plans = Plans(service, service.policy, rerunner.replay_child)
        exporter = Exporter(store, tree, runs, placements, plans.exporter)
        handlers = bind_handlers(service, exporter, rerunner, plans, self._mcp)
        assert handlers.keys() == OPERATIONS.keys(), "every operation has exactly one handler"
        self._dispatcher = Dispatcher(store, tree, handlers, service.policy.is_offered)
        api: Api = Api(self._dispatcher, store, tree, artifacts, service.artifact_operations)

    async def serve_clients(self, on_ready: Callable[[], None]) -> None:
        store, lock, service = self._store, self._lock, self._service
        recorded_secret = store.documents.find_document(PROJECT_SCOPE, "host", "mark", str)
        is_own_store = recorded_secret == store.install_secret
        service.attempts.recover_children(is_own_store=is_own_store)
        self._plans.manager.recover_workflows(is_same_install=is_own_store)
        store.documents.put_document(PROJECT_SCOPE, "host", "mark", store.install_secret)
        await store.database.wait_until_synced()

        request_exit = service.maintenance.exit_requested.set
        store.database.failure.add_done_callback(lambda failure: log.error("%s", failure.result()))
        store.database.failure.add_done_callback(lambda _: request_exit())
        for signal_number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            asyncio.get_running_loop().add_signal_handler(signal_number, request_exit)
        try:
            with self._sockets.serve_owner(lock.key, self._mcp.build_routes()) as owner_socket:
                lock.publish_connection(owner_socket)
                on_ready()
                gc.freeze()
                busy_file_task = asyncio.create_task(self._maintain_busy_file())
                await self._wait_for_exit()
                busy_file_task.cancel()
                self._update_busy_file()
                lock.remove_connection_files()
                with suppress(StoreError):
                    await store.database.wait_until_synced()
                await asyncio.sleep(0.02)  # Lets the response to `shutdown` go out.
        finally:
            await self._plans.manager.close()
            await service.close()
            await self._mcp.close()
            store.database.close()

    def _has_children_outside(self, states: frozenset[object]) -> bool:
        children = self._service.tree.unfinished.values()
        return any(child.node.state not in states for child in children)

    def _update_busy_file(self) -> None:
        self._lock.set_busy(self._has_children_outside(PARKED | TERMINAL))

    async def _maintain_busy_file(self) -> None:
        while True:
            self._update_busy_file()
            await self._store.database.wait_for_next_commit()

    async def _wait_for_exit(self) -> None:
        """Return on a request to exit, a lost lock or the idle timeout."""
        dispatcher = self._dispatcher
        exit_requested = self._service.maintenance.exit_requested
        interval = min(HEARTBEAT_SECONDS, self._idle_seconds / 4)
        dispatcher.record_activity()
        while not exit_requested.is_set() and self._lock.send_heartbeat():
            # A child that is parked with no process waits just as well in the store.
            has_work = self._service.attempts.current or self._has_children_outside(PARKED)
            has_clients = dispatcher.calls_in_flight or self._mcp.expects_clients
            if has_work or has_clients or self._plans.manager.is_busy:
                dispatcher.record_activity()
            elif time.monotonic() - dispatcher.last_activity_time >= self._idle_seconds:
                return
            with suppress(TimeoutError):
                await asyncio.wait_for(exit_requested.wait(), interval)


def _create_placements(settings: Settings, store: Store, socket_directory: Path) -> Placements:
    scheduler, isolation = settings.dask_scheduler, settings.isolation
    hidden_paths = [
        store.project,
        socket_directory,
        Path(jupyter_runtime_dir()),
        Path(jupyter_config_dir()),
        Path(jupyter_data_dir(), "osorch"),
        *(find_key_files() if scheduler else ()),
    ]
    local = LocalPlacement(store.directory / "kernels", socket_directory, hidden_paths, isolation)
    dask = DaskPlacement(scheduler, local, hidden_paths, isolation) if scheduler else None
    return Placements(store, settings, local, dask)
