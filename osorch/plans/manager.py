"""Starts, pauses, stops and recovers workflows, and applies the user's decisions to them."""

import asyncio
from collections.abc import Callable, Coroutine, Iterable
from dataclasses import dataclass, field
from typing import Any

from osorch.concurrency import BackgroundTasks
from osorch.contracts.operations.delegation import StopChild
from osorch.contracts.operations.supervision import Decide, Shutdown
from osorch.contracts.operations.table import Caller
from osorch.contracts.plan_state import PLAN_WORKFLOW_ID, Claim
from osorch.contracts.results import PARKED, HostStatus, Item, Node, Results, State
from osorch.plans.policy import PlanModePolicy
from osorch.plans.prompts import RESUME_MESSAGE
from osorch.plans.publisher import Publisher
from osorch.plans.records import CompiledVersion, Job
from osorch.plans.runner import WorkflowRunner
from osorch.plans.workflow import RUNNING_DOCUMENTS, Workflow, WorkflowRegistry
from osorch.rules.lifecycle import ChildEvent, ProcessPhase
from osorch.service.decisions import Decisions
from osorch.service.delegation import Delegation
from osorch.service.lifecycle import Lifecycle
from osorch.service.mailbox import Mailbox
from osorch.service.maintenance import SHUTDOWN_REASON, Maintenance
from osorch.service.tree import SessionTree
from osorch.store.project import Store
from osorch.store.records import PROJECT_SCOPE

_MOVED_REASON = "The project was moved or copied while it ran. Run it again to continue."


