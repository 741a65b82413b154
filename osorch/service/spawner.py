"""Creates a batch of children: all of them, or none."""

import secrets
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from osorch.contracts.delegation import DelegateRequest
from osorch.contracts.errors import Conflict, PreflightError, RequestViolation
from osorch.contracts.operations.delegation import Delegate
from osorch.contracts.operations.table import Caller
from osorch.contracts.records import Assignment, Batch
from osorch.contracts.results import TERMINAL, Node, State, Usage
from osorch.contracts.settings import Settings
from osorch.contracts.transcript import StartedChildren
from osorch.rules import permissions
from osorch.rules.lifecycle import ChildEvent
from osorch.service.artifact_service import ArtifactService
from osorch.service.budget_tracker import BudgetTracker
from osorch.service.lifecycle import Lifecycle
from osorch.service.ports import Replay, WorkPolicy
from osorch.service.preflight import PreflightFactory, PreparedChild
from osorch.service.tree import SessionTree
from osorch.store.codec import generate_id, hash_json
from osorch.store.project import Store


def hash_call(call: Delegate) -> str:
    return hash_json([call.requests, call.policy, call.quorum, call.reuse])


@dataclass
class Spawner:
    settings: Settings
    store: Store
    tree: SessionTree
    artifacts: ArtifactService
    budgets: BudgetTracker
    lifecycle: Lifecycle
    policy: WorkPolicy
    create_preflight: PreflightFactory

    def find_batch(self, parent: Node, call: Delegate) -> Batch | None:
        """Return the batch that this call's idempotency key has already started."""
        key = call.idempotency_key
        batch = self.store.sessions.find_batch_by_key(parent.id, key) if key else None
        if batch and batch.fingerprint != hash_call(call):
            raise Conflict(
                f"The idempotency key {key!r} was used for other requests. Use a new one."
            )
        return batch

    async def spawn_batch(
        self,
        caller: Caller,
        call: Delegate,
        assignments: Sequence[Assignment] = (),
        *,
        previous_attempts: Sequence[Node] = (),
        ignore_used_key: bool = False,
        check_may_work: Callable[[Node], None] | None = None,
        replay: Replay | None = None,
    ) -> Batch:
        """The caller's writes up to its next suspension are committed with the children.

        `check_may_work` replaces the `WorkPolicy`'s check of the parent.
        """
        parent = self.tree.get_caller_session(caller)
        check_may_work = check_may_work or self.policy.check_may_work
        if (used_batch := self.find_batch(parent, call)) and not ignore_used_key:
            return used_batch
        check_may_work(parent)
        self._check_call(parent, call)
        preflight = self.create_preflight(caller, parent)
        prepared = await preflight.prepare_children(call.requests, assignments)

        # Nothing below suspends, so the checks still hold when the children are written.
        if (batch := self.find_batch(parent, call)) and batch != used_batch:
            return batch
        check_may_work(parent)
        self._check_call(parent, call)
        reused = [
            self._find_reusable(caller, parent, child) if call.reuse else None for child in prepared
        ]
        new_children = {index: child for index, child in enumerate(prepared) if not reused[index]}
        self._check_budgets(parent, new_children)
        batch = Batch(
            id=generate_id("b"),
            parent_id=parent.id,
            key=call.idempotency_key,
            fingerprint=hash_call(call),
            policy=call.policy,
            quorum=call.quorum or len(prepared) // 2 + 1,
            children=[],
            reused=[node.id for node in reused if node],
            created=time.time(),
        )
        for index, (child, seed) in enumerate(zip(prepared, _draw_seeds(prepared), strict=True)):
            if not (node := reused[index]):
                previous = previous_attempts[index] if previous_attempts else None
                node = self._create_node(parent, child, batch, seed, previous)
                self._queue_child(parent, node, child, replay)
            elif node.parent_id != parent.id:
                self.store.sessions.adopt_child(parent.id, node.id)
            batch.children.append(node.id)
        self.store.sessions.add_batch(batch)
        self.tree.save_sessions(self.tree.get_ancestor_chain(parent))
        started = StartedChildren(children=batch.children, from_kernel=caller.role == "kernel")
        self.store.transcripts.append_entry(parent.id, started)
        self.lifecycle.track_batch(batch)
        return batch

    async def spawn_replay(
        self, parent: Node, request: DelegateRequest, assignment: Assignment, replay: Replay
    ) -> Node:
        """Start a child whose program is `replay`. The user has granted its permission profile."""
        call = Delegate(requests=[request.model_dump(exclude_unset=True) | {"code": ""}])
        assignments = [replace(assignment, untrusted=True, replay=True)]
        batch = await self.spawn_batch(Caller("user", parent.id), call, assignments, replay=replay)
        return self.tree.get_session(batch.children[0])

    def _check_call(self, parent: Node, call: Delegate) -> None:
        settings, size = self.settings, len(call.requests)
        if parent.state in TERMINAL:
            raise Conflict(f"{parent.name!r} has ended, so it cannot delegate.")
        if parent.depth >= settings.max_depth:
            raise _build_refusal(
                "max_depth",
                f"Children nest {settings.max_depth} deep at most. "
                "Do this part here, or raise Osorch.max_depth.",
            )
        if size > settings.max_fan_out:
            raise _build_refusal(
                "max_fan_out",
                f"{size} requests are over the limit of {settings.max_fan_out}. "
                "Split the batch, or raise Osorch.max_fan_out.",
            )
        if call.quorum and (call.policy != "quorum" or call.quorum > size):
            message = f'A quorum needs policy="quorum", and is at most the {size} requests.'
            raise _build_refusal("quorum", message)

    def _check_budgets(self, parent: Node, children: dict[int, PreparedChild]) -> None:
        if len(children) > (remaining := self.count_remaining_children(parent)):
            raise _build_refusal(
                "max_children",
                f"{len(children)} more children are over the limit, which leaves {remaining}. "
                "Start a new run, or raise Osorch.max_children or the budget.",
            )
        chain = self.tree.get_ancestor_chain(parent)
        reserved: Counter[str] = Counter(children=len(children))
        available: dict[str, float] = {}
        for index, child in children.items():
            budget = child.spec.request.budget
            for name, amount in (budget.get_limits() if budget else {}).items():
                if name not in available:
                    available[name] = self.budgets.reservations.get_available(chain, name)
                reserved.update({name: amount})
                if reserved[name] > available[name] * (1 + 1e-9):
                    raise _build_refusal(
                        "budget",
                        f"The batch would reserve {reserved[name]:g} {name}, "
                        f"and {available[name]:g} are left. Ask for less.",
                        index,
                    )
        agent_indexes = [index for index, child in children.items() if child.spec.route.agent]
        if agent_indexes and (shortage := self.budgets.find_shortage(parent)):
            raise _build_refusal("budget", str(shortage), agent_indexes[0])

    def count_remaining_children(self, parent: Node) -> int:
        chain = self.tree.get_ancestor_chain(parent)
        in_run = self.settings.max_children - chain[-1].spent.get("children", 0)
        return max(0, int(min(in_run, self.budgets.reservations.get_available(chain, "children"))))

    def _find_reusable(self, caller: Caller, parent: Node, child: PreparedChild) -> Node | None:
        """Only the user reuses across parents."""
        sessions, spec = self.store.sessions, child.spec
        candidates = sessions.list_completed_by_reuse_key(spec.reuse_key)
        for node in sorted(candidates, key=lambda node: node.name != spec.request.name):
            if caller.role == "user" or node.parent_id == parent.id:
                outcome = sessions.get_outcome(node.id)
                is_same_software = spec.request.placement == "local" or (
                    outcome.kernel and outcome.kernel.environment == spec.environment
                )
                if is_same_software and self.artifacts.are_intact(outcome.artifact_ids):
                    return node
        return None

    def _create_node(
        self, parent: Node, child: PreparedChild, batch: Batch, seed: int, previous: Node | None
    ) -> Node:
        request, route, redact = child.spec.request, child.spec.route, self.store.redactor
        parent.usage.children += 1
        self.budgets.charge_amounts(parent, {"children": 1})
        number = int(self.tree.get_session(parent.root_id).spent["children"])
        unreported_usage = Usage(input_tokens=None, output_tokens=None, cost_usd=None)
        node = Node(
            id=generate_id("s"),
            root_id=parent.root_id,
            parent_id=parent.id,
            depth=parent.depth + 1,
            name=redact(request.name) if request.name else f"{route.backend}-{number}",
            state=State.CREATED,
            role=child.spec.assignment.role,
            backend=route.backend,
            adapter=route.adapter,
            model=route.model,
            agent=route.agent,
            agent_profile=route.agent_profile,
            permission_profile=child.permission_profile,
            task_preview=redact.format_preview(request.task) if request.task else None,
            seed=seed,
            batch_id=batch.id,
            created=batch.created,
            usage=unreported_usage if route.agent else Usage(),
            budget=child.budget,
        )
        if previous:
            node.name, node.seed = previous.name, previous.seed
            node.attempt, node.retry_of = previous.attempt + 1, previous.id
        self.tree.insert_child(node, child.spec)
        return node

    def _queue_child(
        self, parent: Node, node: Node, child: PreparedChild, replay: Replay | None
    ) -> None:
        self.lifecycle.track_child(node, child.spec, replay)
        profile = node.permission_profile
        if permissions.exceeds_ceiling(profile, parent.permission_profile) and not replay:
            title = f"Run {node.name!r} with {profile} permission, beyond its parent's"
            action = child.spec.request.model_dump(exclude_defaults=True)
            self.lifecycle.ask_user(node, "permission", title, action)
        else:
            self.lifecycle.handle_event(node, ChildEvent.QUEUED)


def _build_refusal(field: str, message: str, index: int | None = None) -> PreflightError:
    return PreflightError([RequestViolation(index, field, message)])


def _draw_seeds(children: Sequence[PreparedChild]) -> list[int]:
    """Return each request's own seed, or a random one that no sibling has."""
    stated = [child.spec.request.seed for child in children]
    drawn = secrets.SystemRandom().sample(range(2**31), len(stated))
    used = set(stated)
    unused = (seed for seed in drawn if seed not in used)
    return [next(unused) if seed is None else seed for seed in stated]
