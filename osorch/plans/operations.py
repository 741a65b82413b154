"""The handlers of the operations on plans and worker teams."""

import asyncio
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass

from osorch.contracts import plan_state
from osorch.contracts.errors import Conflict, Forbidden, NotFound
from osorch.contracts.execution import CallerEnvironment
from osorch.contracts.operations import plans as requests
from osorch.contracts.operations.delegation import Collect, Delegate
from osorch.contracts.operations.supervision import Decide
from osorch.contracts.operations.table import Caller
from osorch.contracts.plan_state import PLAN_WORKFLOW_ID, Claim, PlanResult, PlanState, TeamResult
from osorch.contracts.records import Assignment
from osorch.contracts.results import Item, Message, Node, ResultInfo, Results
from osorch.contracts.teams import SharedInputs
from osorch.formats.notebook_writer import fence_text
from osorch.plans.manager import WorkflowManager
from osorch.plans.output_checks import list_missing_outputs
from osorch.plans.parser import read_plan, read_team
from osorch.plans.policy import PLANNER_ROLE, PlanModePolicy
from osorch.plans.prompts import PLANNER_SECTIONS
from osorch.plans.proposals import Proposals
from osorch.plans.records import WorkflowHeader
from osorch.plans.runner import request_partial_acceptance
from osorch.plans.teams import TeamPhase
from osorch.plans.track_spawner import restore_environment
from osorch.plans.views import build_view
from osorch.plans.workflow import FINAL_STEP_STATUSES, Workflow, WorkflowRegistry, list_unresolved
from osorch.service.artifact_service import ArtifactService, get_path
from osorch.service.delegation import Delegation
from osorch.service.lifecycle import Lifecycle
from osorch.service.mailbox import Mailbox
from osorch.service.outcomes import load_result
from osorch.service.runs import Runs
from osorch.service.spawner import Spawner
from osorch.service.tree import SessionTree
from osorch.store.codec import generate_id, hash_json
from osorch.store.project import Store


