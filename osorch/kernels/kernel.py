"""Starts a local kernel's process, executes cells, and records their outputs, status and files."""

import asyncio
import glob
import os
import re
import secrets
import shutil
import time
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from osorch.contracts.errors import KernelError
from osorch.contracts.execution import CapturedValue, Cell, Environment
from osorch.contracts.results import KernelRecord
from osorch.formats import files
from osorch.formats.text import truncate_middle
from osorch.kernels import fonts
from osorch.kernels.capture import read_captured
from osorch.kernels.connection import ForkedConnection, KernelRequest, KernelspecConnection
from osorch.kernels.input_layout import InputLayout
from osorch.kernels.port import KernelInput, KernelLaunch, OutputCallback
from osorch.kernels.software import Software
from osorch.kernels.workspace import Workspace
from osorch.sandbox.error_hints import READ_ONLY_HINT, find_error_hint
from osorch.sandbox.policy import SandboxConfig, SandboxPolicy

_MAX_ERROR_CHARACTERS = 20_000
_MAX_SYNCHRONOUS_READ_BYTES = 1 << 16
_OUTPUT_INTERVAL_SECONDS = 0.05
_TOP_LEVEL_MODULE = re.compile(r"(\w+)(/__init__)?\.py")


class ScratchDirectories:
    """The directories that are removed when a kernel closes."""

    def __init__(self, root: Path, runtime_directory: Path) -> None:
        self.root, self.home, self.tmp = root, root / "home", root / "tmp"
        self.late_inputs = root / "late"
        """Read-only copies of the inputs that were bound after the kernel was confined."""
        self.short_tmp = runtime_directory / root.name
        """A link to `tmp` whose path is short enough for Unix sockets."""
        self.socket_path = runtime_directory / f"k{root.name[:10]}"
        """The socket of a forked kernel, or the directory of another kernel's sockets."""

    def create_all(self) -> None:
        self.root.mkdir(mode=0o700)
        for directory in (self.home, self.tmp, self.late_inputs):
            directory.mkdir()
        self.short_tmp.symlink_to(self.tmp)

    def remove_all(self) -> None:
        for path in (self.short_tmp, self.socket_path, self.root):
            files.remove_path(path)

    def copy_input(self, source: Path) -> Path:
        target = self.late_inputs / secrets.token_hex(8)
        try:
            if source.is_dir():
                return shutil.copytree(source, target, symlinks=True)
            return Path(shutil.copy(source, target))
        except OSError as error:
            raise KernelError(f"Cannot copy an input for the kernel: {error}") from None


