"""The records of artifacts, which give stored content a name, a version and a producer."""

import time
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

from osorch.contracts.errors import DamagedStore
from osorch.contracts.results import ArtifactInfo, Node, Origin
from osorch.formats.filenames import is_safe_relative_path
from osorch.guest.values import SUFFIXES
from osorch.store.codec import decode_json, encode_json, generate_id, hash_json
from osorch.store.database import Database
from osorch.store.objects import ObjectStore, StoredObject
from osorch.store.sessions import Sessions

_get_identity = attrgetter("session_id", "sha256", "origin", "format", "path")


@dataclass(frozen=True)
class ArtifactMetadata:
    """The fields of an artifact that do not derive from its content or its owner."""

    name: str
    origin: Origin
    format: str | None = None
    description: str | None = None
    cell: int | None = None
    by_reference: bool = False
    untrusted: bool = False
    """Flags the artifact even though its owner is trusted."""

    @property
    def filename(self) -> str:
        suffix = SUFFIXES[self.format] if self.format else ""
        return self.name if self.name.endswith(suffix) else self.name + suffix


@dataclass
class Artifacts:
    database: Database
    objects: ObjectStore
    sessions: Sessions

    def register_version(
        self, owner: Node, stored: StoredObject, metadata: ArtifactMetadata
    ) -> ArtifactInfo:
        """Insert a new version, unless the owner's latest version is identical."""
        series = f"{metadata.filename}//{hash_json([owner.root_id, owner.name, owner.depth])[:32]}"
        latest = self._select_first("series = ? ORDER BY rowid DESC LIMIT 1", series)
        artifact = ArtifactInfo(
            id=generate_id("a"),
            name=metadata.name,
            filename=metadata.filename,
            version=latest.version + 1 if latest else 1,
            kind=stored.content.kind,
            format=metadata.format,
            sha256=stored.content.sha256,
            size=stored.content.size,
            origin=metadata.origin,
            session_id=owner.id,
            cell=metadata.cell,
            created=time.time(),
            by_reference=metadata.by_reference,
            untrusted=metadata.untrusted or self._is_untrusted(owner),
            description=metadata.description,
        )
        body = encode_json(artifact)  # Without `path`, so that a project can be moved.
        self._set_path(artifact, stored.location)
        if latest and _get_identity(latest) == _get_identity(artifact):
            self.set_stat_signature(latest.id, stored.stat_signature)
            return latest
        self.database.insert_row(
            "artifacts", artifact.id, owner.id, series, stored.location, stored.stat_signature, body
        )
        return artifact

    def find_by_id(self, artifact_id: str) -> ArtifactInfo | None:
        return self._select_first("id = ?", artifact_id)

    def get_many(self, artifact_ids: list[str]) -> list[ArtifactInfo]:
        if not artifact_ids:
            return []
        condition = "id IN (SELECT value FROM json_each(?))"
        artifacts = self._select_all(condition, encode_json(artifact_ids))
        by_id = {artifact.id: artifact for artifact in artifacts}
        return [by_id[artifact_id] for artifact_id in artifact_ids]

    def list_for_session(self, session_id: str) -> list[ArtifactInfo]:
        return self._select_all("session_id = ? ORDER BY rowid", session_id)

    def list_for_session_and_children(
        self, session_id: str, start: int, limit: int
    ) -> list[ArtifactInfo]:
        return self._select_all(
            "session_id IN (SELECT id FROM sessions WHERE parent_id = ?1 UNION SELECT ?1 "
            "UNION SELECT child_id FROM adoptions WHERE parent_id = ?1) "
            "ORDER BY rowid LIMIT ?3 OFFSET ?2",
            *(session_id, start, limit),
        )

    def list_by_hash(self, sha256: str) -> list[ArtifactInfo]:
        """Return the stored copies of that content, newest first. References are excluded."""
        prefix = f"objects/{sha256[:2]}/{sha256}"
        condition = "location BETWEEN ? AND ? ORDER BY rowid DESC"
        return self._select_all(condition, prefix, prefix + "~")

    def list_newest_by_name(self, name: str) -> list[ArtifactInfo]:
        """Return the newest artifact with that name or filename, or an empty list."""
        # Only a value's name omits the suffix of its filename.
        condition = (
            "rowid = (SELECT max(rowid) FROM artifacts WHERE series BETWEEN ?1 || '//' AND "
            "?1 || '//~' AND (?1 = ?2 OR json_extract(body, '$.name') = ?2))"
        )
        filenames = {name + suffix for suffix in ("", *SUFFIXES.values())}
        matches = [*self._select_all(condition, filename, name) for filename in filenames]
        return sorted(matches, key=attrgetter("created"))[-1:]

    def get_stat_signature(self, artifact_id: str) -> str | None:
        sql = "SELECT stat_signature FROM artifacts WHERE id = ?"
        signature: str | None = self.database.fetch_value(sql, artifact_id)
        return signature

    def set_stat_signature(self, artifact_id: str, signature: str | None) -> None:
        sql = "UPDATE artifacts SET stat_signature = ? WHERE id = ?"
        self.database.execute_write(sql, signature, artifact_id)

    def list_locations(self, root_id: str | None = None) -> set[str]:
        """Return the locations of one run's artifacts, or else of all."""
        sql = "SELECT location FROM artifacts"
        if not root_id:
            return set(self.database.fetch_column(sql))
        sql += " WHERE session_id IN (SELECT id FROM sessions WHERE root_id = ?)"
        return set(self.database.fetch_column(sql, root_id))

    def _is_untrusted(self, owner: Node) -> bool:
        if not owner.parent_id:
            return owner.kind == "coordinator"
        return self.sessions.get_spec(owner.id).assignment.untrusted

    def _set_path(self, artifact: ArtifactInfo, location: str) -> None:
        path = self.objects.resolve_location(location, by_reference=artifact.by_reference)
        artifact.path = str(path)

    def _select_first(self, condition: str, *arguments: Any) -> ArtifactInfo | None:
        return next(iter(self._select_all(condition, *arguments)), None)

    def _select_all(self, condition: str, *arguments: Any) -> list[ArtifactInfo]:
        artifacts = []
        sql = f"SELECT location, body FROM artifacts WHERE {condition}"
        for location, body in self.database.fetch_rows(sql, *arguments):
            artifact = decode_json(ArtifactInfo, body)
            if not is_safe_relative_path(artifact.filename):
                raise DamagedStore.from_cause(f"it has the unsafe filename {artifact.filename!r}")
            self._set_path(artifact, location)
            artifacts.append(artifact)
        return artifacts
