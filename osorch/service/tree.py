"""The session tree: looks sessions up, saves them with their events, and wakes their waiters."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from osorch.contracts.errors import DamagedStore, InvalidRequest, NotFound
from osorch.contracts.operations.table import Caller
from osorch.contracts.records import Spec
from osorch.contracts.results import TERMINAL, Node
from osorch.rules.lifecycle import ProcessPhase
from osorch.service.ports import Replay
from osorch.store.project import Store


@dataclass
class UnfinishedChild:
    """A child that has not ended, or whose processes and files are still being handled."""

    node: Node
    spec: Spec
    replay: Replay | None = None
    phase: ProcessPhase = ProcessPhase.IDLE
    work: asyncio.Task[None] | None = None
    is_aborted: bool = False


class SessionTree:
    def __init__(self, store: Store) -> None:
        self._store = store
        self.unfinished: dict[str, UnfinishedChild] = {}
        self._unfinished_by_parent: dict[str | None, dict[str, Node]] = {}
        self.is_suspended = False
        """The host is exiting: processes end, and states remain for the next host."""
        self._change_events: dict[str, asyncio.Event] = {}

    def get_session(self, session_id: str) -> Node:
        if node := self._store.sessions.find_by_id(session_id):
            return node
        raise NotFound(f"This project has no session {session_id!r}. `osorch tree` lists them.")

    def get_caller_session(self, caller: Caller) -> Node:
        if not caller.session_id:
            raise InvalidRequest("This needs a session. Open one with open_session, and name it.")
        return self.get_session(caller.session_id)

    def resolve_reference(self, caller: Caller, reference: str) -> Node:
        """Return a session by id or name. Only the user reaches beyond its direct children."""
        node = self._store.sessions.find_by_id(reference)
        if not node and (caller.session_id or caller.role == "user"):
            node = self._store.sessions.find_by_name(reference, caller.session_id)
        if node and (caller.role == "user" or node.parent_id == caller.session_id):
            return node
        scope = "of this project" if caller.role == "user" else "that is a direct child of yours"
        raise NotFound(f"{reference!r} is no session {scope}. `children` lists ids and names.")

    def get_ancestor_chain(self, node: Node) -> list[Node]:
        """Return `node`, then its ancestors up to the root."""
        chain = [node]
        while parent_id := chain[-1].parent_id:
            chain.append(self.get_session(parent_id))
            if chain[-1].depth >= chain[-2].depth:
                raise DamagedStore.from_cause(f"the ancestors of {node.id} are out of order")
        return chain

    def get_phase(self, node: Node) -> ProcessPhase:
        child = self.unfinished.get(node.id)
        return child.phase if child else ProcessPhase.FINISHED

    def list_unfinished(self) -> list[Node]:
        return [child.node for child in self.unfinished.values()]

    def list_unfinished_children(self, node: Node) -> list[Node]:
        return list(self._unfinished_by_parent.get(node.id, {}).values())

    def list_unfinished_descendants(self, node: Node) -> list[Node]:
        return [
            other
            for other in (self.list_unfinished() if node.usage.children else ())
            if other.root_id == node.root_id
            and other.depth > node.depth
            and self.get_ancestor_chain(other)[other.depth - node.depth] is node
        ]

    def add_unfinished(self, child: UnfinishedChild) -> None:
        node = child.node
        self.unfinished[node.id] = child
        self._unfinished_by_parent.setdefault(node.parent_id, {})[node.id] = node

    def remove_unfinished(self, node: Node) -> None:
        del self.unfinished[node.id], self._unfinished_by_parent[node.parent_id][node.id]
        if not self._unfinished_by_parent[node.parent_id]:
            del self._unfinished_by_parent[node.parent_id]
        self.notify_session(node.id)
        self.notify_session(node.parent_id or "")

    def insert_child(self, node: Node, spec: Spec) -> None:
        self._append_event(node, "orchestrator.child.created", {})
        self._store.sessions.insert_node(node, spec)

    def record_event(self, node: Node, event_type: str, **data: Any) -> None:
        """Save `node` with an event, which must contain none of the session's text."""
        self._append_event(node, event_type, data)
        self._store.sessions.save_node(node)

    def _append_event(self, node: Node, event_type: str, data: dict[str, Any]) -> None:
        data |= {
            "parent_id": node.parent_id,
            "depth": node.depth,
            "state": str(node.state),
            "backend": node.backend,
            "model": node.model,
        }
        if node.state in TERMINAL:
            data |= {
                "failure": node.failure,
                "usage": node.usage,
                "artifact_count": node.artifact_count,
            }
        node.revision = self._store.events.append_event(event_type, node, data)

    def save_sessions(self, nodes: Sequence[Node]) -> None:
        """Save `nodes` with a new revision and no event, so that views fetch them again."""
        revision = self._store.events.allocate_revision()
        for node in nodes:
            node.revision = revision
            self._store.sessions.save_node(node)

    async def wait_until_finished(self, *nodes: Node) -> None:
        for node in nodes:
            while node.id in self.unfinished:
                await self._change_events.setdefault(node.id, asyncio.Event()).wait()

    def notify_session(self, session_id: str) -> None:
        """Signal a change of its state, a message, a decision, or its own or a child's end."""
        if event := self._change_events.pop(session_id, None):
            event.set()

    async def wait_until(self, session_id: str, condition: Callable[[], object]) -> None:
        """Wait for a `condition` that can change only when the session is notified."""
        while not condition():
            await self._change_events.setdefault(session_id, asyncio.Event()).wait()
