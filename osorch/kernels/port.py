"""The interface through which the rest of osorch uses kernels, local or remote."""

from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from osorch.contracts.execution import (
    CallerEnvironment,
    CapturedValue,
    Cell,
    Environment,
    Resources,
)
from osorch.contracts.results import Confinement, KernelRecord

type OutputCallback = Callable[[Cell], None]


@dataclass(frozen=True)
class KernelInput:
    """A file or directory that appears read-only in the workspace."""

    filename: str
    """Relative to the workspace. It may include subdirectories."""
    path: Path
    sha256: str
    variable: str | None = None
    format: str | None = None
    """The value format in which the file is loaded and bound to `variable`."""


@dataclass(frozen=True)
class RemoteOptions:
    """The options and callbacks that only a remote placement uses."""

    session_id: str = ""
    ancestors: Sequence[str] = ()
    """The ids of the child sessions above this one, which release their reservations to it."""
    untrusted: bool = False
    sync_every_cell: bool = False
    """Copy the workspace back after each cell, and not only when the kernel closes."""
    outputs: Sequence[str] | None = None
    """Globs for the files to copy back when the kernel closes, besides `required_files`."""
    required_files: Sequence[str] = ()
    on_notice: Callable[[str], object] = lambda text: None
    """Receives text for the transcript."""
    on_warning: Callable[[str], object] = lambda text: None
    """Receives text for the result's warnings."""
    on_lost: Callable[[], object] = lambda: None
    """Called when the worker is lost, with the kernel and the files not yet copied back."""


@dataclass(frozen=True)
class KernelLaunch:
    """Everything that determines how one child's kernel starts."""

    caller: CallerEnvironment
    workspace: Path
    """The working directory. It must exist, and only files written there persist."""
    seed: int
    kernel: str | None = None
    """A kernelspec's name. None forks the caller's interpreter."""
    inputs: Sequence[KernelInput] = ()
    parameters: Mapping[str, Any] = field(default_factory=dict)
    """JSON values, bound to variables before the first cell."""
    sources: Sequence[str] = ()
    """The cells to be executed, if they are known, so that their imports can be preloaded."""
    writable: bool = True
    network: bool = False
    resources: Resources = field(default_factory=Resources)
    devices: Sequence[str] = ()
    """The ids of the visible GPUs."""
    host_socket: Path | None = None
    """The socket that `OSORCH_SOCKET` names inside the kernel."""
    hash_seed: int | None = None
    """A recorded `PYTHONHASHSEED` to reuse. None selects the environment's default."""
    remote_options: RemoteOptions = field(default_factory=RemoteOptions)


class Kernel(Protocol):
    """One running, confined kernel. It executes one cell at a time."""

    record: KernelRecord
    environment: Environment

    def execute_cells(
        self,
        sources: Sequence[str],
        *,
        capture: bool = False,
        on_output: OutputCallback | None = None,
    ) -> AsyncIterator[Cell]:
        """Execute `sources` in order, yield each cell, and stop after one that fails or exits.

        `on_output` receives the unfinished cell whenever its outputs change. With `capture`, the
        value of the last cell's last expression is saved for `get_captured`.
        """

    async def get_captured(self) -> CapturedValue | None:
        """Return the value that `execute_cells` saved, or None if the last cell had no value."""

    async def bind_input(self, kernel_input: KernelInput, /) -> None:
        """Add an input to the running kernel."""

    async def write_file(self, filename: str, content: bytes) -> None:
        """Write a file to the workspace without attributing it to a cell."""

    async def interrupt(self) -> None: ...

    async def close(self) -> None:
        """Kill the kernel's processes, and leave only the files that it wrote in the workspace."""


class Placement(Protocol):
    """Starts kernels locally or on a cluster. A failure raises `KernelError` with a hint."""

    async def get_confinement(self) -> Confinement:
        """Return the result of the sandbox's self-test, which runs once."""

    async def describe_environment(
        self, caller: CallerEnvironment, kernel: str | None
    ) -> Environment:
        """Return the software that `kernel` would use now. It is cached until an installation."""

    async def find_user_modules(
        self, caller: CallerEnvironment, kernel: str | None, sources: Sequence[str]
    ) -> dict[str, Path]:
        """Return the user's files that `sources` import transitively, by workspace filename."""

    async def start_kernel(self, launch: KernelLaunch) -> Kernel:
        """Start a seeded kernel with its inputs bound. Cancellation leaves no process running."""

    async def close(self) -> None: ...
