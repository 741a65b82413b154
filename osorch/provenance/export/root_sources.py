"""Records the root's cells and reads, and infers the possible sources of values it computed."""

import asyncio
import math
import os
import re
import time
from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from osorch.contracts import limits
from osorch.contracts.errors import InvalidRequest
from osorch.contracts.manifest import SessionRecord, ValueSource
from osorch.contracts.operations.provenance import RecordRoot
from osorch.contracts.results import ArtifactInfo, Node
from osorch.contracts.steps import CellStep, Step
from osorch.formats import files
from osorch.store.project import Store

_CELL, _READ, _COMPUTED = "root_cell", "root_read", "root_made"
_MAX_HASHED_BYTES = 64 * limits.MIB
_RESULT_ACCESS = re.compile(r"structured_output|\.value\b|\.response\b|\s-o\s|--output\b")
_FLOAT_LITERAL = re.compile(r"\d+\.\d+(?:[eE][-+]?\d{1,3})?")
_MAX_TYPED_DIGITS = 6
_MAX_REPORTERS = 20


@dataclass
class FileRead:
    name: str
    sha256: str | None
    time: float


async def record_root(store: Store, root_id: str, request: RecordRoot) -> None:
    documents = store.documents
    for key, source in request.cells.items():
        documents.put_document(root_id, _CELL, key, store.redactor(source))
    for read in await asyncio.to_thread(_hash_reads, store, request.read) if request.read else []:
        key = f"{read.name} {read.sha256}"
        if not documents.find_document(root_id, _READ, key, FileRead):
            documents.put_document(root_id, _READ, key, read)
    if request.made and not documents.find_document(root_id, _COMPUTED, request.made, float):
        documents.put_document(root_id, _COMPUTED, request.made, time.time())
    if request.awaited:
        store.transcripts.append_entry(root_id, request.awaited)


def _hash_reads(store: Store, paths: Sequence[str]) -> list[FileRead]:
    reads, remaining_bytes = [], _MAX_HASHED_BYTES
    for path in map(Path, paths):
        sha256 = None
        if path.is_relative_to(store.directory):
            sha256 = next(iter(re.findall("[0-9a-f]{64}", str(path))), None)
        with suppress(OSError, ValueError, InvalidRequest):
            if not sha256 and path.is_file() and (size := path.stat().st_size) <= remaining_bytes:
                sha256 = files.hash_content(files.FileSource(path)).sha256
                remaining_bytes -= size
        name = path.relative_to(store.project) if path.is_relative_to(store.project) else path.name
        reads.append(FileRead(os.fsencode(name).decode(errors="replace"), sha256, time.time()))
    return reads


