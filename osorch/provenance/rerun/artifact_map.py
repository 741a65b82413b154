"""Maps each artifact of an export to its current content while a rerun proceeds."""

import asyncio
from copy import copy
from dataclasses import dataclass, replace
from pathlib import Path

from osorch.contracts.manifest import ArtifactRecord, SessionRecord
from osorch.contracts.results import ArtifactInfo, Node
from osorch.formats.files import FileSource
from osorch.provenance.export.bundle import WITHHELD_BY_USER, ExportBundle, build_artifact_record
from osorch.provenance.rerun.source import RerunChanges, format_input_option, reset_sources
from osorch.service.artifact_service import ArtifactService, get_path
from osorch.store.artifacts import ArtifactMetadata
from osorch.store.codec import encode_json, generate_id
from osorch.store.project import Store


@dataclass
class CurrentArtifact:
    record: ArtifactRecord
    path: Path | None
    """None if the export lacks the content, or if it is `lost`."""
    stored: ArtifactInfo | None = None
    lost: bool = False
    """Its session was to produce it again, and has not."""


class RerunArtifacts(dict[str, CurrentArtifact]):
    """The keys are the export's artifact ids, not the store's."""

    def __init__(
        self, store: Store, service: ArtifactService, source: ExportBundle, changes: RerunChanges
    ) -> None:
        manifest, self.recorded_paths = source.manifest, source.artifact_paths
        self._store, self._service = store, service
        self.recorded = {artifact.id: artifact for artifact in manifest.artifacts}
        self._session_names = {session.id: session.name for session in manifest.sessions}
        self._by_session: dict[str, list[ArtifactRecord]] = {}
        self._by_store_id: dict[str, CurrentArtifact] = {}
        self._imports: dict[str, asyncio.Task[ArtifactInfo]] = {}
        for artifact in manifest.artifacts:
            self._by_session.setdefault(artifact.session_id, []).append(artifact)
            record = replace(artifact, sources=list(map(copy, artifact.sources)))
            self[artifact.id] = CurrentArtifact(record, self.recorded_paths.get(artifact.id))
        for artifact_id, (path, content) in changes.contents.items():
            self[artifact_id].path, record = path, self[artifact_id].record
            if artifact_id in changes.overridden_ids:
                record.sources, record.stale = reset_sources(record.sources), False
            if record.sha256 != content.sha256:
                record.sha256, record.size, record.description = content.sha256, content.size, None
                record.version += 1
                # New data is as private as the old. Any other reason applied to the old content.
                record.withheld = WITHHELD_BY_USER if record.withheld == WITHHELD_BY_USER else None
                record.origin = "added" if record.origin == "frozen" else record.origin

    def has_changed(self, artifact_id: str) -> bool:
        current, recorded = self[artifact_id], self.recorded.get(artifact_id)
        is_different = not recorded or recorded.sha256 != current.record.sha256
        return is_different or current.lost or current.record.stale

    def list_outputs(self, session: SessionRecord) -> list[ArtifactRecord]:
        """Return the recorded artifacts that executing `session` produces."""
        final_ids = set(session.artifact_ids)
        return [
            artifact
            for artifact in self._by_session.get(session.id, ())
            if artifact.id in final_ids or artifact.holds_result or artifact.origin == "computed"
        ]

    def list_output_ids(self, session: SessionRecord, recorded: SessionRecord) -> list[str]:
        """Return the ids of the current outputs of `session`, and then of the `recorded` ones."""
        recorded_ids = (artifact.id for artifact in self.list_outputs(recorded))
        return list(dict.fromkeys([*session.artifact_ids, *recorded_ids]))

    def mark_outputs_lost(self, session: SessionRecord) -> None:
        for artifact in self.list_outputs(session):
            self[artifact.id] = CurrentArtifact(copy(artifact), None, lost=True)

    def explain_missing(self, artifact_id: str) -> str:
        record = self[artifact_id].record
        if self[artifact_id].lost:
            producer = self._session_names[record.session_id]
            return f"It needs {record.name!r}, which {producer!r} did not make this time."
        option = format_input_option(record.name)
        return f"It needs {record.name!r}, which the export lacks. Give {option}."

    async def import_artifact(self, artifact_id: str, owner: Node) -> ArtifactInfo:
        """Return it as an artifact of the store. A file outside the store is only referenced."""
        current = self[artifact_id]
        if not current.stored:
            if artifact_id not in self._imports:
                is_outside = not (current.path or Path()).is_relative_to(self._store.directory)
                storing = self.store_copy(current, owner, by_reference=is_outside)
                self._imports[artifact_id] = asyncio.create_task(storing)
            current.stored = await asyncio.shield(self._imports[artifact_id])
        return current.stored

    async def store_copy(
        self, current: CurrentArtifact, owner: Node, *, by_reference: bool = False
    ) -> ArtifactInfo:
        assert current.path
        metadata = replace(_build_metadata(current.record), by_reference=by_reference)
        artifact = await self._service.store_path(owner, metadata, FileSource(current.path))
        self._by_store_id[artifact.id] = current
        return artifact

    def adopt_artifact(
        self, session: SessionRecord, artifact: ArtifactInfo, recorded_id: str | None = None
    ) -> ArtifactRecord:
        """Make a replay's `artifact` the content of `recorded_id`, or else of its filename."""
        if not recorded_id:
            if artifact.id in self._by_store_id:
                return self._by_store_id[artifact.id].record
            lost_ids = [
                output.id
                for output in self.list_outputs(session)
                if output.filename == artifact.filename and self[output.id].lost
            ]
            recorded_id = min(lost_ids, key=lambda key: key in session.artifact_ids, default=None)
        record = build_artifact_record(artifact, session.id)
        record.id, record.version = recorded_id or generate_id("a"), 1
        if old := self.recorded.get(record.id):
            record.version = old.version + (old.sha256 != record.sha256)
            record.withheld, record.holds_result = old.withheld, old.holds_result
            record.origin = "authored" if old.origin == "authored" else record.origin
        if session.agent:  # Its steps retain the entry numbers of its conversation.
            record.cell = old.cell if old else None
        current = CurrentArtifact(record, get_path(artifact), artifact)
        self[record.id] = self._by_store_id[artifact.id] = current
        return record

    async def adopt_outputs(self, session: SessionRecord, node: Node) -> list[str]:
        """Adopt what `node` produced by replaying `session`, and return its new `artifact_ids`."""
        recorded_ids = {self.recorded[key].filename: key for key in session.artifact_ids}
        outcome = self._store.sessions.get_outcome(node.id)
        artifact_ids = [
            self.adopt_artifact(session, artifact, recorded_ids.get(artifact.filename)).id
            for artifact in self._store.artifacts.get_many(outcome.artifact_ids)
        ]
        for recorded in self.list_outputs(session):
            if recorded.holds_result and not node.failure:
                content = encode_json(outcome.structured_output).encode()
                value = await self._service.store_bytes(node, _build_metadata(recorded), content)
                self.adopt_artifact(session, value, recorded.id)
            elif self[recorded.id].lost and recorded.id not in session.artifact_ids:
                for added in self._store.artifacts.list_for_session(node.id):
                    if added.filename == recorded.filename:
                        self.adopt_artifact(session, added)
        return artifact_ids


def _build_metadata(record: ArtifactRecord) -> ArtifactMetadata:
    # Only the filename was validated to stay inside a workspace, so the name must agree with it.
    name = record.name if record.filename.startswith(record.name) else record.filename
    return ArtifactMetadata(name, record.origin, record.format, record.description, untrusted=True)
