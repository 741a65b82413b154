"""Runs the remaining phases of an approved workflow."""

import asyncio
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from osorch.contracts.errors import OsorchError
from osorch.contracts.plan_state import Claim, PlanStatus
from osorch.contracts.plans import Phase
from osorch.plans.output_checks import list_missing_outputs
from osorch.plans.prompts import end_sentence
from osorch.plans.publisher import Publisher
from osorch.plans.records import Job, PhaseState
from osorch.plans.teams import TeamPhase
from osorch.plans.track_review import TrackReview
from osorch.plans.track_spawner import TrackSpawner
from osorch.plans.workflow import Workflow, list_unresolved
from osorch.service.artifact_service import ArtifactService
from osorch.service.lifecycle import Lifecycle, classify_error
from osorch.store.codec import encode_json
from osorch.store.project import Store

_MAX_SUMMARIZED_TRACKS = 20


@dataclass
class WorkflowRunner:
    """All its state is in the store, so it can be cancelled at any await."""

    store: Store
    artifacts: ArtifactService
    lifecycle: Lifecycle
    publisher: Publisher
    create_review: Callable[[TrackSpawner, Workflow, Claim], TrackReview]
    spawner: TrackSpawner
    workflow: Workflow

    async def run_phases(self) -> None:
        workflow, phases = self.workflow, self.workflow.version.plan.phases
        try:
            for phase in phases:
                state = workflow.open_phase(phase.id)
                if state.summary is None:
                    await self._run_phase(phase, state)
                if not state.is_complete:
                    is_last = phase is phases[-1]
                    if not is_last:
                        request_partial_acceptance(self.lifecycle, workflow, phase.id)
                    workflow.set_status("failed" if is_last else "blocked", state.shortfall)
                    return
            self._set_final_status()
        except Exception as error:
            if not self.store.database.failure.done():
                reason = f"It could not continue. {classify_error(error).message}"
                workflow.set_status("stopped", reason)

    async def _run_phase(self, phase: Phase, state: PhaseState) -> None:
        workflow, jobs = self.workflow, self.workflow.version.jobs_by_phase[phase.id]
        # After partial acceptance, no further track starts.
        tracks = [job for job in jobs if job.id in workflow.claims or not state.accepted]
        max_running = phase.team.max_workers if phase.team else None
        await self._run_jobs([job for job in tracks if job.role != "merge"], max_running)
        if phase.team:
            state.shortfall = await self._run_merge(jobs[-1])
        else:
            required = (job for job in jobs if job.track.required)
            failed = [job for job in required if workflow.get_job_status(job) != "passed"]
            summaries = map(self._summarize_job, failed[:_MAX_SUMMARIZED_TRACKS])
            state.shortfall = " ".join(summaries) or None
        state.summary = self._summarize_phase(phase, jobs, state)
        workflow.save_header("plan.phase_ended", phase=phase.id)

    async def _run_jobs(self, jobs: Sequence[Job], max_running: int | None = None) -> None:
        workflow = self.workflow
        claimed = [job for job in jobs if job.id in workflow.claims]
        unclaimed = [job for job in jobs if job.id not in workflow.claims and not job.barred]
        if not max_running:
            await self.spawner.claim_jobs(unclaimed)
        slots = asyncio.Semaphore(max_running or len(jobs))

        async def run_job(job: Job) -> None:
            async with slots:
                if job.id not in workflow.claims:
                    await self.spawner.claim_jobs([job])
                review = self.create_review(self.spawner, workflow, workflow.claims[job.id])
                await review.review_until_ended()

        # Jobs that are already running acquire their slots first.
        errors = await asyncio.gather(*map(run_job, claimed + unclaimed), return_exceptions=True)
        if error := next(filter(None, errors), None):
            raise error

    async def _run_merge(self, merge: Job) -> str | None:
        """Run a team's barrier, merge, review and publication. Return the reason if one fails."""
        team = TeamPhase(self.store, self.artifacts, self.workflow, merge)
        state = team.state
        if state.barrier is None:
            team.apply_barrier()
        if state.barrier != "blocked":
            await self._run_jobs([merge])
        if state.review_report_id is None:
            await team.record_verdict()
        if state.barrier == "blocked":
            return team.explain_blocked_barrier()
        if state.verdict != "ACCEPT":
            issues = map(end_sentence, self.workflow.get_job_issues(merge))
            return " ".join([f"The verdict is {state.verdict}.", *issues])
        if state.canonical and state.publication != "written":
            try:
                await asyncio.shield(self.publisher.start_publication(self.workflow, state))
            except OsorchError as error:
                return f"The canonical outputs were not written. {error}"
        return None

    def _summarize_job(self, job: Job) -> str:
        workflow = self.workflow
        parts = [f"{job.id}: {workflow.get_job_status(job)}."]
        parts += map(end_sentence, workflow.get_job_issues(job))
        for claim in workflow.list_passed_claims([job.id]):
            if (output := workflow.get_outcome(claim).structured_output) is not None:
                parts.append(f"Result: {encode_json(output):.200}")
            if filenames := [artifact.filename for artifact in workflow.list_artifacts(claim)]:
                parts.append(f"Files: {', '.join(filenames):.200}")
            parts += [f"Unresolved: {finding.message}" for finding in list_unresolved(claim)]
        return f"{' '.join(parts):.800}"

    def _summarize_phase(self, phase: Phase, jobs: Sequence[Job], state: PhaseState) -> str:
        """Return a summary of bounded length, in which the jobs that did not pass come first."""
        statuses = {job.id: self.workflow.get_job_status(job) for job in jobs}
        counts = Counter(statuses.values())
        heading = ", ".join(f"{count} {status}" for status, count in counts.items())
        if state.team:
            heading += f"; barrier {state.team.barrier}, verdict {state.team.verdict}"
        jobs = sorted(jobs, key=lambda job: statuses[job.id] == "passed")[:_MAX_SUMMARIZED_TRACKS]
        lines = [f"{phase.name or phase.id}: {heading}", *map(self._summarize_job, jobs)]
        return self.store.redactor("\n".join(lines))

    def _set_final_status(self) -> None:
        workflow = self.workflow
        reasons = [state.shortfall for state in workflow.header.phases.values() if state.shortfall]
        status: PlanStatus = "partial" if reasons else "incomplete"
        if missing := list_missing_outputs(workflow, workflow.claims):
            reasons.append(f"Missing outputs: {', '.join(missing)}.")
        track_ids = [job.id for job in workflow.version.jobs if job.role != "worker"]
        findings = list_unresolved(*workflow.list_passed_claims(track_ids))
        if error_count := sum(finding.severity == "error" for finding in findings):
            reasons.append(f"Unresolved review findings: {error_count}.")
        workflow.set_status(status if reasons else "completed", " ".join(reasons) or None)


def request_partial_acceptance(lifecycle: Lifecycle, workflow: Workflow, phase_id: str) -> str:
    """Return the id of the item that asks the user to continue without all of a phase's results."""
    if not workflow.header.partial_item:
        missing = {
            job.id: status
            for job in workflow.version.jobs_by_phase[phase_id]
            if (status := workflow.get_job_status(job)) != "passed"
        }
        action = {"workflow": workflow.id, "accept_partial": phase_id, "without": missing}
        title = f"Accept partial completion of the phase {phase_id!r}, and go on"
        workflow.header.partial_item = lifecycle.ask_user(workflow.root, "plan", title, action).id
        workflow.save_header()
    return workflow.header.partial_item
