"""Parses and validates a plan or team, and reports each violation with its field and line."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from osorch.contracts import limits, teams
from osorch.contracts.base import Model
from osorch.contracts.errors import InvalidRequest, LimitExceeded, PreflightError, RequestViolation
from osorch.contracts.plans import Feasibility, Phase, ResearchPlan
from osorch.contracts.teams import SharedInputs, Team, Track, WorkerPlan
from osorch.formats.filenames import is_utf8
from osorch.formats.plan_yaml import FieldPath, PlanDocument, check_size, is_json, parse_plan
from osorch.formats.validation import explain_error
from osorch.plans.output_checks import is_file_like
from osorch.plans.publisher import is_publishable
from osorch.rules.naming import to_variable_name
from osorch.rules.nesting import exceeds_json_depth

type PlanSource = Mapping[str, Any] | str
type Violation = tuple[FieldPath, str]

_MAX_VIOLATIONS = 100
_MODELS = (
    *(ResearchPlan, Feasibility, Phase, Track, teams.TrackStep),
    *(WorkerPlan, teams.BarrierRules, teams.Merge, teams.FinalReview),
)
_FIELD_HINTS: dict[str | int, str] = {
    "tracks": "A phase lists its tracks under `delegations`.",
    "depends_on": "A track names earlier tracks in `needs`.",
    "timeout": "Limit a track's time with `budget: {seconds: N}`.",
    "workers": "A file with `workers` is a team, for run_workers. A phase has `delegations`.",
    "phases": "A file with `phases` is a plan, for propose_plan.",
}


@dataclass
class Draft:
    document: PlanDocument
    plan: ResearchPlan
    text: str | None = None
    """The caller's YAML, if it is stored unchanged with its comments."""
    is_team: bool = False

    def reject_violations(self, violations: Iterable[Violation]) -> None:
        """Raise PreflightError if there are violations. Their paths refer to `plan`."""
        if self.is_team:
            violations = ((_to_team_path(path), message) for path, message in violations)
        if violations := list(violations):
            raise _build_error(self.document, violations)


def read_plan(source: PlanSource, *shared: SharedInputs | None, by_agent: bool) -> Draft:
    document = _load_document(source)
    original_data = document.data
    for inputs in shared:
        document.data = _add_inputs(document.data, inputs)
    draft = Draft(document, _validate_document(ResearchPlan, document))
    if isinstance(source, str) and not is_json(source) and document.data == original_data:
        draft.text = source
    draft.reject_violations(
        islice(_find_violations(draft.plan, by_agent=by_agent), _MAX_VIOLATIONS)
    )
    return draft


def read_team(
    source: PlanSource, overrides: Mapping[str, Any], shared: SharedInputs | None = None
) -> Draft:
    """Return a worker plan as a plan with one phase."""
    document = _load_document(source)
    if list(document.data) == ["worker_plan"] and isinstance(document.data["worker_plan"], dict):
        lines = {path[1:]: line for path, line in document.lines.items() if path}
        document = PlanDocument(document.data["worker_plan"], lines)
    document.data = _add_inputs(document.data | overrides, shared)
    document.lines = {
        path: line for path, line in document.lines.items() if path and path[0] not in overrides
    }
    source_plan = _validate_document(WorkerPlan, document)
    team = Team(**{name: getattr(source_plan, name) for name in Team.model_fields})
    plan = ResearchPlan(
        task_summary=source_plan.task_summary or team.topic or team.task_id or "Worker team",
        phases=[Phase(id="team", team=team, delegations=source_plan.workers)],
        **{name: getattr(source_plan, name) for name in SharedInputs.model_fields},
    )
    draft = Draft(document, plan, is_team=True)
    draft.reject_violations(islice(_find_violations(plan, by_agent=False), _MAX_VIOLATIONS))
    return draft


