"""Builds a manifest from the store's records of a run."""

import asyncio
import hashlib
import time
from collections.abc import Iterable, Sequence
from copy import deepcopy
from dataclasses import dataclass, field, replace
from pathlib import Path

from osorch import __version__
from osorch.contracts.errors import Conflict
from osorch.contracts.manifest import Approval, ArtifactRecord, Manifest, SessionRecord
from osorch.contracts.records import Spec
from osorch.contracts.results import ArtifactInfo, Node, State
from osorch.formats import programs
from osorch.formats.notebook_reader import find_declared_parameters, read_notebook
from osorch.formats.notebook_writer import Notebook, select_current_entries
from osorch.provenance.export.bundle import ExportBundle, build_artifact_record, link_artifacts
from osorch.provenance.export.root_sources import RootSources, get_end_time
from osorch.provenance.export.scrubber import Scrubber
from osorch.provenance.offload import iterate_cooperatively
from osorch.service.artifact_service import get_path
from osorch.service.placements import Placements
from osorch.service.runs import Runs
from osorch.service.tree import SessionTree
from osorch.store.codec import encode_json, generate_id
from osorch.store.project import Store

_REPRODUCIBLE_FAILURES = ("error", "outputs", "output_schema")


@dataclass
class Recorder:
    """Records some children of `root`, with every session and artifact that they depend on."""

    store: Store
    tree: SessionTree
    runs: Runs
    placements: Placements
    root: Node
    _sessions: dict[str, SessionRecord] = field(default_factory=dict)
    _artifacts: dict[str, ArtifactInfo] = field(default_factory=dict)
    _artifacts_by_hash: dict[str, list[ArtifactInfo]] = field(default_factory=dict)
    _record_paths: dict[str, Path] = field(default_factory=dict)
    _root_sources: dict[str, RootSources] = field(default_factory=dict)
    _notebooks: dict[str, Notebook] = field(default_factory=dict)
    _caller_keys: set[tuple[str, str]] = field(default_factory=set)

    async def build_bundle(
        self, child_ids: Iterable[str], artifact_ids: Sequence[str] = ()
    ) -> ExportBundle:
        self._caller_keys.add((self.root.id, self.runs.get_environment_key(self.root)))
        pending_ids = [*child_ids, *self._include_artifacts(artifact_ids)]
        while pending_ids:
            # A nested child is replayed by its parent, so the root's whole child is included.
            node = self.tree.get_ancestor_chain(self.tree.get_session(pending_ids.pop()))[-2]
            if node.id not in self._sessions:
                pending_ids += await self._include_subtree(node)
        callers = [self.runs.get_recorded_environment(*key) for key in self._caller_keys]
        artifacts = iterate_cooperatively(self._artifacts.values())
        return ExportBundle(
            await self._build_manifest(),
            Scrubber(self.store.redactor, self.store.project, callers),
            {artifact.id: get_path(artifact) async for artifact in artifacts},
            self._record_paths,
        )

    def _include_artifacts(self, artifact_ids: Iterable[str]) -> list[str]:
        """Return the ids of the children that produced the newly included artifacts."""
        new_ids = [key for key in dict.fromkeys(artifact_ids) if key not in self._artifacts]
        artifacts = self.store.artifacts.get_many(new_ids)
        for artifact in artifacts:
            self._artifacts[artifact.id] = artifact
            self._artifacts_by_hash.setdefault(artifact.sha256, []).append(artifact)
        producers = (self.tree.get_session(artifact.session_id) for artifact in artifacts)
        return [producer.id for producer in producers if producer.parent_id]

    async def _include_subtree(self, node: Node) -> list[str]:
        """Return the ids of the children that produced the subtree's artifacts."""
        if node.id in self.tree.unfinished:
            raise Conflict(
                f"{node.name!r} has not ended. Collect or stop it first, or name the results "
                "to export."
            )
        spec = self.store.sessions.get_spec(node.id)
        self._sessions[node.id] = session = self._build_session(node, spec)
        await self._add_program(session, spec)
        step_ids = programs.list_artifact_ids(session.steps)
        artifact_ids = [*session.list_input_ids(), *session.artifact_ids, *step_ids]
        producer_ids = self._include_artifacts(artifact_ids)
        for step in session.steps:
            if step.kind == "authored" and step.artifact_id:
                path = get_path(self._artifacts[step.artifact_id])
                step.source = (await asyncio.to_thread(path.read_bytes)).decode(errors="replace")
        await asyncio.sleep(0)
        for child in self.store.sessions.list_children(node.id) if node.usage.children else ():
            producer_ids += await self._include_subtree(child)
        return producer_ids

    def _build_session(self, node: Node, spec: Spec) -> SessionRecord:
        outcome, request = self.store.sessions.get_outcome(node.id), spec.request
        self._caller_keys.add((node.root_id, spec.caller))
        if outcome.notebook_id:
            [notebook] = self.store.artifacts.get_many([outcome.notebook_id])
            self._record_paths[node.id] = get_path(notebook)
        session = SessionRecord(
            **vars(node),
            **vars(outcome),
            plan=spec.assignment.plan,
            task=request.task,
            context_summary=request.context_summary,
            parameters=request.parameters,
            inputs=spec.inputs,
            output_schema=request.output_schema,
            outputs=request.outputs,
            resources=request.resources,
            environment=outcome.kernel.environment if outcome.kernel else spec.environment,
        )
        session.reused = node.root_id != self.root.id
        if node.state is State.CANCELLED:
            session.not_replayed = "It was stopped."
        elif node.failure and (node.agent or node.failure not in _REPRODUCIBLE_FAILURES):
            session.not_replayed = (
                f"It failed in a way that a replay does not repeat ({node.failure})."
            )
        return self._detach_from_store(session)

    def _detach_from_store(self, session: SessionRecord) -> SessionRecord:
        """Move `session` under the export's root, and clear its references to anything else."""
        session.root_id = self.root.id
        session.parent_id = self.root.id if session.depth == 1 else session.parent_id
        session.batch_id = session.native_thread_id = session.notebook_id = None
        # The scrubber would not recognize a secret or a path that the preview has truncated.
        session.task_preview, session.revision = None, 0
        return session

    async def _add_program(self, session: SessionRecord, spec: Spec) -> None:
        all_entries = self.store.transcripts.list_entries(session.id, *programs.STEP_ENTRY_KINDS)
        entries = select_current_entries(session, all_entries)
        if session.agent:
            session.steps = programs.build_agent_program(entries)
            session.caveats = programs.list_caveats(session.steps)
            return
        program = programs.build_code_program(spec.request.code or "")
        has_parameters = bool(session.parameters)
        if spec.notebook_id:
            notebook = await self._read_notebook(spec.notebook_id)
            program = programs.build_notebook_program(notebook, has_parameters=has_parameters)
            program = programs.move_parameters(program, entries) if has_parameters else program
            session.declared_parameters = sorted(find_declared_parameters(notebook))
        session.steps = programs.annotate_program(program, entries, has_parameters=has_parameters)

    async def _read_notebook(self, artifact_id: str) -> Notebook:
        if artifact_id not in self._notebooks:
            [artifact] = self.store.artifacts.get_many([artifact_id])
            path = get_path(artifact)
            self._notebooks[artifact_id] = await asyncio.to_thread(
                read_notebook, path, artifact.name
            )
        return self._notebooks[artifact_id]

    def _get_root_sources(self, root_id: str) -> RootSources:
        if root_id not in self._root_sources:
            root = self.tree.get_session(root_id)
            self._root_sources[root_id] = RootSources(self.store, root, self._artifacts_by_hash)
        return self._root_sources[root_id]

    async def _build_manifest(self) -> Manifest:
        store, sources = self.store, self._get_root_sources(self.root.id)
        children = [self._sessions[key] for key in store.sessions.sort_by_creation(self._sessions)]
        for child in children:
            if child.retry_of in self._sessions:
                self._sessions[child.retry_of].not_replayed = "A later attempt took its place."
        direct_children = [child for child in children if child.depth == 1]
        by_end_time = sorted(enumerate(direct_children), key=lambda pair: get_end_time(pair[1]))
        async for index, child in iterate_cooperatively(by_end_time):
            sources.add_child(child, index)
        async for child in iterate_cooperatively(direct_children):
            if child.parameters and not child.reused:
                child.frozen_parameters = sources.find_frozen_parameters(child)
        root = self._detach_from_store(SessionRecord(**vars(deepcopy(self.root))))
        kernel_cells = store.transcripts.list_entries(root.id, "cell")
        root.steps = sources.build_steps() + programs.build_agent_program(kernel_cells)
        artifacts = sorted(self._artifacts.values(), key=lambda artifact: artifact.created)
        digests = dict.fromkeys(child.environment for child in children)
        manifest = Manifest(
            id=generate_id("e"),
            name=root.name,
            osorch_version=__version__,
            created=time.time(),
            sessions=[root, *children],
            environments={key: self.placements.get_environment(key) for key in digests if key},
        )
        async for artifact in iterate_cooperatively(artifacts):
            manifest.artifacts.append(self._build_artifact(artifact))
        async for session in iterate_cooperatively(manifest.sessions):
            for item in store.items.list_for_session(session.id):
                manifest.approvals.append(replace(Approval(**vars(item)), root_id=root.id))
        await asyncio.to_thread(link_artifacts, manifest)
        return manifest

    def _build_artifact(self, artifact: ArtifactInfo) -> ArtifactRecord:
        if not (producer := self._sessions.get(artifact.session_id)):
            record = build_artifact_record(artifact, self.root.id)
            record.sources = self._get_root_sources(artifact.session_id).find_sources(artifact)
            record.origin = "frozen" if record.sources else record.origin
            return record
        record = build_artifact_record(artifact, producer.id)
        if artifact.origin == "record" and artifact.format == "json":
            result_hash = hashlib.sha256(encode_json(producer.structured_output).encode())
            record.holds_result = result_hash.hexdigest() == artifact.sha256
        if producer.agent and artifact.origin == "computed":
            authored = (step.artifact_id for step in producer.steps if step.kind == "authored")
            if any(self._artifacts[key].sha256 == artifact.sha256 for key in authored if key):
                record.origin = "authored"
            if artifact.id not in producer.artifact_ids:
                programs.insert_keep_step(producer.steps, artifact)
        return record
