"""One session's kernel and workspace. Everything that happens there enters its transcript."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path

from osorch.concurrency import BackgroundTasks
from osorch.contracts.errors import InvalidRequest
from osorch.contracts.execution import CapturedValue, Cell
from osorch.contracts.records import Binding, Spec
from osorch.contracts.results import ArtifactInfo, KernelRecord, Node, Submission
from osorch.contracts.transcript import AuthoredFile, EntryData, ExecutedCell
from osorch.formats import files
from osorch.formats.notebook_writer import Notebook
from osorch.kernels.port import Kernel, KernelLaunch
from osorch.service.artifact_service import ArtifactService
from osorch.service.placements import Placements
from osorch.store.artifacts import ArtifactMetadata
from osorch.store.project import Store

type SocketServer = Callable[[str], AbstractContextManager[Path]]
"""Serves a socket that is valid only for the session with the given id."""


@dataclass(frozen=True)
class ExecutedCells:
    cells: list[Cell]
    last_entry_number: int
    captured: CapturedValue | None


@dataclass
class ToolCell:
    """A cell that an agent started through a tool call, which may outlast that call."""

    code: str
    task: asyncio.Task[ExecutedCells]
    submission: asyncio.Task[Submission] | None = None
    notice: str | None = None


@dataclass
class SessionKernel:
    store: Store
    artifacts: ArtifactService
    placements: Placements
    serve_socket: SocketServer
    node: Node
    launch: KernelLaunch
    placement: str

    record: KernelRecord | None = None
    running_cell: Cell | None = None
    last_tool_cell: ToolCell | None = None
    active_at: float = field(default_factory=time.time)
    call_counts: Counter[str] = field(default_factory=Counter)
    """How often this kernel has made each `delegate` call, so that a restart repeats none."""
    tasks: BackgroundTasks = field(default_factory=BackgroundTasks)
    """`close` cancels these."""
    _kernel: Kernel | None = None
    _bindings: list[Binding] = field(default_factory=list)
    _socket: ExitStack = field(default_factory=ExitStack)
    _lock: asyncio.Lock = field(default_factory=asyncio.Lock)

    async def start_kernel(self, sources: Sequence[str] = ()) -> None:
        """The imports of `sources` are preloaded."""
        async with self._lock:
            await self._prepare_kernel(sources)

    async def execute_cells(
        self, sources: Sequence[str], *, capture: bool = False, origins: Sequence[int] = ()
    ) -> ExecutedCells:
        """Execute and record cells, up to the first that fails or exits.

        `capture` takes the last one's value. `origins` has each one's index in a notebook.
        """
        async with self._lock:
            kernel = await self._prepare_kernel(sources)
            cells: list[Cell] = []
            captured, number = None, 0

            def record_cell(cell: Cell) -> int:
                origin = origins[len(cells)] if origins else None
                formats = captured.formats if captured else None
                cells.append(cell)
                return self.record_entry(ExecutedCell(**vars(cell), origin=origin, formats=formats))

            self.running_cell = Cell(source=sources[0], started=time.time())
            try:
                async for cell in kernel.execute_cells(
                    sources, capture=capture, on_output=self._update_running_cell
                ):
                    is_last = len(cells) + 1 == len(sources)
                    if capture and cell.status == "ok" and is_last:
                        captured = await kernel.get_captured()
                    number = record_cell(cell)
                    self.running_cell = None
                    if cell.status == "ok" and not is_last:
                        self.running_cell = Cell(source=sources[len(cells)], started=time.time())
            except asyncio.CancelledError:
                if self.running_cell:
                    record_cell(self.running_cell.model_copy(update={"status": "interrupted"}))
                raise
            finally:
                self.running_cell = None
            if cells[-1].status == "died":
                await self._close_kernel()
            return ExecutedCells(cells, number, captured)

    async def write_file(self, filename: str, content: bytes) -> ArtifactInfo:
        if not self.launch.writable:
            raise InvalidRequest("This session is read_only, so it cannot write files.")
        async with self._lock:
            kernel = await self._prepare_kernel()
            for binding in self._bindings:
                if f"{filename}/".startswith(f"{binding.filename}/"):
                    raise InvalidRequest(
                        f"{binding.filename} is a read-only input. Use another name."
                    )
            await kernel.write_file(filename, content)
            number = self.store.transcripts.count_entries(self.node.id)
            metadata = ArtifactMetadata(filename, "authored", cell=number)
            artifact = await self.artifacts.store_bytes(self.node, metadata, content)
            self.record_entry(AuthoredFile(filename=filename, artifact_id=artifact.id))
            return artifact

    def record_entry(self, data: EntryData, text: str | None = None) -> int:
        """The kernel gets a `ReceivedInput` before its next cell."""
        self.active_at = time.time()
        return self.store.transcripts.append_entry(self.node.id, data, text)

    async def interrupt_cell(self) -> None:
        if self._kernel and self.running_cell:
            await self._kernel.interrupt()

    async def close(self) -> None:
        """End the kernel's processes. A later cell starts a new kernel."""
        await self.tasks.cancel_tasks()
        async with self._lock:
            await self._close_kernel()

    def _update_running_cell(self, cell: Cell) -> None:
        self.running_cell, self.active_at = cell, time.time()

    async def _prepare_kernel(self, sources: Sequence[str] = ()) -> Kernel:
        bindings = self.artifacts.list_bindings(self.node)
        if self._kernel:
            for binding in bindings[len(self._bindings) :]:
                await self._kernel.bind_input(await self.artifacts.prepare_input(binding))
                self._bindings.append(binding)
            return self._kernel
        inputs = [await self.artifacts.prepare_input(binding) for binding in bindings]
        self.launch.workspace.mkdir(parents=True, exist_ok=True)
        for binding in bindings:
            # A kernel that died with its host left its inputs' placeholders behind.
            # Staging replaces those in a directory, which may also hold outputs.
            if self.artifacts.get_artifact(binding.artifact_id).kind == "file":
                files.remove_beneath(self.launch.workspace, binding.filename)
        self._socket.close()
        socket = self._socket.enter_context(self.serve_socket(self.node.id))
        launch = replace(self.launch, inputs=inputs, sources=list(sources), host_socket=socket)
        self._kernel = await self.placements.get_placement(self.placement).start_kernel(launch)
        self._bindings, self.record, self.call_counts = bindings, self._kernel.record, Counter()
        self.placements.save_environment(self._kernel.environment)
        self.record_entry(self.record)
        return self._kernel

    async def _close_kernel(self) -> None:
        self._socket.close()
        if self._kernel:
            await self._kernel.close()
            self._kernel = None


@dataclass
class Attempt:
    """One start of a child's processes, and what they have produced so far."""

    node: Node
    spec: Spec
    workspace: Path
    kernel: SessionKernel = field(init=False)
    response: str | None = None
    captured: CapturedValue | None = None
    """The value of a program's result step."""
    notebook: Notebook | None = None
    """The notebook that it executes, with the parameters injected."""
    warnings: list[str] = field(default_factory=list)
    lost_worker: bool = False
    lost_files: bool = False
    """Some of its files did not come back from a Dask worker."""
