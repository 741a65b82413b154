"""Reads and verifies the export of a rerun, and resolves the user's changes against it."""

import difflib
import os
import shlex
import unicodedata
from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from osorch.contracts.errors import InvalidRequest
from osorch.contracts.manifest import ArtifactRecord, Manifest, ValueSource
from osorch.contracts.operations.provenance import RerunExport
from osorch.formats.exports import check_artifact, check_file, is_notebook_edited, load_manifest
from osorch.formats.files import Content, convert_os_error
from osorch.formats.manifest_graph import list_value_sources
from osorch.guest.values import SUFFIXES
from osorch.provenance.export.bundle import ExportBundle
from osorch.provenance.export.scrubber import Scrubber
from osorch.rules.nesting import exceeds_json_depth
from osorch.store import sqlite_inputs


@dataclass
class RerunChanges:
    is_incremental: bool = False
    """Something is changed, so only its dependants are executed. Otherwise everything is."""
    parameters: dict[str, dict[str, Any]] = field(default_factory=dict)
    """By session id."""
    contents: dict[str, tuple[Path, Content]] = field(default_factory=dict)
    """By artifact id."""
    overridden_ids: set[str] = field(default_factory=set)
    """The artifacts that the user supplies as current, whatever their sources now are."""
    files: set[str] = field(default_factory=set)
    """The files that the root read and that now differ."""
    hashes: dict[str, str] = field(default_factory=dict)
    """By the name that the user gave. A withheld input with its recorded content is not listed."""


def reset_sources(sources: Iterable[ValueSource]) -> list[ValueSource]:
    """Return the sources of a supplied value, which is current until they change again."""
    return [source.model_copy(update={"changed": False, "sha256": None}) for source in sources]


def format_input_option(name: str) -> str:
    return f"--input {shlex.quote(f'{name}=FILE')}"


def read_source_export(
    directory: Path, request: RerunExport, scrubber: Scrubber
) -> tuple[ExportBundle, RerunChanges]:
    """The bundle has only the intact files, and its manifest's `warnings` name the others."""
    manifest = load_manifest(directory)
    changes = _resolve_changes(manifest, request.parameters, request.inputs)
    source, manifest.warnings = ExportBundle(manifest, scrubber, {}), []
    for artifact in manifest.artifacts:
        violation = check_artifact(directory, artifact)
        if artifact.path and not violation:
            source.artifact_paths[artifact.id] = directory / artifact.path
        elif artifact.session_id != manifest.root.id or artifact.id in changes.contents:
            if violation and violation.kind != "missing":
                manifest.warnings.append(f"{violation}. Only its recorded hash is compared.")
        elif violation or not changes.is_incremental:
            raise InvalidRequest(
                f"{violation or f'The input {artifact.name!r} is withheld'}. "
                f"Give its content with {format_input_option(artifact.name)}."
            )
    for child in manifest.children:
        if child.notebook and is_notebook_edited(directory, child.notebook, child.notebook_code):
            raise InvalidRequest(
                f"The code of {child.notebook} was edited, and a rerun executes only what was "
                "recorded. Restore it, and run your edited copy by itself."
            )
        records = (
            (child.record, source.record_paths),
            (child.replay_record, source.replay_record_paths),
        )
        for path, intact_paths in records:
            if path and not check_file(directory, path, manifest.files[path]):
                intact_paths[child.id] = directory / path
    kernels = {environment.kernel for environment in manifest.environments.values()}
    if unknown := sorted(request.kernels.keys() - kernels):
        raise InvalidRequest(f"No child of the export ran in the kernel {unknown[0]!r}.")
    return source, changes


def _resolve_changes(
    manifest: Manifest, parameters: Mapping[str, Any], inputs: Mapping[str, str]
) -> RerunChanges:
    """This hashes the new inputs, so it blocks."""
    changes = RerunChanges(bool(parameters), _resolve_parameters(manifest, parameters))
    reads = [source for source in list_value_sources(manifest) if source.kind == "file"]
    read_hashes = {source.reference: source.sha256 for source in reads}
    names = {*read_hashes, *(*(item.name, item.filename) for item in manifest.artifacts)}
    for name, path in inputs.items():
        _replace_input(manifest, reads, changes, _match_normalization(names, name), Path(path))
    # A file that the root read may also be an input, under another name or in its directory.
    for artifact in manifest.artifacts:
        if artifact.origin != "added" or artifact.id in changes.contents:
            continue
        for name in sorted(changes.files):
            is_member = artifact.kind == "folder" and f"/{artifact.name}/" in f"/{name}"
            if is_member or artifact.sha256 == read_hashes[name]:
                raise InvalidRequest(
                    f"The input {artifact.name!r} contains the old {name!r}. "
                    f"Give it too, with {format_input_option(artifact.name)}."
                )
    return changes


