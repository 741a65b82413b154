"""Reviews a claim's result: the host's checks, a reviewer's verdict, and corrections."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, get_args

from osorch.contracts.errors import OsorchError, find_cause
from osorch.contracts.plan_state import Claim, Finding, Review, ReviewVerdict, TrackStatus
from osorch.contracts.records import Outcome
from osorch.contracts.results import Node, State
from osorch.contracts.settings import Settings
from osorch.guest.values import SUFFIXES
from osorch.plans import output_checks, prompts
from osorch.plans.output_checks import Defect, get_field
from osorch.plans.teams import TeamPhase
from osorch.plans.track_spawner import TrackSpawner
from osorch.plans.workflow import REVIEW_FAILED, Workflow, list_open_steps, list_unresolved
from osorch.rules.lifecycle import ChildEvent
from osorch.service.artifact_service import ArtifactService
from osorch.service.budget_tracker import BudgetTracker
from osorch.service.lifecycle import Lifecycle
from osorch.service.mailbox import Mailbox
from osorch.service.tree import SessionTree
from osorch.store.artifacts import ArtifactMetadata
from osorch.store.codec import encode_json
from osorch.store.project import Store

type ChildReplayer = Callable[[Node], Awaitable[Sequence[str]]]
"""Executes a child's cells again, and returns the differences in their results."""

_FORMAT_HINT = 'A reviewer answers {"verdict": "ACCEPT", "REVISE" or "BLOCK", "findings": [TEXT]}.'


