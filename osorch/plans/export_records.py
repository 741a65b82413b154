"""Adds a run's plans, claims, steps and reviews to the manifest of its export."""

from copy import deepcopy
from dataclasses import dataclass, fields
from typing import Any

from osorch.contracts import plan_records as records
from osorch.contracts.manifest import Manifest, PlanStepLink
from osorch.contracts.plan_state import PLAN_WORKFLOW_ID, BaseClaim, BasePlanVersion, Claim
from osorch.contracts.results import ArtifactInfo, Node
from osorch.plans.output_checks import is_delivered, list_missing_outputs
from osorch.plans.records import Job
from osorch.plans.workflow import Workflow, WorkflowRegistry, create_steps
from osorch.service.pending_items import redact_record
from osorch.store.project import Store


@dataclass
class PlanExporter:
    store: Store
    workflows: WorkflowRegistry

    def add_plan_records(self, root: Node, manifest: Manifest) -> None:
        """The records refer only to the sessions and artifacts that `manifest` contains."""
        exported_ids = {session.id for session in manifest.sessions}
        exported_ids |= {artifact.id for artifact in manifest.artifacts}
        workflows = self.workflows.list_workflows(root.id)
        for workflow in sorted(workflows, key=lambda workflow: workflow.id == PLAN_WORKFLOW_ID):
            all_claims = workflow.all_claims.values()
            claims = [claim for claim in all_claims if claim.session_id in exported_ids]
            if workflow.id == PLAN_WORKFLOW_ID:
                manifest.question = workflow.version.plan.task_summary
            elif not claims:
                continue
            self._add_versions(manifest, workflow)
            for claim in claims:
                _add_claim(manifest, workflow, claim, exported_ids)
            _add_steps(manifest, workflow, exported_ids)

    def _add_versions(self, manifest: Manifest, workflow: Workflow) -> None:
        for version in workflow.versions:
            record = records.PlanVersionRecord(
                **_copy_fields(version.record, BasePlanVersion),
                workflow=workflow.id,
                title=version.plan.task_summary,
                plan=redact_record(self.store, version.data),
            )
            record.item_id = record.item_id or None
            manifest.plans.append(record)
        current = manifest.plans[-1]
        current.outcome = workflow.status
        current.missing_outputs = list_missing_outputs(workflow, workflow.select_valid_claims())
        for phase_id, state in workflow.header.phases.items():
            if state.team:
                current.teams[phase_id] = records.TeamRecord(**_copy_fields(state.team))


def _copy_fields(record: Any, base: type | None = None) -> dict[str, Any]:
    """Return a snapshot of the fields of `record`, or of those that it inherits from `base`."""
    return {field.name: deepcopy(getattr(record, field.name)) for field in fields(base or record)}


def _add_claim(manifest: Manifest, workflow: Workflow, claim: Claim, exported: set[str]) -> None:
    record = records.ClaimRecord(
        **_copy_fields(claim, BaseClaim),
        workflow=workflow.id,
        status="superseded" if claim.superseded else claim.status,
    )
    record.artifact_ids = [key for key in claim.artifact_ids if key in exported]
    manifest.claims.append(record)
    for review in claim.reviews:
        # A round of only the host's checks is listed if it has findings.
        if review.verdict and (review.reviewer_id or review.findings):
            values = _copy_fields(review)
            values["reviewer_id"] = review.reviewer_id if review.reviewer_id in exported else None
            manifest.reviews.append(
                records.ReviewRecord(**values, claim=claim.id, reviewed=[claim.session_id])
            )


def _add_steps(manifest: Manifest, workflow: Workflow, exported_ids: set[str]) -> None:
    artifacts = {artifact.id: artifact for artifact in manifest.artifacts}
    claims = workflow.select_valid_claims()
    for job in workflow.version.jobs:
        claim = claims.get(job.id)
        if claim and claim.session_id not in exported_ids:
            continue
        steps = {
            step.id: records.PlanStepRecord(
                **_copy_fields(step),
                workflow=workflow.id,
                phase_id=job.phase_id,
                track_id=job.id,
                sessions=[claim.session_id] if claim else [],
            )
            for step in (claim.steps if claim else create_steps(job))
        }
        manifest.steps += steps.values()
        for artifact in workflow.list_artifacts(claim):
            if claim and artifact.id in artifacts:
                if step_id := _find_step_id(artifact, job, claim):
                    steps[step_id].artifact_ids.append(artifact.id)
                artifacts[artifact.id].plan = PlanStepLink(
                    workflow=workflow.id, phase=job.phase_id, delegation=job.id, step=step_id
                )


def _find_step_id(artifact: ArtifactInfo, job: Job, claim: Claim) -> str | None:
    """Return the step that lists `artifact`, else the first that ended after its cell."""
    for step in job.track.steps:
        if any(is_delivered(output, [artifact]) for output in step.outputs):
            return step.id
    if later_steps := [step for step in claim.steps if (step.entry or 0) > (artifact.cell or 0)]:
        return min(later_steps, key=lambda step: step.entry or 0).id
    return claim.steps[-1].id if claim.steps else None
