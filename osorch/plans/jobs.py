"""Expands a plan into jobs, before their files are stored and their requests are checked."""

import re
from collections import ChainMap
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, cast

from osorch.backends.platforms import PLATFORM_BACKENDS
from osorch.contracts.delegation import DelegateRequest
from osorch.contracts.errors import FieldError
from osorch.contracts.plan_state import PlatformAdapter, TeamState
from osorch.contracts.plans import Phase, ResearchPlan
from osorch.contracts.results import Descriptor
from osorch.contracts.teams import VERDICT_SCHEMA, WORKER_SCHEMA, PlanRequest, Reviewer, Team, Track
from osorch.formats.plan_yaml import FieldPath
from osorch.plans import prompts
from osorch.plans.records import Job, ReviewSettings

# A merge's digest covers this text, so after a change here a revision runs the merge again.
_DEFAULT_MERGE_CODE = '''\
"""Take each output from the workers that wrote it, unless they disagree."""
import hashlib
import shutil
from pathlib import Path

versions = {}
for folder in sorted(path for path in Path("workers").glob("*") if path.is_dir()):
    for output in outputs:
        found = {
            path.relative_to(folder): path
            for match in folder.glob(output)
            for path in (sorted(match.rglob("*")) if match.is_dir() else [match])
        }
        for target, path in (found or {Path(output): folder / Path(output).name}).items():
            if path.is_file():
                content = hashlib.sha256(path.read_bytes()).hexdigest()
                versions.setdefault(target, {})[content] = path
for target, sources in versions.items():
    if len(sources) > 1:
        raise ValueError(f"The workers disagree on {target}. Give the merge code or a task.")
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(*sources.values(), target)
'''


@dataclass
class JobOutline:
    """A job and its reviewer, with the paths of the plan's fields that define them."""

    job: Job
    path: FieldPath
    reviewer: Reviewer | None
    reviewer_path: FieldPath


@dataclass(frozen=True)
class TeamBackends:
    state: TeamState
    workers: str | None
    """The backend of workers that name none. None selects the default route."""
    controller: str | None


def select_backends(
    team: Team, workers: Sequence[Track], discover: Callable[[str], Sequence[Descriptor]]
) -> TeamBackends:
    """Each fallback is reported in the state's `notes`, and a pinned model has none."""

    def find_error(backend: str) -> str | None:
        if not (errors := [descriptor.problem for descriptor in discover(backend)]):
            return f"there is no backend {backend!r}."
        return errors[0] if all(errors) else None

    def note_fallback(field: str, subject: str, cause: str, fallback: str) -> None:
        prefix = f"{subject} is unavailable"
        if team.strict_adapter:
            raise FieldError(field, f"{prefix}, and the mode is strict: {cause}")
        if models := [agent.model for agent in agents if agent.model and not agent.backend]:
            raise FieldError(field, f"{prefix}, and the model {models[0]!r} is pinned: {cause}")
        notes.append(f"{prefix}, so it degraded to {fallback}: {cause}")

    notes: list[str] = []
    agents = _list_agent_requests(team, workers)
    platform, controller = team.platform_adapter, team.controller_runtime
    if platform == "auto":
        names = (name for name, backend in PLATFORM_BACKENDS.items() if backend == controller)
        platform = cast("PlatformAdapter", next(names, "generic_prompt"))
    native = PLATFORM_BACKENDS.get(platform)
    if native and (cause := find_error(native)):
        note_fallback("platform_adapter", platform, cause, "generic_prompt")
        platform, native = "generic_prompt", None
    if controller and agents and (cause := find_error(controller)):
        subject = f"The controller runtime {controller}"
        note_fallback("controller_runtime", subject, cause, native or "the default agent")
        controller = None
    if (mode := team.orchestration_mode) == "none":
        # The barrier does not count workers that never start, so the result must report them.
        notes.append("The mode is none, so no worker runs.")
    state = TeamState(mode=mode, adapter=platform, policy=team.merge.policy, notes=notes)
    return TeamBackends(state, native or controller, controller or native)


def _list_agent_requests(team: Team, workers: Sequence[Track]) -> list[PlanRequest]:
    """Return those of a team's workers and merge that an agent executes."""
    agents: list[PlanRequest] = [worker for worker in workers if not worker.is_code]
    merge = team.merge
    if not merge.is_code and (agents or _requests_agent(merge) or merge.agent != "controller"):
        agents.append(merge)
    return agents


def _requests_agent(request: PlanRequest) -> bool:
    return bool(request.task or request.backend or request.model or request.agent_profile)


def dump_request(request: PlanRequest) -> dict[str, Any]:
    fields = set(DelegateRequest.model_fields)
    return request.model_dump(mode="json", include=fields, exclude_defaults=True)


def dump_reviewer_request(reviewer: Reviewer) -> dict[str, Any]:
    request = dump_request(reviewer)
    if not reviewer.is_code:
        request["task"] = "\n\n".join(filter(None, [prompts.REVIEWER_TASK, reviewer.task]))
    # A notebook has no last expression, so it must write result.json.
    profile = "workspace" if reviewer.notebook else "read_only"
    return {"output_schema": VERDICT_SCHEMA, "permission_profile": profile} | request