@dataclass
class TrackReview:
    """Each transition is stored with its effect, so a new host or version can resume from it."""

    settings: Settings
    store: Store
    tree: SessionTree
    artifacts: ArtifactService
    budgets: BudgetTracker
    lifecycle: Lifecycle
    mailbox: Mailbox
    replay_child: ChildReplayer
    spawner: TrackSpawner
    workflow: Workflow
    claim: Claim

    def __post_init__(self) -> None:
        self._job = self.workflow.version.jobs_by_id[self.claim.track_id]
        self._owner = self.tree.get_session(self.claim.session_id)

    @property
    def _outcome(self) -> Outcome:
        return self.workflow.get_outcome(self.claim)

    @property
    def _team(self) -> TeamPhase:
        return TeamPhase(self.store, self.artifacts, self.workflow, self._job)

    async def review_until_ended(self) -> None:
        claim = self.claim
        while claim.status == "running":
            if not claim.reviews or claim.reviews[-1].corrected:
                await self._open_round()
                continue
            review = claim.reviews[-1]
            # No reviewer starts while the host's own findings can still be corrected.
            corrects_first = review.findings and self._may_correct() and not review.reviewer_id
            if self._job.check.request and not corrects_first:
                await self._run_reviewer(review, self._job.check.request)
            self._close_round(review)

    async def _open_round(self) -> None:
        """Wait for the owner's result, and apply the host's checks to it."""
        claim, owner = self.claim, self._owner
        if owner.parent_id:
            await self.tree.wait_until_finished(owner)
            claim.artifact_ids = self._outcome.artifact_ids
        else:
            await self.tree.wait_until(owner.id, lambda: not list_open_steps(claim))
            # A coordinator's outputs are the latest versions of what it added since its claim.
            latest_ids = {
                artifact.filename: artifact.id
                for artifact in self.store.artifacts.list_for_session(owner.id)
                if artifact.created >= claim.created and artifact.origin not in ("record", "module")
            }
            claim.artifact_ids = list(latest_ids.values())
        status, issues = self._check_failure()
        if issues:
            self.workflow.end_claim(claim, status, *issues)
            return
        for step in list_open_steps(claim):
            step.status = "completed"
        start = claim.reviews[-1].entries[1] if claim.reviews else claim.first_entry
        end = self.store.transcripts.count_entries(owner.id)
        review = Review(round=len(claim.reviews) + 1, entries=[start, end])
        self._add_findings(review, await self._find_defects())
        claim.reviews.append(review)
        self.workflow.save_claim(claim)

    def _check_failure(self) -> tuple[TrackStatus, list[str]]:
        """Return the issues that prevent a review, if any, and the status that they lead to."""
        track, owner, outcome = self._job.track, self._owner, self._outcome
        if owner.parent_id and owner.state is not State.COMPLETED:
            # A missing result is the likely cause.
            passed_ids = {claim.track_id for claim in self.workflow.list_passed_claims(track.needs)}
            missing = ", ".join([key for key in track.needs if key not in passed_ids][:20])
            hints = [f"These dependencies did not pass: {missing}."] if missing else []
            return "failed", [find_cause(outcome.error or owner.state), *hints]
        if issues := [
            f"The step {step.id} failed. {step.note or ''}".strip()
            for step in self.claim.steps
            if step.status == "failed"
        ]:
            return "failed", issues
        if track.allowed_artifacts or track.forbidden_artifacts:
            artifacts = self.workflow.list_artifacts(self.claim)
            entries = self.store.transcripts.list_entries(owner.id, "cell", "authored")
            if issues := output_checks.check_artifact_globs(track, artifacts, entries):
                return "blocked", issues
        if self._job.role == "worker" or track.stop_conditions:
            issues = output_checks.check_stop_conditions(track, outcome.structured_output)
        has_failed = get_field(outcome.structured_output, "status", str) == "failed"
        return "failed" if has_failed else "blocked", issues

    def _add_findings(self, review: Review, defects: Iterable[Defect]) -> None:
        review.findings += [
            Finding(
                track_id=self.claim.track_id,
                session_id=self._owner.id,
                round=review.round,
                source="reviewer" if defect.kind == "review" else "host",
                kind=defect.kind,
                severity=defect.severity,
                message=self.store.redactor(defect.message)[:4000],
            )
            for defect in defects
        ]

    async def _find_defects(self) -> list[Defect]:
        job, owner, defects = self._job, self._owner, list[Defect]()
        if job.role == "merge":
            defects += self._team.check_merge(self.claim)
        elif required_files := output_checks.list_required_files(self.workflow, job):
            artifacts = self.workflow.list_artifacts(self.claim)
            defects += [
                Defect("missing_deliverable", f"The deliverable {output} is missing.")
                for output in required_files
                if not output_checks.is_delivered(output, artifacts)
            ]
        if numbers := ", ".join(self._outcome.unsupported_numbers):
            message = f"These reported figures match nothing that was computed: {numbers}."
            defects.append(Defect("unsupported_number", message))
        replays_by_default = bool(owner.agent and job.check.request)
        replays = replays_by_default if job.check.replay is None else job.check.replay
        if replays and owner.parent_id and not (defects and self._may_correct()):
            try:
                if differences := "; ".join(await self.replay_child(owner)):
                    message = f"Running its cells again gives another result: {differences}"
                    defects.append(Defect("replay_differs", message))
            except OsorchError as error:
                message = f"Its cells could not be run again: {error}"
                defects.append(Defect("replay_failed", message, "warning"))
        return defects

    async def _run_reviewer(self, review: Review, request: dict[str, Any]) -> None:
        job, claim = self._job, self.claim
        try:
            if not review.reviewer_id:
                suffix = f" {review.round}" if review.round > 1 else ""
                name = f"{request.get('name', 'review')}: {job.name:.150}{suffix}"[-200:]
                inputs = await self._store_reviewer_inputs(review, request["inputs"])
                request = request | {"name": name, "inputs": inputs}
                review.reviewer_id = await self.spawner.spawn_reviewer(job, claim, request)
                self.workflow.save_claim(claim, "review.started", round=review.round)
            await self.tree.wait_until_finished(self.tree.get_session(review.reviewer_id))
            outcome = self.store.sessions.get_outcome(review.reviewer_id)
            output = outcome.structured_output
            if outcome.structured_output_satisfied is False:
                raise OsorchError(f"{prompts.end_sentence(outcome.error or '')} {_FORMAT_HINT}")
            if outcome.error or get_field(output, "verdict", str) not in get_args(ReviewVerdict):
                raise OsorchError(outcome.error or f"It gave no verdict. {_FORMAT_HINT}")
        except OsorchError as error:
            cause = prompts.end_sentence(find_cause(str(error)))
            self._add_findings(review, [Defect(REVIEW_FAILED, f"The review failed: {cause}")])
            review.verdict = "BLOCK"
            return
        review.verdict = output["verdict"]
        messages = [_format_finding(finding) for finding in get_field(output, "findings", list)]
        if review.verdict == "ACCEPT":
            self._add_findings(review, (Defect("review", text, "warning") for text in messages))
        else:
            fallback = outcome.response or f"The verdict is {review.verdict}, with no reason given."
            self._add_findings(review, (Defect("review", text) for text in messages or [fallback]))

    async def _store_reviewer_inputs(self, review: Review, extra: dict[str, str]) -> dict[str, str]:
        job, claim, plan = self._job, self.claim, self.workflow.version.plan
        summary = {
            "track": job.id,
            "task": job.request.get("task"),
            "steps": claim.steps,
            "study": plan.task_summary,
            "desired_outputs": plan.desired_outputs,
            "delivers": job.track.delivers,
            "response": self._outcome.response,
            "round": review.round,
            "findings": [finding.message for finding in list_unresolved(claim)],
        }
        entries = self.store.transcripts.list_entries(self._owner.id)[claim.first_entry :]
        bindings = self.artifacts.list_bindings(self._owner)
        inputs = {item.variable or item.filename: item.artifact_id for item in bindings} | extra
        inputs |= {f"work/{file.name}": file.id for file in self.workflow.list_artifacts(claim)}
        for filename in ("claim.json", *(f"result{suffix}" for suffix in SUFFIXES.values())):
            inputs.pop(filename, None)
        inputs["claim"] = await self._store_record("claim", summary, "json")
        inputs["transcript.json"] = await self._store_record("transcript.json", entries)
        if self._owner.parent_id:
            inputs["result"] = (await self.spawner.store_result(claim)).id
        if notebook_id := self._outcome.notebook_id:
            inputs["executed.ipynb"] = notebook_id
        if job.role == "merge":
            inputs |= await self._team.store_reviewer_inputs()
        return inputs

    async def _store_record(self, name: str, value: Any, value_format: str | None = None) -> str:
        name = f"reviews/{self.workflow.id}/{self._job.id}/{name}"
        metadata = ArtifactMetadata(name, "record", value_format)
        content = await asyncio.to_thread(lambda: self.store.redactor(encode_json(value)).encode())
        return (await self.artifacts.store_bytes(self.workflow.root, metadata, content)).id

    def _may_correct(self) -> bool:
        """Only an agent or the coordinator can correct: code would repeat its result."""
        owner, limit = self._owner, self._job.check.max_corrections
        limit = self.settings.max_corrections if limit is None else limit
        if sum(review.corrected for review in self.claim.reviews) >= limit:
            return False
        return not owner.parent_id or (owner.agent and not self.budgets.find_shortage(owner))

    def _close_round(self, review: Review) -> None:
        errors = [finding.message for finding in review.findings if finding.severity == "error"]
        host_kinds = {finding.kind for finding in review.findings if finding.source == "host"}
        corrects = review.verdict != "BLOCK" and (errors or host_kinds) and self._may_correct()
        if review.verdict != "BLOCK":
            review.verdict = "REVISE" if errors or corrects else "ACCEPT"
        # A finding is resolved by a later round from the same source.
        has_reviewer_verdict = review.reviewer_id and REVIEW_FAILED not in host_kinds
        for finding in list_unresolved(self.claim):
            if finding.round < review.round and (finding.source == "host" or has_reviewer_verdict):
                finding.resolved = True
        if corrects:
            self._request_correction(review)
        elif review.verdict == "BLOCK" or (errors and self._job.role == "merge"):
            self.workflow.end_claim(self.claim, "blocked", *errors)
        else:
            self.workflow.end_claim(self.claim, "passed")

    def _request_correction(self, review: Review) -> None:
        claim, owner, text = self.claim, self._owner, prompts.build_correction(review.findings)
        review.corrected = True
        self.mailbox.post_message(
            self.workflow.root, owner, "resume", text, sender_name="the review"
        )
        if not owner.parent_id:
            claim.steps[-1].status, claim.steps[-1].note = "running", text
        elif owner.id not in self.tree.unfinished:
            self.lifecycle.handle_event(owner, ChildEvent.RESUMED)
        self.workflow.save_claim(claim, "review.correction_requested", round=review.round)


def _format_finding(finding: Any) -> str:
    if isinstance(finding, dict) and list(finding) == ["message"]:
        finding = finding["message"]
    return finding if isinstance(finding, str) else encode_json(finding)
