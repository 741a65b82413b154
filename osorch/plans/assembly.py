"""Builds this package's components from the service's. No other module here sees `Service`."""

from functools import partial

from osorch.plans.compiler import PlanCompiler
from osorch.plans.connectors import Connectors
from osorch.plans.export_records import PlanExporter
from osorch.plans.manager import WorkflowManager
from osorch.plans.operations import PlanOperations
from osorch.plans.policy import PlanModePolicy
from osorch.plans.proposals import Proposals
from osorch.plans.publisher import Publisher
from osorch.plans.runner import WorkflowRunner
from osorch.plans.track_review import ChildReplayer, TrackReview
from osorch.plans.track_spawner import TrackSpawner
from osorch.plans.workflow import Workflow
from osorch.service.assembly import Service


class Plans:
    def __init__(
        self, service: Service[PlanModePolicy], policy: PlanModePolicy, replay: ChildReplayer
    ) -> None:
        settings, store, tree, runs = service.settings, service.store, service.tree, service.runs
        artifacts, lifecycle, mailbox = service.artifacts, service.lifecycle, service.mailbox
        workflows, publisher = policy.workflows, Publisher(store, artifacts)
        self.exporter = PlanExporter(store, workflows)
        self.connectors = Connectors(settings, store, artifacts, service.kernel_tools)
        create_review = partial(
            TrackReview,
            settings,
            store,
            tree,
            artifacts,
            service.budgets,
            lifecycle,
            mailbox,
            replay,
        )

        def create_runner(workflow: Workflow) -> WorkflowRunner:
            track_spawner = TrackSpawner(tree, runs, artifacts, service.spawner, workflow)
            return WorkflowRunner(
                store, artifacts, lifecycle, publisher, create_review, track_spawner, workflow
            )

        self.manager = manager = WorkflowManager(
            store,
            tree,
            lifecycle,
            service.decisions,
            mailbox,
            service.delegation,
            service.maintenance,
            workflows,
            policy,
            publisher,
            create_runner,
        )
        create_compiler = partial(
            PlanCompiler,
            settings,
            store,
            runs,
            service.placements,
            service.artifact_operations,
            self.connectors,
            service.create_preflight,
        )
        self.operations = PlanOperations(
            store,
            tree,
            runs,
            artifacts,
            lifecycle,
            mailbox,
            service.spawner,
            service.delegation,
            workflows,
            policy,
            manager,
            Proposals(store, runs, artifacts, workflows, manager, create_compiler),
        )
