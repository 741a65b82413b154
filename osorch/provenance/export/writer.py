"""Writes an export atomically. Only `write_export` does not block."""

import asyncio
import json
import os
import secrets
import unicodedata
import zipfile
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path, PurePosixPath
from typing import Any

from osorch.contracts import limits
from osorch.contracts.discovery import STORE_DIRECTORY
from osorch.contracts.errors import Conflict, InvalidRequest, OsorchError
from osorch.contracts.manifest import (
    MANIFEST_FILE,
    PLAN_NOTEBOOK_FILE,
    SCHEMA_FILE,
    ArtifactRecord,
    Manifest,
    Rerun,
)
from osorch.formats import exports, files
from osorch.provenance.export.bundle import ExportBundle
from osorch.provenance.export.child_notebook import build_child_notebook
from osorch.provenance.export.crate import write_crate
from osorch.provenance.export.environments import write_environments
from osorch.provenance.export.plan_notebook import build_plan_notebook
from osorch.provenance.offload import run_blocking
from osorch.provenance.report.renderer import write_report
from osorch.rules.naming import to_directory_name

_UNSUPPORTED_SUFFIXES = (".tar", ".gz", ".tgz", ".bz2", ".xz", ".7z", ".html", ".ipynb", ".pdf")
_CHUNK_LENGTH, _MAX_SECRET_LENGTH = limits.MIB // 4, 8192


@dataclass
class WrittenExport:
    """The parts of the scrubbed manifest that are reported to the user."""

    withheld: list[str]
    warnings: list[str]
    caveats: list[str]
    rerun: Rerun | None


def check_target(target: Path) -> None:
    """Raise if writing to `target` would overwrite anything except an earlier export."""
    if STORE_DIRECTORY in target.parts:
        raise InvalidRequest(
            f"Export path {target} is inside a {STORE_DIRECTORY} directory. Pass a path outside it."
        )
    if target.suffix.lower() in _UNSUPPORTED_SUFFIXES and not target.is_dir():
        raise InvalidRequest(
            f"An export is a directory or a .zip, not a {target.suffix}. Pass another path."
        )
    if not os.path.lexists(target) or (target.is_dir() and not any(target.iterdir())):
        return
    message = f"{target} exists and is no intact export, so it is left as it is. Pass another path."
    if target.is_dir() == _is_zip(target):
        raise Conflict(message)
    try:
        with exports.open_export_directory(target) as directory:
            exports.load_manifest(directory)
    except OsorchError:
        raise Conflict(message) from None


def _is_zip(target: Path) -> bool:
    return target.suffix.lower() == ".zip"


async def write_export(bundle: ExportBundle, target: Path) -> WrittenExport:
    """Scrub the manifest, assign its paths, and write it with all its files."""
    is_large = await asyncio.to_thread(bundle.is_large)
    return await run_blocking(_write_atomically, bundle, target, is_large=is_large)


def _write_atomically(bundle: ExportBundle, target: Path) -> WrittenExport:
    check_target(target)
    staging = target.with_name(f".osorch-export-{secrets.token_hex(4)}")
    directory = staging / "new"
    try:
        directory.mkdir(parents=True)
        manifest = bundle.scrubber.scrub_manifest(bundle.manifest)
        _ExportWriter(bundle, manifest, directory).write_files()
        check_target(target)
        if _is_zip(target):
            _write_zip(directory, staging / "new.zip").replace(target)
        elif target.exists():
            _replace_export(target, directory, staging / "old")
        else:
            directory.rename(target)
    except OSError as error:
        raise InvalidRequest(
            f"Cannot export to {target}: {error.strerror}. Check the free space and the "
            "permissions there, or pass another path."
        ) from None
    finally:
        if os.path.lexists(staging):
            files.remove_path(staging)
    return WrittenExport(
        [artifact.name for artifact in manifest.artifacts if artifact.withheld],
        manifest.warnings,
        [f"{child.name}: {caveat}" for child in manifest.children for caveat in child.caveats],
        manifest.rerun,
    )


