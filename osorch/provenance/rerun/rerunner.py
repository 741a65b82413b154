"""The handler of `rerun`, and a reviewer's replay. Most of their code loads on first use."""

import asyncio
from collections.abc import AsyncIterator, Collection
from contextlib import ExitStack, asynccontextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path

from osorch.concurrency import BackgroundTasks, import_in_thread
from osorch.contracts.errors import InvalidRequest
from osorch.contracts.manifest import Rerun, Tolerance
from osorch.contracts.operations.provenance import RerunExport, RerunResult
from osorch.contracts.operations.table import Caller
from osorch.contracts.results import Node
from osorch.provenance.offload import defer_full_collections, run_blocking
from osorch.rules.admission import Capacity
from osorch.service.artifact_service import ArtifactService
from osorch.service.lifecycle import Lifecycle
from osorch.service.placements import Placements
from osorch.service.runs import Runs
from osorch.service.spawner import Spawner
from osorch.service.tree import SessionTree
from osorch.store.project import Store
lazy from osorch.formats.exports import open_export_directory
lazy from osorch.provenance.export import writer
lazy from osorch.provenance.export.bundle import ExportBundle, has_large_manifest
lazy from osorch.provenance.export.recorder import Recorder
lazy from osorch.provenance.export.scrubber import Scrubber
lazy from osorch.provenance.rerun.artifact_map import RerunArtifacts
lazy from osorch.provenance.rerun.engine import RerunEngine
lazy from osorch.provenance.rerun.launcher import ReplayLauncher, ReplayOptions, exclude_export
lazy from osorch.provenance.rerun.result_bundle import build_result_bundle, compare_child
lazy from osorch.provenance.rerun.source import RerunChanges, read_source_export
lazy from osorch.provenance.rerun.state import RerunState


@dataclass
class Rerunner:
    store: Store
    tree: SessionTree
    artifacts: ArtifactService
    runs: Runs
    placements: Placements
    lifecycle: Lifecycle
    spawner: Spawner
    capacity: Capacity
    _cleanups: BackgroundTasks = field(default_factory=BackgroundTasks)
    _garbage: set[str] = field(default_factory=set)
    """The locations of the objects that removed runs stored."""

    async def rerun_export(self, caller: Caller, request: RerunExport) -> RerunResult:
        if "\0" in "".join([request.path, request.output, *request.inputs.values()]):
            raise InvalidRequest("`path`, `output` or a path in `inputs` has a NUL character.")
        await _import_modules("rerun.engine", "rerun.result_bundle", "export.writer")
        project, stack = self.store.project, ExitStack()
        path, output = project / request.path, (project / request.output).resolve()
        request.inputs = {name: str(project / file) for name, file in request.inputs.items()}
        try:
            directory = await asyncio.to_thread(stack.enter_context, open_export_directory(path))
            if output.is_relative_to(directory) or path.resolve().is_relative_to(output):
                raise InvalidRequest(f"The output {output} would change the export. Pass another.")
            await run_blocking(writer.check_target, output, is_large=has_large_manifest(output))
            with defer_full_collections() if has_large_manifest(directory) else nullcontext():
                return await self._rerun_directory(request, directory, output)
        finally:
            await asyncio.to_thread(stack.close)

    async def _rerun_directory(
        self, request: RerunExport, directory: Path, output: Path
    ) -> RerunResult:
        caller = request.environment or self.runs.build_host_environment()
        scrubber = Scrubber(self.store.redactor, self.store.project, [caller])
        source, changes = await run_blocking(
            read_source_export, directory, request, scrubber, is_large=has_large_manifest(directory)
        )
        recorded = source.manifest.environments
        caller = exclude_export(caller, directory, self.store.project)
        options = ReplayOptions(caller, recorded, request.allow_network, request.kernels)
        if request.fresh_env:
            await asyncio.to_thread(options.install_environments, directory)
        async with self._open_engine(source, changes, options) as engine:
            await engine.evaluate_children()
            state, get_environment = engine.state, self.placements.get_environment
            keys = {item.session.environment or "" for item in state.evaluations.values()}
            environments = recorded | {key: get_environment(key) for key in keys - recorded.keys()}
            rerun = Rerun(
                of=source.manifest.id,
                parameters=request.parameters,
                inputs=changes.hashes,
                tolerance=request.tolerance,
                environment_differences=engine.launcher.resource_differences,
            )
            bundle = await asyncio.to_thread(
                build_result_bundle, source, state, rerun, environments
            )
            written = await writer.write_export(bundle, output)
        assert written.rerun
        warnings = source.manifest.warnings + written.warnings + written.caveats
        return RerunResult(**dict(written.rerun), path=str(output), warnings=warnings)

    async def replay_child(self, child: Node) -> list[str]:
        """Execute `child` again, outside its run and budgets, and return the differences."""
        await _import_modules("rerun.engine", "rerun.result_bundle", "export.recorder")
        root = self.tree.get_session(child.root_id)
        recorder = Recorder(self.store, self.tree, self.runs, self.placements, root)
        bundle = await recorder.build_bundle([child.id])
        for session in bundle.manifest.children:
            session.structured_output = bundle.scrubber.scrub_data(session.structured_output)
        caller = self.runs.get_environment(root, self.store.sessions.get_spec(child.id).caller)
        options = ReplayOptions(caller, bundle.manifest.environments, allow_network=True)
        async with self._open_engine(bundle, RerunChanges(), options) as engine:
            await engine.evaluate_children([child.id])
            evaluation, artifacts = engine.state.evaluations[child.id], engine.state.artifacts
            result = await asyncio.to_thread(compare_child, evaluation, artifacts, Tolerance())
        if not result.executed or result.verdict in ("failed", "stale"):
            return [result.reason or evaluation.session.not_replayed or result.verdict]
        return result.differences + [
            f"{artifact.filename}: {'; '.join(artifact.differences) or artifact.verdict}"
            for artifact in result.artifacts
            if artifact.verdict in ("different", "missing", "new")
        ]

    @asynccontextmanager
    async def _open_engine(
        self, source: ExportBundle, changes: RerunChanges, options: ReplayOptions
    ) -> AsyncIterator[RerunEngine]:
        await self.placements.require_confinement("local")
        store, local = self.store, self.placements.local
        artifacts = await asyncio.to_thread(RerunArtifacts, store, self.artifacts, source, changes)
        state = await asyncio.to_thread(RerunState, source, changes, artifacts)
        name = f"rerun of {source.manifest.name[:200]}"
        launcher = ReplayLauncher(
            store,
            self.tree,
            self.runs,
            local,
            self.spawner,
            self.capacity,
            artifacts,
            name,
            options,
        )
        try:
            yield RerunEngine(store, self.tree, launcher, state)
        finally:
            # In a separate task, which is not cancelled when the caller disconnects.
            self._cleanups.start_task(self._remove_runs(launcher.roots.values()))

    async def _remove_runs(self, roots: Collection[Node]) -> None:
        if self.tree.is_suspended:
            return
        ending = [*self.lifecycle.stop_session(root, "The rerun was stopped.") for root in roots]
        await self.tree.wait_until_finished(*ending)
        for root in roots:
            self._garbage.update(self.store.artifacts.list_locations(root.id))
            self.store.sessions.remove_run(root.id)
        # A collection blocks every writer of artifacts, so it waits until the host is idle.
        if len(self._cleanups) == 1 and not self.tree.unfinished:
            candidates, self._garbage = self._garbage, set()
            await self.artifacts.collect_garbage(candidates)


async def _import_modules(*names: str) -> None:
    for name in names:
        await import_in_thread(f"osorch.provenance.{name}")
