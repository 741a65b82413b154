"""The SDK's `ChildResult`, and lists of them."""

import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any, Self

from osorch.client import rendering, wire
from osorch.client.artifacts import Artifact
from osorch.client.channel import SessionChannel
from osorch.client.containers import ArtifactsByName, NamedList
from osorch.contracts import results
from osorch.contracts.errors import Conflict
from osorch.guest.values import ARTIFACT_MARKER

_MAX_DISPLAYED_NOTEBOOK_BYTES = 8 * 1024**2


class ChildResult(results.ResultInfo):
    """A child's outcome at the time of the call. A failure is a result, not an exception."""

    artifacts: ArtifactsByName[Artifact]  # type: ignore[assignment]
    notebook: Artifact | None

    @property
    def id(self) -> str:
        return self.child_session_id

    @property
    def value(self) -> Any:
        """The structured output, with frames and arrays loaded. It requires a completed child."""
        if self.status == "running":
            raise Conflict(f"{self.name!r} had not ended. Call session.collect(...) on it first.")
        if self.status != "completed":
            raise Conflict(
                f"{self.name!r} has no value: its state is {self.state}.\n{self.error or ''}"
            )
        files = {artifact.filename: artifact for artifact in self.artifacts.values()}
        return _load_markers(self.structured_output, files)

    def to_json(self) -> dict[str, Any]:
        """Return the result as JSON data, in the format of the REST API."""
        return vars(self) | {
            "usage": vars(self.usage),
            "artifacts": [artifact.to_json() for artifact in self.artifacts.values()],
            "notebook": self.notebook and self.notebook.to_json(),
        }

    def __repr__(self) -> str:
        return rendering.format_result(self, cells=self._read_cells())

    def _repr_html_(self) -> str:
        return rendering.render_result(self, self._read_cells())

    def _read_cells(self) -> list[Any]:
        """Return the executed cells, if the notebook is a local file within the size limit."""
        record = self.notebook.to_json() if self.notebook else {}
        if record.get("path") and record["size"] <= _MAX_DISPLAYED_NOTEBOOK_BYTES:
            # Not `load`: displaying a result must neither start a host nor count as a data read.
            with suppress(OSError), open(record["path"], "rb") as file:
                return list(json.load(file)["cells"])
        return []


class ResultList(NamedList[ChildResult]):
    """Results in the order requested. A child's name or id is a valid index too."""

    @classmethod
    def from_json(cls, channel: SessionChannel, records: Iterable[Mapping[str, Any]]) -> Self:
        return cls(wire.decode_value(list[ChildResult], records, channel))

    def __repr__(self) -> str:
        return rendering.format_results(self)

    def _repr_html_(self) -> str:
        return rendering.render_results(self)


def _load_markers(data: Any, files: Mapping[str, Artifact]) -> Any:
    """Replace each artifact marker in `data` by the value that it refers to."""
    if isinstance(data, list):
        return [_load_markers(item, files) for item in data]
    if not isinstance(data, dict):
        return data
    filename = data.get(ARTIFACT_MARKER)
    if len(data) == 1 and isinstance(filename, str) and filename in files:
        return files[filename].load()
    return {key: _load_markers(item, files) for key, item in data.items()}