def outline_jobs(
    plan: ResearchPlan, backends: dict[str, TeamBackends], run_id: str
) -> Iterator[JobOutline]:
    earlier_ids: list[str] = []
    for phase_index, phase in enumerate(plan.phases):
        tracks = [track.model_copy() for track in phase.delegations]
        for index, track in enumerate(tracks):
            if phase.synthesis and not track.needs:
                track.needs = list(earlier_ids)
            job = Job(track=track, phase_id=phase.id)
            if phase.team:
                _configure_worker(job, phase.team, backends[phase.id], run_id)
            if not track.is_code:
                track.task = prompts.build_task(track)
            # A team has its own final review.
            inherits = track.review is None and not phase.team
            review = plan.review if inherits else track.review
            reviewer = Reviewer() if review is True else review or None
            path: FieldPath = ("phases", phase_index, "delegations", index)
            yield JobOutline(job, path, reviewer, ("review",) if inherits else (*path, "review"))
        if phase.team:
            team_path = ("phases", phase_index, "team")
            yield _outline_merge(phase, team_path, tracks, backends[phase.id], run_id)
        earlier_ids += phase.result_ids


def _substitute_placeholders(paths: Sequence[str], team: Team, **values: str) -> list[str]:
    topic = re.sub(r"[^\w-]+", "-", team.topic or "").encode()[:200].decode(errors="ignore")
    values["topic"] = topic.strip("-") or "topic"
    return [
        re.sub(r"\[(\w+)\]", lambda match: values.get(match[1], match[0]), path).removeprefix("./")
        for path in paths
    ]


def _set_default_backend(request: PlanRequest, backend: str | None) -> None:
    if not (request.is_code or request.backend or request.agent_profile):
        request.backend = backend


def _configure_worker(job: Job, team: Team, backends: TeamBackends, run_id: str) -> None:
    track, job.role = job.track, "worker"
    values = {"run_id": run_id, "worker_id": track.id}
    track.allowed_artifacts = _substitute_placeholders(track.allowed_artifacts, team, **values)
    track.forbidden_artifacts = _substitute_placeholders(track.forbidden_artifacts, team, **values)
    _set_default_backend(track, backends.workers)
    job.leaf = team.orchestration_mode == "review_swarm"
    if not track.is_code:
        job.sections = prompts.build_worker_sections(team)
        if track.output_schema is None:
            properties = VERDICT_SCHEMA["properties"] | WORKER_SCHEMA["properties"]
            swarm_schema = VERDICT_SCHEMA | {"properties": properties}
            track.output_schema = swarm_schema if job.leaf else WORKER_SCHEMA
        if job.leaf:
            track.permission_profile = track.permission_profile or "read_only"
    if team.orchestration_mode == "none":
        job.barred = "skipped", "The mode is none."


def _inherit_inputs(merge: Track, workers: Sequence[Track]) -> None:
    """Give a merge that does its workers' tasks their inputs and requirements."""
    for field in ("files", "artifact_ids", "required_skills", "required_mcp"):
        values = [*getattr(track, field) for track in (merge, *workers)]
        setattr(merge, field, list(dict.fromkeys(values)))
    merge.inputs = dict(ChainMap(merge.inputs, *(worker.inputs for worker in workers)))


def _outline_merge(
    phase: Phase, path: FieldPath, workers: Sequence[Track], backends: TeamBackends, run_id: str
) -> JobOutline:
    team = phase.team
    assert team
    merge, agents = team.merge, _list_agent_requests(team, phase.delegations)
    outputs = _substitute_placeholders(merge.output_artifacts, team, run_id=run_id)
    track = Track(
        **{name: getattr(merge, name) for name in PlanRequest.model_fields},
        id=phase.merge_id,
        needs=[worker.id for worker in workers],
        delivers=[output.rstrip("/") for output in outputs],
    )
    if any(agent is merge for agent in agents):
        task = prompts.build_merge_task(team, phase.delegations)
        track.task = f"{task}\n\n{merge.task}" if merge.task else task
        if team.orchestration_mode == "none":
            _inherit_inputs(track, workers)
        is_controller = merge.agent == "controller"
        _set_default_backend(track, backends.controller if is_controller else merge.agent)
    elif not track.is_code:
        track.code, track.parameters = _DEFAULT_MERGE_CODE, {"outputs": track.delivers}
    review = team.final_review.model_copy()
    names_backend = review.reviewer != type(review).model_fields["reviewer"].default
    has_reviewer = agents or names_backend or review.is_code or _requests_agent(review)
    _set_default_backend(review, review.reviewer if names_backend else backends.controller)
    job = Job(
        track=track,
        phase_id=phase.id,
        role="merge",
        check=ReviewSettings(max_corrections=review.max_corrections, replay=review.replay),
        sections=prompts.build_team_sections(team),
    )
    reviewer = review if has_reviewer else None
    return JobOutline(job, (*path, "merge"), reviewer, (*path, "final_review"))
