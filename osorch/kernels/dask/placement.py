"""Runs kernels on Dask workers. Dask itself is imported on first use."""

import asyncio
import hashlib
import secrets
from collections import Counter
from collections.abc import Sequence
from contextlib import AsyncExitStack, suppress
from operator import attrgetter
from pathlib import Path
from typing import Any

from osorch.concurrency import BackgroundTasks, import_in_thread
from osorch.contracts import limits
from osorch.contracts.errors import KernelError
from osorch.contracts.execution import CallerEnvironment, Environment, Resources
from osorch.contracts.results import CONFINEMENT_PROPERTIES, Confinement
from osorch.kernels.dask.kernel import DaskKernel
from osorch.kernels.dask.resources import convert_resources, describe_shortfall
from osorch.kernels.dask.rpc import WORKER_TARGET, ConnectionLost, Payload
from osorch.kernels.local import LocalPlacement
from osorch.kernels.port import KernelLaunch
lazy from osorch.kernels.dask.cluster import ClusterClient, connect_cluster

_BROADCAST_TIMEOUT_SECONDS = 60
_get_software = attrgetter("language_version", "platform", "packages")


class DaskPlacement:
    """`local` finds the user's modules, on this machine. `hidden` also applies on workers."""

    def __init__(
        self, scheduler: str, local: LocalPlacement, hidden: Sequence[Path], isolation: str
    ) -> None:
        self._scheduler, self._local = scheduler, local
        self._hidden, self._isolation = hidden, isolation
        self._connect_task: asyncio.Task[ClusterClient] | None = None
        self._kernels: dict[str, DaskKernel] = {}
        self._descendant_counts: Counter[str] = Counter()
        """For each session, the number of descendants that have or await a reservation."""
        self._suspensions = BackgroundTasks()

    async def _get_cluster(self) -> ClusterClient:
        task = self._connect_task
        if not task or (task.done() and (task.exception() or not task.result().is_connected)):
            stale = task.result() if task and not task.exception() else None
            task = self._connect_task = asyncio.create_task(self._reconnect_cluster(stale))
        return await asyncio.shield(task)

    async def _reconnect_cluster(self, stale: ClusterClient | None) -> ClusterClient:
        if stale:
            await stale.close()
        try:
            await import_in_thread(f"{__package__}.cluster")
        except ImportError as error:
            raise KernelError(
                f"The host cannot load Dask ({error}). Run `pip install 'osorch[dask]'` where the "
                "Jupyter server is installed, then `osorch shutdown`."
            ) from None
        return await connect_cluster(self._scheduler, self._hidden, self._isolation)

    async def _broadcast_call(self, method: str, **arguments: Any) -> list[Payload]:
        """Return every worker's reply. Dask may select any worker, so one error fails the call."""
        cluster = await self._get_cluster()

        async def call_worker(worker: str) -> Payload | None:
            with suppress(ConnectionLost):
                connection = await cluster.connect_worker(worker)
                try:
                    async with asyncio.timeout(_BROADCAST_TIMEOUT_SECONDS):
                        with connection.attribute_errors():
                            return await connection.call_method(WORKER_TARGET, method, **arguments)
                except TimeoutError:
                    raise KernelError(f"The Dask worker {worker} hangs. Restart it.") from None
            return None

        replies = await asyncio.gather(*map(call_worker, await cluster.list_workers()))
        return list(filter(None, replies))

    async def get_confinement(self) -> Confinement:
        """Return what all current workers enforce. A later worker is checked in `start_kernel`."""
        replies = await self._broadcast_call("get_confinement")
        enforced = {name: all(reply[name] for reply in replies) for name in CONFINEMENT_PROPERTIES}
        return Confinement(mode="+".join(sorted({reply["mode"] for reply in replies})), **enforced)

    async def check_resources(self, requested: Resources) -> None:
        """Any request passes while there are no workers, since their jobs may still be queued."""
        workers = (await (await self._get_cluster()).list_workers()).values()
        shortfall = describe_shortfall(convert_resources(requested, workers), workers)
        if workers and shortfall:
            raise KernelError(shortfall)

    async def require_authentication(self) -> None:
        if not (await self._get_cluster()).uses_tls and self._isolation != "off":
            raise KernelError(
                "With the network, code from an agent or an export could run anything unconfined "
                "on this Dask cluster. Use a tls:// scheduler, or another `permission_profile`."
            )

    async def describe_environment(
        self, caller: CallerEnvironment, kernel: str | None
    ) -> Environment:
        arguments = {"caller": caller.model_dump(), "kernel": kernel}
        replies = await self._broadcast_call("describe_environment", **arguments)
        environments = [Environment(**reply) for reply in replies]
        if len({environment.digest for environment in environments}) == 1:
            return environments[0]
        # Only the language is known until Dask has selected a worker. No kernel has this digest.
        environments = environments or [await self._local.describe_environment(caller, kernel)]
        language = environments[0].language
        return Environment(
            digest=hashlib.sha256(f"unplaced {language} {kernel}".encode()).hexdigest(),
            kernel=kernel,
            language=language,
            language_version="unknown",
            platform="unknown",
        )

    async def find_user_modules(
        self, caller: CallerEnvironment, kernel: str | None, sources: Sequence[str]
    ) -> dict[str, Path]:
        local_kernel = await self._find_local_kernel(caller, kernel)
        return await self._local.find_user_modules(caller, local_kernel, sources)

    async def _find_local_kernel(self, caller: CallerEnvironment, kernel: str | None) -> str | None:
        """Return `kernel` if this machine has it too, or else None for the caller's interpreter."""
        names = await asyncio.to_thread(self._local.list_kernel_names, caller) if kernel else []
        return kernel if kernel and kernel.lower() in names else None

    async def start_kernel(self, launch: KernelLaunch) -> DaskKernel:
        # No cell has run yet, so losing a worker here costs only another reservation.
        for _ in range(limits.RESTARTS):
            try:
                return await self._start_on_worker(launch)
            except ConnectionLost as error:
                notice = f"{error} The child had not started, and waits for another worker."
                launch.remote_options.on_notice(notice)
        return await self._start_on_worker(launch)

    async def _start_on_worker(self, launch: KernelLaunch) -> DaskKernel:
        cluster, options = await self._get_cluster(), launch.remote_options
        if options.untrusted and launch.network:
            await self.require_authentication()
        key, depth = f"osorch-{secrets.token_hex(16)}", len(options.ancestors)
        self._count_descendant(options.ancestors, 1)
        cleanup = AsyncExitStack()
        cleanup.callback(self._count_descendant, options.ancestors, -1)
        cleanup.callback(self._kernels.pop, options.session_id, None)
        cleanup.callback(cluster.cancel_reservation, key)
        try:
            if depth and self._suspensions:  # Ancestors must free their resources first.
                await asyncio.wait(self._suspensions)
            worker = await cluster.reserve_worker(key, launch.resources, depth, options.on_notice)
            connection = await cluster.connect_worker(worker)
            kernel = DaskKernel(connection, key, launch, cluster.transfer_slots)
            local_kernel = await self._find_local_kernel(launch.caller, launch.kernel)
            local_environment = await self._local.describe_environment(launch.caller, local_kernel)
            must_confine = options.untrusted and self._isolation != "off"
            await kernel.start_remote(cleanup, must_confine=must_confine)
        except BaseException:
            await cleanup.aclose()
            raise
        self._kernels[options.session_id] = kernel
        software_differs = _get_software(local_environment) != _get_software(kernel.environment)
        if software_differs and local_kernel == launch.kernel:
            options.on_warning("Its worker's software differs from the caller's. Exports list it.")
        if self._descendant_counts[options.session_id]:  # It has restarted while they run.
            self._suspensions.start_task(kernel.set_suspended(True))
        return kernel

    def _count_descendant(self, ancestors: Sequence[str], change: int) -> None:
        for ancestor in ancestors:
            old_count = self._descendant_counts.pop(ancestor, 0)
            if new_count := old_count + change:
                self._descendant_counts[ancestor] = new_count
            if not (old_count and new_count) and (kernel := self._kernels.get(ancestor)):
                self._suspensions.start_task(kernel.set_suspended(bool(new_count)))

    async def close(self) -> None:
        if self._connect_task:
            with suppress(KernelError):
                await (await self._connect_task).close()
