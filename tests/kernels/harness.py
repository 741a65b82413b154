"""Starts local kernels from synchronous tests. A conftest.py imports the fixtures from here."""

import asyncio
import itertools
import shutil
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import pytest

from osorch.contracts.execution import CallerEnvironment
from osorch.guest import landlock
from osorch.kernels.local import LocalPlacement
from osorch.kernels.port import KernelInput, KernelLaunch

__all__ = ["default_harness", "get_harness", "harness"]


@dataclass
class KernelResult:
    cells: list
    captured: object
    workspace: Path

    @property
    def value(self):
        assert self.cells[-1].status == "ok", self.cells[-1].error
        return self.captured.value

    @property
    def error(self):
        assert self.cells[-1].status != "ok"
        return self.cells[-1].error

    @property
    def filenames(self):
        """The entries that remain in the workspace after the kernel has closed."""
        return sorted(str(path.relative_to(self.workspace)) for path in self.workspace.rglob("*"))


class KernelHarness:
    """A project directory, a `LocalPlacement` in one confinement mode, and an event loop."""

    def __init__(self, project, mode):
        self.project, self.mode = project, mode
        self.runtime_directory = Path(tempfile.mkdtemp())
        self.loop = asyncio.new_event_loop()
        self.run_async = self.loop.run_until_complete
        self.placement = LocalPlacement(
            project / ".osorch/kernels", self.runtime_directory, [project], mode
        )
        self.caller = CallerEnvironment(
            python=sys.executable,
            directory=str(project),
            variables={"PATH": f"{project}:{Path.home()}:/usr/bin:/bin"},
        )
        self._counter = itertools.count()

    def create_directory(self):
        path = self.project / ".osorch" / f"directory{next(self._counter)}"
        path.mkdir()
        return path

    def create_input(self, filename, text):
        path = self.create_directory() / "stored"
        path.write_text(text)
        return KernelInput(filename, path, text)

    def build_launch(self, **options):
        defaults = {"caller": self.caller, "workspace": self.create_directory(), "seed": 1}
        return KernelLaunch(**defaults | options)

    def start_kernel(self, **options):
        return self.run_async(self.placement.start_kernel(self.build_launch(**options)))

    def execute_cells(self, kernel, *sources, **options):
        async def collect_cells():
            return [cell async for cell in kernel.execute_cells(sources, **options)]

        return self.run_async(collect_cells())

    def run_cells(self, *sources, inputs=(), **options):
        """Execute `sources` in a new kernel, and close it."""
        caller, name = options.get("caller", self.caller), options.get("kernel")
        modules = self.run_async(self.placement.find_user_modules(caller, name, sources))
        inputs = [*inputs, *(KernelInput(filename, path, "") for filename, path in modules.items())]
        launch = self.build_launch(inputs=inputs, sources=sources, **options)
        kernel = self.run_async(self.placement.start_kernel(launch))
        try:
            cells = self.execute_cells(kernel, *sources, capture=True)
            return KernelResult(cells, self.run_async(kernel.get_captured()), launch.workspace)
        finally:
            self.run_async(kernel.close())

    def close(self):
        self.run_async(self.placement.close())
        self.loop.close()
        shutil.rmtree(self.runtime_directory)


@pytest.fixture(scope="session")
def get_harness(tmp_path_factory):
    harnesses = {}

    def get_or_create(mode):
        if mode not in harnesses:
            harnesses[mode] = KernelHarness(tmp_path_factory.mktemp("project"), mode.split()[-1])
        return harnesses[mode]

    yield get_or_create
    for created_harness in harnesses.values():
        created_harness.close()


@pytest.fixture(params=["namespaces", "landlock", "old namespaces", "old landlock"])
def harness(request, get_harness, monkeypatch):
    """Each mode, with this machine's Landlock ABI and with that of Linux 6.7."""
    if request.param.startswith("old"):
        version = min(4, landlock.get_abi_version())
        monkeypatch.setattr(landlock, "get_abi_version", lambda: version)
    return get_harness(request.param)


@pytest.fixture
def default_harness(get_harness):
    """For tests that do not depend on the confinement mode."""
    return get_harness("namespaces")
