"""The host's client of one Dask scheduler: its workers, and reservations on them."""

import asyncio
import json
import operator
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from dask.task_spec import Task
from distributed import Client, KilledWorker
from distributed.comm.core import connect
from distributed.versions import get_versions

from osorch import __version__
from osorch.concurrency import BackgroundTasks
from osorch.contracts.errors import KernelError
from osorch.contracts.execution import Resources
from osorch.kernels.dask import reservation, resources
from osorch.kernels.dask.rpc import ConnectionLost, RpcConnection
from osorch.kernels.dask.worker_side import HANDLER_NAME, install_handler

_CONNECT_TIMEOUT_SECONDS = 4
_WORKER_TIMEOUT_SECONDS = 15  # A busy worker accepts connections slowly.
_REPLY_TIMEOUT_SECONDS = 30
_POLL_INTERVAL_SECONDS = 1
_MAX_TRANSFERS = 16


@dataclass
class _ReservationRequest:
    task: Any
    amounts: resources.Amounts
    on_notice: Callable[[str], object]
    worker: asyncio.Future[str] = field(default_factory=asyncio.Future)
    last_shortfall: str | None = None


class ClusterClient:
    def __init__(self, client: Any, address: str, hidden: Sequence[Path], isolation: str) -> None:
        self._client, self._address = client, address
        self._handshake = {"hidden": list(map(str, hidden)), "isolation": isolation}
        self._connections: dict[str, asyncio.Task[RpcConnection]] = {}
        self._requests: dict[str, _ReservationRequest] = {}
        self._workers: dict[str, resources.Amounts] = {}
        self.transfer_slots = asyncio.Semaphore(_MAX_TRANSFERS)
        client.subscribe_topic(reservation.TOPIC, self._handle_reservation)
        self._tasks = BackgroundTasks()
        self._tasks.start_task(self._poll_workers())

    @property
    def is_connected(self) -> bool:
        return bool(self._client.status == "running")

    @property
    def uses_tls(self) -> bool:
        addresses = self._address, *self._workers
        return all(address.startswith(("tls://", "wss://")) for address in addresses)

    async def list_workers(self) -> dict[str, resources.Amounts]:
        """Return the resources that each current worker declares, by address."""
        try:
            async with asyncio.timeout(_REPLY_TIMEOUT_SECONDS):
                identity = await self._client.scheduler.identity(n_workers=-1)
        except (OSError, RuntimeError, AttributeError) as error:
            raise KernelError(
                f"The Dask scheduler at {self._address} does not answer ({_format_cause(error)}). "
                "Check that it is still running."
            ) from None
        self._workers = {worker: info["resources"] for worker, info in identity["workers"].items()}
        return self._workers

    async def connect_worker(self, worker: str) -> RpcConnection:
        """Return the connection to `worker`. Raise `ConnectionLost` if that worker has left."""
        task = self._connections.get(worker)
        if not task or (task.done() and not _get_open_connection(task)):
            task = self._tasks.start_task(self._open_connection(worker))
            self._connections[worker] = task
        return await asyncio.shield(task)

    async def _open_connection(self, worker: str) -> RpcConnection:
        try:
            async with asyncio.timeout(_REPLY_TIMEOUT_SECONDS):
                arguments = self._client.connection_args
                comm = await connect(worker, timeout=_WORKER_TIMEOUT_SECONDS, **arguments)
                try:
                    await self._install_handler(worker)
                    await comm.write({"op": HANDLER_NAME, "reply": False, **self._handshake})
                except BaseException:
                    comm.abort()
                    raise
        except OSError as error:
            if worker not in await self.list_workers():
                raise ConnectionLost(f"The Dask worker {worker} has left.") from None
            raise KernelError(
                f"The Dask worker {worker} cannot be reached ({_format_cause(error)}). "
                "Run the notebook on a machine that can connect to workers, such as a login node."
            ) from None
        connection = RpcConnection(comm, f"the Dask worker {worker}")
        self._tasks.start_task(connection.serve_calls())
        return connection

    async def _install_handler(self, worker: str) -> None:
        # Not a WorkerPlugin: the scheduler would send that to every later worker too, and one
        # without osorch could then not join the cluster.
        results = await self._client.run(install_handler, workers=[worker], on_error="return")
        result = results[worker]
        if isinstance(result, OSError):
            raise result
        if result != __version__:
            raise _build_install_error(f"The Dask worker {worker}", result)

    async def reserve_worker(
        self, key: str, requested: Resources, priority: int, on_notice: Callable[[str], object]
    ) -> str:
        """Wait for a reservation, and return its worker. Always call `cancel_reservation` later."""
        amounts = resources.convert_resources(requested, self._workers.values())
        # By name, so that the scheduler needs no osorch.
        name = f"{reservation.__name__}:{reservation.hold_reservation.__name__}"
        call = operator.call, Task(None, pkgutil.resolve_name, name), key
        task = self._client.submit(*call, key=key, resources=amounts or None, priority=priority)
        request = self._requests[key] = _ReservationRequest(task, amounts, on_notice)
        self._report_shortfall(request)
        result = asyncio.ensure_future(task)
        result.add_done_callback(lambda _: result.cancelled() or result.exception())
        try:
            await asyncio.wait([request.worker, result], return_when=asyncio.FIRST_COMPLETED)
        finally:
            result.cancel()
        if request.worker.done():
            return request.worker.result()
        error = None if result.cancelled() else result.exception()
        if isinstance(error, ImportError):
            raise _build_install_error("A Dask worker", error)
        if isinstance(error, KilledWorker) or task.status == "finished":
            raise ConnectionLost("Dask lost the workers that the child was waiting for.")
        raise KernelError(
            f"The Dask scheduler at {self._address} dropped the child before it had a worker "
            f"({_format_cause(error) if error else 'cancelled'}). Check the cluster, then `retry`."
        )

    def cancel_reservation(self, key: str) -> None:
        if request := self._requests.pop(key, None):
            request.task.release()

    def _handle_reservation(self, event: tuple[float, Mapping[str, str]]) -> None:
        request = self._requests.get(event[1]["key"])
        # Dask runs a lost worker's task again. That second reservation stays unused.
        if request and not request.worker.done():
            request.worker.set_result(event[1]["worker"])

    def _report_shortfall(self, request: _ReservationRequest) -> None:
        shortfall = resources.describe_shortfall(request.amounts, self._workers.values())
        if shortfall and shortfall != request.last_shortfall and not request.worker.done():
            request.last_shortfall = shortfall
            request.on_notice(f"Waiting for a worker. {shortfall}")

    async def _poll_workers(self) -> None:
        """Disconnect the workers that the scheduler drops: a hung worker's socket stays open."""
        while True:
            await asyncio.sleep(_POLL_INTERVAL_SECONDS)
            if not self._requests:
                continue
            tasks = {worker: task for worker, task in self._connections.items() if task.done()}
            with suppress(KernelError):
                for worker in tasks.keys() - (await self.list_workers()).keys():
                    if connection := _get_open_connection(tasks[worker]):
                        connection.abort()
                    if self._connections.get(worker) is tasks[worker]:
                        del self._connections[worker]
                for request in self._requests.values():
                    self._report_shortfall(request)

    async def close(self) -> None:
        await self._tasks.cancel_tasks()  # Cancelling `serve_calls` aborts its connection.
        await _close_client(self._client)