def walk_json(value: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each nested value with its innermost key."""
    yield key, value
    if isinstance(value, dict):
        yield from (*walk_json(item, inner_key) for inner_key, item in value.items())
    elif isinstance(value, list):
        yield from (*walk_json(item, key) for item in value)


def get_end_time(child: SessionRecord) -> float:
    return child.ended or math.inf


@dataclass
class _EndedChildren:
    """Some of the root's children, in the order in which they ended."""

    children: list[SessionRecord] = field(default_factory=list)
    _last_created: list[tuple[int, str]] = field(default_factory=list)

    def add_child(self, child: SessionRecord, index: int) -> None:
        self.children.append(child)
        self._last_created.append(max([(index, child.id), *self._last_created[-1:]]))

    def count_before(self, timestamp: float) -> int:
        return bisect_left(self.children, timestamp, key=get_end_time)

    def build_source(self, count: int, key: str | None = None) -> ValueSource:
        """Return one source that covers the first `count`, and any created among them."""
        return ValueSource(kind="sessions", reference=self._last_created[count - 1][1], key=key)


class RootSources:
    """Over-approximates, because a missed source lets an old result pass as current."""

    def __init__(self, store: Store, root: Node, by_hash: Mapping[str, list[ArtifactInfo]]) -> None:
        self._store, self._root, self._exported_by_hash = store, root, by_hash
        self._cells = list(store.documents.list_documents(root.id, _CELL, str).values())
        code = "\n".join(self._cells)
        self._literals = set(map(float, _FLOAT_LITERAL.findall(code)))
        self._reads = list(store.documents.list_documents(root.id, _READ, FileRead).values())
        self._computed_at = store.documents.list_documents(root.id, _COMPUTED, float)
        self._accesses_results = not self._cells or bool(_RESULT_ACCESS.search(code))
        self._ended = _EndedChildren()
        self._reporters: dict[tuple[str, str], _EndedChildren] = {}

    def add_child(self, child: SessionRecord, index: int) -> None:
        """Call this in the order in which the children ended. `index` is that of creation."""
        self._ended.add_child(child, index)
        for key, item in walk_json(child.structured_output):
            # A parameter that the child only repeats does not come from it.
            if isinstance(item, int | float | str) and child.parameters.get(key) != item:
                reporters = self._reporters.setdefault(self._get_key(key, item), _EndedChildren())
                reporters.add_child(child, index)

    def _get_key(self, key: str, item: Any) -> tuple[str, str]:
        """A long number is recognizable under any key, a short one only under its own."""
        return "" if self._is_computed(item) else key, repr(item)

    def build_steps(self) -> list[Step]:
        return [CellStep(source=source) for source in self._cells]

    def find_sources(self, artifact: ArtifactInfo) -> list[ValueSource]:
        timestamp = self._computed_at.get(artifact.id)
        is_from_kernel = self._root.kind == "coordinator" and artifact.cell is not None
        if timestamp or is_from_kernel or artifact.origin == "frozen":
            return self._list_sources_before(timestamp or artifact.created, artifact)
        return []

    def find_frozen_parameters(self, child: SessionRecord) -> dict[str, list[ValueSource]]:
        parameters = {}
        for name, value in child.parameters.items():
            sources: list[ValueSource] = []
            for key, item in walk_json(value, name):
                if not isinstance(item, int | float | str):
                    continue
                reporters = self._find_reporters(child, name, self._get_key(key, item))
                if self._is_computed(item) and not reporters:
                    sources = self._list_sources_before(child.created)
                    break
                sources += reporters
            if sources:
                parameters[name] = sources
        return parameters

    def _find_reporters(
        self, child: SessionRecord, name: str, key: tuple[str, str]
    ) -> list[ValueSource]:
        """Return the earlier children whose results contain a part of the parameter `name`."""
        reporters = self._reporters.get(key, _EndedChildren())
        if (count := reporters.count_before(child.created)) > _MAX_REPORTERS:
            return [reporters.build_source(count, key[0] or None)]
        return [
            ValueSource(kind="session", reference=other.id, key=key[0] or None)
            for other in reporters.children[:count]
            if other.parameters.get(name) != child.parameters[name]
        ]

    def _is_computed(self, value: Any) -> bool:
        if not isinstance(value, float) or abs(value) in self._literals:
            return False
        return float(f"{value:.{_MAX_TYPED_DIGITS}g}") != float(f"{value:.12g}")

    def _list_sources_before(
        self, timestamp: float, value: ArtifactInfo | None = None
    ) -> list[ValueSource]:
        sources = []
        for read in (read for read in self._reads if read.time <= timestamp):
            is_stored = read.name.startswith(self._store.directory.name)
            file_source = ValueSource(kind="file", reference=read.name, sha256=read.sha256)
            if value and read.sha256 == value.sha256:
                # Under another name, it is the file that the value was loaded or copied from.
                if not is_stored and Path(read.name).name != Path(value.filename).name:
                    sources.append(file_source)
                continue
            exported = self._exported_by_hash.get(read.sha256 or "", ())
            copies = [artifact for artifact in exported if artifact.created < timestamp]
            sources += [ValueSource(kind="artifact", reference=artifact.id) for artifact in copies]
            if not is_stored:
                sources.append(file_source)
            elif read.sha256 and not copies:
                for stored in self._store.artifacts.list_by_hash(read.sha256)[:1]:
                    sources.append(file_source.model_copy(update={"reference": stored.name}))
        if self._accesses_results and (count := self._ended.count_before(timestamp)):
            sources.append(self._ended.build_source(count))
        return sources
