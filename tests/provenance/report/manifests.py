"""Builds a manifest and its files without executing anything."""

import hashlib

from osorch.contracts.manifest import ArtifactRecord, Manifest, SessionRecord
from osorch.contracts.records import Binding
from osorch.contracts.results import State

TIME = 1.7e9
_SESSION_FIELDS = {"root_id": "root", "permission_profile": "workspace", "created": TIME}


class ExportBuilder:
    def __init__(self, directory):
        directory.mkdir()
        root = SessionRecord(
            id="root", kind="script", name="study", state=State.RUNNING, **_SESSION_FIELDS
        )
        self.directory = directory
        self.manifest = Manifest(
            id="e_1", name="study", osorch_version="0.1", created=TIME, sessions=[root]
        )

    def add_child(self, name, inputs=(), **fields):
        defaults = {"parent_id": "root", "state": State.COMPLETED, "backend": "code", "seed": 7}
        defaults |= _SESSION_FIELDS | {"started": TIME, "ended": TIME + 5}
        child = SessionRecord(
            id=f"s{len(self.manifest.sessions)}",
            name=name,
            inputs=[Binding(artifact_id=item.id, filename=item.filename) for item in inputs],
            **defaults | fields,
        )
        self.manifest.sessions.append(child)
        return child

    def add_artifact(self, name, content=b"", producer=None, **fields):
        index = len(self.manifest.artifacts)
        path = None if "withheld" in fields else f"artifacts/{index}/{name}"
        artifact = ArtifactRecord(
            id=f"a{index}",
            name=name,
            filename=name,
            version=1,
            sha256=hashlib.sha256(content).hexdigest(),
            size=len(content),
            origin="computed" if producer else "added",
            session_id=producer.id if producer else "root",
            created=TIME,
            path=path,
            **{"kind": "file"} | fields,
        )
        if path:
            (self.directory / path).parent.mkdir(parents=True)
            (self.directory / path).write_bytes(content)
        self.manifest.artifacts.append(artifact)
        if producer:
            producer.artifact_ids.append(artifact.id)
        return artifact
