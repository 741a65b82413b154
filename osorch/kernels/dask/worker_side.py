"""The worker's side: a `LocalPlacement` for each host, which closes with that host's connection."""

import asyncio
import os
import sys
import tempfile
from collections import deque
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import AsyncExitStack
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from jupyter_core.paths import jupyter_config_dir, jupyter_runtime_dir

from osorch import __version__
from osorch.contracts.errors import KernelError
from osorch.contracts.execution import CallerEnvironment, Cell, Resources
from osorch.formats import files
from osorch.kernels.dask.cache import InputCache
from osorch.kernels.dask.keys import find_key_files
from osorch.kernels.dask.reservation import reservations
from osorch.kernels.dask.rpc import WORKER_TARGET, ConnectionLost, Payload, RpcConnection
from osorch.kernels.dask.socket_tunnel import listen_on_worker
from osorch.kernels.dask.transfer import ROOT_NAME, FileReceiver, batch_records, run_in_thread
from osorch.kernels.dask.workspace_sync import WorkspaceSync
from osorch.kernels.kernel import LocalKernel
from osorch.kernels.local import LocalPlacement, list_gpus
from osorch.kernels.port import KernelInput, KernelLaunch

HANDLER_NAME = "osorch"
"""The worker's handler that accepts a host's connection."""

_PATH_VARIABLES = (
    "PATH", "LD_LIBRARY_PATH", "PYTHONPATH", "CONDA_PREFIX", "JUPYTER_PATH", "R_HOME", "R_LIBS",
    "R_LIBS_USER", "R_LIBS_SITE", "JAVA_HOME", "CUDA_HOME",
)  # fmt: skip
_MAX_TEMPDIR_LENGTH = 40  # A socket's whole path must fit in about 100 bytes.


def install_handler(dask_worker: Any) -> str:
    """Let hosts connect to this worker, and return its version of osorch."""
    if HANDLER_NAME not in dask_worker.handlers:
        directory = Path(tempfile.mkdtemp(prefix="osorch-", dir=dask_worker.local_directory))
        cache = InputCache(directory / "cache")

        async def serve_host(comm: Any, hidden: list[str], isolation: str) -> None:
            await _WorkerService(dask_worker, cache, comm, hidden, isolation).serve_calls()

        dask_worker.handlers[HANDLER_NAME] = serve_host
    return __version__


class _WorkerService:
    def __init__(
        self, worker: Any, cache: InputCache, comm: Any, hidden: list[str], isolation: str
    ) -> None:
        self._address, self._cache = worker.address, cache
        self._connection = RpcConnection(comm, "the host")
        self._directory = Path(tempfile.mkdtemp(prefix="host-", dir=cache.directory.parent))
        is_short = len(tempfile.gettempdir()) <= _MAX_TEMPDIR_LENGTH
        self._sockets = Path(tempfile.mkdtemp(prefix="osorch-", dir=None if is_short else "/tmp"))
        paths = [Path(path) for path in (*hidden, jupyter_runtime_dir(), jupyter_config_dir())]
        paths += [Path(worker.local_directory).parent, *find_key_files(worker.security)]
        self._local = LocalPlacement(self._directory / "kernels", self._sockets, paths, isolation)

    async def serve_calls(self) -> None:
        methods = self.get_confinement, self.describe_environment, self.run_kernel
        try:
            with self._connection.expose_methods(WORKER_TARGET, *methods):
                await self._connection.serve_calls()
        finally:
            await self._local.close()
            for directory in (self._sockets, self._directory):
                await asyncio.to_thread(files.remove_path, directory)

    async def get_confinement(self) -> Payload:
        return asdict(await self._local.get_confinement())

    async def describe_environment(self, caller: Payload, kernel: str | None) -> Payload:
        return (await self._local.describe_environment(_adapt_caller(caller), kernel)).model_dump()

    async def run_kernel(
        self,
        key: str,
        caller: Payload,
        inputs: list[Payload],
        resources: Payload,
        outputs: list[str] | None,
        has_files: bool,
        must_confine: bool,
        **launch_fields: Any,
    ) -> AsyncGenerator[Payload]:
        """Yield a new kernel's description. It runs until the host closes this stream."""
        if not (reservation := reservations.get((self._address, key))):
            raise ConnectionLost("The worker cancelled the child's reservation.")
        reservation.is_in_use = True
        connection, cache, directory = self._connection, self._cache, self._directory / key

        async def fetch_input(
            path: str, sha256: str, executable: bool, **fields: Any
        ) -> KernelInput:
            cache.pin_counts[sha256] += 1
            cleanup.callback(cache.pin_counts.subtract, [sha256])
            download = connection.stream_method(key, "send_input", sha256=sha256)
            local_path = await cache.resolve_input(sha256, Path(path), executable, download)
            return KernelInput(path=local_path, sha256=sha256, **fields)

        async with AsyncExitStack() as cleanup:
            cleanup.push_async_callback(asyncio.to_thread, files.remove_path, directory)
            cleanup.callback(reservation.close)
            if must_confine and (gaps := (await self._local.get_confinement()).gaps):
                raise KernelError(
                    f"It cannot confine a child's {', '.join(gaps)}, which code from an agent or "
                    'an export needs. Run `osorch doctor` there, or set Osorch.isolation = "off".'
                )
            sync = WorkspaceSync(directory / ROOT_NAME, outputs)
            sync.workspace.mkdir(parents=True)
            if has_files:
                batches = connection.stream_method(key, "send_workspace")
                await FileReceiver(directory).receive_files(batches)
                await run_in_thread(sync.mark_synced)
            socket_path = self._sockets / f"{key[-12:]}.sock"
            await cleanup.enter_async_context(listen_on_worker(connection, key, socket_path))
            reservation.assign_gpus(list_gpus(os.environ), resources["gpus"])
            launch = KernelLaunch(
                caller=_adapt_caller(caller),
                workspace=sync.workspace,
                inputs=[await fetch_input(**description) for description in inputs],
                resources=Resources(**resources),
                devices=reservation.gpus,
                host_socket=socket_path,
                **launch_fields,
            )
            kernel = await self._local.start_kernel(launch)
            cleanup.push_async_callback(kernel.close)
            adapter = _KernelAdapter(kernel, sync, fetch_input)
            methods = (
                adapter.execute_cells,
                adapter.bind_input,
                adapter.write_file,
                adapter.send_changes,
                kernel.interrupt,
                kernel.close,
                reservation.set_suspended,
            )
            cleanup.enter_context(connection.expose_methods(key, *methods))
            record, environment = asdict(kernel.record), kernel.environment.model_dump()
            yield {"record": record, "environment": environment, "gpu_count": len(launch.devices)}
            await asyncio.Future()