def _load_document(source: PlanSource) -> PlanDocument:
    document = parse_plan(source) if isinstance(source, str) else PlanDocument(dict(source))
    if exceeds_json_depth(document.data):
        raise LimitExceeded(f"The plan nests deeper than {limits.JSON_DEPTH} levels. Flatten it.")
    text = json.dumps(document.data, ensure_ascii=False)
    check_size(text)
    if not is_utf8(text):
        raise InvalidRequest("The plan has half of a surrogate pair, such as \\ud800. Remove it.")
    return document


def _add_inputs(data: dict[str, Any], shared: SharedInputs | None) -> dict[str, Any]:
    """Return `data` with `shared` merged in. A field of the wrong type is left to validation."""
    additions = shared.model_dump() if shared else {}
    if shared and isinstance(ids := data.get("artifact_ids"), list):
        additions["inputs"] = {key: item for key, item in shared.inputs.items() if item not in ids}
    data = dict(data)
    for name, extra in additions.items():
        if extra and isinstance(existing := data.get(name, type(extra)()), type(extra)):
            if isinstance(existing, list):
                data[name] = existing + [item for item in extra if item not in existing]
            else:
                data[name] = existing | extra
    return data


def _validate_document[M: Model](model: type[M], document: PlanDocument) -> M:
    try:
        return model.model_validate(document.data)
    except ValidationError as error:
        errors = error.errors(include_url=False)
    violations = []
    for details in errors[:_MAX_VIOLATIONS]:
        # `review` is a union of Reviewer and bool, and pydantic reports an error for each member.
        member = "Reviewer" if details["type"] == "model_type" else "bool"
        if member in details["loc"] and (member != "bool" or isinstance(details["input"], dict)):
            continue
        path = tuple(part for part in details["loc"] if part not in ("Reviewer", "bool"))
        violations.append((path, _explain_plan_error(details, path)))
    raise _build_error(document, violations)


def _explain_plan_error(details: ErrorDetails, path: FieldPath) -> str:
    match details["type"]:
        case "extra_forbidden" if path[-1] in _FIELD_HINTS:
            return f"No such field here. {_FIELD_HINTS[path[-1]]}"
        case "extra_forbidden" if len(path) == 1 and path[0] in Track.model_fields:
            return "No such field here. Give it to each track."
        case "string_pattern_mismatch":
            return "An id may contain only letters, digits and _ . -"
    return explain_error(details, {*model.model_fields for model in _MODELS}, cutoff=0.75)


def _to_team_path(path: FieldPath) -> FieldPath:
    if path[2:3] == ("delegations",):
        return ("workers", *path[3:])
    return path[3:] if path[:1] == ("phases",) else path


def _build_error(document: PlanDocument, violations: Iterable[Violation]) -> PreflightError:
    errors = []
    for path, message in dict.fromkeys(violations):
        field = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in path)
        text = f"line {line}: {message}" if (line := document.find_line(path)) else message
        errors.append(RequestViolation(None, field.removeprefix(".") or "plan", text))
    return PreflightError(errors)


def _find_violations(plan: ResearchPlan, *, by_agent: bool) -> Iterator[Violation]:
    """Check the rules that the schema cannot express."""
    if by_agent:
        yield from _check_agent_plan(plan)
    yield from _check_relative_paths(("desired_outputs",), plan.desired_outputs)
    phase_ids: set[str] = set()
    variables = {to_variable_name(phase.merge_id) for phase in plan.phases if phase.team}
    names: set[str] = set()
    earlier_ids: set[str] = set()
    for phase_index, phase in enumerate(plan.phases):
        if phase.id in phase_ids:
            yield ("phases", phase_index, "id"), f"Another phase is {phase.id!r}. Rename one."
        phase_ids.add(phase.id)
        for index, track in enumerate(phase.delegations):
            path: FieldPath = ("phases", phase_index, "delegations", index)
            name = track.name or track.id
            if to_variable_name(track.id) in variables:
                yield (*path, "id"), f"Another track has the id {track.id!r} or one like it."
            elif name in names:
                yield (*path, "name"), f"Another track has the name {name!r}. Rename one."
            variables.add(to_variable_name(track.id))
            names.add(name)
            for subpath, message in _check_track(plan, phase, track, earlier_ids):
                yield (*path, *subpath), message
        if phase.team:
            for subpath, message in _check_team(phase.team, phase.delegations):
                yield ("phases", phase_index, "team", *subpath), message
        earlier_ids.update(phase.result_ids)