async def connect_cluster(scheduler: str, hidden: Sequence[Path], isolation: str) -> ClusterClient:
    """`scheduler` is an address, or the path of a `.json` scheduler file."""
    await asyncio.to_thread(get_versions)  # It imports pandas, which would block the event loop.
    client, address, timeout = None, scheduler, _CONNECT_TIMEOUT_SECONDS
    try:
        if scheduler.endswith(".json"):
            address = json.loads(Path(scheduler).expanduser().read_bytes())["address"]
        client = Client(address, asynchronous=True, set_as_default=False, timeout=timeout)
        async with asyncio.timeout(2 * timeout):
            cluster = ClusterClient(await client, address, hidden, isolation)
    except Exception as error:
        if client:
            await _close_client(client)
        raise KernelError(
            f"The Dask scheduler at {scheduler} cannot be reached ({_format_cause(error)}). Check "
            "that it is running, Osorch.dask_scheduler, and Dask's `distributed.comm.tls` settings."
        ) from None
    await cluster.list_workers()
    return cluster


def _get_open_connection(task: asyncio.Task[RpcConnection]) -> RpcConnection | None:
    has_failed = task.cancelled() or task.exception() or task.result().is_lost
    return None if has_failed else task.result()


async def _close_client(client: Any) -> None:
    with suppress(Exception):  # The client is discarded in any state.
        await asyncio.wait_for(client.close(), 2)


def _format_cause(error: BaseException) -> str:
    cause = error.__cause__ or error
    return str(cause).rpartition(">: ")[2] or type(cause).__name__


def _build_install_error(subject: str, result: object) -> KernelError:
    state = f"has osorch {result}" if isinstance(result, str) else f"cannot load osorch ({result})"
    return KernelError(
        f"{subject} {state}. Install osorch {__version__} with its `dask` extra in the workers' "
        "environment, and restart them."
    )
