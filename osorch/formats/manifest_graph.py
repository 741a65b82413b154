"""Queries over the sessions of a manifest: their tree, parameters and dependencies."""

from typing import Any

from osorch.contracts.manifest import Manifest, SessionRecord, ValueSource


def get_parameters(manifest: Manifest) -> dict[str, Any]:
    """Return each parameter's value, or `...` if the children that have it differ in it."""
    values: dict[str, Any] = {}
    for child in (child for child in manifest.children if not child.not_replayed):
        parameters = dict.fromkeys(child.declared_parameters, ...) | child.parameters
        for name, value in parameters.items():
            values[name] = value if repr(values.get(name, value)) == repr(value) else ...
    return values


def list_value_sources(manifest: Manifest) -> list[ValueSource]:
    """Return the possible sources of every value and parameter that the root computed."""
    return [
        *(*sources for child in manifest.children for sources in child.frozen_parameters.values()),
        *(*artifact.sources for artifact in manifest.artifacts),
    ]


def group_by_parent(manifest: Manifest) -> dict[str | None, list[SessionRecord]]:
    children: dict[str | None, list[SessionRecord]] = {}
    for child in manifest.children:
        children.setdefault(child.parent_id, []).append(child)
    return children


def find_dependencies(manifest: Manifest) -> dict[str | int, set[str | int]]:
    """Return, for each of the root's children, those whose results it or a descendant requires.

    An integer stands for the root's children up to and including that index. So a sweep that
    follows another adds as many edges as it has children, and not their square.
    """
    top_ids: dict[str, str] = {}
    for child in manifest.children:
        top_ids[child.id] = top_ids.get(child.parent_id or "", child.id)
    order = list(dict.fromkeys(top_ids.values()))
    indexes = {top_id: index for index, top_id in enumerate(order)}
    artifacts = {artifact.id: artifact for artifact in manifest.artifacts}
    dependencies: dict[str | int, set[str | int]] = {top_id: set() for top_id in order}
    max_index = -1
    for child in manifest.children:
        top_id = top_ids[child.id]
        inputs = [artifacts[artifact_id] for artifact_id in child.list_input_ids()]
        required_ids = {artifact.session_id for artifact in inputs}
        for sources in [*child.frozen_parameters.values(), *(item.sources for item in inputs)]:
            for source in sources:
                if source.kind == "artifact":
                    required_ids.add(artifacts[source.reference].session_id)
                elif source.kind == "session":
                    required_ids.add(source.reference)
                elif source.kind == "sessions":
                    last_index = indexes[top_ids[source.reference]]
                    if last_index < indexes[top_id]:
                        dependencies[top_id].add(last_index)
                        max_index = max(max_index, last_index)
                    else:
                        required_ids.update(order[: last_index + 1])
        dependencies[top_id] |= {top_ids[key] for key in required_ids if key in top_ids} - {top_id}
    for index in range(max_index + 1):
        dependencies[index] = {order[index], index - 1} if index else {order[0]}
    return dependencies
