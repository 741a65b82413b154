"""Decides which children of an export to execute, executes them, and updates their records."""

import asyncio
import re
from collections.abc import Collection
from copy import copy
from dataclasses import dataclass, field
from graphlib import TopologicalSorter

from osorch.contracts.errors import InvalidRequest, KernelError
from osorch.contracts.manifest import SessionRecord
from osorch.contracts.results import Node
from osorch.formats import programs
from osorch.formats.manifest_graph import find_dependencies
from osorch.formats.recorded_calls import list_kernel_calls
from osorch.provenance.offload import iterate_cooperatively
from osorch.provenance.rerun.launcher import ReplayLauncher
from osorch.provenance.rerun.nested_calls import NestedCalls
from osorch.provenance.rerun.source import reset_sources
from osorch.provenance.rerun.state import ChildEvaluation, RerunState
from osorch.rules.result_origin import find_unsupported_numbers
from osorch.service.artifact_service import get_path
from osorch.service.ports import Replay
from osorch.service.tree import SessionTree
from osorch.store.codec import encode_json
from osorch.store.project import Store

_EXCEPTION_NAME = re.compile(r"^(\w+(?:Error|Exception|Exit))\b", re.MULTILINE)
_NETWORK_HINT = "It had the network, which a rerun gives only with --allow-network."
_TYPED_RESULT_REASON = (
    "The agent typed its result, or gave only prose, about the old inputs. Ask it again."
)


