"""Adds, gets and lists artifacts, and passes an agent's collected results into its kernel."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from osorch.contracts.errors import Forbidden, InvalidRequest
from osorch.contracts.operations import artifacts as requests
from osorch.contracts.operations.table import Caller
from osorch.contracts.results import ArtifactInfo, Node, Origin, ResultInfo
from osorch.contracts.transcript import AddedFile, ReceivedInput
from osorch.formats.files import FileSource
from osorch.rules import naming
from osorch.rules.lifecycle import ProcessPhase
from osorch.service.artifact_service import ArtifactService, hide_paths
from osorch.service.tree import SessionTree
from osorch.store.artifacts import ArtifactMetadata
from osorch.store.codec import encode_json
from osorch.store.project import Store

_LOCATION_DOCUMENTS = "handed_in"
_VARIABLE_DOCUMENTS = "result_variable"


@dataclass
class _ResultLocation:
    ended: float | None
    times: int
    variable: str
    folder: str


@dataclass
class ArtifactOperations:
    store: Store
    tree: SessionTree
    artifacts: ArtifactService

    def build_metadata(
        self, owner: Node, request: requests.ArtifactNaming, default_name: str
    ) -> ArtifactMetadata:
        origin: Origin = "computed" if owner.parent_id else "frozen" if request.format else "added"
        return ArtifactMetadata(
            name=request.name or default_name,
            origin=origin,
            format=request.format,
            description=request.description,
            cell=self.store.transcripts.find_last_number(owner.id, "cell"),
        )

    async def add_artifact(self, caller: Caller, request: requests.AddArtifact) -> ArtifactInfo:
        owner = self.tree.get_caller_session(caller)
        if "\0" in request.path or not request.path:
            raise InvalidRequest(f"{request.path!r} is not a path.")
        if caller.role != "user" and not request.copy_content:
            raise Forbidden("Only the user can add a file by reference. Leave out `copy`.")
        metadata = self.build_metadata(owner, request, Path(os.path.abspath(request.path)).name)
        if caller.role == "user":
            metadata = replace(metadata, by_reference=not request.copy_content)
            source = FileSource(self.store.project / request.path)
            return await self.artifacts.store_path(owner, metadata, source)
        filename = os.path.normpath(request.path)
        bindings = {binding.filename: binding for binding in self.artifacts.list_bindings(owner)}
        if not owner.parent_id and self._is_project_file(owner, filename, filename in bindings):
            return await self._add_from_project(owner, metadata, filename)
        if filename in bindings:
            return replace(self.artifacts.get_artifact(bindings[filename].artifact_id), path=None)
        source = FileSource(filename, self.store.get_workspace(owner.id))
        artifact = await self.artifacts.store_path(owner, metadata, source)
        added = AddedFile(filename=filename, artifact_id=artifact.id)
        self.store.transcripts.append_entry(owner.id, added)
        return replace(artifact, path=None)

    def _is_project_file(self, coordinator: Node, filename: str, is_input: bool) -> bool:
        """Its workspace has precedence, but what it added from the project is read again."""
        mirrored = (
            binding.filename
            for binding in self.artifacts.list_bindings(coordinator)
            if isinstance(binding, ReceivedInput) and binding.mirrors_project
        )
        if _has_overlap(Path(filename), mirrored) or os.path.isabs(filename):
            return True
        return not (is_input or (self.store.get_workspace(coordinator.id) / filename).exists())

    async def _add_from_project(
        self, coordinator: Node, metadata: ArtifactMetadata, filename: str
    ) -> ArtifactInfo:
        """The file also enters the coordinator's kernel, at the `path` of the result."""
        project, workspace = self.store.project, self.store.get_workspace(coordinator.id)
        relative = os.path.relpath(project / filename, project)
        if any(part.startswith(".") for part in relative.split("/")):
            raise Forbidden(f"{filename} is hidden or outside the project. The user can add it.")
        source, path = FileSource(relative, project), Path(relative)
        artifact = await self.artifacts.store_path(coordinator, metadata, source)
        bindings = self.artifacts.list_bindings(coordinator)
        for binding in bindings:
            if binding.artifact_id == artifact.id:
                return replace(artifact, path=binding.filename)
        is_free = not (
            _has_overlap(path, (binding.filename for binding in bindings))
            or os.path.lexists(workspace / path)
            or any((workspace / parent).is_file() for parent in path.parents)
        )
        target = relative if is_free else f"{artifact.id}/{path.name}"
        received = ReceivedInput(artifact_id=artifact.id, filename=target, mirrors_project=is_free)
        self.store.transcripts.append_entry(coordinator.id, received)
        return replace(artifact, path=target)

    async def get_artifact(self, caller: Caller, request: requests.GetArtifact) -> ArtifactInfo:
        artifact = self.artifacts.get_artifact(request.artifact_id, caller)
        await self.artifacts.verify_content(artifact)
        return hide_paths(caller, [artifact])[0]

    async def list_artifacts(
        self, caller: Caller, request: requests.ListArtifacts
    ) -> list[ArtifactInfo]:
        node, records = self.tree.get_caller_session(caller), self.store.artifacts
        # Its later inputs are its own or its children's artifacts, which follow.
        input_ids = [binding.artifact_id for binding in self.artifacts.list_initial_bindings(node)]
        page = records.get_many(input_ids[request.start : request.start + request.limit])
        start = max(0, request.start - len(input_ids))
        page += records.list_for_session_and_children(node.id, start, request.limit - len(page))
        return hide_paths(caller, page)

    async def bind_result(self, parent: Node, child: Node, result: ResultInfo) -> None:
        """Record `result` as inputs of the agent `parent`, once for each end of `child`."""
        ended = child.ended
        if not ((location := self._find_location(child)) and location.ended == ended):
            name = f"{naming.to_variable_name(child.name)}_result"
            content = encode_json(result.structured_output).encode()
            metadata = ArtifactMetadata(name, "record", format="json")
            value = await self.artifacts.store_bytes(child, metadata, content)
            # Another call may have collected it meanwhile.
            if not ((location := self._find_location(child)) and location.ended == ended):
                if parent.parent_id and self.tree.get_phase(parent) is not ProcessPhase.WORKING:
                    return  # It was stopped while it waited.
                location = self._allocate_location(parent, child, location, ended)
                bindings = [naming.bind_input(value, f"{location.folder}.json")] + [
                    naming.bind_input(artifact, f"{location.folder}/{artifact.name}")
                    for artifact in result.artifacts
                ]
                bindings[0].variable = location.variable
                for binding in bindings:
                    received = ReceivedInput(**vars(binding), child_id=child.id)
                    self.store.transcripts.append_entry(parent.id, received)
        result.in_kernel = {"variable": location.variable}
        if result.artifacts:
            result.in_kernel["folder"] = location.folder

    def _find_location(self, child: Node) -> _ResultLocation | None:
        documents = self.store.documents
        return documents.find_document(
            child.root_id, _LOCATION_DOCUMENTS, child.id, _ResultLocation
        )

    def _allocate_location(
        self, parent: Node, child: Node, previous: _ResultLocation | None, ended: float | None
    ) -> _ResultLocation:
        """Children of one name get distinct variables, and a resumed child a new directory."""
        documents, root_id = self.store.documents, parent.root_id
        name, directory = naming.to_variable_name(child.name), naming.to_directory_name(child.name)
        key, count = f"{parent.id} {name}", previous.times + 1 if previous else 1
        owner_id = documents.find_document(root_id, _VARIABLE_DOCUMENTS, key, str) or child.id
        documents.put_document(root_id, _VARIABLE_DOCUMENTS, key, owner_id)
        if owner_id != child.id:
            name += f"_{child.id}"
        if previous:
            directory += f"-{child.id}-{count}"
        elif owner_id != child.id:
            directory += f"-{child.id}"
        directory = f"children/{directory}"
        if self._is_occupied(parent, directory):
            directory = f"children-{child.id}-{count}"
        location = _ResultLocation(ended, count, f"{name}_result", directory)
        documents.put_document(root_id, _LOCATION_DOCUMENTS, child.id, location)
        return location

    def _is_occupied(self, parent: Node, directory: str) -> bool:
        """Whether one of the agent's own files or initial inputs conflicts with `directory`."""
        path = self.store.get_workspace(parent.id) / directory
        bindings = self.artifacts.list_initial_bindings(parent)
        return (
            os.path.islink(path.parent)
            or (os.path.lexists(path.parent) and not os.path.isdir(path.parent))
            or os.path.lexists(path)
            or os.path.lexists(f"{path}.json")
            or any(binding.filename.partition("/")[0] == path.parent.name for binding in bindings)
        )


def _has_overlap(path: Path, filenames: Iterable[str]) -> bool:
    return any(path.is_relative_to(name) or Path(name).is_relative_to(path) for name in filenames)