def _replace_export(target: Path, new: Path, backup: Path) -> None:
    """Replace the export at `target`, and preserve the files that the user has added to it."""
    if any(target.iterdir()):
        earlier = exports.load_manifest(target)
        listed = {MANIFEST_FILE, *earlier.files, *(artifact.path for artifact in earlier.artifacts)}
        for parent, directories, names in target.walk():  # It lists links among the files.
            base = parent.relative_to(target)
            directories[:] = [name for name in directories if str(base / name) not in listed]
            for relative in (base / name for name in names if str(base / name) not in listed):
                if os.path.lexists(new / relative):
                    raise Conflict(f"{target / relative} would be overwritten. Move it away.")
                (new / relative).parent.mkdir(parents=True, exist_ok=True)
                os.link(target / relative, new / relative, follow_symlinks=False)
    target.rename(backup)
    try:
        new.rename(target)
    except OSError:
        backup.rename(target)
        raise


def _write_zip(directory: Path, path: Path) -> Path:
    options: dict[str, Any] = {"compresslevel": 1, "strict_timestamps": False}
    with zipfile.ZipFile(path, "x", zipfile.ZIP_DEFLATED, **options) as archive:
        for member in sorted(directory.rglob("*")):
            archive.write(member, member.relative_to(directory))
    return path


def _read_chunks(source: Path) -> Iterator[str]:
    """Yield a file's or directory's text in chunks that overlap, so each secret is whole in one."""
    for member in filter(Path.is_file, source.rglob("*") if source.is_dir() else [source]):
        with member.open(encoding="utf-8", errors="surrogateescape", newline="") as file:
            text = ""
            while chunk := file.read(_CHUNK_LENGTH):
                yield (text := text[-_MAX_SECRET_LENGTH:] + chunk)


@dataclass
class _PathAllocator:
    """Allocates paths that differ also on file systems that ignore case and normalization."""

    _files: set[str] = field(default_factory=set)
    _directories: set[str] = field(default_factory=set)
    _attempts: Counter[tuple[str, str]] = field(default_factory=Counter)

    def allocate_path(self, stem: str, tail: str = "") -> str:
        while True:
            self._attempts[stem, tail] += 1
            count = self._attempts[stem, tail]
            path = f"{stem}-{count}{tail}" if count > 1 else stem + tail
            key = unicodedata.normalize("NFC", path).casefold()
            parents = {str(parent) for parent in PurePosixPath(key).parents}
            if not (key in self._files or key in self._directories or parents & self._files):
                self._files.add(key)
                self._directories |= parents
                return path