@dataclass
class _KernelAdapter:
    """The methods of a kernel whose arguments or results must be converted for RPC."""

    kernel: LocalKernel
    sync: WorkspaceSync
    fetch_input: Callable[..., Awaitable[KernelInput]]
    _value_files: set[str] = field(default_factory=set)
    """The files that hold captured frames and arrays."""

    async def execute_cells(self, sources: list[str], capture: bool) -> AsyncGenerator[Payload]:
        kernel, updates, has_update = self.kernel, deque[Payload](), asyncio.Event()

        def add_update(cell: Cell, **fields: Any) -> None:
            if updates and "finished" not in updates[-1]:
                updates.pop()  # A slow connection gets only an unfinished cell's latest state.
            updates.append({"cell": dict(cell), **fields})
            has_update.set()

        async def run_cells() -> None:
            async for cell in kernel.execute_cells(sources, capture=capture, on_output=add_update):
                captured = await kernel.get_captured()
                self._value_files.update(captured.formats if captured else ())
                add_update(cell, finished=True, captured=captured and dict(captured))

        task = asyncio.create_task(run_cells())
        task.add_done_callback(lambda _: has_update.set())
        try:
            while updates or not task.done():
                if updates:
                    yield updates.popleft()
                else:
                    has_update.clear()
                    await has_update.wait()
            task.result()
        finally:
            task.cancel()

    async def bind_input(self, description: Payload) -> None:
        await self.kernel.bind_input(await self.fetch_input(**description))

    async def write_file(self, filename: str, data: bytes) -> None:
        await self.kernel.write_file(filename, data)

    def send_changes(self, required_files: list[str], final: bool) -> AsyncGenerator[Payload]:
        required, is_input = {*required_files, *self._value_files}, self.kernel.workspace.is_input
        return batch_records(self.sync.read_changes(is_input, required, final=final))


def _adapt_caller(fields: Payload) -> CallerEnvironment:
    """Return the caller's environment if this machine has its interpreter, or else the worker's."""
    caller = CallerEnvironment(**fields)
    if os.access(caller.python, os.X_OK):
        return caller
    # The caller's paths are invalid here, but its other variables can change a result.
    variables = {
        name: value for name, value in caller.variables.items() if "/" not in value or name == "TZ"
    }
    variables |= {name: os.environ[name] for name in _PATH_VARIABLES if name in os.environ}
    return CallerEnvironment(python=sys.executable, directory=caller.directory, variables=variables)
