"""The handlers of `export`, `why` and `record_root`. Most of their code loads on first use."""

import asyncio
import re
from dataclasses import dataclass
from typing import Protocol

from osorch.concurrency import import_in_thread
from osorch.contracts.errors import Conflict, InvalidRequest, NotFound
from osorch.contracts.manifest import Manifest
from osorch.contracts.operations import provenance as requests
from osorch.contracts.operations.table import Caller
from osorch.contracts.results import ArtifactInfo, Node
from osorch.provenance import offload
from osorch.provenance.export import root_sources
from osorch.service.placements import Placements
from osorch.service.runs import Runs
from osorch.service.tree import SessionTree
from osorch.store.project import Store
lazy from osorch.provenance.export.recorder import Recorder
lazy from osorch.provenance.export.writer import write_export


class PlanRecordSource(Protocol):
    def add_plan_records(self, root: Node, manifest: Manifest) -> None:
        """Add the plans, steps, claims and reviews of the sessions that `manifest` contains."""


@dataclass
class Exporter:
    store: Store
    tree: SessionTree
    runs: Runs
    placements: Placements
    plans: PlanRecordSource

    async def record_root(self, caller: Caller, request: requests.RecordRoot) -> None:
        await root_sources.record_root(
            self.store, self.tree.get_caller_session(caller).root_id, request
        )

    async def export_run(self, caller: Caller, request: requests.Export) -> requests.ExportSummary:
        if "\0" in request.path:
            raise InvalidRequest(f"path={request.path!r} contains a NUL character.")
        await import_in_thread("osorch.provenance.export.writer")
        root = self.tree.get_session(self.tree.get_caller_session(caller).root_id)
        target = (self.store.project / request.path).resolve()
        with offload.defer_full_collections():
            recorder = await self._create_recorder(root)
            bundle = await recorder.build_bundle(await self._select_children(caller, root, request))
            self.plans.add_plan_records(root, bundle.manifest)
            await asyncio.to_thread(
                bundle.withhold_artifacts, request.withhold, all_inputs=request.withhold_inputs
            )
            written = await write_export(bundle, target)
        return requests.ExportSummary(
            path=str(target),
            children=len(bundle.manifest.children),
            artifacts=len(bundle.manifest.artifacts),
            withheld=written.withheld,
            warnings=written.warnings,
        )

    async def trace_artifact(
        self, caller: Caller, request: requests.TraceArtifact
    ) -> requests.Lineage:
        artifact = self._find_artifact(request.artifact)
        root = self.tree.get_session(self.tree.get_session(artifact.session_id).root_id)
        bundle = await (await self._create_recorder(root)).build_bundle([], [artifact.id])
        return requests.Lineage(artifact=artifact.id, manifest=bundle.manifest)

    async def _create_recorder(self, root: Node) -> Recorder:
        await import_in_thread("osorch.provenance.export.recorder")
        return Recorder(self.store, self.tree, self.runs, self.placements, root)

    async def _select_children(
        self, caller: Caller, root: Node, request: requests.Export
    ) -> list[str]:
        child_ids = self.store.sessions.list_child_ids(root.id) if request.children is None else []
        async for reference in offload.iterate_cooperatively(request.children or ()):
            if not (node := self.tree.resolve_reference(caller, reference)).parent_id:
                raise Conflict(f"{node.name!r} is a run's root. Name its children, or none at all.")
            child_ids.append(node.id)
        if not child_ids:
            raise Conflict(f"There is nothing to export: no child of {root.name!r} is selected.")
        return child_ids

    def _find_artifact(self, reference: str) -> ArtifactInfo:
        artifacts = self.store.artifacts
        if artifact := artifacts.find_by_id(reference):
            return artifact
        is_hash = re.fullmatch("[0-9a-f]{64}", reference)
        list_matches = artifacts.list_by_hash if is_hash else artifacts.list_newest_by_name
        if matches := list_matches(reference):
            # A copy that the user added again has less lineage than the child's original.
            return min(matches, key=lambda artifact: artifact.origin == "added")
        subject = "that content" if is_hash else f"the id or name {reference!r}"
        raise NotFound(f"No artifact of this project has {subject}. Was the file changed since?")
