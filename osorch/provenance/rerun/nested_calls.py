"""Resolves a replayed session's calls and later inputs to its recorded children."""

import asyncio
import time
from collections.abc import Callable
from copy import copy
from dataclasses import dataclass, field
from typing import Any

from pydantic import ValidationError

from osorch.contracts.delegation import DelegateRequest
from osorch.contracts.errors import BackendError, PreflightError, RequestViolation
from osorch.contracts.manifest import SessionRecord
from osorch.contracts.operations.delegation import Delegate
from osorch.contracts.operations.table import Caller
from osorch.contracts.records import Binding
from osorch.contracts.results import ArtifactInfo, Node, State
from osorch.contracts.steps import DelegateStep, InputStep, KeepStep
from osorch.contracts.transcript import ReceivedInput
from osorch.formats import programs
from osorch.formats.recorded_calls import RecordedCalls, is_agent_request
from osorch.formats.validation import list_violations
from osorch.provenance.rerun.launcher import ReplayLauncher
from osorch.provenance.rerun.state import ChildEvaluation, RerunState
from osorch.rules.naming import bind_inputs
from osorch.service.preflight import Preflight
from osorch.service.tree import SessionTree
from osorch.store.codec import generate_id, hash_json

type _Evaluation = asyncio.Task[ChildEvaluation]