@dataclass
class PlanOperations:
    store: Store
    tree: SessionTree
    runs: Runs
    artifacts: ArtifactService
    lifecycle: Lifecycle
    mailbox: Mailbox
    spawner: Spawner
    delegation: Delegation
    workflows: WorkflowRegistry
    policy: PlanModePolicy
    manager: WorkflowManager
    proposals: Proposals

    def _get_root(self, caller: Caller, environment: CallerEnvironment | None = None) -> Node:
        """Return the caller's root, and make a user's `environment` that of its children."""
        node = self.tree.get_caller_session(caller)
        if node.parent_id and node.role != PLANNER_ROLE:
            raise Forbidden("Plans and teams belong to a run's root. Open that session.")
        root = self.tree.get_session(node.root_id)
        if environment and caller.role == "user":
            self.runs.set_environment(root, environment)
        return root

    def _get_workflow(self, caller: Caller, workflow_id: str = PLAN_WORKFLOW_ID) -> Workflow:
        return self.workflows.get_workflow(self._get_root(caller).id, workflow_id)

    def _get_approved_plan(self, root: Node) -> Workflow:
        plan = self.workflows.get_workflow(root.id)
        record = plan.version.record
        subject = f"Version {record.number} of the plan"
        if record.status == "pending":
            raise Conflict(
                f"{subject} is not approved, so nothing runs. The user approves it in Lab, by "
                f"session.approve or `osorch approve {record.item_id}`."
            )
        if not plan.is_approved:
            raise Conflict(f"{subject} was {record.status}. Propose another.")
        return plan

    async def _wait_while_active(
        self, caller: Caller, workflow: Workflow, timeout: float | None
    ) -> None:
        def may_return() -> bool:
            has_messages = caller.role != "user" and self.mailbox.has_messages(workflow.root)
            return has_messages or not workflow.is_active

        with suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                await self.tree.wait_until(workflow.root.id, may_return)

    async def set_plan_mode(self, caller: Caller, request: requests.SetPlanMode) -> PlanState:
        self.manager.set_plan_mode(self._get_root(caller), request.on)
        return await self.get_plan_state(caller, requests.GetPlanState())

    async def get_plan_state(self, caller: Caller, request: requests.GetPlanState) -> PlanState:
        root_id = self.tree.get_caller_session(caller).root_id
        workflows = self.workflows.list_workflows(root_id)
        views = {workflow.id: build_view(self.store, workflow) for workflow in workflows}
        plan, is_enabled = views.pop(PLAN_WORKFLOW_ID, None), self.policy.is_enabled(root_id)
        return PlanState(plan_mode=is_enabled, plan=plan, teams=list(views.values()))

    async def draft_plan(self, caller: Caller, request: requests.DraftPlan) -> Results:
        root = self._get_root(caller, request.environment)
        if not request.request.keys().isdisjoint({"code", "notebook"}):
            raise Conflict("A planner is an agent. Give it a `task`, or call propose_plan.")
        assignment = Assignment(role=PLANNER_ROLE, sections=dict(PLANNER_SECTIONS))
        if plan := self.workflows.find_workflow(root.id):
            assignment.sections["The current plan, to revise"] = fence_text(plan.version.text)
        fields = {"name": PLANNER_ROLE} | request.request | {"permission_profile": "read_only"}
        call = Delegate(requests=[fields], idempotency_key=request.idempotency_key)
        batch = await self.spawner.spawn_batch(
            caller, call, [assignment], check_may_work=lambda _: None
        )
        self.manager.set_plan_mode(root, True)
        planner = self.tree.get_session(batch.children[0])
        return Results(results=[load_result(self.store, caller, planner)])

    async def propose_plan(self, caller: Caller, request: requests.ProposePlan) -> Item:
        root = self._get_root(caller, request.environment)
        if not request.environment and (plan := self.workflows.find_workflow(root.id)):
            # An edit in Lab refers to the same files and modules as the version that it edits.
            restore_environment(self.runs, plan)
        shared = [
            request.shared,
            self._get_planner_inputs(caller) if caller.role == "agent" else None,
        ]
        by_agent, header = caller.role != "user", WorkflowHeader(id=PLAN_WORKFLOW_ID)
        draft = await asyncio.to_thread(read_plan, request.plan, *shared, by_agent=by_agent)
        plan = await asyncio.shield(
            self.proposals.propose_version(caller, root, draft, header, request.base_version)
        )
        return self.lifecycle.items.get_item(plan.version.record.item_id)

    def _get_planner_inputs(self, caller: Caller) -> SharedInputs:
        planner = self.tree.get_caller_session(caller)
        bindings = self.artifacts.list_bindings(planner)
        return SharedInputs(
            inputs={item.variable or item.filename: item.artifact_id for item in bindings},
            parameters=self.store.sessions.get_spec(planner.id).request.parameters,
        )

    async def run_plan(self, caller: Caller, request: requests.RunPlan) -> PlanResult:
        plan = self._get_approved_plan(self._get_root(caller, request.environment))
        if request.retry or plan.status in ("approved", "stopped"):
            self.manager.start_workflow(plan, retry=request.retry)
        await self._wait_while_active(caller, plan, request.timeout if request.wait else 0)
        return await self._build_plan_result(caller, plan)

    async def collect_plan(self, caller: Caller, request: requests.CollectPlan) -> PlanResult:
        plan = self._get_workflow(caller)
        await self._wait_while_active(caller, plan, request.timeout)
        return await self._build_plan_result(caller, plan)

    async def watch_workflow(
        self, caller: Caller, request: requests.WatchWorkflow
    ) -> plan_state.WorkflowProgress:
        workflow = self._get_workflow(caller, request.workflow)
        await self._wait_while_active(caller, workflow, request.timeout)
        counts = Counter(map(workflow.get_job_status, workflow.version.jobs))
        return plan_state.WorkflowProgress(goes_on=workflow.is_active, tracks=counts)

    async def accept_partial(self, caller: Caller, request: requests.AcceptPartial) -> PlanResult:
        plan = self._get_approved_plan(self._get_root(caller))
        for phase in plan.version.plan.phases:
            if (state := plan.header.phases.get(phase.id)) and not state.is_complete:
                item_id = request_partial_acceptance(self.lifecycle, plan, phase.id)
                await self.manager.decide_item(caller, Decide(item_id=item_id, approve=True))
                return await self._build_plan_result(caller, plan)
        raise Conflict(f"The plan is {plan.status}, and no phase is blocking it.")

    async def stop_plan(self, caller: Caller, request: requests.StopPlan) -> None:
        workflow = self._get_workflow(caller, request.workflow)
        self.manager.stop_workflow(workflow, f"The {caller.role} stopped it.")
        owners = (self.tree.get_session(claim.session_id) for claim in workflow.claims.values())
        await self.tree.wait_until_finished(*owners)

    async def update_step(
        self, caller: Caller, request: requests.UpdateStep
    ) -> list[plan_state.StepState]:
        node = self.tree.get_caller_session(caller)
        link = self.store.sessions.get_spec(node.id).assignment.plan if node.parent_id else None
        workflow_id = link.workflow if link else PLAN_WORKFLOW_ID
        workflow = self.workflows.find_workflow(node.root_id, workflow_id)
        claims = [
            claim
            for claim in (workflow.claims.values() if workflow else ())
            if claim.session_id == node.id and claim.status == "running"
        ]
        if not claims and caller.role == "kernel":
            return []  # The same code also runs outside its plan, for example in a rerun.
        owned = [(claim, step) for claim in claims for step in claim.steps]
        matches = [(claim, step) for claim, step in owned if step.id == request.step_id]
        if not (workflow and matches):
            step_ids = ", ".join(step.id for _, step in owned) or "none"
            raise NotFound(f"step_id={request.step_id!r} is not yours. Yours are: {step_ids}.")
        claim, step = min(matches, key=lambda match: match[1].status in FINAL_STEP_STATUSES)
        step.status, step.reported = request.status, True
        step.note = request.note and self.store.redactor(request.note)
        has_ended = step.status in FINAL_STEP_STATUSES
        step.entry = self.store.transcripts.count_entries(node.id) if has_ended else None
        workflow.save_claim(claim, "plan.step_updated", step=step.id, status=step.status)
        return claim.steps

    async def run_workers(self, caller: Caller, request: requests.RunWorkers) -> TeamResult:
        root = self._get_root(caller, request.environment)
        fingerprint = hash_json(request.model_dump(include={"worker_plan", "overrides", "shared"}))
        # An agent repeats a call that timed out, and must get the team that it started.
        key = request.idempotency_key or (None if caller.role == "user" else fingerprint)
        run_id = f"t_{hash_json([root.id, key])[:14]}" if key else generate_id("t")
        if not (team := self.workflows.find_workflow(root.id, run_id)):
            self.policy.check_may_work(root)
            draft = await asyncio.to_thread(
                read_team, request.worker_plan, request.overrides, request.shared
            )
            header = WorkflowHeader(id=run_id, status="running", fingerprint=fingerprint)
            proposal = self.proposals.propose_version(caller, root, draft, header, None)
            team = await asyncio.shield(proposal)
        if team.header.fingerprint != fingerprint:
            raise Conflict(f"The idempotency key {key!r} was used for another team. Use a new one.")
        await self._wait_while_active(caller, team, request.timeout if request.wait else 0)
        return await self._build_team_result(caller, team)

    async def collect_workers(self, caller: Caller, request: requests.CollectWorkers) -> TeamResult:
        if request.run_id == PLAN_WORKFLOW_ID:
            raise NotFound(f"run_id={request.run_id!r} is the run's plan. Call run_plan instead.")
        team = self._get_workflow(caller, request.run_id)
        await self._wait_while_active(caller, team, request.timeout)
        return await self._build_team_result(caller, team)

    async def _collect_results(
        self, caller: Caller, claims: Iterable[Claim]
    ) -> tuple[dict[str, ResultInfo], list[Message]]:
        """Only a result that no correction can change is collected into a coordinator's kernel."""
        claims = [claim for claim in claims if claim.session_id != caller.session_id]
        ended_ids = [claim.session_id for claim in claims if claim.status != "running"]
        call = Collect(children=ended_ids, timeout=0)
        collected = await self.delegation.collect_children(caller, call)
        ended, results = dict(zip(ended_ids, collected.results, strict=True)), {}
        for claim in claims:
            if not (result := ended.get(claim.session_id)):
                node = self.tree.get_session(claim.session_id)
                result = load_result(self.store, caller, node, payload=False)
                result.status = "running"
            results[claim.track_id] = result
        return results, collected.messages

    async def _build_plan_result(self, caller: Caller, workflow: Workflow) -> PlanResult:
        claims = workflow.select_valid_claims()
        states = workflow.select_valid_phases(claims)
        result = PlanResult(
            status=workflow.status,
            reason=workflow.reason,
            version=workflow.header.version,
            results={},
            tracks={job.id: workflow.get_job_status(job, claims) for job in workflow.version.jobs},
            missing_outputs=list_missing_outputs(workflow, claims),
            unresolved=list_unresolved(*claims.values()),
            summaries={key: state.summary for key, state in states.items() if state.summary},
            your_steps=workflow.list_coordinator_steps(),
        )
        result.results, result.messages = await self._collect_results(caller, claims.values())
        return result

    async def _build_team_result(self, caller: Caller, workflow: Workflow) -> TeamResult:
        merge = workflow.version.jobs[-1]
        team = TeamPhase(self.store, self.artifacts, workflow, merge)
        state = team.state
        result = TeamResult(
            run_id=workflow.id,
            status=workflow.status,
            reason=workflow.reason,
            barrier=state.barrier,
            verdict=state.verdict,
            adapter=state.adapter,
            notes=state.notes,
            workers=team.build_packets(),
            conflict_matrix=state.conflict_matrix,
            unresolved=list_unresolved(*workflow.claims.values()),
            canonical=state.canonical if state.publication == "written" else [],
        )
        report_ids = [key for key in (state.merge_report_id, state.review_report_id) if key]
        results, result.messages = await self._collect_results(caller, workflow.claims.values())
        result.merge = results.get(merge.id)
        for packet in result.workers:
            packet.result = results.get(packet.worker_id)
        if paths := [get_path(self.artifacts.get_artifact(key)) for key in report_ids]:
            result.merge_report, result.review_report = await asyncio.to_thread(
                lambda: [path.read_text("utf-8") for path in paths]
            )
        return result
