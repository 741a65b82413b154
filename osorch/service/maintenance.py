"""The operations that diagnose and end the host, and free space in its store."""

import asyncio
import os
from dataclasses import asdict, dataclass, field

from osorch import __version__
from osorch.contracts import limits
from osorch.contracts.errors import Conflict
from osorch.contracts.operations import supervision as requests
from osorch.contracts.operations.table import Caller
from osorch.contracts.results import Diagnosis, FreedCounts, HostStatus
from osorch.contracts.settings import Settings
from osorch.formats import files
from osorch.kernels.local import LocalPlacement
from osorch.rules.admission import Capacity
from osorch.rules.routing import CODE_BACKENDS
from osorch.service.artifact_service import ArtifactService
from osorch.service.lifecycle import Lifecycle
from osorch.service.runs import Runs
from osorch.service.supervisor import AttemptSupervisor
from osorch.service.tree import SessionTree
from osorch.store.project import Store

SHUTDOWN_REASON = "The host was shut down."


@dataclass
class Maintenance:
    settings: Settings
    capacity: Capacity
    store: Store
    tree: SessionTree
    artifacts: ArtifactService
    runs: Runs
    local: LocalPlacement
    lifecycle: Lifecycle
    attempts: AttemptSupervisor
    exit_requested: asyncio.Event = field(default_factory=asyncio.Event)

    async def get_status(self, caller: Caller, request: object) -> HostStatus:
        return HostStatus(
            version=__version__,
            project=str(self.store.project),
            pid=os.getpid(),
            active=len(self.tree.unfinished),
            pending=len(self.store.items.list_pending()),
        )

    async def diagnose_host(self, caller: Caller, request: requests.Doctor) -> Diagnosis:
        environment = request.environment or self.runs.build_host_environment()
        credentials = {**self.runs.get_credentials(None), **request.credentials}
        agents = self.runs.backends.discover_adapters(None, environment, credentials)
        configured = {name: value for name, value in self.settings if name.startswith("max_")}
        fixed = {
            name.lower(): value
            for name, value in vars(limits).items()
            if name.isupper() and name != "MIB"
        }
        return Diagnosis(
            host=await self.get_status(caller, request),
            confinement=await self.local.get_confinement(),
            backends=[*CODE_BACKENDS.values(), *agents],
            kernels=await asyncio.to_thread(self.local.list_kernel_names, environment),
            capacity={
                "places" if name == "slots" else name: value
                for name, value in asdict(self.capacity).items()
            },
            limits=configured | fixed,
        )

    async def remove_runs(self, caller: Caller, request: requests.RemoveRun) -> FreedCounts:
        sessions, freed = self.store.sessions, FreedCounts()
        await self.attempts.close_coordinator_kernels(self._check_removable(caller, request))
        # Work may have started meanwhile. From here on, all is one commit.
        for root_id in self._check_removable(caller, request):
            freed.sessions += 1 + sum(sessions.count_descendants(root_id).values())
            root = self.tree.get_session(root_id)
            sessions.remove_run(root_id)
            self.store.events.append_event("orchestrator.run.removed", root, {})
        return freed

    def _check_removable(self, caller: Caller, request: requests.RemoveRun) -> set[str]:
        references = (request.root_id, *request.along_with)
        roots = [self.tree.resolve_reference(caller, reference) for reference in references]
        root_ids = {root.id for root in roots}
        for root in roots:
            if root.parent_id:
                raise Conflict(f"{root.name!r} is a child. Name its run, {root.root_id}.")
            if self.tree.list_unfinished_descendants(root):
                raise Conflict(f"Children of this run have not ended. First: osorch stop {root.id}")
            if dependents := set(self.store.sessions.list_dependent_runs(root.id)) - root_ids:
                listing = " ".join(sorted(dependents))
                raise Conflict(f"Other runs build on {root.id}. Remove them with it: {listing}")
        return root_ids

    async def collect_garbage(
        self, caller: Caller, request: requests.CollectGarbage
    ) -> FreedCounts:
        # Its thread cannot be stopped, so a client that disconnects must not unblock the writers.
        freed = await asyncio.shield(self.artifacts.collect_garbage())
        for name in ("workspaces", "homes"):
            for directory in (self.store.directory / name).glob("*"):
                if not self.store.sessions.find_by_id(directory.name):
                    await asyncio.to_thread(files.remove_path, directory)
        return freed

    async def shut_down(self, caller: Caller, request: requests.Shutdown) -> HostStatus:
        unfinished = self.tree.list_unfinished()
        if unfinished and not request.force:
            hint = "Wait, or stop them with --force."
            raise Conflict(f"Some children have not ended ({len(unfinished)}). {hint}")
        for root_id in {node.root_id for node in unfinished}:
            self.lifecycle.stop_session(self.tree.get_session(root_id), SHUTDOWN_REASON)
        await self.tree.wait_until_finished(*unfinished)
        self.exit_requested.set()
        return await self.get_status(caller, request)
