"""The operations with which a parent starts, collects and stops its children."""

import asyncio
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from osorch.contracts.errors import Conflict, Forbidden
from osorch.contracts.execution import CallerEnvironment
from osorch.contracts.operations import delegation as requests
from osorch.contracts.operations.table import AGENTS, Caller
from osorch.contracts.records import Batch
from osorch.contracts.results import TERMINAL, Node, Progress, ResultInfo, Results, State, Stats
from osorch.contracts.settings import Settings
from osorch.rules import prompts
from osorch.service.artifact_operations import ArtifactOperations
from osorch.service.budget_tracker import BudgetTracker
from osorch.service.lifecycle import Lifecycle
from osorch.service.mailbox import Mailbox
from osorch.service.outcomes import load_result
from osorch.service.ports import Replay
from osorch.service.runs import Runs
from osorch.service.spawner import Spawner, hash_call
from osorch.service.supervisor import AttemptSupervisor
from osorch.service.tree import SessionTree
from osorch.store.codec import hash_json
from osorch.store.project import Store

# An MCP client whose call timed out repeats it within this time.
_RETRY_WINDOW_SECONDS = 120


@dataclass
class Delegation:
    settings: Settings
    store: Store
    tree: SessionTree
    runs: Runs
    budgets: BudgetTracker
    mailbox: Mailbox
    lifecycle: Lifecycle
    spawner: Spawner
    attempts: AttemptSupervisor
    artifact_operations: ArtifactOperations

    async def start_children(self, caller: Caller, request: requests.Delegate) -> Results:
        parent = self._get_parent(caller, request.environment)
        timeout = request.timeout if request.wait else 0
        is_keyless = not request.idempotency_key and caller.role != "user"
        if is_keyless:
            request.idempotency_key = self._derive_key(caller, parent, request)
        # These calls are shielded, so that a caller who disconnects finds the children by the key.
        if replay := self._find_replay(caller):
            call = replay.children.resolve_call(parent, request, is_retry=False)
            return await self._collect_results(caller, await asyncio.shield(call), timeout)
        is_keyless_agent = is_keyless and caller.role in AGENTS
        earlier = self.spawner.find_batch(parent, request) if is_keyless_agent else None
        is_new_call = bool(earlier and self._is_expired(earlier))
        batch = await asyncio.shield(
            self.spawner.spawn_batch(caller, request, ignore_used_key=is_new_call)
        )
        children = [self.tree.get_session(child_id) for child_id in batch.children]
        results = await self._collect_results(caller, children, timeout)
        reused_ids = set(batch.reused)
        for result in results.results:
            result.reused = result.child_session_id in reused_ids
            if earlier and not is_new_call:
                result.warnings = [*result.warnings, prompts.REPEATED]
        return results

    def _get_parent(self, caller: Caller, environment: CallerEnvironment | None) -> Node:
        parent = self.tree.get_caller_session(caller)
        if caller.role == "user" and environment:
            self.runs.set_environment(parent, environment)
        return parent

    def _find_replay(self, caller: Caller) -> Replay | None:
        child = self.tree.unfinished.get(caller.session_id or "")
        return child.replay if child and caller.role == "kernel" else None

    def _derive_key(self, caller: Caller, parent: Node, request: requests.Delegate) -> str:
        """Lets a repeated MCP call, or restarted code, find the children that it started."""
        digest = hash_call(request)
        if caller.role != "kernel":
            return f"call-{digest}"
        call_counts = self.attempts.get_kernel(parent).call_counts
        call_counts[digest] += 1
        return f"kernel-{digest}-{call_counts[digest]}"

    def _is_expired(self, batch: Batch) -> bool:
        is_old = time.time() - batch.created > _RETRY_WINDOW_SECONDS
        return is_old and all(self.tree.get_session(child).collected for child in batch.children)

    async def retry_children(self, caller: Caller, request: requests.Retry) -> Results:
        parent, sessions = self._get_parent(caller, request.environment), self.store.sessions
        successors = {node.retry_of: node for node in sessions.list_children(parent.id)}

        def find_latest(node: Node) -> Node:
            while node.id in successors:
                node = successors[node.id]
            return node

        children = [find_latest(node) for node in self._resolve_children(caller, request.children)]
        if failed := {node.id: node for node in children if node.state is State.FAILED}:
            specs = [sessions.get_spec(node_id) for node_id in failed]
            call = requests.Delegate(
                requests=[
                    spec.request.model_dump(exclude_defaults=True)
                    | ({"notebook": spec.notebook_id} if spec.notebook_id else {})
                    | ({"backend": spec.route.backend} if spec.route.agent else {})
                    for spec in specs
                ],
                idempotency_key=f"retry-{hash_json(list(failed))}",
            )
            if replay := self._find_replay(caller):
                attempts = await replay.children.resolve_call(parent, call, is_retry=True)
            elif any(spec.assignment.replay for spec in specs):  # Their programs are not stored.
                raise Conflict("A child of a rerun cannot be retried. Start the rerun again.")
            else:
                assignments, previous = [spec.assignment for spec in specs], list(failed.values())
                batch = await self.spawner.spawn_batch(
                    caller, call, assignments, previous_attempts=previous
                )
                attempts = [self.tree.get_session(child_id) for child_id in batch.children]
            successors.update(zip(failed, attempts, strict=True))
        timeout = request.timeout if request.wait else 0
        return await self._collect_results(caller, [*map(find_latest, children)], timeout)

    async def collect_children(self, caller: Caller, request: requests.Collect) -> Results:
        children = self._resolve_children(caller, request.children)
        return await self._collect_results(caller, children, request.timeout)

    async def get_progress(self, caller: Caller, request: requests.WatchProgress) -> Progress:
        children = self._resolve_children(caller, request.children)
        await self._wait_for_children(caller, children, request.timeout)
        states = Counter[str](child.state for child in children)
        return Progress(states=states, revision=self.store.events.cursor)

    async def list_children(self, caller: Caller, request: requests.Children) -> Results:
        children = self._resolve_children(caller, None)
        return Results(results=await self._load_results(caller, children, payload=False))

    async def stop_children(self, caller: Caller, request: requests.StopChild) -> Results:
        """The children are cancelled before this first suspends."""
        if request.descendants != "stop" and caller.role != "user":
            raise Forbidden("Only the user can leave descendants running. Leave out `descendants`.")
        nodes = self._resolve_children(caller, request.children)
        reason = request.reason or (
            "Stopped by the user." if caller.role == "user" else "Stopped by its parent."
        )
        ending = [*self.lifecycle.stop_session(node, reason, request.descendants) for node in nodes]
        await self.tree.wait_until_finished(*ending)
        children, payload = [node for node in nodes if node.parent_id], caller.role not in AGENTS
        return Results(
            results=await self._load_results(caller, children or ending, payload=payload)
        )

    async def get_stats(self, caller: Caller, request: requests.DelegationStats) -> Stats:
        node = self.tree.get_caller_session(caller)
        states = self.store.sessions.count_children(node.id)
        return Stats(
            states=states,
            total=sum(states.values()),
            running=states.get(State.RUNNING, 0) + states.get(State.DISPATCHING, 0),
            queued=states.get(State.CREATED, 0),
            depth=node.depth,
            limits=self.settings.model_dump(
                include={"max_depth", "max_fan_out", "max_children", "max_running"}
            ),
            remaining_children=self.spawner.count_remaining_children(node),
            spent=node.spent,
            unreported=node.unreported,
            budget=node.budget,
        )

    def _resolve_children(self, caller: Caller, references: Sequence[str] | None) -> list[Node]:
        if references is None:
            return self.store.sessions.list_children(self.tree.get_caller_session(caller).id)
        return [self.tree.resolve_reference(caller, reference) for reference in references]

    async def _wait_for_children(
        self, caller: Caller, children: Sequence[Node], timeout: float | None
    ) -> None:
        """A message ends an agent's wait early."""
        tree = self.tree
        pending = [child for child in children if child.id in tree.unfinished]
        if not pending or timeout == 0:
            return
        with self.budgets.pause_clock(caller.session_id), suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                if caller.role not in AGENTS:
                    await tree.wait_until_finished(*pending)
                    return
                node = tree.get_caller_session(caller)
                await tree.wait_until(
                    node.id,
                    lambda: (
                        self.mailbox.has_messages(node)
                        or not any(child.id in tree.unfinished for child in pending)
                    ),
                )

    async def _collect_results(
        self, caller: Caller, children: Sequence[Node], timeout: float | None
    ) -> Results:
        tree, is_agent = self.tree, caller.role in AGENTS
        if root_names := [child.name for child in children if not child.parent_id]:
            raise Conflict(f"{root_names[0]!r} is a run's root, not a child. Name its children.")
        await self._wait_for_children(caller, children, timeout)
        # The files of a child that was just stopped are still being stored.
        await tree.wait_until_finished(*(child for child in children if child.state in TERMINAL))
        results = await self._load_results(caller, children, payload=True)
        for child, result in zip(children, results, strict=True):
            if child.parent_id != caller.session_id:
                continue
            if result.status == "running":
                if is_agent and self.mailbox.find_question(child):
                    result.warnings.append(prompts.AWAITS_ANSWER)
                continue
            if is_agent:
                parent = tree.get_caller_session(caller)
                await self.artifact_operations.bind_result(parent, child, result)
            if not child.collected:
                child.collected = True
                tree.record_event(child, "orchestrator.result.collected")
        messages = self.mailbox.take_messages(tree.get_caller_session(caller)) if is_agent else []
        return Results(results=results, messages=messages)

    async def _load_results(
        self, caller: Caller, children: Sequence[Node], *, payload: bool
    ) -> list[ResultInfo]:
        results = []
        for count, child in enumerate(children, 1):
            results.append(load_result(self.store, caller, child, payload=payload))
            if count % 250 == 0:
                await asyncio.sleep(0)
        return results
