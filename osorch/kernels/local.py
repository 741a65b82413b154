"""The placement that runs kernels on this machine."""

import asyncio
import contextlib
import glob
import secrets
from collections.abc import Mapping, Sequence
from pathlib import Path

from osorch.concurrency import BackgroundTasks
from osorch.contracts.errors import KernelError, OsorchError
from osorch.contracts.execution import CallerEnvironment, Environment
from osorch.contracts.results import Confinement, KernelRecord
from osorch.formats import files
from osorch.formats.kernelspecs import find_kernelspecs
from osorch.kernels.connection import ForkedConnection, KernelspecConnection
from osorch.kernels.kernel import LocalKernel, ScratchDirectories
from osorch.kernels.modules import ModuleFinder
from osorch.kernels.port import KernelLaunch
from osorch.kernels.preloads import select_preloads
from osorch.kernels.software import Software, SoftwareInspector
from osorch.kernels.templates import TemplateLost, TemplatePool
from osorch.kernels.workspace import Workspace
from osorch.sandbox.policy import FilesystemView, SandboxPolicy, build_command_prefix
from osorch.sandbox.self_test import choose_confinement

_MAX_CACHED_ENVIRONMENTS = 32
_MAX_START_ATTEMPTS = 8


def list_gpus(caller_variables: Mapping[str, str]) -> list[str]:
    """Return the ids of the NVIDIA GPUs that the caller can use."""
    installed = [str(index) for index in range(len(glob.glob("/dev/nvidia[0-9]*")))]
    visible = caller_variables.get("CUDA_VISIBLE_DEVICES")
    if visible is None or not installed:
        return installed
    return [name for name in map(str.strip, visible.split(",")) if name and name[0] != "-"]


def _create_private_directory(path: Path) -> Path:
    if path.is_symlink() or path.is_file():  # A cloned project may contain either at `path`.
        path.unlink()
    path.mkdir(mode=0o700, parents=True, exist_ok=True)
    return path.resolve()


class LocalPlacement:
    """It needs exclusive use of `state_dir`, and removes old scratch directories from it."""

    def __init__(
        self, state_dir: Path, runtime_dir: Path, hidden: Sequence[Path], isolation: str = "auto"
    ) -> None:
        runtime_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._runtime_dir, self._isolation = runtime_dir.resolve(), isolation
        state_dir = _create_private_directory(state_dir)
        self._scratch_dir = _create_private_directory(state_dir / "scratch")
        self._stale_directories = list(self._scratch_dir.iterdir())  # From a killed host.
        self._hidden = [path.resolve() for path in (*hidden, runtime_dir, state_dir)]
        self._self_test: asyncio.Task[Confinement] | None = None
        self._inspections: dict[tuple[str, str | None], asyncio.Task[Software]] = {}
        self._templates = TemplatePool(self._runtime_dir)
        self._kernels: set[LocalKernel] = set()
        self._tasks = BackgroundTasks()

    async def get_confinement(self) -> Confinement:
        if not self._self_test:
            self_test = choose_confinement(self._isolation, self._runtime_dir)
            self._self_test = self._tasks.start_task(self_test)
            for directory in self._stale_directories:
                self._tasks.start_task(asyncio.to_thread(files.remove_path, directory))
        return await asyncio.shield(self._self_test)

    async def build_command_prefix(
        self, *, readable: Sequence[Path] = (), writable: Sequence[Path] = (), network: bool = False
    ) -> list[str]:
        """Return the arguments to put before a command to run it confined."""
        mode = (await self.get_confinement()).mode
        view = await asyncio.to_thread(FilesystemView, readable, self._hidden)
        policy = SandboxPolicy(view, writable=writable, network=network)
        return build_command_prefix(policy.build_config(mode))

    def list_kernel_names(self, caller: CallerEnvironment) -> list[str]:
        return sorted(find_kernelspecs(caller.python, caller.variables))

    async def describe_environment(
        self, caller: CallerEnvironment, kernel: str | None
    ) -> Environment:
        return (await self._get_software(caller, kernel)).environment

    async def find_user_modules(
        self, caller: CallerEnvironment, kernel: str | None, sources: Sequence[str]
    ) -> dict[str, Path]:
        software = await self._get_software(caller, kernel)
        finder = ModuleFinder(software, caller.directory, self._hidden)
        return await asyncio.to_thread(finder.find_files, sources)

    def warm_template(self, caller: CallerEnvironment) -> None:
        """Start the caller's template in the background, before a child needs it."""

        async def start_template() -> None:
            with contextlib.suppress(OsorchError):  # The first child reports the same error.
                software = await self._get_software(caller, None)
                variables = software.build_startup_variables(1, software.environment.hash_seed)
                self._templates.get_root(software, variables)
                await self.get_confinement()

        self._tasks.start_task(start_template())

    async def start_kernel(self, launch: KernelLaunch) -> LocalKernel:
        software = await self._get_software(launch.caller, launch.kernel)
        try:
            for _ in range(_MAX_START_ATTEMPTS - 1):
                with contextlib.suppress(TemplateLost):
                    return await self._attempt_start(launch, software)
            return await self._attempt_start(launch, software)
        except OSError as error:
            raise KernelError(f"The kernel could not be started: {error}") from None

    async def close(self) -> None:
        kernels = list(self._kernels)
        await asyncio.gather(self._templates.close(), *(kernel.close() for kernel in kernels))
        await self._tasks.join_tasks()

    async def _get_software(self, caller: CallerEnvironment, kernel: str | None) -> Software:
        key = caller.model_dump_json(), kernel
        task = self._inspections.pop(key, None)
        if not task or (task.done() and (task.exception() or not task.result().is_current())):
            inspector = SoftwareInspector(caller, kernel, self._hidden)
            task = self._tasks.start_task(asyncio.to_thread(inspector.inspect_software))
        self._inspections[key] = task
        if len(self._inspections) > _MAX_CACHED_ENVIRONMENTS:
            del self._inspections[next(iter(self._inspections))]
        return await asyncio.shield(task)

    async def _attempt_start(self, launch: KernelLaunch, software: Software) -> LocalKernel:
        environment = software.get_environment(launch.hash_seed)
        thread_count = launch.resources.cpus or 1
        variables = software.build_startup_variables(thread_count, environment.hash_seed)
        record = KernelRecord(
            id=secrets.token_hex(8),
            environment=environment.digest,
            confinement=await self.get_confinement(),
            placement="local",
            threads=thread_count,
        )
        workspace = Workspace(launch.workspace.resolve())
        scratch = ScratchDirectories(self._scratch_dir / record.id, self._runtime_dir)
        connection: ForkedConnection | KernelspecConnection
        async with contextlib.AsyncExitStack() as stack:
            if spec := software.spec:
                connection = KernelspecConnection(spec, environment.language, scratch.socket_path)
            else:
                steps = select_preloads(launch.sources, launch.inputs, software.sites)
                acquisition = self._templates.acquire_template(software, variables, steps)
                template = await stack.enter_async_context(acquisition)
                connection = ForkedConnection(template, scratch.socket_path)
            kernel = LocalKernel(
                launch, record, environment, workspace, scratch, connection, self._remove_kernel
            )
            self._kernels.add(kernel)
            try:
                await kernel.start_process(software, variables)
            except BaseException:
                await kernel.close()
                raise
            return kernel

    def _remove_kernel(self, kernel: LocalKernel) -> None:
        self._kernels.discard(kernel)
        self._tasks.start_task(asyncio.to_thread(kernel.scratch.remove_all))