@dataclass
class WorkflowManager:
    """Its handlers call the service's, and update the workflows in the same commit."""

    store: Store
    tree: SessionTree
    lifecycle: Lifecycle
    decisions: Decisions
    mailbox: Mailbox
    delegation: Delegation
    maintenance: Maintenance
    workflows: WorkflowRegistry
    policy: PlanModePolicy
    publisher: Publisher
    create_runner: Callable[[Workflow], WorkflowRunner]
    _tasks: dict[Workflow, asyncio.Task[None]] = field(default_factory=dict)

    async def decide_item(self, caller: Caller, request: Decide) -> Item:
        item = await self.decisions.decide_item(caller, request)
        self._apply_decision(item)
        return item

    async def stop_children(self, caller: Caller, request: StopChild) -> Results:
        references = (request.children or []) if request.descendants == "stop" else []
        nodes = [self.tree.resolve_reference(caller, reference) for reference in references]
        root_ids = [node.id for node in nodes if not node.parent_id]
        operation = self.delegation.stop_children(caller, request)
        return await self._stop_runs(operation, root_ids, request.reason or "Stopped by the user.")

    async def shut_down(self, caller: Caller, request: Shutdown) -> HostStatus:
        root_ids = {node.root_id for node in self.tree.list_unfinished()}
        operation = self.maintenance.shut_down(caller, request)
        return await self._stop_runs(operation, root_ids, SHUTDOWN_REASON)

    async def _stop_runs[T](
        self, operation: Coroutine[Any, Any, T], root_ids: Iterable[str], reason: str
    ) -> T:
        """Stop the runs' workflows when `operation` first suspends, unless it has raised."""
        task = asyncio.create_task(operation, eager_start=True)
        if not (task.done() and task.exception()):
            for root_id in root_ids:
                for workflow in self.workflows.list_workflows(root_id):
                    self.stop_workflow(workflow, reason)
        return await task

    def set_plan_mode(self, root: Node, enabled: bool) -> None:
        self.policy.set_enabled(root, enabled)
        plan = self.workflows.find_workflow(root.id)
        if not enabled and plan and not plan.is_approved:
            self._withdraw_version(plan)
            self.stop_workflow(plan, "The user left Plan Mode.")
        self._unpark_children(root)

    def _unpark_children(self, root: Node) -> None:
        """Resume the children that were waiting only for the plan's approval."""
        for node in self.tree.list_unfinished_descendants(root):
            if node.state is not State.WAITING_USER or self.policy.must_wait(node):
                continue
            if not self.decisions.items.list_open_items(node):
                has_process = self.tree.get_phase(node) is not ProcessPhase.IDLE
                self.lifecycle.handle_event(node, ChildEvent.UNPARKED)
                if has_process:
                    self.mailbox.post_message(
                        root, node, "clarify", RESUME_MESSAGE, sender_name="osorch"
                    )

    def start_workflow(
        self, workflow: Workflow, *, release: bool = True, retry: bool = False
    ) -> None:
        self._pause_workflow(workflow)
        if release:
            self._release_claims(workflow, retry=retry)
        workflow.set_status("running")
        self._start_runner(workflow)

    def _start_runner(self, workflow: Workflow) -> None:
        self._tasks[workflow] = asyncio.create_task(self.create_runner(workflow).run_phases())

    def _pause_workflow(self, workflow: Workflow) -> None:
        """Start no more children. Those that exist are not affected."""
        if task := self._tasks.pop(workflow, None):
            task.cancel()
        if item_id := workflow.header.partial_item:
            workflow.header.partial_item = None
            self.decisions.withdraw_item(item_id)

    def stop_workflow(self, workflow: Workflow, reason: str) -> None:
        self._pause_workflow(workflow)
        self._abort_claims(workflow, workflow.claims.values(), reason)
        if workflow.header.status in ("running", "blocked"):
            workflow.set_status("stopped", reason)

    def _release_claims(self, workflow: Workflow, *, retry: bool = False) -> None:
        released = workflow.release_claims(retry=retry)
        self._abort_claims(workflow, released, "The plan no longer needs this work.")

    def _abort_claims(self, workflow: Workflow, claims: Iterable[Claim], reason: str) -> None:
        for claim in (claim for claim in claims if claim.status == "running"):
            workflow.end_claim(claim, "failed", reason)
            for session_id in (claim.session_id, *(review.reviewer_id for review in claim.reviews)):
                if session_id and session_id != workflow.root.id:
                    self.lifecycle.stop_session(self.tree.get_session(session_id), reason)

    def add_version(self, workflow: Workflow, version: CompiledVersion) -> None:
        record, is_plan = version.record, workflow.id == PLAN_WORKFLOW_ID
        self._pause_workflow(workflow)
        self._withdraw_version(workflow)
        workflow.versions.append(version)
        workflow.header.version = record.number
        if is_plan:
            self.set_plan_mode(workflow.root, True)
        if is_plan or (version.untrusted and any(map(_has_external_effects, version.jobs))):
            subject = f"version {record.number} of the plan" if is_plan else "the worker team"
            record.item_id = self._request_approval(workflow, subject).id
        else:
            record.status = "approved"
        workflow.save_version(version)
        workflow.save_header("plan.revised" if record.number > 1 else "plan.proposed")
        if workflow.is_approved:
            self._activate_version(workflow)

    def _request_approval(self, workflow: Workflow, subject: str) -> Item:
        version = workflow.version
        title = f"Approve {subject}: {' '.join(version.plan.task_summary.split()):.200}"
        action = {"workflow": workflow.id, "version": version.record.number, "plan": version.data}
        action |= {"diff": version.diff} if version.diff else {}
        return self.lifecycle.ask_user(workflow.root, "plan", title, action)

    def _withdraw_version(self, workflow: Workflow) -> None:
        if workflow.versions and workflow.version.record.status == "pending":
            self._apply_decision(self.decisions.withdraw_item(workflow.version.record.item_id))

    def _apply_decision(self, item: Item) -> None:
        """Call this in the commit that closes `item`. A repeated call has no effect."""
        workflow_id = item.action.get("workflow", "") if item.kind == "plan" else ""
        if not (workflow := self.workflows.find_workflow(item.root_id, workflow_id)):
            return
        record = workflow.version.record
        if item.id == workflow.header.partial_item:
            self._apply_partial_decision(workflow, item)
        elif item.id == record.item_id and record.status == "pending":
            assert item.status != "answered"
            record.status = item.status
            workflow.save_version(workflow.version)
            workflow.save_header(f"plan.{item.status}")
            if item.status == "approved":
                self._activate_version(workflow)

    def _activate_version(self, workflow: Workflow) -> None:
        """After approval, a started workflow resumes, and any other waits for `run_plan`."""
        if workflow.header.status in ("running", "blocked"):
            self.start_workflow(workflow)
        else:
            self._release_claims(workflow)
            workflow.set_status("approved")
        self._unpark_children(workflow.root)

    def _apply_partial_decision(self, workflow: Workflow, item: Item) -> None:
        workflow.header.partial_item = None
        if item.status != "approved":
            workflow.set_status("failed", workflow.header.reason)
            return
        phase_id = item.action["accept_partial"]
        workflow.open_phase(phase_id).accepted = True
        self._pause_workflow(workflow)
        claims = [claim for claim in workflow.claims.values() if claim.phase_id == phase_id]
        self._abort_claims(workflow, claims, "The user accepted partial completion without it.")
        self.start_workflow(workflow, release=False)

    def recover_workflows(self, *, is_same_install: bool) -> None:
        """Resume the previous host's workflows. Call this after its children are recovered."""
        running = []
        for key in self.store.documents.list_documents(PROJECT_SCOPE, RUNNING_DOCUMENTS, bool):
            root_id, _, workflow_id = key.partition("/")
            if not self.store.sessions.find_by_id(root_id):
                self.store.documents.remove_document(PROJECT_SCOPE, RUNNING_DOCUMENTS, key)
            elif is_same_install:
                running.append(self.workflows.get_workflow(root_id, workflow_id))
            else:
                self.stop_workflow(self.workflows.get_workflow(root_id, workflow_id), _MOVED_REASON)
        # An interrupted publication must lock its paths before any runner can.
        for workflow in running:
            for phase in workflow.header.phases.values():
                if phase.team and phase.team.publication == "writing":
                    self.publisher.start_publication(workflow, phase.team)
        for workflow in running:
            if workflow.is_approved:
                self._start_runner(workflow)

    @property
    def is_busy(self) -> bool:
        """Whether the host must not exit. A workflow that waits for the user needs no host."""
        parked = {node.root_id for node in self.tree.list_unfinished() if node.state in PARKED}
        return any(
            not task.done() and workflow.status == "running" and workflow.root.id not in parked
            for workflow, task in self._tasks.items()
        )

    async def close(self) -> None:
        await BackgroundTasks(self._tasks.values()).cancel_tasks()
        await self.publisher.close()


def _has_external_effects(job: Job) -> bool:
    """Whether it calls the user's MCP servers or writes into the project."""
    return bool(job.track.required_mcp or (job.role == "merge" and job.track.delivers))