def _check_agent_plan(plan: ResearchPlan) -> Iterator[Violation]:
    if not plan.feasibility:
        yield ("feasibility",), "Assess it first: give `confidence` and `rationale`."
    if not plan.desired_outputs:
        yield ("desired_outputs",), "Determine the deliverables first, and name them here."
    assigned_outputs = {*track.delivers for phase in plan.phases for track in phase.delegations}
    for index, output in enumerate(plan.desired_outputs):
        if not (is_file_like(output) or output in assigned_outputs):
            yield ("desired_outputs", index), "Name a file, or list it in a track's `delivers`."


def _check_team(team: Team, workers: Sequence[Track]) -> Iterator[Violation]:
    if team.orchestration_mode == "none" and any(work.is_code for work in (*workers, team.merge)):
        yield (
            ("orchestration_mode",),
            "In the mode none, an agent merges and does the workers' tasks, so neither can be "
            "code. To run one worker at a time, set max_workers to 1.",
        )
    for index, output in enumerate(team.merge.output_artifacts):
        path = ("merge", "output_artifacts", index)
        if not is_publishable(output.removeprefix("./").removesuffix("/")):
            yield path, f"{output!r} must be a relative path in the project, with no hidden part."
        for placeholder in re.findall(r"\[[A-Za-z][\w-]{3,}\]", output):
            if placeholder not in ("[topic]", "[run_id]"):
                yield path, f"Only [topic] and [run_id] are substituted. {placeholder} is not."
            elif placeholder == "[topic]" and not re.search(r"\w", team.topic or ""):
                yield path, "It contains [topic]. Give the team a `topic` with a letter or digit."


def _check_relative_paths(path: FieldPath, outputs: Sequence[str]) -> Iterator[Violation]:
    for index, output in enumerate(outputs):
        if output.startswith(("/", "~/")) or ".." in output.split("/"):
            yield (*path, index), "A track writes only in its workspace. Use a relative path."


def _check_track(
    plan: ResearchPlan, phase: Phase, track: Track, earlier_ids: set[str]
) -> Iterator[Violation]:
    for index, dependency in enumerate(track.needs):
        if dependency not in earlier_ids:
            hint = f"Those are: {', '.join(sorted(earlier_ids)[:20]) or 'none'}."
            if any(sibling.id == dependency for sibling in phase.delegations):
                hint = "A phase's tracks run concurrently, so move this one to a later phase."
            yield ("needs", index), f"{dependency!r} is not a track of an earlier phase. {hint}"
    if re.fullmatch(r"[\w./-]+\.(py|ipynb|md|qmd)", (track.code or "").strip()):
        yield ("code",), "This takes the code itself. Name a notebook or a script in `notebook`."
    yield from _check_relative_paths(("delivers",), track.delivers)
    step_ids: set[str] = set()
    for index, step in enumerate(track.steps):
        if step.id in step_ids:
            yield ("steps", index, "id"), f"Another step of this track is {step.id!r}."
        step_ids.add(step.id)
        yield from _check_relative_paths(("steps", index, "outputs"), step.outputs)
    for index, output in enumerate(track.delivers):
        if output not in plan.desired_outputs and not is_file_like(output):
            yield ("delivers", index), f"{output!r} is neither a file nor in `desired_outputs`."
    if track.owner == "coordinator":
        if phase.team or not (phase.synthesis or len(phase.delegations) == 1):
            yield ("owner",), "The coordinator works only in a single-track or synthesis phase."
        if track.is_code or not track.steps:
            yield ("owner",), "The coordinator's track has `steps`, and no code or notebook."
    elif not (track.is_code or track.task or track.goal or track.steps):
        yield (), "Give it `code`, a `notebook`, or for an agent a `task`, `goal` or `steps`."
