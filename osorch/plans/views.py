"""Builds the view of a workflow that `plan_state` returns."""

from osorch.contracts import plan_state
from osorch.contracts.plan_state import WorkflowView
from osorch.plans.output_checks import list_missing_outputs
from osorch.plans.records import Job
from osorch.plans.workflow import ClaimsByTrack, Workflow, create_steps, list_unresolved
from osorch.store.codec import decode_json, encode_json
from osorch.store.project import Store


def build_view(store: Store, workflow: Workflow) -> WorkflowView:
    """While a revision is pending, the view has the claims that its approval would retain."""
    version, claims = workflow.version, workflow.select_valid_claims()
    states, phases = workflow.select_valid_phases(claims), []
    for phase in version.plan.phases:
        state, jobs = states.get(phase.id), version.jobs_by_phase[phase.id]
        tracks = [_build_track_view(workflow, job, claims) for job in jobs]
        summary = state.summary if state else None
        is_running = any(track.status == "running" for track in tracks)
        phases.append(
            plan_state.PhaseView(
                id=phase.id,
                name=phase.name or phase.id,
                status="ended" if summary else "running" if is_running else "planned",
                summary=summary,
                tracks=tracks,
                team=state.team if state else version.teams.get(phase.id),
            )
        )
    is_pending = version.record.status == "pending"
    item_id = version.record.item_id if is_pending else workflow.header.partial_item
    view = WorkflowView(
        id=workflow.id,
        status=workflow.status,
        reason=workflow.reason,
        version=version.record.number,
        plan=version.data,
        text=version.text,
        versions=[version.record for version in workflow.versions],
        diff=version.diff,
        pending=store.items.find_by_id(item_id) if item_id else None,
        phases=phases,
        missing_outputs=list_missing_outputs(workflow, claims),
        unresolved=list_unresolved(*claims.values()),
    )
    return decode_json(WorkflowView, store.redactor(encode_json(view)))


def _build_track_view(workflow: Workflow, job: Job, claims: ClaimsByTrack) -> plan_state.TrackView:
    claim = claims.get(job.id)
    return plan_state.TrackView(
        id=job.id,
        name=job.name,
        role=job.role,
        owner=job.track.owner,
        required=job.track.required,
        needs=job.track.needs,
        status=workflow.get_job_status(job, claims),
        session_id=claim.session_id if claim else None,
        issues=workflow.get_job_issues(job, claims),
        steps=claim.steps if claim else create_steps(job),
        reviews=claim.reviews if claim else [],
    )