@dataclass
class RerunEngine:
    store: Store
    tree: SessionTree
    launcher: ReplayLauncher
    state: RerunState
    _tasks: dict[str, asyncio.Task[ChildEvaluation]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._artifacts = self.state.artifacts

    async def evaluate_children(self, child_ids: Collection[str] | None = None) -> None:
        """Evaluate `child_ids`, or else the root's children, each after its dependencies."""
        dependencies = await asyncio.to_thread(find_dependencies, self.state.manifest)
        order: Collection[str | int] = child_ids or await asyncio.to_thread(
            lambda: list(TopologicalSorter(dependencies).static_order())
        )
        tasks: dict[str | int, asyncio.Task[None]] = {}
        start_lock = asyncio.Lock()

        async def evaluate_when_ready(key: str | int) -> None:
            for dependency in dependencies.get(key, ()):
                if dependency in tasks:
                    await asyncio.shield(tasks[dependency])
            if isinstance(key, str):
                # Thousands may be ready at once, so the host's other callers run between them.
                async with start_lock:
                    await asyncio.sleep(0)
                await self.start_evaluation(self.state.sessions[key], None, None)

        await self.launcher.preload_libraries(self.state.manifest.children)
        try:
            async for key in iterate_cooperatively(order):
                tasks[key] = asyncio.create_task(evaluate_when_ready(key))
            await asyncio.gather(*tasks.values())
        finally:
            for task in [*tasks.values(), *self._tasks.values()]:
                task.cancel()

    def start_evaluation(
        self, requested: SessionRecord, parent: Node | None, spawned: asyncio.Future[Node] | None
    ) -> asyncio.Task[ChildEvaluation]:
        """Bring a child up to date, once. If it is executed, `spawned` receives its node."""
        session, overrides = copy(requested), self.state.changes.parameters.get(requested.id, {})
        session.parameters = session.parameters | overrides
        session.frozen_parameters = {
            name: reset_sources(sources) if name in overrides else list(map(copy, sources))
            for name, sources in session.frozen_parameters.items()
        }
        key = encode_json([session.id, self._build_identity(session, is_current=True)])
        if key not in self._tasks:
            self._tasks[key] = asyncio.create_task(self._evaluate_child(session, parent, spawned))
        return self._tasks[key]

    def _build_identity(self, session: SessionRecord, *, is_current: bool) -> dict[str, str]:
        """Return all that determines the result. The keys are the subjects of messages."""
        parts: dict[str, object] = {
            "Its code": programs.list_sources(session.steps),
            "Its task": [session.task, session.context_summary] if session.agent else None,
            "Its seed": session.seed,
        }
        for binding in session.inputs:
            key = binding.artifact_id
            record = self._artifacts[key].record if is_current else self._artifacts.recorded[key]
            parts[f"Its input {binding.filename!r}"] = [binding.variable, record.sha256]
        for name, value in self.state.scrubber.scrub_data(session.parameters).items():
            parts[f"Its parameter {name!r}"] = value
        return {subject: encode_json(value) for subject, value in sorted(parts.items())}

    def _find_identity_change(self, evaluation: ChildEvaluation) -> str | None:
        if not evaluation.recorded:
            return "Its parent did not start it in the recorded run."
        old = self._build_identity(evaluation.recorded, is_current=False)
        new = self._build_identity(evaluation.session, is_current=True)
        return next((f"{key} changed." for key in new | old if old.get(key) != new.get(key)), None)

    async def _evaluate_child(
        self, session: SessionRecord, parent: Node | None, spawned: asyncio.Future[Node] | None
    ) -> ChildEvaluation:
        state, artifacts = self.state, self._artifacts
        evaluation = ChildEvaluation(state.sessions.get(session.id), session)
        input_ids = [binding.artifact_id for binding in session.inputs]
        if session.not_replayed:
            state.retain_descendants(session)
        elif reason := state.find_stale_reason(session):
            state.mark_stale(evaluation, reason)
        elif lost_ids := [key for key in input_ids if artifacts[key].lost]:
            state.mark_failed(evaluation, artifacts.explain_missing(lost_ids[0]))
        else:
            change = self._find_identity_change(evaluation)
            evaluation.reason = change or await self._find_indirect_change(session, parent)
            if not evaluation.reason and state.changes.is_incremental:
                state.retain_descendants(session)
            elif missing_ids := [key for key in input_ids if not artifacts[key].path]:
                state.mark_failed(evaluation, artifacts.explain_missing(missing_ids[0]))
            else:
                evaluation.has_new_inputs = bool(change)
                await self._execute_child(evaluation, parent, spawned)
        state.evaluations[session.id] = evaluation
        return evaluation

    def _lacks_results(self, session: SessionRecord) -> bool:
        outputs = (self._artifacts[output.id] for output in self._artifacts.list_outputs(session))
        is_outdated = bool(session.failed_in_rerun or session.stale)
        return not session.not_replayed and (is_outdated or not all(item.path for item in outputs))

    async def _find_indirect_change(
        self, session: SessionRecord, parent: Node | None
    ) -> str | None:
        """Return why a session with an unchanged identity must still be executed."""
        state = self.state
        if not state.changes.is_incremental:
            return None
        if self._lacks_results(session):
            return "The export lacks its results."
        for step in (step for step in session.steps if step.kind == "input"):
            if not step.child_id and self._artifacts.has_changed(step.artifact_id):
                return f"Its input {step.filename!r} changed."
        if not any(
            child.id in state.changes.parameters or self._lacks_results(child)
            for child in state.walk_descendants(session)
        ):
            return None
        if parent:
            # A child started outside its waiting ancestor's subtree could wait for a slot forever.
            return "One of its children is to be executed."
        for call in (step for step in session.steps if step.kind == "delegate"):
            tasks = [
                self.start_evaluation(state.sessions[key], None, None) for key in call.children
            ]
            for child in await asyncio.gather(*tasks):
                if child.changed:
                    return f"The result of its child {child.session.name!r} changed."
        return None

    async def _execute_child(
        self, evaluation: ChildEvaluation, parent: Node | None, spawned: asyncio.Future[Node] | None
    ) -> None:
        session, old, artifacts = evaluation.session, copy(evaluation.session), self._artifacts
        calls = NestedCalls(self.tree, self.launcher, self.state, self.start_evaluation, old)
        artifacts.mark_outputs_lost(old)
        try:
            replay = Replay(old, calls, evaluation.differences)
            node = await self.launcher.spawn_replay(replay, parent)
        except (InvalidRequest, KernelError) as error:
            self.state.mark_failed(evaluation, str(error))
            return
        if spawned:
            spawned.set_result(node)
        await self.tree.wait_until_finished(node)
        await calls.wait_for_children()
        self._update_record(evaluation, node, calls)
        session.artifact_ids = await artifacts.adopt_outputs(old, node)
        cause = "failed" if session.failure else "did not start it this time"
        self.state.mark_unstarted_children(session, cause)

        # Only a failure of the first run is expected, never that of an earlier rerun.
        is_expected = (
            _identify_failure(session) == _identify_failure(old) and not old.failed_in_rerun
        )
        evaluation.failed = session.failed_in_rerun = bool(session.failure) and not is_expected
        if evaluation.failed:
            hints = [_NETWORK_HINT] if self.launcher.lacks_network(session) else []
            evaluation.reason = "\n".join([session.error or "", *hints])
        evaluation.executed = True
        evaluation.changed = (
            session.state != old.state
            or encode_json(session.structured_output) != encode_json(old.structured_output)
            or (old.parent_id != self.state.manifest.root.id and session.response != old.response)
            or any(map(artifacts.has_changed, artifacts.list_output_ids(session, old)))
        )
        self._update_staleness(evaluation, node, calls.list_evaluations())

    def _update_record(self, evaluation: ChildEvaluation, node: Node, calls: NestedCalls) -> None:
        """Take over the replay's outcome. An agent's prose, times and usage stay as recorded."""
        session, scrubber = evaluation.session, self.state.scrubber
        outcome = self.store.sessions.get_outcome(node.id)
        session.state, session.failure, session.error = node.state, node.failure, outcome.error
        session.structured_output = scrubber.scrub_data(outcome.structured_output)
        session.structured_output_satisfied = outcome.structured_output_satisfied
        session.stale, session.artifact_count = None, node.artifact_count
        if outcome.kernel:
            session.kernel, session.environment = outcome.kernel, outcome.kernel.environment
        if outcome.notebook_id:
            [notebook] = self.store.artifacts.get_many([outcome.notebook_id])
            evaluation.executed_notebook = get_path(notebook)
        if not session.agent:
            cells = self.store.transcripts.list_entries(node.id, "cell")
            session.steps = programs.annotate_program(
                session.steps, cells, has_parameters=bool(session.parameters)
            )
            session.response = scrubber.scrub_prose(outcome.response)
            session.structured_output_origin = outcome.structured_output_origin
            session.started, session.ended = node.started, node.ended
            session.usage, session.spent = node.usage, node.spent
            session.warnings = outcome.warnings
        steps = (step for step in session.steps if step.kind != "delegate" or not step.from_kernel)
        session.steps = [*steps, *calls.steps]
        if session.failure and evaluation.recorded:
            # A later rerun may reach the calls that this one did not.
            called_ids = {*step.children for step in session.steps if step.kind == "delegate"}
            recorded_calls = list_kernel_calls(evaluation.recorded.steps)
            session.steps += [
                call for call in recorded_calls if called_ids.isdisjoint(call.children)
            ]

    def _update_staleness(
        self, evaluation: ChildEvaluation, node: Node, children: list[ChildEvaluation]
    ) -> None:
        """What an agent typed, or decided from its task, does not follow the new data."""
        session, recorded, artifacts = evaluation.session, evaluation.recorded, self._artifacts
        stale_ids = artifacts.list_output_ids(session, session)
        if stale_names := [child.session.name for child in children if child.session.stale]:
            session.stale = f"It used the result of its child {stale_names[0]!r}, which is stale."
        if session.agent and recorded:
            later_ids = [step.artifact_id for step in session.steps if step.kind == "input"]
            session.response_stale |= self.state.changes.is_incremental and (
                evaluation.has_new_inputs
                or any(map(artifacts.has_changed, later_ids))
                or any(child.changed for child in children)
            )
            if (session.task, session.context_summary) != (recorded.task, recorded.context_summary):
                session.stale = "Its task changed, and its cells were written for the old one."
                session.task, session.context_summary = recorded.task, recorded.context_summary
            elif session.response_stale and not session.stale and not evaluation.failed:
                session.unsupported_numbers = find_unsupported_numbers(
                    session.response or "",
                    self.store.transcripts.list_entries(node.id),
                    inputs=[session.task, session.context_summary, session.parameters],
                    values=[child.session.structured_output for child in children],
                )
                origins = {artifacts[key].record.origin for key in session.artifact_ids}
                origin = session.structured_output_origin
                if origin == "typed" or not (origin or "computed" in origins):
                    session.stale = _TYPED_RESULT_REASON
                    stale_ids = [
                        output.id
                        for output in artifacts.list_outputs(session)
                        if output.holds_result or output.filename == programs.RESULT_FILE
                    ]
        if session.stale and not evaluation.failed:
            evaluation.reason, evaluation.changed = session.stale, True
            for artifact_id in stale_ids:
                artifacts[artifact_id].record.stale = True


def _identify_failure(session: SessionRecord) -> object:
    """Return equal values for two failures of the same kind in the same cell."""
    executed_count = sum(1 for step in session.steps if step.kind == "cell" and step.status)
    return session.failure, executed_count, _EXCEPTION_NAME.findall(session.error or "")[-1:]
