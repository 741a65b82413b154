"""The host's proxy for a kernel that runs on a worker."""

import asyncio
import os
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import AsyncExitStack, aclosing, suppress
from functools import partial
from pathlib import Path

from pydantic import TypeAdapter

from osorch.contracts.errors import OsorchError
from osorch.contracts.execution import CapturedValue, Cell, Environment
from osorch.contracts.results import KernelRecord
from osorch.kernels.dask.rpc import WORKER_TARGET, ConnectionLost, Payload, RpcConnection
from osorch.kernels.dask.socket_tunnel import connect_on_host
from osorch.kernels.dask.transfer import FileReceiver, batch_records, read_tree
from osorch.kernels.port import KernelInput, KernelLaunch, OutputCallback
from osorch.rules.output_globs import format_skipped_output

_JSON_FIELDS = ("seed", "kernel", "parameters", "sources", "writable", "network", "hash_seed")
_MAX_WARNINGS = 20


class DaskKernel:
    """The workspace on the host is a copy of the one on the worker."""

    def __init__(
        self, connection: RpcConnection, key: str, launch: KernelLaunch, slots: asyncio.Semaphore
    ) -> None:
        self._connection, self._key, self._transfer_slots = connection, key, slots
        self._launch, self._options = launch, launch.remote_options
        self._call_method = partial(connection.call_method, key)
        self._stream_method = partial(connection.stream_method, key)
        self._input_paths: dict[str, Path] = {}
        self._captured: CapturedValue | None = None
        self._skipped: set[str] = set()
        self._close_task: asyncio.Task[None] | None = None

    async def start_remote(self, cleanup: AsyncExitStack, *, must_confine: bool) -> None:
        """Closing `cleanup` removes the kernel from its worker. `close` closes it."""
        connection, launch, options = self._connection, self._launch, self._options
        self._cleanup = cleanup
        methods = self.send_input, self.send_workspace, self.open_stream
        cleanup.enter_context(connection.expose_methods(self._key, *methods))
        lifetime = connection.stream_method(
            WORKER_TARGET,
            "run_kernel",
            key=self._key,
            caller=launch.caller.model_dump(),
            inputs=list(map(self._publish_input, launch.inputs)),
            resources=launch.resources.model_dump(),
            outputs=None if options.sync_every_cell else options.outputs,
            has_files=bool(os.listdir(launch.workspace)),
            must_confine=must_confine,
            **{name: getattr(launch, name) for name in _JSON_FIELDS},
        )
        cleanup.push_async_callback(lifetime.aclose)
        with connection.attribute_errors():
            reply = await anext(lifetime)
        connection.check_open()
        connection.loss_callbacks[self._key] = options.on_lost
        cleanup.callback(connection.loss_callbacks.pop, self._key)
        self.record = TypeAdapter(KernelRecord).validate_python(reply["record"])
        self.record.placement = "dask"
        self.environment = Environment(**reply["environment"])
        if reply["gpu_count"] < launch.resources.gpus:
            options.on_warning(
                f"The child requested {launch.resources.gpus} GPUs and got {reply['gpu_count']}: "
                "its worker declares more NVIDIA GPUs than it has."
            )

    def _publish_input(self, kernel_input: KernelInput) -> Payload:
        """Allow the worker to download `kernel_input`, and return its description."""
        path = self._input_paths[kernel_input.sha256] = kernel_input.path
        executable = bool(path.stat().st_mode & 0o111)
        return vars(kernel_input) | {"path": str(path), "executable": executable}

    async def send_input(self, sha256: str) -> AsyncGenerator[Payload]:
        """Yield the input's size, and then its batches."""
        path = self._input_paths[sha256]
        yield {"size": await asyncio.to_thread(_measure_tree, path)}
        async with self._transfer_slots:
            async for batch in batch_records(read_tree(path)):
                yield batch

    async def send_workspace(self) -> AsyncGenerator[Payload]:
        async with self._transfer_slots:
            async for batch in batch_records(read_tree(self._launch.workspace)):
                yield batch

    def open_stream(self) -> AsyncGenerator[Payload]:
        if not self._launch.host_socket:
            raise OsorchError("The child has no host socket.")
        return connect_on_host(self._connection, self._launch.host_socket)

    async def execute_cells(
        self,
        sources: Sequence[str],
        *,
        capture: bool = False,
        on_output: OutputCallback | None = None,
    ) -> AsyncIterator[Cell]:
        updates = self._stream_method("execute_cells", sources=sources, capture=capture)
        async with aclosing(updates):
            async for update in updates:
                cell = Cell(**update["cell"])
                if update.get("finished"):
                    self._captured = update["captured"] and CapturedValue(**update["captured"])
                    yield cell
                elif on_output:
                    on_output(cell)
        if self._options.sync_every_cell:
            await self._sync_workspace()

    async def get_captured(self) -> CapturedValue | None:
        return self._captured

    async def bind_input(self, value: KernelInput) -> None:
        await self._call_method("bind_input", description=self._publish_input(value))

    async def write_file(self, filename: str, content: bytes) -> None:
        await self._call_method("write_file", filename=filename, data=content)
        await self._sync_workspace()

    async def interrupt(self) -> None:
        await self._call_method("interrupt")

    async def set_suspended(self, is_suspended: bool) -> None:
        """Suspend the kernel's reservation, so that its descendants can use it, or resume it."""
        with suppress(OsorchError):  # The kernel may have closed meanwhile.
            await self._call_method("set_suspended", is_suspended=is_suspended)

    async def close(self) -> None:
        self._close_task = self._close_task or asyncio.create_task(self._close_remote())
        await asyncio.shield(self._close_task)

    async def _close_remote(self) -> None:
        async with self._cleanup:
            with suppress(ConnectionLost):  # `on_lost` has reported it.
                await self._call_method("close")
                await self._sync_workspace(final=True)
        for name in sorted(self._skipped)[:_MAX_WARNINGS]:
            self._options.on_warning(format_skipped_output(name))

    async def _sync_workspace(self, *, final: bool = False) -> None:
        receiver, required = FileReceiver(self._launch.workspace), self._options.required_files
        async with self._transfer_slots:
            batches = self._stream_method("send_changes", required_files=required, final=final)
            await receiver.receive_files(batches)
        self._skipped.update(receiver.skipped)


def _measure_tree(path: Path) -> int:
    members = (Path(directory, name) for directory, _, names in os.walk(path) for name in names)
    return sum(member.stat().st_size for member in (path, *members))