class _ExportWriter:
    def __init__(self, bundle: ExportBundle, manifest: Manifest, directory: Path) -> None:
        self._bundle, self._manifest, self._directory = bundle, manifest, directory
        stems = _PathAllocator()
        stems.allocate_path("stale")
        self._stems = {manifest.root.id: stems.allocate_path("inputs")}
        # Of several children with one name, a replayed one gets the stem without a number.
        for child in sorted(manifest.children, key=lambda child: bool(child.not_replayed)):
            stem = to_directory_name(child.name).replace("\\", "_")
            self._stems[child.id] = stems.allocate_path(stem)

    def write_files(self) -> None:
        manifest, directory = self._manifest, self._directory
        self._write_artifacts()
        self._write_notebooks()
        self._write_json(PLAN_NOTEBOOK_FILE, build_plan_notebook(manifest))
        self._write_json(SCHEMA_FILE, build_manifest_schema())
        write_environments(directory, manifest.environments)
        write_report(directory, manifest)
        write_crate(directory, manifest)
        entries = (path for path in directory.iterdir() if path.name != "artifacts")
        paths = sorted(filter(Path.is_file, (*(entry, *entry.rglob("*")) for entry in entries)))
        manifest.files = {
            str(path.relative_to(directory)): files.hash_untrusted_path(path) for path in paths
        }
        content = manifest.model_dump_json(indent=1).encode() + b"\n"
        (directory / MANIFEST_FILE).write_bytes(exports.seal_manifest(content))

    def _write_json(self, relative: str, data: Any) -> None:
        text = json.dumps(data, indent=1, ensure_ascii=False)
        (self._directory / relative).write_text(text + "\n", "utf-8")

    def _write_artifacts(self) -> None:
        manifest, paths = self._manifest, _PathAllocator()
        (self._directory / "artifacts").mkdir()
        final_ids = {*child.artifact_ids for child in manifest.children}
        newest_first = sorted(manifest.artifacts, key=lambda artifact: -artifact.created)
        for artifact in sorted(newest_first, key=lambda artifact: artifact.id not in final_ids):
            source = self._bundle.artifact_paths.get(artifact.id)
            if source and not (artifact.withheld or artifact.id in self._bundle.inspected_ids):
                self._inspect_content(artifact, source)
            artifact.path = None
            if source and not artifact.withheld:
                stem = "artifacts/" + "stale/" * artifact.stale + self._stems[artifact.session_id]
                artifact.path = paths.allocate_path(stem, f"/{artifact.filename}")
                _copy_artifact(artifact, source, self._directory / artifact.path)
            else:
                artifact.withheld = artifact.withheld or "Its content was not available."

    def _inspect_content(self, artifact: ArtifactRecord, source: Path) -> None:
        """Withhold an artifact that has a secret, because scrubbing would change its hash."""
        scrubber, warnings, has_path = self._bundle.scrubber, self._manifest.warnings, False
        for text in _read_chunks(source):
            if scrubber.redact(text) != text:
                artifact.withheld = "It contains a possible secret."
                warnings.append(f"{artifact.name!r} contains a possible secret, so it is withheld.")
                return
            has_path = has_path or (artifact.origin != "added" and scrubber.has_local_path(text))
        if has_path:
            warnings.append(f"{artifact.name!r} contains a path of this machine.")

    def _write_notebooks(self) -> None:
        manifest, bundle = self._manifest, self._bundle
        (self._directory / "notebooks" / "records").mkdir(parents=True)
        artifacts = {artifact.id: artifact for artifact in manifest.artifacts}
        for child in manifest.children:
            stem = self._stems[child.id]
            child.record = self._write_record(bundle.record_paths.get(child.id), f"records/{stem}")
            replay_path = bundle.replay_record_paths.get(child.id)
            child.replay_record = self._write_record(replay_path, f"replays/{stem}")
            child.notebook = child.notebook_code = None
            if not child.not_replayed:
                notebook = build_child_notebook(manifest, child, artifacts)
                child.notebook = f"notebooks/{stem}.ipynb"
                child.notebook_code = exports.hash_notebook_code(notebook)
                self._write_json(child.notebook, notebook)

    def _write_record(self, source: Path | None, stem: str) -> str | None:
        if not source:
            return None
        target = self._directory / f"notebooks/{stem}.ipynb"
        target.parent.mkdir(exist_ok=True)
        try:
            content = self._bundle.scrubber.scrub_notebook(source.read_text("utf-8")).encode()
        except ValueError, LookupError, TypeError, AttributeError, RecursionError:
            self._manifest.warnings.append(f"{stem}.ipynb is not a notebook, so it is omitted.")
            return None
        target.write_bytes(content)
        return str(target.relative_to(self._directory))


def _copy_artifact(artifact: ArtifactRecord, source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        sha256 = files.hash_content(files.FileSource(source), target).sha256
    except FileNotFoundError:
        sha256 = None
    if sha256 != artifact.sha256:
        raise Conflict(
            f"{artifact.name!r} has changed or was deleted since it was used ({source}). "
            "Restore it, or withhold it from the export."
        )


@cache
def build_manifest_schema() -> dict[str, Any]:
    dialect = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    return dialect | Manifest.model_json_schema()