@dataclass
class NestedCalls:
    """The `RecordedChildren` of one replay of `session`."""

    tree: SessionTree
    launcher: ReplayLauncher
    state: RerunState
    start_evaluation: Callable[[SessionRecord, Node, asyncio.Future[Node] | None], _Evaluation]
    session: SessionRecord
    steps: list[DelegateStep] = field(default_factory=list)
    """The calls that the kernel made in this replay."""
    _tasks: dict[str, _Evaluation] = field(default_factory=dict)
    _tasks_by_node: dict[str, _Evaluation] = field(default_factory=dict)
    _nodes_by_call: dict[str | None, list[Node]] = field(default_factory=dict)
    _call_lock: asyncio.Lock = field(default_factory=asyncio.Lock)

    def __post_init__(self) -> None:
        self._artifacts = self.state.artifacts
        self._recorded_calls = RecordedCalls(self.session, self.state.sessions)

    def start_children(self, parent: Node, step: DelegateStep) -> None:
        for key in step.children:
            self._tasks[key] = self.start_evaluation(self.state.sessions[key], parent, None)

    async def get_input(self, parent: Node, step: InputStep) -> ReceivedInput:
        if step.child_id in self._tasks:
            await asyncio.shield(self._tasks[step.child_id])
        if not self._artifacts[step.artifact_id].path:
            raise BackendError(self._artifacts.explain_missing(step.artifact_id), "input")
        stored = await self._artifacts.import_artifact(step.artifact_id, parent)
        return ReceivedInput(artifact_id=stored.id, filename=step.filename, variable=step.variable)

    def keep_artifact(self, step: KeepStep, artifact: ArtifactInfo) -> None:
        if self._artifacts[step.artifact_id].lost:
            old = self._artifacts.recorded[step.artifact_id]
            new = self._artifacts.adopt_artifact(self.session, artifact, old.id)
            new.name, new.filename, new.format = old.name, old.filename, old.format
            self._artifacts[old.id].stored = None  # A child receives it under the recorded name.

    async def wait_for_children(self) -> None:
        for task in list(self._tasks.values()):
            await asyncio.shield(task)

    def list_evaluations(self) -> list[ChildEvaluation]:
        return list(filter(None, map(self.state.evaluations.get, self._tasks)))

    async def resolve_call(self, parent: Node, call: Delegate, *, is_retry: bool) -> list[Node]:
        async with self._call_lock:
            if (key := call.idempotency_key) and key in self._nodes_by_call:
                return self._nodes_by_call[key]
            requests = [_validate_request(data, index) for index, data in enumerate(call.requests)]
            matches = self._recorded_calls.match_requests(call.requests, is_retry=is_retry)
            preflight = self.launcher.spawner.create_preflight(Caller("kernel", parent.id), parent)
            children = []
            for index, (request, match) in enumerate(zip(requests, matches, strict=True)):
                if not match and is_agent_request(vars(request)):
                    message = "The record has no such agent, and a rerun calls no model."
                    raise PreflightError([RequestViolation(index, "task", message)])
                child = match or self._build_unrecorded_child(request, len(self._tasks) + index)
                children.append(
                    child if is_retry else await self._apply_request(child, request, preflight)
                )
            self._recorded_calls.consume_matches(matches)
            child_ids = [child.id for child in children]
            self.steps.append(DelegateStep(children=child_ids, from_kernel=True))
            nodes = await asyncio.gather(*(self._start_child(child, parent) for child in children))
            self._nodes_by_call[key] = nodes
            return nodes

    async def _start_child(self, child: SessionRecord, parent: Node) -> Node:
        """Return as soon as the kernel has a node to collect."""
        spawned: asyncio.Future[Node] = asyncio.get_running_loop().create_future()
        task = self._tasks[child.id] = self.start_evaluation(child, parent, spawned)
        futures: list[asyncio.Future[Any]] = [task, spawned]
        await asyncio.wait(futures, return_when=asyncio.FIRST_COMPLETED)
        if not spawned.done():
            return await self.launcher.add_finished_child(parent, task.result().session)
        self._tasks_by_node[spawned.result().id] = task
        return spawned.result()

    def _build_unrecorded_child(self, request: DelegateRequest, index: int) -> SessionRecord:
        """Code needs no model, so a parent may start more of it than the record has."""
        parent = self.session
        environment_keys = (
            key
            for key, environment in self.state.manifest.environments.items()
            if request.kernel and environment.kernel == request.kernel
        )
        return SessionRecord(
            id=generate_id("s"),
            root_id=parent.root_id,
            parent_id=parent.id,
            depth=parent.depth + 1,
            name=request.name or f"{parent.name}-{index + 1}",
            state=State.COMPLETED,
            backend="code" if request.notebook is None else "notebook",
            permission_profile=request.permission_profile or parent.permission_profile,
            seed=int(hash_json([parent.seed, index, request.model_dump_json()])[:7], 16),
            inputs=parent.inputs,
            resources=request.resources,
            environment=next(environment_keys, parent.environment),
            created=time.time(),
        )

    async def _apply_request(
        self, recorded: SessionRecord, request: DelegateRequest, preflight: Preflight
    ) -> SessionRecord:
        """Return a copy of `recorded` with the values that `request` now has."""
        child, scrubber = copy(recorded), self.state.scrubber
        child.parameters = request.parameters
        child.seed = child.seed if request.seed is None else request.seed
        child.inputs = await self._bind_inputs(recorded, request, preflight)
        child.output_schema, child.outputs = request.output_schema, request.outputs
        if recorded.agent:
            child.task = scrubber.scrub_prose(request.task)
            child.context_summary = scrubber.scrub_prose(request.context_summary)
            return child
        program = programs.build_code_program(request.code or "")
        if notebook := (await preflight.resolve_notebook(request.notebook))[1]:
            has_parameters = bool(child.parameters)
            program = programs.build_notebook_program(notebook, has_parameters=has_parameters)
        sources = scrubber.scrub_data(programs.list_sources(program))
        if sources != programs.list_sources(child.steps):
            child.steps = program + [step for step in recorded.steps if step.kind == "delegate"]
        return child

    async def _bind_inputs(
        self, recorded: SessionRecord, request: DelegateRequest, preflight: Preflight
    ) -> list[Binding]:
        """Return the request's inputs under the export's ids, then the recorded modules."""
        stored, records = {}, {}
        for key in [*request.artifact_ids, *request.inputs.values()]:
            stored[key] = preflight.artifacts.get_artifact(key, preflight.caller)
            if task := self._tasks_by_node.get(stored[key].session_id):
                await asyncio.shield(task)  # Its evaluation maps the artifact to the recorded one.
            records[key] = self._artifacts.adopt_artifact(self.session, stored[key])

        def get_producer_name(artifact: ArtifactInfo) -> str | None:
            producer_id = records[artifact.id].session_id
            if producer_id in (self.session.id, self.state.manifest.root.id):
                return None
            producer = self.state.sessions.get(producer_id)
            return (producer or self.tree.get_session(artifact.session_id)).name

        listed = [stored[key] for key in request.artifact_ids]
        renamed = {name: stored[key] for name, key in request.inputs.items()}
        inputs = bind_inputs(listed, renamed, get_producer_name)
        for binding in inputs:
            binding.artifact_id = records[binding.artifact_id].id
            binding.extracted = binding.filename in request.extracted_inputs
        filenames = {binding.filename for binding in inputs}
        return inputs + [
            binding
            for binding in recorded.inputs
            if self._artifacts[binding.artifact_id].record.origin == "module"
            and binding.filename not in filenames
        ]


def _validate_request(data: Any, index: int) -> DelegateRequest:
    try:
        return DelegateRequest.model_validate(data)
    except ValidationError as error:
        raise PreflightError(list_violations(error, index, DelegateRequest.model_fields)) from None
