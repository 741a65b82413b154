"""Opens, loads and verifies an export, which is untrusted. Nothing here executes it."""

import codecs
import gc
import hashlib
import json
import os
import re
import shutil
import stat
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from typing import Any, Literal
lazy import zipfile

from pydantic import ValidationError
from pydantic_core import from_json

from osorch.contracts import limits
from osorch.contracts.errors import InvalidRequest, LimitExceeded
from osorch.contracts.manifest import FORMAT_VERSION, MANIFEST_FILE, ArtifactRecord, Manifest
from osorch.formats.manifest_graph import find_dependencies, list_value_sources
from osorch.formats.migration import migrate_manifest
from osorch.formats.programs import list_artifact_ids
from osorch.formats.validation import format_errors
lazy from osorch.formats.files import hash_untrusted_path, open_regular_file  # POSIX only.

MAX_MANIFEST_BYTES = 512 * limits.MIB
_ALWAYS_ALLOWED_BYTES = 1024 * limits.MIB
_MAX_COMPRESSION_RATIO = 200
"""It applies only to a .zip that unpacks to more than `_ALWAYS_ALLOWED_BYTES`."""
_DIGEST = re.compile(rb'(?<="digest": ")[0-9a-f]{64}')


class DamagedExport(InvalidRequest):
    """The path is an export, but its manifest or archive is unusable."""

    def __init__(self, reason: str, path: str = MANIFEST_FILE) -> None:
        super().__init__(f"{path} {reason}. Get a new copy of the export.")
        self.path, self.reason = path, reason

    def to_wire(self) -> dict[str, Any]:
        return InvalidRequest(str(self)).to_wire()


@dataclass(frozen=True)
class IntegrityViolation:
    path: str
    problem: str
    kind: Literal["missing", "changed", "link"] = "changed"

    def __str__(self) -> str:
        return f"{self.path}: {self.problem}"


def is_export(directory: Path, export_id: str = "") -> bool:
    """Return whether the directory's manifest starts as an export's does, with any `export_id`."""
    try:
        with open_regular_file(directory / MANIFEST_FILE) as file:
            prefix = file.read(400)
    except OSError, ValueError:
        return False
    return b'"osorch-export"' in prefix and f'"id": "{export_id}'.encode() in prefix


@contextmanager
def open_export_directory(path: Path) -> Iterator[Path]:
    """Yield the export's directory. `path` is that directory, a file at its top, or a .zip."""
    if path.is_file() and path.suffix.lower() == ".zip":
        with tempfile.TemporaryDirectory(prefix="osorch-") as temporary_directory:
            yield _unpack_archive(path, Path(temporary_directory).resolve())
        return
    directory = path.parent if path.is_file() else path
    if not os.path.lexists(directory / MANIFEST_FILE):
        raise InvalidRequest(
            f"{path} is not an export: there is no {MANIFEST_FILE}. Pass the directory or .zip "
            "that `osorch export` wrote."
        )
    yield directory.resolve()


