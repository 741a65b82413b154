"""Builds the service's components, each after those that it uses."""

import os
from collections.abc import Callable
from functools import partial

from osorch.backends.port import ToolServer
from osorch.backends.registry import BackendRegistry
from osorch.rules.admission import Capacity
from osorch.service.agent_runner import AgentRunner
from osorch.service.artifact_operations import ArtifactOperations
from osorch.service.artifact_service import ArtifactService
from osorch.service.budget_tracker import BudgetTracker
from osorch.service.decisions import Decisions
from osorch.service.delegation import Delegation
from osorch.service.executor import Executor
from osorch.service.kernel_tools import KernelTools
from osorch.service.lifecycle import Lifecycle
from osorch.service.mailbox import Mailbox
from osorch.service.maintenance import Maintenance
from osorch.service.messaging import Messaging
from osorch.service.outcomes import Outcomes
from osorch.service.pending_items import PendingItems
from osorch.service.placements import Placements
from osorch.service.ports import WorkPolicy
from osorch.service.preflight import Preflight
from osorch.service.runs import Runs
from osorch.service.scheduler import Scheduler
from osorch.service.schemas import SchemaValidator
from osorch.service.session_kernel import SessionKernel, SocketServer
from osorch.service.spawner import Spawner
from osorch.service.supervisor import AttemptSupervisor
from osorch.service.tree import SessionTree
from osorch.service.views import Views


class Service[Policy: WorkPolicy]:
    """Only the host's composition root holds this. Others receive the components that they use."""

    def __init__(
        self,
        placements: Placements,
        capacity: Capacity,
        tools: ToolServer,
        serve_socket: SocketServer,
        create_policy: Callable[[SessionTree, Lifecycle], Policy],
    ) -> None:
        settings, store, local = placements.settings, placements.store, placements.local
        store.redactor.register_secrets(os.environ)
        self.settings, self.store, self.placements = settings, store, placements
        self.tree = tree = SessionTree(store)
        self.backends = backends = BackendRegistry(settings)
        self.artifacts = artifacts = ArtifactService(store, tree)
        self.artifact_operations = operations = ArtifactOperations(store, tree, artifacts)
        self.runs = runs = Runs(store, tree, artifacts, backends, local)
        self.budgets = budgets = BudgetTracker(tree)
        self.mailbox = mailbox = Mailbox(store, tree)
        self.items = items = PendingItems(store, tree)

        scheduler = Scheduler(tree, capacity, settings.max_on_dask)
        self.lifecycle = lifecycle = Lifecycle(store, tree, scheduler, budgets, items, mailbox)
        self.decisions = decisions = Decisions(store, tree, items, mailbox, lifecycle)
        self.policy = policy = create_policy(tree, lifecycle)

        self._schemas = SchemaValidator()
        outcomes = Outcomes(store, artifacts, placements, self._schemas)
        create_kernel = partial(SessionKernel, store, artifacts, placements, serve_socket)
        executor = Executor(store, artifacts, placements, budgets, lifecycle, outcomes)
        create_agent_runner = partial(
            AgentRunner,
            settings,
            store,
            tree,
            runs,
            placements,
            budgets,
            lifecycle,
            decisions,
            mailbox,
            outcomes,
            tools,
        )
        self.attempts = attempts = AttemptSupervisor(
            store,
            tree,
            runs,
            scheduler,
            lifecycle,
            policy,
            budgets,
            create_kernel,
            executor,
            create_agent_runner,
            outcomes,
        )

        self.create_preflight = partial(
            Preflight,
            settings,
            capacity,
            store,
            tree,
            runs,
            placements,
            self._schemas,
            artifacts,
            operations,
        )
        self.spawner = spawner = Spawner(
            settings, store, tree, artifacts, budgets, lifecycle, policy, self.create_preflight
        )
        self.delegation = Delegation(
            settings, store, tree, runs, budgets, mailbox, lifecycle, spawner, attempts, operations
        )
        self.messaging = Messaging(store, tree, budgets, mailbox, lifecycle, policy, attempts)
        self.kernel_tools = KernelTools(store, tree, placements, policy, attempts, outcomes)
        self.views = Views(store, tree, artifacts, attempts)
        self.maintenance = Maintenance(
            settings, capacity, store, tree, artifacts, runs, local, lifecycle, attempts
        )

    async def close(self) -> None:
        await self.attempts.suspend_children()
        await self.attempts.close_coordinator_kernels()
        await self.placements.close()
        await self._schemas.close()
