"""The SDK's `Artifact`, and the transfer of its content to and from the host."""

import dataclasses
import json
import os
import shutil
import tempfile
import warnings
from pathlib import Path
from typing import Any
lazy import tarfile

lazy import nbformat

from osorch.client import lineage, root_trace, tables, text, wire
from osorch.client.channel import SessionChannel
from osorch.contracts import results
from osorch.contracts.errors import InvalidRequest
from osorch.formats import sqlite_files, units
from osorch.guest import values

_TEXT_SUFFIXES = {".txt", ".md", ".rst", ".log", ".py", ".r", ".jl", ".sql", ".sh", ".tex"}
_TEXT_SUFFIXES |= {".html", ".svg", ".xml", ".yaml", ".yml", ".toml"}
_FORMATS = {".json": "json", ".npy": "array", ".parquet": "frame"}
_SEPARATORS = {".csv": ",", ".tsv": "\t"}


class Artifact(results.ArtifactInfo):
    """One immutable version of a file, directory or value."""

    _channel: SessionChannel
    _path: str | None

    @property  # type: ignore[override]
    def path(self) -> Path:
        """The location of the content. In a child's kernel, the first access downloads it."""
        if self._path is None:
            self._path = str(self._download_content())
        root_trace.record_read(self._path)
        return Path(self._path)

    @path.setter
    def path(self, path: str | None) -> None:
        self._path = path

    def load(self) -> Any:
        """Return the value, a file's content parsed by its suffix, or a directory's path."""
        path = self._get_verified_path()
        try:
            return path if self.kind == "folder" else self._parse_content(path)
        except (ValueError, EOFError, RecursionError) as error:
            raise InvalidRequest(
                f"{self.name} is not what its suffix says, or not UTF-8 ({error!s:.300}). "
                "Read its `path` yourself."
            ) from None

    def save(self, target: str | os.PathLike[str] = ".", *, overwrite: bool = False) -> Path:
        """Write an editable copy at `target`, or inside it if it is a directory."""
        path = Path(wire.to_absolute_path(target))
        if path.is_dir():
            path /= Path(self.filename).name
        if path.exists() and not overwrite:
            raise InvalidRequest(f"{path} exists. Pass another `target`, or overwrite=True.")
        _copy_content(self._get_verified_path(), path)
        return path

    def why(self) -> lineage.LineageText:
        """Return the chain from this artifact back to the inputs, with each cell's source."""
        response = self._channel.call("why", artifact=self.id)
        return lineage.trace_lineage(response["manifest"], response["artifact"])

    def to_json(self) -> dict[str, Any]:
        names = (field.name for field in dataclasses.fields(self))
        return {name: self._path if name == "path" else getattr(self, name) for name in names}

    def _parse_content(self, path: Path) -> Any:
        suffix = Path(self.filename).suffix.lower()
        if value_format := self.format or _FORMATS.get(suffix):
            return values.load(path, value_format)
        if suffix in _SEPARATORS:
            return tables.read_table(path, self.name, _SEPARATORS[suffix])
        if suffix == ".ipynb":
            try:
                return nbformat.read(path, as_version=4)
            except ImportError:  # A child's kernel may have only ipykernel.
                return json.loads(path.read_bytes())
        return path.read_text("utf-8-sig") if suffix in _TEXT_SUFFIXES else path.read_bytes()

    def _get_verified_path(self) -> Path:
        # The project may have moved, so the path in the response takes precedence.
        response = self._channel.call("get_artifact", artifact_id=self.id)
        self._path = response.get("path") or self._path
        return self.path

    def _download_content(self) -> Path:
        target = Path(tempfile.mkdtemp(prefix="osorch-"), Path(self.filename).name)
        with tempfile.TemporaryFile() if self.kind == "folder" else target.open("wb") as content:
            self._channel.transport.download(self.id, content, self._channel.id)
            if self.kind == "folder":
                content.seek(0)
                target.mkdir()
                with tarfile.open(fileobj=content) as archive:
                    archive.extractall(target, filter="data")
        return target

    def __eq__(self, other: object) -> bool:
        return isinstance(other, results.ArtifactInfo) and other.id == self.id

    def __hash__(self) -> int:
        return hash(self.id)

    def __repr__(self) -> str:
        description = self.description or f"{self.kind}, {units.format_size(self.size)}"
        summary = text.format_line(description, 120)
        return f"<Artifact {self.name!r} version {self.version} ({self.id}): {summary}>"

    def _repr_png_(self) -> bytes | None:
        is_figure = self.kind == "file" and self.filename.lower().endswith(".png")
        return self.load() if is_figure else None


