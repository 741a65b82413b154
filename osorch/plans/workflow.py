"""One plan or worker team of a run: its versions, its claims and its status."""

import time
from collections.abc import Iterable
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any

from osorch.contracts.errors import Conflict, NotFound
from osorch.contracts.plan_state import (
    PLAN_WORKFLOW_ID,
    Claim,
    Finding,
    PlanStatus,
    StepState,
    TrackStatus,
)
from osorch.contracts.records import Outcome
from osorch.contracts.results import ArtifactInfo, Node
from osorch.plans.records import CompiledVersion, Job, PhaseState, WorkflowHeader
from osorch.service.tree import SessionTree
from osorch.store.codec import generate_id
from osorch.store.project import Store
from osorch.store.records import PROJECT_SCOPE

type ClaimsByTrack = dict[str, Claim]

_HEADER_DOCUMENTS = "workflow"
RUNNING_DOCUMENTS = "running_workflow"
"""The project's documents that list the workflows for a new host to resume."""
REVIEW_FAILED = "review_failed"
FINAL_STEP_STATUSES = ("completed", "failed", "skipped")


class Workflow:
    def __init__(self, store: Store, tree: SessionTree, root: Node, header: WorkflowHeader) -> None:
        self._store, self._tree, self._documents = store, tree, store.documents
        self.root, self.header, self.id = root, header, header.id
        versions = store.documents.list_documents(root.id, f"version:{self.id}", CompiledVersion)
        self.versions = list(versions.values())
        self.all_claims = store.documents.list_documents(root.id, f"claim:{self.id}", Claim)
        """By claim id, including the superseded ones."""
        self.claims: ClaimsByTrack = {
            claim.track_id: claim for claim in self.all_claims.values() if not claim.superseded
        }

    @property
    def version(self) -> CompiledVersion:
        return self.versions[-1]

    @property
    def is_approved(self) -> bool:
        return self.version.record.status == "approved"

    @property
    def status(self) -> PlanStatus:
        if not self.is_approved:
            return "awaiting_approval" if self.version.record.status == "pending" else "denied"
        if self.header.status == "running" and self.list_coordinator_steps():
            return "awaiting_coordinator"
        return self.header.status

    @property
    def reason(self) -> str | None:
        """The reason for `status`. For a denied version, that is the user's answer."""
        if self.is_approved:
            return self.header.reason
        item = self._store.items.find_by_id(self.version.record.item_id)
        return item.answer if item else None

    @property
    def is_active(self) -> bool:
        """It is running, or will resume once a revision is approved."""
        return self.header.status == "running" and self.status in ("running", "awaiting_approval")

    def list_coordinator_steps(self) -> list[StepState]:
        claims = filter(None, (self.claims.get(job.id) for job in self.version.coordinator_jobs))
        return [*list_open_steps(claim) for claim in claims if claim.status == "running"]

    def get_job_status(self, job: Job, claims: ClaimsByTrack | None = None) -> TrackStatus:
        if claim := (self.claims if claims is None else claims).get(job.id):
            return claim.status
        if job.barred:
            return job.barred[0]
        state = self.header.phases.get(job.phase_id)
        has_phase_ended = state and state.summary and job.digest in state.digests
        return "skipped" if has_phase_ended and job.id not in self.claims else "planned"

    def get_job_issues(self, job: Job, claims: ClaimsByTrack | None = None) -> list[str]:
        claim = (self.claims if claims is None else claims).get(job.id)
        return claim.issues if claim else [job.barred[1]] if job.barred else []

    def list_passed_claims(self, track_ids: Iterable[str]) -> list[Claim]:
        claims = map(self.claims.get, track_ids)
        return [claim for claim in claims if claim and claim.status == "passed"]

    def get_outcome(self, claim: Claim | None) -> Outcome:
        return self._store.sessions.get_outcome(claim.session_id) if claim else Outcome()

    def list_artifacts(self, *claims: Claim | None) -> list[ArtifactInfo]:
        return self._store.artifacts.get_many([*claim.artifact_ids for claim in claims if claim])

    def open_phase(self, phase_id: str) -> PhaseState:
        """Return the state of a phase, which is created on first use."""
        if phase_id not in self.header.phases:
            digests = [job.digest for job in self.version.jobs_by_phase[phase_id]]
            team = deepcopy(self.version.teams.get(phase_id))
            self.header.phases[phase_id] = PhaseState(digests=digests, team=team)
        return self.header.phases[phase_id]

    def save_header(self, event: str | None = None, **data: Any) -> None:
        key = f"{self.root.id}/{self.id}"
        self._documents.put_document(self.root.id, _HEADER_DOCUMENTS, self.id, self.header)
        if self.header.status == "running":
            self._documents.put_document(PROJECT_SCOPE, RUNNING_DOCUMENTS, key, True)
        else:
            self._documents.remove_document(PROJECT_SCOPE, RUNNING_DOCUMENTS, key)
        self._publish_change(event, data)

    def save_version(self, version: CompiledVersion) -> None:
        key = str(version.record.number)
        self._documents.put_document(self.root.id, f"version:{self.id}", key, version)

    def save_claim(self, claim: Claim, event: str | None = None, **data: Any) -> None:
        self._documents.put_document(self.root.id, f"claim:{self.id}", claim.id, claim)
        self._publish_change(event, {"track": claim.track_id, "owner_id": claim.session_id} | data)

    def _publish_change(self, event: str | None, data: dict[str, Any]) -> None:
        if event:
            data = {"workflow": self.id, "version": self.header.version} | data
            self._tree.record_event(self.root, f"orchestrator.{event}", **data)
        else:
            self._tree.save_sessions([self.root])
        self._tree.notify_session(self.root.id)

    def set_status(self, status: PlanStatus, reason: str | None = None) -> None:
        self.header.status, self.header.reason = status, reason
        self.save_header("plan.status_changed", status=status)

    def check_unclaimed(self, jobs: Iterable[Job]) -> None:
        for job in jobs:
            if job.id in self.claims:
                raise Conflict(f"The track {job.id!r} already has an owner.")

    def add_claim(self, job: Job, session_id: str) -> None:
        self.check_unclaimed([job])
        claim = Claim(
            id=generate_id("c"),
            phase_id=job.phase_id,
            track_id=job.id,
            version=self.header.version,
            session_id=session_id,
            created=time.time(),
            digest=job.digest,
            basis=_get_basis(job, self.claims),
            first_entry=self._store.transcripts.count_entries(session_id),
            steps=create_steps(job),
        )
        self.claims[job.id] = self.all_claims[claim.id] = claim
        self.save_claim(claim, "plan.track_claimed")

    def end_claim(self, claim: Claim, status: TrackStatus, *issues: str) -> None:
        claim.status, claim.issues = status, list(issues)
        for step in list_open_steps(claim):
            step.status = "failed" if step.status == "running" else "skipped"
        self.save_claim(claim, "plan.track_ended", status=status)

    def select_valid_claims(self, excluded_ids: set[str] | None = None) -> ClaimsByTrack:
        """Return the claims whose track and dependencies are unchanged in the current version."""
        valid: ClaimsByTrack = {}
        for job in self.version.jobs:
            claim = None if job.id in (excluded_ids or ()) else self.claims.get(job.id)
            if claim and (claim.digest, claim.basis) == (job.digest, _get_basis(job, valid)):
                valid[job.id] = claim
        return valid

    def select_valid_phases(self, valid: ClaimsByTrack) -> dict[str, PhaseState]:
        """Return the states of the unchanged phases whose claims are all in `valid`."""
        invalid = {claim.phase_id for claim in self.claims.values() if claim.track_id not in valid}
        jobs_by_phase = self.version.jobs_by_phase
        return {
            phase_id: state
            for phase_id, state in self.header.phases.items()
            if phase_id not in invalid
            and state.digests == [job.digest for job in jobs_by_phase.get(phase_id, ())]
        }

    def release_claims(self, *, retry: bool) -> list[Claim]:
        """Release and return the claims that a revision invalidated, and the failed ones.

        Without `retry`, a failed claim of a complete phase is retained.
        """
        phases = self.header.phases
        complete = {phase_id for phase_id in phases if phases[phase_id].is_complete and not retry}
        failed = [
            claim
            for claim in self.claims.values()
            if claim.status not in ("passed", "running") and claim.phase_id not in complete
        ]
        reopened = [claim for claim in failed if _reopen_review(claim)]
        excluded_ids = {claim.track_id for claim in failed if claim.status != "running"}
        while True:
            valid = self.select_valid_claims(excluded_ids)
            phases = self.select_valid_phases(valid)
            if not (outdated_ids := self._find_outdated_ids(valid, complete & phases.keys())):
                break
            excluded_ids |= outdated_ids
        released = [claim for claim in self.claims.values() if claim.track_id not in valid]
        for claim in reopened:
            phases.pop(claim.phase_id, None)
            self.save_claim(claim)
        for claim in released:
            claim.superseded = True
            self.save_claim(claim, "plan.track_released")
        for phase_id, state in list(phases.items()):
            if phase_id in complete or not (state.shortfall or state.accepted):
                continue
            jobs = self.version.jobs_by_phase[phase_id]
            if any(job.id not in valid and not job.barred and job.role != "merge" for job in jobs):
                del phases[phase_id]  # Its barrier was evaluated without a track that now starts.
            else:
                state.summary, state.shortfall, state.accepted = None, None, False
        self.claims, self.header.phases = valid, phases
        return released

    def _find_outdated_ids(self, valid: ClaimsByTrack, complete_phases: set[str]) -> set[str]:
        """Return the tracks that ran without a dependency which will now produce a result."""
        pending_ids = {
            job.id
            for job in self.version.jobs
            if not (job.barred or job.phase_id in complete_phases)
            and (job.id not in valid or valid[job.id].status == "running")
        }
        return {track_id for track_id in valid if not pending_ids.isdisjoint(valid[track_id].basis)}