@dataclass(eq=False)
class LocalKernel:
    launch: KernelLaunch
    record: KernelRecord
    environment: Environment
    workspace: Workspace
    scratch: ScratchDirectories
    connection: ForkedConnection | KernelspecConnection
    on_closed: Callable[[LocalKernel], None]
    _lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    _execution_count: int = 0
    _is_interrupted: bool = False
    _captured: CapturedValue | None = None
    _close_task: asyncio.Task[None] | None = None

    async def start_process(self, software: Software, variables: dict[str, str]) -> None:
        """`variables` is the result of `software.build_startup_variables`."""
        launch, workspace, connection = self.launch, self.workspace, self.connection
        self.scratch.create_all()
        layout = InputLayout(self.record.confinement.mode, writable=launch.writable)
        await workspace.stage_inputs(launch.inputs, layout, overwrite=True)
        has_fonts = isinstance(connection, ForkedConnection) and connection.template.has_fonts
        if self.environment.language == "python" and not has_fonts:
            fonts.copy_font_lists(self.scratch.home)
        config, overrides = self._build_sandbox_config(software), self._build_variables()
        if isinstance(connection, KernelspecConnection):
            await connection.spawn_kernel(config, variables | overrides)
        else:
            matches = map(_TOP_LEVEL_MODULE.fullmatch, workspace.inputs)
            names = sorted({match[1] for match in matches if match})
            request = {"sandbox": config, "variables": overrides, "user_modules": names}
            await connection.fork_kernel(request)
        await connection.set_up(launch.parameters, launch.inputs, launch.seed)

    def _build_variables(self) -> dict[str, str]:
        launch, scratch, mode = self.launch, self.scratch, self.record.confinement.mode
        return {
            "HOME": str(scratch.home),
            "TMPDIR": "/tmp" if mode == "namespaces" else str(scratch.short_tmp),
            # Its default, /dev/shm, is inaccessible under Landlock without namespaces.
            **({"JOBLIB_TEMP_FOLDER": str(scratch.tmp)} if mode == "landlock" else {}),
            "PWD": str(self.workspace.path),
            "CUDA_VISIBLE_DEVICES": ",".join(launch.devices),
            "OSORCH_SEED": str(launch.seed),
            **({"OSORCH_SOCKET": str(launch.host_socket.resolve())} if launch.host_socket else {}),
        }

    def _build_sandbox_config(self, software: Software) -> SandboxConfig:
        launch, scratch, mode = self.launch, self.scratch, self.record.confinement.mode
        root, entries = self.workspace.path, self.workspace.entries.values()
        writable, readable = [scratch.home, scratch.tmp], [scratch.late_inputs]
        aliases = {"/tmp": scratch.tmp}
        if isinstance(self.connection, KernelspecConnection):
            writable.append(scratch.socket_path)
        else:  # Preloaded libraries have cached the template's HOME.
            aliases[str(self.connection.template.home)] = scratch.home
        (writable if launch.writable else readable).append(root)
        if mode == "namespaces":
            inputs = {root / entry.filename: Path(entry.source) for entry in entries}
        else:
            inputs = {root / source.filename: source.path for source in launch.inputs}
        overlays = [root / entry.filename for entry in entries if entry.method == "overlay"]
        return SandboxPolicy(
            software.view,
            writable=writable,
            readable=[*readable, Path("/sys")] if launch.devices else readable,
            network=launch.network,
            sockets=[launch.host_socket] if launch.host_socket else [],
            inputs=inputs,
            overlays={
                path: scratch.root / f"overlay-{index}" for index, path in enumerate(overlays)
            },
            read_only_inodes=self.workspace.get_copy_inodes(),
            aliases=aliases,
            devices=glob.glob("/dev/nvidia*") if launch.devices else [],
            memory=launch.resources.memory,
            directory=root,
        ).build_config(mode)

    async def execute_cells(
        self,
        sources: Sequence[str],
        *,
        capture: bool = False,
        on_output: OutputCallback | None = None,
    ) -> AsyncIterator[Cell]:
        # The next cell starts as soon as the previous cell's files are known. So it runs while the
        # consumer records that cell, and no file is attributed to the wrong cell.
        def start_cell(index: int) -> asyncio.Task[Cell] | None:
            if index == len(sources):
                return None
            should_capture = capture and index == len(sources) - 1
            execution = self._execute_cell(sources[index], index == 0, should_capture, on_output)
            return asyncio.create_task(execution)

        self._is_interrupted = False
        index, task = 0, start_cell(0)
        try:
            while task:
                cell, index = await task, index + 1
                task = start_cell(index) if cell.status == "ok" and not cell.exited else None
                yield cell
        finally:
            if task:
                task.cancel()

    async def _execute_cell(
        self, source: str, is_first: bool, should_capture: bool, on_output: OutputCallback | None
    ) -> Cell:
        async with self._lock:
            await self.connection.wait_until_idle()
            if is_first:
                self._captured = None
                await self.workspace.tracker.find_written()
            await self.workspace.tracker.wait_for_clock_tick()
            if self._is_interrupted:
                return Cell(source=source, status="interrupted", error="Interrupted.")
            self._execution_count += 1
            cell = Cell(source=source, execution_count=self._execution_count, started=time.time())
            stem = self.scratch.tmp / f".value-{secrets.token_hex(8)}" if should_capture else None
            request = self.connection.execute_cell(source, self._execution_count, stem)
            start_time = time.monotonic()
            while on_output and not request.done.done():
                await request.updated.wait()
                await asyncio.wait([request.done], timeout=_OUTPUT_INTERVAL_SECONDS)
                if not request.done.done():
                    request.updated.clear()
                    on_output(request.outputs.fill_cell(cell.model_copy()))
            await asyncio.shield(request.done)
            cell.seconds = time.monotonic() - start_time
            self._set_status(request.outputs.fill_cell(cell), request)
            if stem and cell.status == "ok":
                self._captured = await self._capture_value(source, stem)
            cell.files = await self.workspace.tracker.find_written()
            return cell

    def _set_status(self, cell: Cell, request: KernelRequest) -> None:
        report = next(iter(request.find_payloads("osorch")), {})
        cell.exited = report.get("exited") is True
        if isinstance(commands := report.get("failed_commands"), list):
            cell.failed_commands = [
                f"{command!s:.300}".encode(errors="replace").decode() for command in commands[:10]
            ]
        modified_inputs = self.workspace.restore_modified_inputs()
        if request.exit_reason:
            cell.status, cell.error = "died", request.exit_reason
        elif error := request.error:
            cell.status = "interrupted" if self._is_interrupted else "error"
            traceback = truncate_middle(request.outputs.traceback or error, _MAX_ERROR_CHARACTERS)
            hint = find_error_hint(
                error,
                list(self.workspace.inputs),
                confined=self.record.confinement.mode != "off",
                writable=self.launch.writable,
                network=self.launch.network,
            )
            cell.error = f"{traceback}\n\n{hint}".strip()
        elif modified_inputs:
            cell.status, filename = "error", modified_inputs[0]
            cell.error = f"The cell moved, removed or changed {filename!r}. {READ_ONLY_HINT}"

    async def _capture_value(self, source: str, stem: Path) -> CapturedValue | None:
        if error := await self.connection.write_value(source, stem):
            return CapturedValue(problem=error)
        if not os.path.lexists(stem):
            return None
        has_tables = os.path.lexists(f"{stem}.0")
        if has_tables or os.lstat(stem).st_size >= _MAX_SYNCHRONOUS_READ_BYTES:
            return await asyncio.to_thread(read_captured, stem, self.workspace)
        return read_captured(stem, self.workspace)

    async def get_captured(self) -> CapturedValue | None:
        return self._captured

    async def bind_input(self, kernel_input: KernelInput) -> None:
        async with self._lock:
            await self.connection.wait_until_idle()
            existing = self.workspace.inputs.get(kernel_input.filename)
            if not existing or existing.sha256 != kernel_input.sha256:
                path = await asyncio.to_thread(self.scratch.copy_input, kernel_input.path)
                # Nothing can be mounted in a running sandbox, whatever its mode.
                layout = InputLayout("landlock", writable=self.launch.writable)
                await self.workspace.stage_inputs([replace(kernel_input, path=path)], layout)
            await self.connection.set_up({}, [kernel_input], None)

    async def write_file(self, filename: str, content: bytes) -> None:
        try:
            files.write_beneath(self.launch.workspace, filename, content)
        except OSError as error:
            raise files.convert_os_error(error, filename) from None
        async with self._lock:
            await self.workspace.tracker.find_written()

    async def interrupt(self) -> None:
        self._is_interrupted = True
        self.connection.interrupt_cell()

    async def close(self) -> None:
        self._close_task = self._close_task or asyncio.create_task(self._shut_down())
        await asyncio.shield(self._close_task)

    async def _shut_down(self) -> None:
        try:
            await self.connection.close()
            await asyncio.to_thread(self.workspace.clean_up)
        finally:
            self.on_closed(self)
