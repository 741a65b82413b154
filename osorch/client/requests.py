"""Encodes delegation requests as the JSON data that the host's preflight validates."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from osorch.client import wire
from osorch.client.artifacts import add_artifact
from osorch.client.channel import SessionChannel
from osorch.contracts.errors import InvalidRequest, PreflightError, RequestViolation
from osorch.contracts.results import ArtifactInfo
from osorch.guest import values

_NESTED_KEYS = {"phases", "delegations", "review"}
_NESTED_KEYS |= {"worker_plan", "workers", "team", "merge", "final_review"}


def encode_requests(channel: SessionChannel, requests: Iterable[Any]) -> list[dict[str, Any]]:
    """Return each request as JSON data. PreflightError lists every field that has no JSON form."""
    requests = list(requests)  # Keeps every value alive, so that no two share an `id`.
    encoder = _BatchEncoder(channel)
    encoded = [encoder.encode_request(request, index) for index, request in enumerate(requests)]
    encoder.finish_batch()
    return encoded


def encode_plan(channel: SessionChannel, plan: Mapping[str, Any]) -> Any:
    """Encode a plan or a team as one batch of requests, so that a shared frame is stored once."""
    encoder = _BatchEncoder(channel)
    encoded = encoder.encode_plan_node(plan, "")
    encoder.finish_batch()
    return encoded


@dataclass
class _BatchEncoder:
    channel: SessionChannel
    violations: list[RequestViolation] = field(default_factory=list)
    artifact_ids: dict[object, str] = field(default_factory=dict)
    has_parameters: bool = False

    def finish_batch(self) -> None:
        if self.violations:
            raise PreflightError(self.violations)
        # A parameter may derive from a file that the root has read.
        if self.channel.trace and self.has_parameters:
            self.channel.trace.send_changes(self.channel)

    def encode_plan_node(self, node: Any, prefix: str) -> Any:
        """Each mapping down to the tracks is a request. `prefix` is its field path, for errors."""
        if isinstance(node, list | tuple):
            path = prefix.removesuffix(".")
            return [self.encode_plan_node(item, f"{path}[{i}].") for i, item in enumerate(node)]
        if not isinstance(node, Mapping):
            return wire.encode_value(node)
        request = {key: node[key] for key in node if key not in _NESTED_KEYS}
        encoded = dict.fromkeys(map(str, node))  # Preserves the order of the keys.
        encoded |= self.encode_request(request, None, prefix)
        for key in filter(_NESTED_KEYS.__contains__, node):
            encoded[key] = self.encode_plan_node(node[key], f"{prefix}{key}.")
        return encoded

    def encode_request(self, request: Any, index: int | None, prefix: str = "") -> dict[str, Any]:
        if hasattr(request, "model_dump"):
            request = request.model_dump(exclude_unset=True)
        if not isinstance(request, Mapping):
            message = f'Expected a dict such as {{"code": ...}}, not a {type(request).__name__}.'
            self.violations.append(RequestViolation(index, "request", message))
            return {}
        encoded: dict[str, Any] = {}
        # Parameters come last, because frames among them are added to the inputs.
        for key in sorted(request, key=lambda key: key == "parameters"):
            try:
                value = self._encode_field(key, request[key], encoded)
                encoded[str(key)] = values.check_unicode(value)
            except InvalidRequest as error:
                self.violations.append(RequestViolation(index, f"{prefix}{key}", str(error)))
        return encoded

    def _encode_field(self, key: object, value: Any, encoded: dict[str, Any]) -> Any:
        if key == "parameters" and isinstance(value, Mapping):
            return self._encode_parameters(value, encoded)
        if key == "artifact_ids" and isinstance(value, ArtifactInfo | os.PathLike):
            value = [value]
        if key == "inputs" and isinstance(value, Mapping):
            value = {name: self._add_if_path(source) for name, source in value.items()}
        elif key == "artifact_ids" and isinstance(value, Iterable) and not isinstance(value, str):
            sources = value.values() if isinstance(value, Mapping) else value
            value = [self._add_if_path(source) for source in sources]
        elif key == "notebook" and self.channel.in_child and isinstance(value, str | os.PathLike):
            value = self._add_once(value) if os.path.isfile(value) else value
        return wire.encode_value(value)

    def _encode_parameters(self, parameters: Mapping[Any, Any], encoded: dict[str, Any]) -> Any:
        json_parameters = {}
        for name, value in parameters.items():
            if not (
                values.detect_format(value) or (isinstance(value, ArtifactInfo) and value.format)
            ):
                json_parameters[name] = value
                continue
            inputs = encoded.setdefault("inputs", {})
            if not (isinstance(name, str) and name.isidentifier()):
                raise InvalidRequest(f"{name!r} cannot name a variable. Rename the parameter.")
            if not isinstance(inputs, dict) or name in inputs:
                raise InvalidRequest(f"{name!r} clashes with `inputs`. Rename one of them.")
            inputs[name] = (
                value.id if isinstance(value, ArtifactInfo) else self._add_once(value, name)
            )
        self.has_parameters |= bool(json_parameters)
        return values.to_exact_json(json_parameters)

    def _add_if_path(self, value: Any) -> Any:
        return self._add_once(value) if isinstance(value, os.PathLike) else value

    def _add_once(self, source: Any, name: str | None = None) -> str:
        """Return the artifact id of a file or value, which is added once per batch."""
        key = source if name is None else (id(source), name)
        if key not in self.artifact_ids:
            self.artifact_ids[key] = add_artifact(self.channel, source, name, copy=True).id
        return self.artifact_ids[key]
