"""Stores artifacts, decides which a session may see, and detects changes to their content."""

import asyncio
from collections.abc import AsyncIterator, Callable, Collection, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from pathlib import Path

from osorch.contracts.errors import Conflict, NotFound
from osorch.contracts.operations.table import Caller
from osorch.contracts.records import Binding
from osorch.contracts.results import ArtifactInfo, FreedCounts, Node
from osorch.formats import files
from osorch.formats.filenames import check_filename
from osorch.formats.files import FileSource
from osorch.formats.sqlite_files import MIN_PAGE_BYTES
from osorch.kernels.port import KernelInput
from osorch.service.tree import SessionTree
from osorch.store import sqlite_inputs
from osorch.store.artifacts import ArtifactMetadata
from osorch.store.objects import StoredObject
from osorch.store.project import Store


def get_path(artifact: ArtifactInfo) -> Path:
    assert artifact.path, "the store gives every artifact a path"
    return Path(artifact.path)


def hide_paths(caller: Caller, artifacts: Sequence[ArtifactInfo]) -> list[ArtifactInfo]:
    """Only the user receives the locations in the store."""
    if caller.role == "user":
        return list(artifacts)
    return [replace(artifact, path=None) for artifact in artifacts]


class ArtifactService:
    def __init__(self, store: Store, tree: SessionTree) -> None:
        self._store, self._tree = store, tree
        self._writer_count = 0
        self._no_writers = asyncio.Event()
        self._no_writers.set()
        self._collection_lock = asyncio.Lock()
        self._copies: dict[tuple[str, str], StoredObject] = {}
        self._rollback_copies: dict[str, asyncio.Task[tuple[Path, str] | None]] = {}
        self._verifications: dict[str, asyncio.Task[None]] = {}

    @asynccontextmanager
    async def block_collection(self) -> AsyncIterator[None]:
        """Prevent garbage collection between storing content and registering it."""
        async with self._collection_lock:
            self._writer_count += 1
            self._no_writers.clear()
        try:
            yield
        finally:
            self._writer_count -= 1
            if not self._writer_count:
                self._no_writers.set()

    async def collect_garbage(self, candidates: Collection[str] | None = None) -> FreedCounts:
        """Delete the unreferenced objects, or only those whose location is in `candidates`."""
        async with self._collection_lock:
            await self._no_writers.wait()
            await self._store.database.wait_until_synced()
            self._copies.clear()
            referenced = self._store.artifacts.list_locations()
            remove = self._store.objects.remove_unreferenced
            return await asyncio.to_thread(remove, referenced, candidates)

    async def store_object(
        self, owner: Node, metadata: ArtifactMetadata, write: Callable[[], StoredObject]
    ) -> ArtifactInfo:
        """Call `write` in a thread, then register its object."""
        check_filename(metadata.filename)
        async with self.block_collection():
            stored = await asyncio.to_thread(write)
            return self._store.artifacts.register_version(owner, stored, metadata)

    async def store_bytes(
        self, owner: Node, metadata: ArtifactMetadata, data: bytes
    ) -> ArtifactInfo:
        return await self.store_object(
            owner, metadata, lambda: self._store.objects.write_bytes(data, metadata.filename)
        )

    async def store_path(
        self, owner: Node, metadata: ArtifactMetadata, source: FileSource
    ) -> ArtifactInfo:
        try:
            if metadata.by_reference and await asyncio.to_thread(
                sqlite_inputs.requires_copy, Path(source.path)
            ):
                metadata = replace(metadata, by_reference=False)
            return await self.store_object(owner, metadata, lambda: self._copy_in(source, metadata))
        except OSError as error:
            raise files.convert_os_error(error, source.path) from None

    def _copy_in(self, source: FileSource, metadata: ArtifactMetadata) -> StoredObject:
        objects = self._store.objects
        if metadata.by_reference:
            return objects.create_reference(Path(source.path))
        if source.beneath or metadata.format:
            return objects.copy_in(source, metadata.filename)
        # A notebook cell that is executed again should not read its large files again.
        signature = objects.compute_stat_signature(Path(source.path), by_reference=True)
        key = (str(source.path), metadata.filename + (signature or ""))
        with suppress(KeyError, OSError):
            cached = self._copies[key]
            path = objects.resolve_location(cached.location, by_reference=False)
            if objects.compute_stat_signature(path, by_reference=False) == cached.stat_signature:
                return cached
        stored = objects.copy_in(source, metadata.filename)
        if signature:
            self._copies[key] = stored
        return stored

    def get_artifact(self, artifact_id: str, caller: Caller | None = None) -> ArtifactInfo:
        """A `caller` that is a session sees its inputs, its own and its direct children's."""
        artifact = self._store.artifacts.find_by_id(artifact_id)
        if artifact and (not caller or caller.role == "user" or self._is_visible(artifact, caller)):
            return artifact
        raise NotFound(
            f"No artifact {artifact_id!r} is available here. Add the file first, and pass the id "
            "that this returns; a path, or an id from another project, is no handoff."
        )

    def _is_visible(self, artifact: ArtifactInfo, caller: Caller) -> bool:
        node = self._tree.get_caller_session(caller)
        owner = self._tree.get_session(artifact.session_id)
        return node.id in (owner.id, owner.parent_id) or any(
            binding.artifact_id == artifact.id for binding in self.list_bindings(node)
        )

    def list_initial_bindings(self, node: Node) -> list[Binding]:
        return self._store.sessions.get_spec(node.id).inputs if node.parent_id else []

    def list_bindings(self, node: Node) -> list[Binding]:
        """Return the initial inputs of a session, then those that it received later."""
        entries = self._store.transcripts.list_entries(node.id, "input")
        later = (entry.data for entry in entries if entry.kind == "input")
        return [*self.list_initial_bindings(node), *later]

    def list_inputs(self, node: Node) -> list[ArtifactInfo]:
        artifact_ids = [binding.artifact_id for binding in self.list_bindings(node)]
        return self._store.artifacts.get_many(artifact_ids)

    async def prepare_input(self, binding: Binding) -> KernelInput:
        artifact = self.get_artifact(binding.artifact_id)
        await self.verify_content(artifact)
        copy = await self._get_rollback_copy(artifact)
        path, sha256 = copy or (get_path(artifact), artifact.sha256)
        filename = check_filename(binding.filename)
        return KernelInput(filename, path, sha256, binding.variable, artifact.format)

    async def _get_rollback_copy(self, artifact: ArtifactInfo) -> tuple[Path, str] | None:
        """SQLite cannot open a read-only database in WAL mode, so children share a copy."""
        if artifact.kind == "file" and (artifact.format or artifact.size % MIN_PAGE_BYTES):
            return None

        def write_copy() -> tuple[Path, str] | None:
            target = self._store.objects.create_staging_path()
            try:
                content = sqlite_inputs.write_rollback_copy(
                    get_path(artifact), target, by_reference=artifact.by_reference
                )
            except OSError as error:
                files.remove_path(target)
                raise files.convert_os_error(error, artifact.name) from None
            return (target, content.sha256) if content else None

        task = self._rollback_copies.get(artifact.sha256)
        if not task or (task.done() and task.exception()):
            task = asyncio.create_task(asyncio.to_thread(write_copy))
            self._rollback_copies[artifact.sha256] = task
        return await asyncio.shield(task)

    def are_intact(self, artifact_ids: list[str]) -> bool:
        """Whether the files exist with their recorded sizes. Nothing is hashed."""
        try:
            return all(
                get_path(artifact).stat().st_size == artifact.size or artifact.kind == "folder"
                for artifact in self._store.artifacts.get_many(artifact_ids)
            )
        except OSError:
            return False

    async def verify_content(self, artifact: ArtifactInfo) -> None:
        """Raise unless the content still has its hash. Concurrent callers share one check."""
        if artifact.id not in self._verifications:
            self._verifications[artifact.id] = task = asyncio.create_task(
                self._check_hash(artifact)
            )
            task.add_done_callback(lambda _: self._verifications.pop(artifact.id))
        await asyncio.shield(self._verifications[artifact.id])

    async def _check_hash(self, artifact: ArtifactInfo) -> None:
        path, objects = get_path(artifact), self._store.objects
        recorded_signature = self._store.artifacts.get_stat_signature(artifact.id)

        def inspect_content() -> tuple[str | None, bool]:
            signature = objects.compute_stat_signature(path, by_reference=artifact.by_reference)
            if signature and signature == recorded_signature:
                return signature, True
            if artifact.by_reference and sqlite_inputs.find_live_database(path):
                return signature, False
            return signature, files.hash_content(FileSource(path)).sha256 == artifact.sha256

        try:
            signature, is_unchanged = await asyncio.to_thread(inspect_content)
        except OSError as error:
            raise files.convert_os_error(error, path) from None
        if not is_unchanged:
            raise Conflict(
                f"{artifact.name!r} has changed since it was added ({path}). "
                "Add it again, or run the child that made it again."
            )
        if signature != recorded_signature:
            self._store.artifacts.set_stat_signature(artifact.id, signature)
