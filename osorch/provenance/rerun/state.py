"""The state of a rerun: the recorded sessions, the evaluation of each, and what is stale."""

import shlex
from collections.abc import Iterator, Sequence
from copy import copy
from dataclasses import dataclass, field
from pathlib import Path

from osorch.contracts.manifest import ArtifactRecord, SessionRecord, ValueSource
from osorch.contracts.results import State
from osorch.formats.manifest_graph import group_by_parent
from osorch.provenance.export.bundle import ExportBundle
from osorch.provenance.export.root_sources import walk_json
from osorch.provenance.rerun.artifact_map import RerunArtifacts
from osorch.provenance.rerun.source import RerunChanges, format_input_option
from osorch.store.codec import encode_json


@dataclass
class ChildEvaluation:
    recorded: SessionRecord | None
    """None for a child that its parent starts for the first time."""
    session: SessionRecord
    """Its record in the new export."""
    executed: bool = False
    failed: bool = False
    """It failed, and not in the recorded way."""
    changed: bool = False
    """Its result is not the recorded one, byte for byte."""
    has_new_inputs: bool = False
    """Its inputs, parameters or code are not the recorded ones."""
    reason: str | None = None
    differences: list[str] = field(default_factory=list)
    executed_notebook: Path | None = None


class RerunState:
    def __init__(
        self, source: ExportBundle, changes: RerunChanges, artifacts: RerunArtifacts
    ) -> None:
        self.manifest, self.scrubber = source.manifest, source.scrubber
        self.changes, self.artifacts = changes, artifacts
        self.sessions = {session.id: session for session in source.manifest.sessions}
        self.evaluations: dict[str, ChildEvaluation] = {}
        self._by_parent = group_by_parent(source.manifest)
        self._top_level_ids = [child.id for child in self.list_children(self.manifest.root)]

    def list_children(self, session: SessionRecord) -> list[SessionRecord]:
        return self._by_parent.get(session.id, [])

    def walk_descendants(self, session: SessionRecord) -> Iterator[SessionRecord]:
        for child in self.list_children(session):
            yield child
            yield from self.walk_descendants(child)

    def retain_descendants(self, session: SessionRecord) -> None:
        for child in self.walk_descendants(session):
            self.evaluations.setdefault(child.id, ChildEvaluation(child, copy(child)))

    def mark_stale(self, evaluation: ChildEvaluation, reason: str) -> None:
        """For a child that is not executed."""
        session = evaluation.session
        session.stale = evaluation.reason = reason
        session.response_stale, evaluation.changed = session.agent, True
        for artifact in self.artifacts.list_outputs(session):
            self.artifacts[artifact.id].record.stale = True
        self.mark_unstarted_children(session, "is stale")

    def mark_failed(self, evaluation: ChildEvaluation, reason: str) -> None:
        """For a child that could not start."""
        session = evaluation.session
        self.artifacts.mark_outputs_lost(session)
        session.state, session.failure, session.error = State.FAILED, "input", reason
        session.artifact_ids, session.artifact_count, session.stale = [], 0, None
        session.structured_output = session.structured_output_satisfied = None
        session.response_stale, session.failed_in_rerun = session.agent, True
        evaluation.failed, evaluation.changed, evaluation.reason = True, True, reason
        self.mark_unstarted_children(session, "failed")

    def mark_unstarted_children(self, parent: SessionRecord, cause: str) -> None:
        for child in self.list_children(parent):
            if child.id not in self.evaluations:
                self.evaluations[child.id] = evaluation = ChildEvaluation(child, copy(child))
                self.mark_stale(evaluation, f"Its parent {parent.name!r} {cause}.")

    def find_stale_reason(self, session: SessionRecord) -> str | None:
        """Return why executing `session` would give a result that belongs to old data."""
        initial_ids = {binding.artifact_id for binding in session.inputs}
        for record in (self.artifacts[key].record for key in session.list_input_ids()):
            if cause := self._check_artifact(record):
                record.stale = True
                return (
                    f"The root computed its input {record.name!r}, perhaps from {cause}, which has "
                    f"changed. Run the root again, or give {format_input_option(record.name)}."
                )
            if record.stale and record.id in initial_ids:
                return f"Its input {record.name!r} is stale."
        overridden = self.changes.parameters.get(session.id, {})
        for name, sources in session.frozen_parameters.items():
            if name not in overridden and (cause := self._check_sources(sources)):
                return (
                    f"The root computed its parameter {name!r}, perhaps from {cause}, which has "
                    f"changed. Run the root again, or give -p {shlex.quote(name)} VALUE."
                )
        return None

    def _check_artifact(self, record: ArtifactRecord) -> str | None:
        is_overridden = record.id in self.changes.overridden_ids
        return None if is_overridden else self._check_sources(record.sources)

    def _check_sources(self, sources: Sequence[ValueSource]) -> str | None:
        """Mark the changed sources, for later reruns, and return the name of the first."""
        causes = []
        for source in sources:
            cause = self._find_cause(source) if self.changes.is_incremental else None
            if cause or source.changed:
                source.changed = True
                causes.append(cause or self._format_source(source))
        return next(iter(causes), None)

    def _format_source(self, source: ValueSource) -> str:
        if source.kind == "artifact":
            return self.artifacts[source.reference].record.name
        if source.kind == "session":
            return f"the result of {self.sessions[source.reference].name}"
        return source.reference if source.kind == "file" else "the result of an earlier child"

    def _find_cause(self, source: ValueSource) -> str | None:
        reference, session_ids = source.reference, [source.reference]
        if source.kind == "file":
            return reference if reference in self.changes.files else None
        if source.kind == "artifact":
            record = self.artifacts[reference].record
            has_changed = self.artifacts.has_changed(reference) or self._check_artifact(record)
            return record.name if has_changed else None
        if source.kind == "sessions" and reference in self._top_level_ids:
            session_ids = self._top_level_ids[: self._top_level_ids.index(reference) + 1]
        for evaluation in map(self.evaluations.get, session_ids):
            if evaluation and evaluation.changed and _has_key_changed(evaluation, source.key):
                return f"the result of {evaluation.session.name}"
        return None


def _has_key_changed(evaluation: ChildEvaluation, key: str | None) -> bool:
    if key is None or evaluation.session.stale or not evaluation.recorded:
        return True
    old, new = (
        encode_json([item for name, item in walk_json(session.structured_output) if name == key])
        for session in (evaluation.recorded, evaluation.session)
    )
    return old != new
