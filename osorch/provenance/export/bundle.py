"""An export before it is written: its manifest, and the current paths of its files."""

import os
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path

from osorch.contracts import limits
from osorch.contracts.errors import InvalidRequest
from osorch.contracts.manifest import MANIFEST_FILE, ArtifactRecord, Manifest
from osorch.contracts.results import ArtifactInfo
from osorch.provenance.export.scrubber import Scrubber
lazy from osorch.service import extracted_inputs

WITHHELD_BY_USER = "It was withheld when the run was exported."
_MAX_IN_THREAD_JSON_BYTES = 2 * limits.MIB
"""Parsing a manifest, or scrubbing a notebook, holds the interpreter lock until it finishes."""
_MAX_IN_THREAD_RECORDS, _MAX_IN_THREAD_BYTES = 600, 256 * limits.MIB
"""Up to these limits, starting a process takes longer than writing the export."""


@dataclass
class ExportBundle:
    manifest: Manifest
    scrubber: Scrubber
    artifact_paths: dict[str, Path]
    record_paths: dict[str, Path] = field(default_factory=dict)
    """The executed notebooks, by session id."""
    replay_record_paths: dict[str, Path] = field(default_factory=dict)
    inspected_ids: set[str] = field(default_factory=set)
    """The artifacts that come unchanged from an export, and need no search for secrets."""

    def is_large(self) -> bool:
        artifacts = self.manifest.artifacts
        notebooks = [*self.record_paths.values(), *self.replay_record_paths.values()]
        sizes = (path.stat().st_size for path in notebooks if path.is_file())
        return (
            len(self.manifest.sessions) + len(artifacts) > _MAX_IN_THREAD_RECORDS
            or sum(artifact.size for artifact in artifacts) > _MAX_IN_THREAD_BYTES
            or max(sizes, default=0) > _MAX_IN_THREAD_JSON_BYTES
        )

    def withhold_artifacts(self, patterns: Sequence[str], *, all_inputs: bool) -> None:
        """Withhold the matching artifacts, their copies, and the values that may derive from them.

        A directory has one hash, so all of it is withheld if one member matches.
        """
        artifacts, root_id = self.manifest.artifacts, self.manifest.root.id
        selected = [item for item in artifacts if all_inputs and item.origin in ("added", "frozen")]
        names = self._list_names() if patterns else {}
        for pattern in patterns:
            if not (matches := [item for item in artifacts if _match_any(names[item.id], pattern)]):
                inputs = sorted({item.name for item in artifacts if item.session_id == root_id})
                raise InvalidRequest(
                    f"Nothing to withhold is named {pattern!r}. Inputs: {', '.join(inputs)}."
                )
            selected += matches
        ids, hashes = {item.id for item in selected}, {item.sha256 for item in selected}
        for artifact in artifacts:
            is_derived = any(source.reference in ids for source in artifact.sources)
            if is_derived or artifact.sha256 in hashes:
                artifact.withheld = WITHHELD_BY_USER
                ids.add(artifact.id)

    def _list_names(self) -> dict[str, list[str]]:
        """Return, by artifact id, its own names and those of its source files and members."""
        bindings = (*child.inputs for child in self.manifest.children)
        archive_ids = {binding.artifact_id for binding in bindings if binding.extracted}
        names = {}
        for artifact in self.manifest.artifacts:
            path = self.artifact_paths[artifact.id]
            files = [source.reference for source in artifact.sources if source.kind == "file"]
            if artifact.id in archive_ids:
                entries = (entry for _, entry in extracted_inputs.iterate_members([path]))
                files += [entry.filename for entry in entries if not entry.is_dir()]
            if artifact.kind == "folder":
                members = [str(member.relative_to(path)) for member in path.rglob("*")]
                files += members + [f"{artifact.filename}/{member}" for member in members]
            files += [os.path.basename(name) for name in files]
            names[artifact.id] = [artifact.id, artifact.name, artifact.filename, *files]
        return names


def has_large_manifest(export: Path) -> bool:
    """A .zip is judged by its own size."""
    path = export / MANIFEST_FILE if os.path.isdir(export) else export
    return os.path.exists(path) and path.stat().st_size > _MAX_IN_THREAD_JSON_BYTES


def _match_any(names: Sequence[str], pattern: str) -> bool:
    pattern = unicodedata.normalize("NFC", pattern)
    normalized = (unicodedata.normalize("NFC", name) for name in names)
    return any(name == pattern or fnmatchcase(name, pattern) for name in normalized)


def build_artifact_record(artifact: ArtifactInfo, session_id: str) -> ArtifactRecord:
    """Return the store's record, without the fields that describe where the store has it."""
    record = ArtifactRecord(**vars(artifact))
    record.session_id, record.path, record.by_reference = session_id, None, False
    return record


def link_artifacts(manifest: Manifest) -> None:
    """Set the kernel, seed and inputs of each child's artifacts."""
    sessions = {session.id: session for session in manifest.sessions}
    for artifact in manifest.artifacts:
        session = sessions[artifact.session_id]
        has_step = any(step.number == artifact.cell for step in session.steps)
        if artifact.origin == "record" or not has_step:
            artifact.cell = None
        if session.parent_id:
            artifact.kernel = session.kernel.id if session.kernel else None
            artifact.seed = session.seed
            artifact.inputs = [binding.artifact_id for binding in session.inputs] + [
                step.artifact_id
                for step in session.steps
                if step.kind == "input"
                if artifact.cell is None or (step.number or 0) < artifact.cell
            ]