def _match_normalization(names: Container[str], name: str) -> str:
    """Keyboards and file systems differ in whether an accent is a separate character."""
    variants = (name, unicodedata.normalize("NFC", name), unicodedata.normalize("NFD", name))
    return next((variant for variant in variants if variant in names), name)


def _build_unknown_error(kind: str, name: str, available: Iterable[str]) -> InvalidRequest:
    names = sorted(set(available))
    similar = difflib.get_close_matches(name, names, 1)
    hint = f" Did you mean {similar[0]!r}?" if similar else ""
    listed = ", ".join(names[:30]) or "none"
    return InvalidRequest(f"The export has no {kind} {name!r}.{hint} It has: {listed}.")


def _resolve_parameters(
    manifest: Manifest, parameters: Mapping[str, Any]
) -> dict[str, dict[str, Any]]:
    targets: dict[str, list[tuple[str, str]]] = {}
    unqualified = set()
    for child in (child for child in manifest.children if not child.not_replayed):
        for name in {*child.parameters, *child.declared_parameters}:
            unqualified.add(name)
            for key in (name, f"{child.name}.{name}"):
                targets.setdefault(key, []).append((child.id, name))
    by_child: dict[str, dict[str, Any]] = {}
    parameters = {_match_normalization(targets, key): value for key, value in parameters.items()}
    # A value for one child overrides a value for all.
    for key in sorted(parameters, key=lambda key: key not in unqualified):
        if key not in targets:
            raise _build_unknown_error("parameter", key, targets if "." in key else unqualified)
        if exceeds_json_depth(parameters[key]):
            raise InvalidRequest(f"The parameter {key!r} nests too deep. Flatten it.")
        for child_id, name in targets[key]:
            by_child.setdefault(child_id, {})[name] = parameters[key]
    return by_child


def _find_inputs(manifest: Manifest, name: str) -> list[ArtifactRecord]:
    inputs = [item for item in manifest.artifacts if item.session_id == manifest.root.id]
    bindings = (*child.inputs for child in manifest.children)
    bound_ids = {item.artifact_id for item in bindings if name in (item.filename, item.variable)}
    matches = [item for item in inputs if name in (item.id, item.name, item.filename, item.path)]
    matches = matches or [artifact for artifact in inputs if artifact.id in bound_ids]
    if len({artifact.sha256 for artifact in matches}) > 1:
        versions = ", ".join(f"{artifact.id} (version {artifact.version})" for artifact in matches)
        raise InvalidRequest(f"Several inputs are named {name!r}. Name one by its id: {versions}.")
    return matches


def _replace_input(
    manifest: Manifest, reads: list[ValueSource], changes: RerunChanges, name: str, path: Path
) -> None:
    artifacts = _find_inputs(manifest, name)
    names = {name, *(artifact.name for artifact in artifacts)}
    sources = [
        source
        for source in reads
        if names & {os.path.basename(source.reference), source.reference}
        or any(f"/{directory}/" in f"/{source.reference}" for directory in names)
    ]
    if not (artifacts or sources):
        inputs = [item.name for item in manifest.artifacts if item.session_id == manifest.root.id]
        raise _build_unknown_error("input", name, inputs + [source.reference for source in reads])
    try:
        content = sqlite_inputs.measure_as_stored(path)
    except OSError as error:
        raise convert_os_error(error, path) from None
    is_restored = bool(artifacts) and all(
        artifact.withheld and artifact.sha256 == content.sha256 for artifact in artifacts
    )
    if not is_restored:
        changes.is_incremental, changes.hashes[name] = True, content.sha256
        changes.overridden_ids |= {artifact.id for artifact in artifacts}
    if all(artifact.sha256 != content.sha256 for artifact in artifacts):
        changes.files |= {source.reference for source in sources if source.sha256 != content.sha256}
    for artifact in artifacts:
        if artifact.kind != content.kind:
            raise InvalidRequest(f"The input {name!r} is a {artifact.kind}, and {path} is not.")
        if artifact.format and path.suffix.lower() != SUFFIXES[artifact.format]:
            raise InvalidRequest(
                f"The input {name!r} is a {artifact.format}, which another file format would not "
                f"preserve. Save the new one as {SUFFIXES[artifact.format]}."
            )
        changes.contents[artifact.id] = path, content
