"""The SDK's results of plans and worker teams, and their text, in which controls are escaped."""

import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from osorch.client import rendering, text
from osorch.client.containers import NamedList
from osorch.client.rendering import MAX_ROWS, format_section
from osorch.client.results import ChildResult
from osorch.contracts import plan_state
from osorch.contracts.errors import find_cause

_STEP_MARKS = {"pending": " ", "running": ">", "completed": "x", "failed": "!", "skipped": "-"}


class _SubscriptableRecord:
    """Its fields can be read as attributes or by key."""

    def __getitem__(self, field: str) -> Any:
        return vars(self)[field]

    def _repr_html_(self) -> str:
        return rendering.disable_mathjax(rendering.render_preformatted(repr(self)))


class PlanView(_SubscriptableRecord, plan_state.WorkflowView):
    def __repr__(self) -> str:
        feasibility = self.plan.get("feasibility")
        sections: dict[str, list[str]] = {
            "question": [self.plan.get("task_summary") or ""],
            "feasibility": ["{confidence}. {rationale}".format(**feasibility)]
            if feasibility
            else [],
            "desired outputs": self.plan.get("desired_outputs", []),
        }
        for number, phase in enumerate(self.phases, 1):
            title = text.format_line(f"phase {number}, {phase.name}")
            sections[title] = [*_format_track(track) for track in phase.tracks]
            if phase.team:
                sections[title] += [_format_verdict(phase.team), *phase.team.notes]
        sections["unresolved findings"] = _format_findings(self.unresolved)
        if self.status == "awaiting_approval":
            sections["changes" if self.diff else "in full"] = [self.diff or self.text.rstrip()]
        if item := self.pending:
            commands = f"session.approve({item.id!r}), or with `osorch approve {item.id}`"
            sections["waits for you"] = [item.title, f"Decide in Lab, with {commands}."]
        heading = f"Plan, version {self.version}: {self.status}. {self.reason or ''}"
        return _format_document(heading, sections)


class PlanRunResult(_SubscriptableRecord, plan_state.PlanResult):
    results: dict[str, ChildResult]  # type: ignore[assignment]

    def __repr__(self) -> str:
        heading = f"Plan, version {self.version}: {self.status}. {self.reason or ''}"
        if self.status in ("blocked", "failed"):
            heading += " Revise the plan, run it with retry, or accept partial completion."
        tracks = [
            (track_id, status, _format_outcome(self.results.get(track_id)))
            for track_id, status in self.tracks.items()
        ]
        files = [
            (track_id, ", ".join(child.artifacts))
            for track_id, child in self.results.items()
            if child.artifacts and self.tracks[track_id] == "passed"
        ]
        steps = [f"{step.id}: {step.title} {step.note or ''}".strip() for step in self.your_steps]
        sections = {
            "tracks": _format_rows(tracks),
            "files, kept in the run": _format_rows(files),
            "missing outputs": self.missing_outputs,
            "unresolved findings": _format_findings(self.unresolved),
            "your steps": steps,
        }
        return _format_document(heading, sections)


class WorkerResult(_SubscriptableRecord, plan_state.WorkerPacket):
    result: ChildResult | None

    @property
    def id(self) -> str:
        return self.worker_id


class TeamRunResult(_SubscriptableRecord, plan_state.TeamResult):
    workers: NamedList[WorkerResult]  # type: ignore[assignment]
    """In the plan's order. A worker's id is a valid index too."""
    merge: ChildResult | None

    def __repr__(self) -> str:
        workers = [(w.worker_id, w.status, " ".join(w.blocking_issues)) for w in self.workers]
        conflicts = [
            (row.topic, json.dumps(row.positions, ensure_ascii=False))
            for row in self.conflict_matrix
            if row.status == "conflict"
        ]
        sections = {
            "workers": _format_rows(workers),
            "notes": self.notes,
            "conflicts": _format_rows(conflicts),
            "unresolved findings": _format_findings(self.unresolved),
            "written": [output.path for output in self.canonical],
        }
        heading = f"Team {self.run_id}: {self.status}, {_format_verdict(self)}."
        return _format_document(f"{heading} {self.reason or ''}", sections)


def _format_document(heading: str, sections: dict[str, list[str]]) -> str:
    bodies = {title: "\n".join(lines) for title, lines in sections.items()}
    parts = [format_section(title, body) for title, body in bodies.items() if body]
    return text.escape_controls("\n".join([text.format_line(heading), *parts]))


def _format_rows(rows: Sequence[Sequence[str]]) -> list[str]:
    visible_rows = [[text.format_line(cell, 90) for cell in row] for row in rows[:MAX_ROWS]]
    note = [f"and {len(rows) - MAX_ROWS:,} more"] if len(rows) > MAX_ROWS else []
    return [text.format_table(visible_rows), *note]


def _format_findings(findings: Iterable[plan_state.Finding]) -> list[str]:
    return [text.format_line(f"{f.track_id} ({f.source}): {f.message}") for f in findings]


def _format_outcome(child: ChildResult | None) -> str:
    if child is None:
        return ""
    value = child.structured_output
    cause = find_cause(child.error or "")
    return cause or ("" if value is None else json.dumps(value, ensure_ascii=False))


def _format_verdict(team: plan_state.TeamResult | plan_state.TeamState) -> str:
    return f"barrier {team.barrier or 'not reached'}, verdict {team.verdict or 'not given'}"


def _format_track(track: plan_state.TrackView) -> Iterator[str]:
    dependencies = f", needs {', '.join(track.needs)}" if track.needs else ""
    yield text.format_line(f"{track.name}: {track.status}{dependencies} {' '.join(track.issues)}")
    for step in track.steps:
        description = text.format_line(f"{step.id}: {step.title}. {step.description}")
        yield f"  [{_STEP_MARKS[step.status]}] {description}"
