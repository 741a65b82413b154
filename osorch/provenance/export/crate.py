"""Describes an export as an RO-Crate, in the Process Run Crate profile."""

import json
import mimetypes
from collections.abc import Iterable
from datetime import UTC, datetime
from pathlib import Path
from typing import Any
from urllib.parse import quote

lazy from rocrate.model import ContextEntity
lazy from rocrate.rocrate import ROCrate

from osorch.contracts import manifest as manifests
from osorch.contracts.execution import Environment
from osorch.contracts.manifest import ArtifactRecord, Manifest, SessionRecord
from osorch.contracts.results import State
from osorch.provenance.export.environments import get_environment_directory

CRATE_FILE = "ro-crate-metadata.json"
_PROFILE_URL = "https://w3id.org/ro/wfrun/process/0.5"
_MEDIA_TYPES = {
    ".ipynb": "application/x-ipynb+json",
    ".parquet": "application/vnd.apache.parquet",
    ".yml": "application/yaml",
    ".lock": "application/json",
}
_ORIGIN_DESCRIPTIONS = {
    "added": "An input.",
    "frozen": "A value that the root computed, kept as an input.",
    "module": "The project's own code.",
    "computed": "Computed by a cell.",
    "authored": "Written directly by an agent, not computed.",
    "record": "Recorded by osorch.",
}
_FILE_DESCRIPTIONS = {
    manifests.MANIFEST_FILE: "The run's sessions, artifacts and hashes.",
    manifests.PLAN_NOTEBOOK_FILE: "The whole study as one notebook.",
    "report.html": "The question, results, figures and lineage.",
    manifests.SCHEMA_FILE: "The manifest's JSON Schema.",
}

_Reference = dict[str, str]


def write_crate(directory: Path, manifest: Manifest) -> None:
    metadata = _CrateBuilder(directory, manifest).build_metadata()
    text = json.dumps(metadata, indent=1, ensure_ascii=False)
    (directory / CRATE_FILE).write_text(text + "\n", encoding="utf-8", errors="replace")


def _format_time(seconds: float | None) -> str | None:
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="seconds") if seconds else None


def _build_local_id(*parts: str) -> str:
    return "#" + "/".join(quote(part, safe="", errors="replace") for part in parts)


def _drop_empty(properties: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in properties.items() if value not in (None, "", [])}


