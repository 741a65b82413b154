"""The host's own checks of a track's work: deliverables, artifact globs and stop conditions."""

import re
from collections.abc import Iterable, Sequence
from typing import Any, Literal, NamedTuple

from osorch.contracts.results import ArtifactInfo
from osorch.contracts.teams import Track
from osorch.contracts.transcript import Entry
from osorch.formats.programs import RESULT_FILE
from osorch.plans.records import Job
from osorch.plans.workflow import ClaimsByTrack, Workflow
from osorch.rules.output_globs import is_selected_output, match_glob


class Defect(NamedTuple):
    """A finding without its track and round."""

    kind: str
    message: str
    severity: Literal["error", "warning"] = "error"


def get_field[T](output: Any, name: str, field_type: type[T]) -> T:
    """Return `output[name]`, or an empty `field_type` if it is absent or has another type."""
    value = output.get(name) if isinstance(output, dict) else None
    return value if isinstance(value, field_type) else field_type()


def is_file_like(output: str) -> bool:
    """Any other desired output is a description, which the host cannot verify."""
    is_path = re.search(r"[*/]", output) and not re.search(r"\s", output)
    return bool(is_path or re.search(r"\.[A-Za-z]\w{0,9}$", output))


def is_delivered(output: str, artifacts: Iterable[ArtifactInfo]) -> bool:
    """A basename matches in any directory."""
    return any(
        output == artifact.name
        or is_selected_output(artifact.filename, [output])
        or match_glob(output, artifact.filename.rpartition("/")[2])
        for artifact in artifacts
    )


def list_missing_outputs(workflow: Workflow, claims: ClaimsByTrack) -> list[str]:
    """Return the desired outputs that no track has delivered. A team delivers through its merge."""
    passed = [
        job
        for job in workflow.version.jobs
        if job.role != "worker" and workflow.get_job_status(job, claims) == "passed"
    ]
    declared = {*job.track.delivers for job in passed}
    artifacts = workflow.list_artifacts(*(claims[job.id] for job in passed))
    return [
        output
        for output in workflow.version.plan.desired_outputs
        if (is_file_like(output) or output not in declared) and not is_delivered(output, artifacts)
    ]


def list_assigned_outputs(workflow: Workflow, job: Job) -> list[str]:
    """Return `delivers`. The sole track of the last phase also gets every unassigned output."""
    version = workflow.version
    if job is not version.jobs[-1] or len(version.jobs_by_phase[job.phase_id]) > 1:
        return job.track.delivers
    assigned = {*other.track.delivers for other in version.jobs}
    missing = list_missing_outputs(workflow, workflow.claims)
    return job.track.delivers + [output for output in missing if output not in assigned]


def list_required_files(workflow: Workflow, job: Job) -> list[str]:
    files = filter(is_file_like, list_assigned_outputs(workflow, job))
    return list(dict.fromkeys([*files, *(*step.outputs for step in job.track.steps)]))


def check_artifact_globs(
    track: Track, artifacts: Sequence[ArtifactInfo], entries: Sequence[Entry]
) -> list[str]:
    """Return an issue per disallowed write. A forbidden file counts even if it is no output."""
    filenames = {artifact.filename for artifact in artifacts}
    for entry in entries:
        if entry.kind == "cell":
            filenames.update(entry.data.files)
        elif entry.kind == "authored":
            filenames.add(entry.data.filename)
    # In a plan, workers/ID/ refers to that worker's workspace.
    workspace_prefix = re.compile(rf"^(.*/)?workers/{re.escape(track.id)}(/|$)")

    def matches_any(globs: Sequence[str], filename: str) -> bool:
        relative_globs = (workspace_prefix.sub("", glob) or "**" for glob in globs)
        return is_selected_output(filename, [*globs, *relative_globs])

    issues = [
        f"It wrote the forbidden artifact {filename}."
        for filename in sorted(filenames)
        if matches_any(track.forbidden_artifacts, filename)
    ]
    if track.allowed_artifacts and not issues:
        issues = [
            f"It wrote {artifact.filename}, which is outside its allowed artifacts."
            for artifact in artifacts
            if not (artifact.format or artifact.filename == RESULT_FILE)
            and not matches_any(track.allowed_artifacts, artifact.filename)
        ]
    return issues[:20]


def list_unsupported_topics(output: Any) -> list[str]:
    evidence = get_field(output, "evidence", dict)
    return [topic for topic in get_field(output, "claims", dict) if not evidence.get(topic)]


def check_stop_conditions(track: Track, output: Any) -> list[str]:
    """Return the blocking issues that `output` reports, and the stop conditions that it meets."""
    issues = [str(issue) for issue in get_field(output, "blocking_issues", list)]
    if condition := get_field(output, "stop_condition", str):
        issues.append(f"It met the stop condition {condition}.")
    topics = list_unsupported_topics(output)
    if topics and "evidence_provenance_missing" in track.stop_conditions:
        issues.append(f"evidence_provenance_missing: {', '.join(topics[:20])}.")
    if not issues and (status := get_field(output, "status", str)) in ("blocked", "failed"):
        issues.append(f"It reported itself {status}.")
    return issues
