"""Writes a team's canonical outputs into the project: one writer per path, all files or none."""

import asyncio
import hashlib
import os
import shutil
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path

from osorch.contracts.errors import InvalidRequest
from osorch.contracts.plan_state import TeamState
from osorch.formats.filenames import check_filename
from osorch.formats.files import FileSource, convert_os_error, sync_path
from osorch.plans.workflow import Workflow
from osorch.service.artifact_service import ArtifactService, get_path
from osorch.store.artifacts import ArtifactMetadata
from osorch.store.project import Store


def is_publishable(path: str) -> bool:
    return "\0" not in path and all(part and part[0] not in ".~" for part in path.split("/"))


def resolve_target(project: Path, path: str) -> Path:
    """Return the real path of a canonical output. A symlink must point inside the project."""
    root = project.resolve()
    target = Path(os.path.realpath(root / check_filename(path)))
    if not (target.is_relative_to(root) and is_publishable(str(target.relative_to(root)))):
        raise InvalidRequest(f"{path} resolves outside the project or is hidden. Use another path.")
    return target


def _is_any_inside(paths: Collection[Path], containers: Collection[Path]) -> bool:
    return not {*(path, *path.parents) for path in paths}.isdisjoint(containers)


@dataclass
class Publisher:
    store: Store
    artifacts: ArtifactService
    _tasks: dict[int, asyncio.Task[None]] = field(default_factory=dict)
    _locked_paths: dict[asyncio.Task[None], Collection[Path]] = field(default_factory=dict)

    def start_publication(self, workflow: Workflow, state: TeamState) -> asyncio.Task[None]:
        """Return the task that writes `state.canonical`. It finishes even if `workflow` stops."""
        if (key := id(state)) not in self._tasks:
            self._tasks[key] = asyncio.create_task(self._publish_outputs(workflow, state))
            self._tasks[key].add_done_callback(lambda _: self._tasks.pop(key))
        return self._tasks[key]

    async def _publish_outputs(self, workflow: Workflow, state: TeamState) -> None:
        targets = [resolve_target(self.store.project, output.path) for output in state.canonical]
        if len(set(targets)) < len(targets):
            raise InvalidRequest("Two of them resolve to one file through a symlink. List it once.")
        await self.lock_paths(targets)
        sources = {}
        for output, target in zip(state.canonical, targets, strict=True):
            artifact = self.artifacts.get_artifact(output.artifact_id)
            await self.artifacts.verify_content(artifact)
            sources[target] = get_path(artifact)
            if os.path.lexists(target):
                if not target.is_file():
                    raise InvalidRequest(f"{output.path} is not a regular file. Remove it.")
                metadata, source = ArtifactMetadata(output.path, "added"), FileSource(target)
                previous = await self.artifacts.store_path(workflow.root, metadata, source)
                # After a restart, the file may be the one that this team wrote.
                if state.publication == "none" or previous.sha256 != artifact.sha256:
                    output.replaced_id = previous.id
        # After this commit, a new host locks the paths again and finishes the publication.
        state.publication = "writing"
        workflow.save_header()
        await self.store.database.wait_until_synced()
        await asyncio.to_thread(_install_files, sources)
        state.publication = "written"
        workflow.save_header()
        await self.store.database.wait_until_synced()

    async def lock_paths(self, paths: Collection[Path]) -> None:
        """Hold `paths` until this task ends, after the earlier tasks with overlapping paths."""
        conflicts = [
            task
            for task, other in self._locked_paths.items()
            if _is_any_inside(paths, other) or _is_any_inside(other, paths)
        ]
        current = asyncio.current_task()
        assert current
        self._locked_paths[current] = paths
        current.add_done_callback(self._locked_paths.pop)
        if conflicts:
            await asyncio.wait(conflicts)

    async def close(self) -> None:
        await asyncio.gather(*self._tasks.values(), return_exceptions=True)


def _install_files(sources: dict[Path, Path]) -> None:
    """Copy every source into its target's directory before any copy is renamed to its target."""
    staged: dict[Path, Path] = {}
    try:
        for target, source in sources.items():
            target.parent.mkdir(parents=True, exist_ok=True)
            name = hashlib.sha256(os.fsencode(target.name)).hexdigest()[:16]
            staged[target] = copy = target.with_name(f".osorch-{name}")
            copy.unlink(missing_ok=True)
            shutil.copyfile(source, copy)
            sync_path(copy)
            if target.exists():
                shutil.copymode(target, copy)
        for target, copy in staged.items():
            copy.replace(target)
        for directory in {target.parent for target in staged}:
            sync_path(directory)
    except OSError as error:
        for copy in staged.values():
            copy.unlink(missing_ok=True)
        raise convert_os_error(error, target) from None
