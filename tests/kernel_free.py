"""The real service and store in this process, with fake kernels and a fake agent backend."""

import sys
from contextlib import asynccontextmanager, nullcontext
from dataclasses import dataclass

from osorch.contracts.discovery import STORE_DIRECTORY
from osorch.contracts.execution import CallerEnvironment, Cell, Environment
from osorch.contracts.operations.delegation import OpenSession
from osorch.contracts.operations.table import Caller
from osorch.contracts.results import Confinement, Descriptor, KernelRecord
from osorch.host.config import parse_settings
from osorch.rules.admission import Capacity
from osorch.service.assembly import Service
from osorch.service.placements import Placements
from osorch.store.project import Store
from tests.invariants import assert_store_invariants

CONFINED = Confinement(mode="none", files=True, network=True, sockets=True, signals=True)
ENVIRONMENT = Environment(
    digest="none", kernel=None, language="python", language_version="3", platform="none"
)


@dataclass
class FakeKernel:
    """Each cell is `await run_work(session_id, source)`, which returns a `Cell` or None."""

    run_work: object
    session_id: str
    environment = ENVIRONMENT
    record = KernelRecord(
        id="none", environment="none", confinement=CONFINED, placement="local", threads=1
    )

    async def execute_cells(self, sources, capture, on_output):
        for source in sources:
            yield (cell := await self.run_work(self.session_id, source) or Cell(source=source))
            if cell.status != "ok" or cell.exited:
                return

    async def get_captured(self):
        return None

    async def close(self):
        pass


@dataclass
class FakePlacement:
    run_work: object

    async def get_confinement(self):
        return CONFINED

    async def describe_environment(self, caller, kernel):
        return ENVIRONMENT

    async def find_user_modules(self, caller, kernel, sources):
        return {}

    async def start_kernel(self, launch):
        return FakeKernel(self.run_work, launch.remote_options.session_id)

    async def close(self):
        pass


@dataclass
class FakeBackend:
    """A backend and its runs. Each turn is `await run_work(session_id, context)`."""

    run_work: object
    context: object = None
    name = adapter = "fake"
    credential_variables = ()
    native_thread_id = model = None
    capabilities = ("prompt", "tokens")

    def discover(self, caller, credentials):
        return Descriptor(
            name="fake", adapter="fake", agent=True, capabilities=[*self.capabilities]
        )

    async def start(self, context):
        return FakeBackend(self.run_work, context)

    async def prompt(self, text):
        await self.run_work(self.context.session_id, self.context)
        return "done"

    async def cancel(self):
        pass

    close = cancel


class PermissivePorts:
    """The `ToolServer` and the `WorkPolicy`."""

    def revoke(self, session_id):
        pass

    def must_wait(self, node):
        return False

    def check_may_work(self, node):
        pass


async def do_nothing(session_id, source_or_context):
    pass


@asynccontextmanager
async def run_service(project, run_work=do_nothing, **setting_values):
    (project / STORE_DIRECTORY).mkdir(exist_ok=True)
    store, settings, ports = Store(project), parse_settings(setting_values), PermissivePorts()
    service = Service(
        Placements(store, settings, FakePlacement(run_work)),
        Capacity(settings.max_running, 4, 2**30),
        ports,
        lambda session_id: nullcontext(),
        lambda *components: ports,
    )
    service.backends.by_adapter["fake", "fake"] = FakeBackend(run_work)
    service.attempts.recover_children(is_own_store=True)
    try:
        yield service
    finally:
        await service.close()
        store.database.close()
    assert_store_invariants(project)


async def open_run(service, **fields):
    environment = CallerEnvironment(python=sys.executable, directory=str(service.store.project))
    request = OpenSession(environment=environment, **fields)
    opened = await service.runs.open_session(Caller("user", None), request)
    return Caller("user", opened.session.id)