def _unpack_archive(path: Path, target: Path) -> Path:
    try:
        with zipfile.ZipFile(path) as archive:
            _check_members(path, archive.infolist(), shutil.disk_usage(target).free // 2)
            for member in archive.infolist():
                extracted_path = Path(archive.extract(member, target))
                if member.external_attr >> 16 & stat.S_IXUSR:
                    extracted_path.chmod(0o755)
    except (zipfile.BadZipFile, zlib.error, OSError, RuntimeError, ValueError, EOFError) as error:
        raise DamagedExport(f"cannot be unpacked: {error}", path.name) from None
    manifest_paths = [*target.glob(MANIFEST_FILE)] or [*target.glob(f"*/{MANIFEST_FILE}")]
    if len(manifest_paths) != 1:
        raise InvalidRequest(f"{path} is not an export: it must contain one {MANIFEST_FILE}.")
    return manifest_paths[0].parent


def _check_members(path: Path, members: list[zipfile.ZipInfo], available_bytes: int) -> None:
    size = sum(member.file_size for member in members)
    max_size = max(_ALWAYS_ALLOWED_BYTES, _MAX_COMPRESSION_RATIO * path.stat().st_size)
    if len(members) > limits.FILES_PER_FOLDER or size > min(available_bytes, max_size):
        raise LimitExceeded(
            f"{path} unpacks to {len(members):,} files of {size:,} bytes, which is too much. "
            "If you trust it, unpack it yourself and pass the directory."
        )
    for member in members:
        name, parts = member.filename, member.filename.split("/")
        if name.startswith("/") or ".." in parts or len(parts) > 3 * limits.FOLDER_DEPTH:
            raise ValueError(f"{name!r:.200} leads outside it, or nests too deep")
        if stat.S_IFMT(member.external_attr >> 16) not in (0, stat.S_IFREG, stat.S_IFDIR):
            raise ValueError(f"{name!r:.200} is neither a file nor a directory")
        # The other methods decompress a whole block at once, however large the result is.
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise ValueError(f"{name!r:.200} is compressed with another method than deflate")


def seal_manifest(content: bytes) -> bytes:
    """Return a manifest's bytes with `digest` set to their hash."""
    zeroed = _DIGEST.sub(b"0" * 64, content, count=1)
    return _DIGEST.sub(hashlib.sha256(zeroed).hexdigest().encode(), content, count=1)


@contextmanager
def _disable_gc() -> Iterator[None]:
    """Garbage collection among a large manifest's new objects takes twice as long as loading."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@_disable_gc()
def load_manifest(directory: Path) -> Manifest:
    """Return the manifest in the current format, after checking its digest and its links."""
    try:
        with open_regular_file(directory / MANIFEST_FILE) as file:
            if os.fstat(file.fileno()).st_size > MAX_MANIFEST_BYTES:
                raise LimitExceeded(f"{MANIFEST_FILE} is over {MAX_MANIFEST_BYTES} bytes.")
            content = file.read()
        # Git and editors may change line endings, which are insignificant in JSON.
        content = content.replace(b"\r\n", b"\n").removeprefix(codecs.BOM_UTF8).rstrip() + b"\n"
        data = from_json(content)
    except (OSError, ValueError) as error:
        raise DamagedExport(f"cannot be read ({error})") from None
    if not isinstance(data, dict) or not {"digest", "osorch_version"} & data.keys():
        raise InvalidRequest(f"{directory} is not an export: its {MANIFEST_FILE} is not osorch's.")
    version = data.get("format_version")
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise InvalidRequest(
            f"{MANIFEST_FILE} has format {version}, and this osorch reads up to {FORMAT_VERSION}. "
            "Upgrade osorch."
        )
    if not _DIGEST.search(content) or seal_manifest(content) != content:
        raise DamagedExport("has changed since it was written")
    try:
        manifest = Manifest.model_validate(migrate_manifest(data))
    except ValidationError as error:
        raise DamagedExport(f"is invalid at {format_errors(error, limit=1)[:-1]}") from None
    except ValueError as error:
        raise DamagedExport(f"is invalid: {error}") from None
    if broken_link := next(_find_broken_links(manifest), None):
        raise DamagedExport(f"has a broken link: {broken_link}")
    return manifest


def _find_broken_links(manifest: Manifest) -> Iterator[str]:
    """Yield messages lazily: each check assumes that the earlier ones have passed."""
    artifacts = {artifact.id: artifact for artifact in manifest.artifacts}
    depths: dict[str | None, int] = {manifest.root.id: 0}
    if manifest.root.parent_id is not None or not all(session.id for session in manifest.sessions):
        yield "its root has a parent, or a session has no id"
    for session in manifest.children:
        if session.parent_id not in depths or session.id in depths:
            yield f"the session {session.id!r} is listed twice, or before its parent"
        depths[session.id] = depths[session.parent_id] + 1
    if max(depths.values()) > limits.JSON_DEPTH:
        yield "the sessions nest too deep"
    paths = [artifact.path for artifact in manifest.artifacts if artifact.path]
    if len(artifacts) < len(manifest.artifacts) or len({*paths}) < len(paths):
        yield "an artifact or its path is listed twice"
    parent_ids = {session.id: session.parent_id for session in manifest.children}
    for session in manifest.sessions:
        name, steps = session.name, session.steps
        for key in [*session.list_input_ids(), *session.artifact_ids, *list_artifact_ids(steps)]:
            if key not in artifacts:
                yield f"{name!r} names the unknown artifact {key!r}"
        child_ids = [*step.children for step in steps if step.kind == "delegate"]
        child_ids += [step.child_id for step in steps if step.kind == "input" and step.child_id]
        for child_id in child_ids:
            if parent_ids.get(child_id) != session.id:
                yield f"{name!r} names {child_id!r}, which is not its child"
        for path in filter(None, (session.notebook, session.record, session.replay_record)):
            if not session.parent_id or path not in manifest.files:
                yield f"{name!r} names the unknown notebook {path!r}"
        if session.parent_id and session.environment not in manifest.environments:
            yield f"{name!r} names an unknown environment"
    cells = {(session.id, step.number) for session in manifest.sessions for step in session.steps}
    for artifact in manifest.artifacts:
        if artifact.session_id not in depths or not artifacts.keys() >= {*artifact.inputs}:
            yield f"{artifact.name!r} names an unknown session or input"
        if artifact.cell is not None and (artifact.session_id, artifact.cell) not in cells:
            yield f"{artifact.name!r} names an unknown cell"
    for source in list_value_sources(manifest):
        valid_ids = artifacts if source.kind == "artifact" else parent_ids
        if source.kind != "file" and source.reference not in valid_ids:
            yield f"a frozen value names the unknown {source.kind} {source.reference!r}"
    source_ids = {
        artifact.id: [source.reference for source in artifact.sources if source.kind == "artifact"]
        for artifact in manifest.artifacts
    }
    try:
        TopologicalSorter(source_ids).prepare()
        TopologicalSorter(find_dependencies(manifest)).prepare()
    except CycleError:
        yield "its children or inputs depend on each other in a circle"


def verify_export(directory: Path, manifest: Manifest) -> list[IntegrityViolation]:
    violations = [check_file(directory, path, sha256) for path, sha256 in manifest.files.items()]
    violations += [check_artifact(directory, artifact) for artifact in manifest.artifacts]
    return [violation for violation in violations if violation]


def check_artifact(directory: Path, artifact: ArtifactRecord) -> IntegrityViolation | None:
    return check_file(directory, artifact.path, artifact.sha256) if artifact.path else None


def check_file(directory: Path, path: str, sha256: str) -> IntegrityViolation | None:
    try:
        if _is_behind_link(directory / path):
            return IntegrityViolation(path, "is a link, or behind one", "link")
        actual = hash_untrusted_path(directory / path)
    except FileNotFoundError:
        return IntegrityViolation(path, "is missing", "missing")
    except (OSError, RecursionError) as error:
        return IntegrityViolation(path, f"cannot be read: {error}")
    message = f"has changed: its hash is {actual[:12]}, not {sha256[:12]}"
    return None if actual == sha256 else IntegrityViolation(path, message)


def hash_notebook_code(notebook: Any) -> str:
    code_cells = (cell for cell in notebook["cells"] if cell["cell_type"] == "code")
    sources = [source for cell in code_cells if (source := "".join(cell["source"]))]
    return hashlib.sha256(json.dumps(sources).encode()).hexdigest()


def is_notebook_edited(directory: Path, path: str, sha256: str | None) -> bool:
    """Return whether a runnable notebook's code has another hash. A deleted one is not edited."""
    if _is_behind_link(directory / path):
        return True
    try:
        with open_regular_file(directory / path) as file:
            return hash_notebook_code(json.loads(file.read(limits.NOTEBOOK_BYTES))) != sha256
    except FileNotFoundError:
        return False
    except OSError, ValueError, LookupError, TypeError, RecursionError:
        return True


def _is_behind_link(path: Path) -> bool:
    return os.path.realpath(path) != str(path)
