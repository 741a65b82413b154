"""The transport of `osorch.connect()` in an exported child notebook."""

from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import IO, Any

from osorch.contracts.errors import InvalidRequest
from osorch.contracts.manifest import ArtifactRecord, Manifest, SessionRecord
from osorch.contracts.records import build_child_result
from osorch.contracts.results import State
from osorch.formats.recorded_calls import RecordedCalls


class RecordedTransport:
    """Answers a child's calls from an export, so that no child starts and no model is called."""

    in_child = True

    def __init__(self, directory: Path, manifest: Manifest, session: SessionRecord) -> None:
        self.project, self._directory, self._session = Path.cwd(), directory, session
        self._artifacts = {artifact.id: artifact for artifact in manifest.artifacts}
        self._children = {child.id: child for child in manifest.children}
        self._calls = RecordedCalls(session, self._children)
        self._started: dict[str, SessionRecord] = {}

    def call(self, operation: str, fields: Mapping[str, Any], session: str | None = None) -> Any:
        match operation:
            case "open_session":
                inputs = [self._locate_artifact(item.artifact_id) for item in self._session.inputs]
                identity = {"id": self._session.id, "name": self._session.name}
                return {"session": identity, "inputs": [*map(asdict, inputs)]}
            case "get_artifact":
                return asdict(self._locate_artifact(fields["artifact_id"]))
            case "delegate":
                children = self._start_children(fields["requests"], is_retry=False)
            case "retry":
                children = [*map(self._retry_child, self._select_children(fields["children"]))]
            case "collect" | "children" | "stop_child":
                children = self._select_children(fields.get("children"))
            case _:
                raise _build_unrecorded_error(operation)
        return {"results": [*map(self._build_result, children)]}

    def upload(self, content: IO[bytes], meta: Mapping[str, Any], session: str) -> Any:
        for artifact in self._artifacts.values():
            if (artifact.session_id, artifact.name) == (self._session.id, meta["name"]):
                return asdict(self._locate_artifact(artifact.id))
        defaults = {"version": 1, "sha256": "", "size": 0, "origin": "computed", "created": 0}
        return {**meta, **defaults, "id": "", "filename": meta["name"], "session_id": session}

    def download(self, artifact_id: str, target: IO[bytes], session: str) -> None:
        raise _build_unrecorded_error("download")

    def close(self) -> None:
        pass

    def _start_children(self, requests: list[Any], *, is_retry: bool) -> list[SessionRecord]:
        children = [*filter(None, self._calls.match_requests(requests, is_retry=is_retry))]
        if len(children) < len(requests):
            raise _build_unrecorded_error("retry" if is_retry else "delegate")
        self._calls.consume_matches(children)
        self._started |= {child.id: child for child in children}
        return children

    def _retry_child(self, child: SessionRecord) -> SessionRecord:
        for attempt in self._started.values():
            if attempt.retry_of == child.id:
                child = attempt
        if child.state is not State.FAILED:
            return child
        return self._start_children([{"name": child.name}], is_retry=True)[0]

    def _select_children(self, references: list[str] | None) -> list[SessionRecord]:
        children = {child.name: child for child in self._started.values()} | self._children
        return [children[reference] for reference in references or self._started]

    def _locate_artifact(self, artifact_id: str) -> ArtifactRecord:
        artifact = self._artifacts[artifact_id]
        return replace(artifact, path=str(self._directory / (artifact.path or artifact.filename)))

    def _build_result(self, child: SessionRecord) -> dict[str, Any]:
        artifacts = map(self._locate_artifact, child.artifact_ids)
        return asdict(build_child_result(child, child, [*artifacts]))


def _build_unrecorded_error(operation: str) -> InvalidRequest:
    return InvalidRequest(f"The export has no record of this `{operation}`. Use `osorch rerun`.")