@dataclass
class WorkflowRegistry:
    """Loads the workflows of each run from the store, once."""

    store: Store
    tree: SessionTree
    _cache: dict[tuple[str, str], Workflow] = field(default_factory=dict)

    def find_workflow(self, root_id: str, workflow_id: str = PLAN_WORKFLOW_ID) -> Workflow | None:
        if workflow := self._cache.get((root_id, workflow_id)):
            return workflow
        documents = self.store.documents
        header = documents.find_document(root_id, _HEADER_DOCUMENTS, workflow_id, WorkflowHeader)
        return self.add_workflow(self.tree.get_session(root_id), header) if header else None

    def get_workflow(self, root_id: str, workflow_id: str = PLAN_WORKFLOW_ID) -> Workflow:
        if workflow := self.find_workflow(root_id, workflow_id):
            return workflow
        if workflow_id == PLAN_WORKFLOW_ID:
            raise NotFound("This run has no plan. Propose one with propose_plan or %plan.")
        raise NotFound(f"This run has no worker team {workflow_id!r}. Use its result's run_id.")

    def add_workflow(self, root: Node, header: WorkflowHeader) -> Workflow:
        workflow = Workflow(self.store, self.tree, root, header)
        return self._cache.setdefault((root.id, header.id), workflow)

    def list_workflows(self, root_id: str) -> list[Workflow]:
        headers = self.store.documents.list_documents(root_id, _HEADER_DOCUMENTS, WorkflowHeader)
        return [self.get_workflow(root_id, workflow_id) for workflow_id in headers]


def list_unresolved(*claims: Claim | None) -> list[Finding]:
    findings = (*review.findings for claim in claims if claim for review in claim.reviews)
    return [finding for finding in findings if not finding.resolved]


def list_open_steps(claim: Claim) -> list[StepState]:
    return [step for step in claim.steps if step.status not in FINAL_STEP_STATUSES]


def create_steps(job: Job) -> list[StepState]:
    return [
        StepState(id=step.id, title=step.title, description=step.description)
        for step in job.track.steps
    ]


def _get_basis(job: Job, claims: ClaimsByTrack) -> dict[str, str | None]:
    return {key: claims[key].id if key in claims else None for key in job.track.needs}


def _reopen_review(claim: Claim) -> bool:
    """If only the reviewer failed, reset the last review so that it alone is repeated."""
    review = claim.reviews[-1] if claim.reviews else None
    if not (review and any(finding.kind == REVIEW_FAILED for finding in review.findings)):
        return False
    review.findings = [finding for finding in review.findings if finding.kind != REVIEW_FAILED]
    review.reviewer_id = review.verdict = None
    claim.status, claim.issues = "running", []
    return True