def add_artifact(channel: SessionChannel, source: Any, name: str | None, copy: bool) -> Artifact:
    if isinstance(source, str | os.PathLike):
        return _add_path(channel, Path(wire.to_absolute_path(source)), {"name": name}, copy)
    if name is None:
        raise InvalidRequest(
            "A value needs a name, which is also its variable in a child: "
            'session.add(value, name="data").'
        )
    if not copy:
        raise InvalidRequest(f"copy=False needs a file or directory, but {name!r} is a value.")
    with tempfile.TemporaryDirectory(prefix="osorch-") as directory:
        path = Path(directory, "value")
        metadata = {"name": name, "format": values.dump(source, path)}
        metadata["description"] = values.describe_value(source)
        return _add_path(channel, path, metadata, copy)


def _add_path(channel: SessionChannel, path: Path, meta: dict[str, Any], copy: bool) -> Artifact:
    if channel.in_child:
        if not copy:
            raise InvalidRequest("A child's files end with it, so it must copy. Omit copy=False.")
        return wire.decode_value(Artifact, _upload_path(channel, path, meta), channel)
    record = channel.call("add_artifact", path=path, copy=copy, **meta)
    if not (copy or record["by_reference"]):
        warnings.warn(
            f"{path} was copied despite copy=False: a SQLite database there has changes in its "
            "-wal or -journal file. Close its connections first to pass a reference.",
            stacklevel=4,
        )
    if trace := channel.trace:
        trace.record_added_artifact(channel, record["id"], None if "format" in meta else path)
    return wire.decode_value(Artifact, record, channel)


def _upload_path(channel: SessionChannel, path: Path, meta: dict[str, Any]) -> Any:
    if not (path.is_dir() or path.is_file()):
        raise InvalidRequest(f"There is no file or directory at {path}.")
    kind = "folder" if path.is_dir() else "file"
    meta = meta | {"name": meta["name"] or Path(os.path.abspath(path)).name, "kind": kind}
    with tempfile.TemporaryDirectory(prefix="osorch-") as directory:
        staged_path = Path(directory, "content")
        if path.is_dir():
            _write_archive(path, staged_path)
        elif not _snapshot_live_database(path, staged_path):
            staged_path = path
        with staged_path.open("rb") as content:
            return channel.transport.upload(content, meta, channel.id)


def _snapshot_live_database(path: Path, target: Path) -> bool:
    open_file = sqlite_files.create_opener(path)
    if is_live := path.is_file() and sqlite_files.has_pending_log(open_file):
        sqlite_files.write_snapshot(open_file, target, str(path))
    return is_live


def _write_archive(directory: Path, target: Path) -> None:
    snapshot, sidecars = target.with_name("snapshot"), set[str]()

    def add_members(parent: Path) -> None:
        for path in sorted(parent.iterdir()):
            name = str(path.relative_to(directory))
            if name in sidecars:
                continue
            if is_live := _snapshot_live_database(path, snapshot):
                sidecars.update(name + suffix for suffix in sqlite_files.SIDECAR_SUFFIXES)
            archive.add(snapshot if is_live else path, name, recursive=False)
            if path.is_dir():
                add_members(path)

    with tarfile.open(target, "w", dereference=True) as archive:
        add_members(directory)


def _copy_content(source: Path, target: Path) -> None:
    """Copy without metadata: `copytree` would preserve the store's read-only modes."""
    target.parent.mkdir(parents=True, exist_ok=True)
    if not source.is_dir():
        shutil.copyfile(source, target)
        return
    target.mkdir(exist_ok=True)
    for entry in source.iterdir():
        _copy_content(entry, target / entry.name)