class _CrateBuilder:
    def __init__(self, directory: Path, manifest: Manifest) -> None:
        self._directory, self._manifest = directory, manifest
        self._crate = ROCrate(version="1.1")  # The version that the profile extends.
        self._crate.metadata.extra_terms["sha256"] = "http://schema.org/sha256"
        self._artifacts = {item.id: self._add_artifact(item) for item in manifest.artifacts}
        self._osorch = self._add_software("#osorch", "osorch", manifest.osorch_version)
        environments = manifest.environments.items()
        self._environments = {key: self._add_environment(key, item) for key, item in environments}

    def build_metadata(self) -> Any:
        manifest = self._manifest
        for name, description in _FILE_DESCRIPTIONS.items():
            if name == manifests.MANIFEST_FILE or (self._directory / name).is_file():
                self._add_file(name, description=description)
        actions = [self._add_action(child) for child in manifest.children]
        profile = self._add_entity(
            _PROFILE_URL, "CreativeWork", name="Process Run Crate", version="0.5"
        )
        properties = {
            "name": manifest.name,
            "description": manifest.question or f"The run {manifest.name}, exported by osorch.",
            "identifier": manifest.id,
            "datePublished": _format_time(manifest.created),
            "license": "No licence has been stated. Ask the run's author.",
            "conformsTo": profile,
            "mentions": actions,
        }
        self._crate.root_dataset.properties().update(_drop_empty(properties))
        return self._crate.metadata.generate()

    def _add_entity(self, key: str, kind: str, /, **properties: Any) -> _Reference:
        entity = ContextEntity(self._crate, key, _drop_empty({"@type": kind, **properties}))
        self._crate.add(entity)
        return {"@id": entity.id}

    def _add_software(self, key: str, name: str, version: str, **properties: Any) -> _Reference:
        properties = {"name": name, "softwareVersion": version} | properties
        return self._add_entity(key, "SoftwareApplication", **properties)

    def _add_file(self, path: str, kind: str | list[str] = "File", **properties: Any) -> _Reference:
        name = path.rpartition("/")[2]
        if kind == "Dataset":
            entity = self._crate.add_dataset(dest_path=path)
        else:
            entity = self._crate.add_file(dest_path=path)
            media_type = _MEDIA_TYPES.get(Path(name).suffix) or mimetypes.guess_file_type(name)[0]
            properties["encodingFormat"] = media_type or "application/octet-stream"
        entity.properties().update(_drop_empty({"@type": kind, "name": name} | properties))
        return {"@id": entity.id}

    def _add_artifact(self, artifact: ArtifactRecord) -> _Reference:
        stale = "It is stale: what it came from has changed." if artifact.stale else None
        notes = (
            _ORIGIN_DESCRIPTIONS[artifact.origin],
            artifact.description,
            stale,
            artifact.withheld,
        )
        properties = {
            "name": artifact.name,
            "alternateName": artifact.filename,
            "identifier": artifact.id,
            "version": str(artifact.version),
            "description": " ".join(filter(None, notes)),
            "contentSize": str(artifact.size),
            "sha256": artifact.sha256,
            "dateCreated": _format_time(artifact.created),
        }
        if artifact.path is None:
            key = _build_local_id("withheld", artifact.id)
            return self._add_entity(key, "CreativeWork", **properties)
        kind = "Dataset" if artifact.kind == "folder" else "File"
        return self._add_file(artifact.path, kind, **properties)

    def _add_environment(self, digest: str, environment: Environment) -> _Reference:
        paths = sorted((self._directory / get_environment_directory(environment)).glob("*"))
        return self._add_software(
            _build_local_id("environment", digest),
            environment.language,
            environment.language_version,
            operatingSystem=environment.platform,
            subjectOf=[self._add_file(str(path.relative_to(self._directory))) for path in paths],
        )

    def _add_values(self, child_id: str, role: str, values: dict[str, Any]) -> list[_Reference]:
        return [
            self._add_entity(
                _build_local_id(child_id, role, name),
                "PropertyValue",
                name=name,
                value=value if isinstance(value, str) else json.dumps(value, ensure_ascii=False),
            )
            for name, value in values.items()
            if value is not None or role == "parameter"
        ]

    def _get_references(self, artifact_ids: Iterable[str]) -> list[_Reference]:
        return [self._artifacts[artifact_id] for artifact_id in dict.fromkeys(artifact_ids)]

    def _add_action(self, child: SessionRecord) -> _Reference:
        instrument, agent = self._osorch, None
        if child.notebook:
            instrument = self._add_file(
                child.notebook,
                ["File", "SoftwareSourceCode"],
                description=f"The cells of {child.name}, which run without a model.",
                targetProduct=self._environments.get(child.environment or ""),
            )
        if child.agent:
            backend, model = child.backend or "", child.model or ""
            agent = self._add_software(_build_local_id("agent", backend, model), backend, model)
        records = [self._add_file(path) for path in (child.record, child.replay_record) if path]
        result = {f"structured output ({child.structured_output_origin})": child.structured_output}
        status = "Completed" if child.state is State.COMPLETED else "Failed"
        return self._add_entity(
            _build_local_id(child.id),
            "CreateAction",
            name=child.name,
            description=child.task,
            instrument=instrument,
            participant=agent,
            object=self._get_references(child.list_input_ids())
            + self._add_values(child.id, "parameter", child.parameters)
            + self._add_values(child.id, "setting", {"random seed": child.seed}),
            result=self._get_references(child.artifact_ids)
            + self._add_values(child.id, "result", result),
            subjectOf=records,
            startTime=_format_time(child.started),
            endTime=_format_time(child.ended),
            actionStatus=f"http://schema.org/{status}ActionStatus",
            error=child.error,
        )
