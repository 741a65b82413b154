"""Applies `rules.lifecycle`: saves each change of state, then carries out its instructions."""

import logging
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from osorch.contracts.errors import BackendError, InvalidRequest, KernelError, OsorchError
from osorch.contracts.operations.delegation import DescendantPolicy
from osorch.contracts.records import Batch, Spec
from osorch.contracts.results import TERMINAL, Item, ItemKind, Node, State
from osorch.rules.lifecycle import EVENT_TYPES, ChildEvent, Instruction, get_transition
from osorch.rules.policies import BatchTally
from osorch.service.budget_tracker import BudgetTracker
from osorch.service.mailbox import Mailbox
from osorch.service.pending_items import PendingItems
from osorch.service.ports import Replay
from osorch.service.scheduler import Scheduler
from osorch.service.tree import SessionTree, UnfinishedChild
from osorch.store.project import Store

log = logging.getLogger(__name__)

_NOTIFY_DOCUMENTS = "notify_when_done"


class ChildFailure(NamedTuple):
    kind: str
    message: str


def classify_error(error: Exception) -> ChildFailure:
    match error:
        case BackendError():
            return ChildFailure(error.failure, str(error))
        case KernelError() | InvalidRequest():
            return ChildFailure("dispatch", str(error))
        case OsorchError():
            return ChildFailure("host", str(error))
        case OSError():
            hint = "Check the disk's space and the project's permissions."
            return ChildFailure("host", f"{error}. {hint}")
    log.error("A child failed through an error in osorch", exc_info=error)
    hint = "The details are in .osorch/host.log."
    return ChildFailure("host", f"osorch itself failed ({error!r}). {hint}")


@dataclass
class Lifecycle:
    store: Store
    tree: SessionTree
    scheduler: Scheduler
    budgets: BudgetTracker
    items: PendingItems
    mailbox: Mailbox
    _open_batches: dict[str | None, tuple[BatchTally, dict[str, Node]]] = field(
        default_factory=dict
    )
    """For each batch that has a policy: its tally and its unfinished children."""

    def track_child(self, node: Node, spec: Spec, replay: Replay | None = None) -> None:
        """Register a child that has not ended, and reserve its budget."""
        self.tree.add_unfinished(UnfinishedChild(node, spec, replay))
        if spec.request.budget:
            chain = self.tree.get_ancestor_chain(node)
            self.budgets.reservations.reserve_budgets(chain, spec.request.budget.get_limits())

    def handle_event(self, node: Node, event: ChildEvent) -> None:
        """This is the only function that changes a child's state."""
        current = node.state, self.tree.get_phase(node)
        state, phase, instructions = get_transition(*current, event)
        if (state, phase) == current and not instructions:
            return
        if node.id not in self.tree.unfinished:
            self.track_child(node, self.store.sessions.get_spec(node.id))
        child = self.tree.unfinished[node.id]
        child.phase = phase
        if state is not node.state:
            node.state, node.ended = state, time.time() if state in TERMINAL else None
            if state is State.RUNNING and node.started is None:
                node.started = time.time()
            self.tree.record_event(node, EVENT_TYPES[state])
            self.tree.notify_session(node.id)
        for instruction in instructions:
            self._execute_instruction(child, instruction)

    def _execute_instruction(self, child: UnfinishedChild, instruction: Instruction) -> None:
        node = child.node
        match instruction:
            case Instruction.ENQUEUE:
                node.failure, node.collected, child.is_aborted = None, False, False
                self.scheduler.enqueue_child(child)
            case Instruction.RELEASE_SLOT:
                self.scheduler.release_slot(child)
            case Instruction.ABORT_WORK:
                child.is_aborted = bool(child.work and child.work.cancel())
            case Instruction.WITHDRAW_ITEMS:
                for item in self.items.list_open_items(node):
                    self.items.close_item(item)
            case Instruction.CANCEL_DESCENDANTS:
                descendants = self.tree.list_unfinished_descendants(node)
                self._cancel_children(descendants, f"Its ancestor {node.name!r} failed.")
            case Instruction.FINISH:
                self._finish_child(node)

    def ask_user(self, node: Node, kind: ItemKind, title: str, action: Mapping[str, Any]) -> Item:
        """Open an item. A child is parked until the user decides it."""
        item = self.items.build_item(node, kind, title, action)
        if node.parent_id:
            event = ChildEvent.PERMISSION_ASKED if kind == "permission" else ChildEvent.USER_ASKED
            self.handle_event(node, event)
        self.items.open_item(node, item)
        return item

    def ask_question(self, child: Node, question: str) -> None:
        """Ask the user, unless the same question is open."""
        title = self.store.redactor(question)
        if all(item.title != title for item in self.items.list_open_items(child)):
            self.ask_user(child, "question", question, {"question": question})

    def fail_child(self, node: Node, failure: ChildFailure) -> None:
        self._end_child(node, ChildEvent.FAILED, failure)

    def stop_session(
        self, node: Node, reason: str, descendants: DescendantPolicy = "stop"
    ) -> list[Node]:
        """Cancel a child or a whole run, and return the sessions that are now ending."""
        unfinished = self.tree.list_unfinished_descendants(node)
        ending = ([node] if node.parent_id else []) + (unfinished if descendants == "stop" else [])
        if descendants == "finish" and unfinished:
            self.store.documents.put_document(node.root_id, _NOTIFY_DOCUMENTS, node.id, True)
        self._cancel_children(ending, reason)
        return ending

    def _cancel_children(self, nodes: Sequence[Node], reason: str) -> None:
        for node in nodes:
            self._end_child(node, ChildEvent.CANCELLED, ChildFailure("stopped", reason))

    def _end_child(self, node: Node, event: ChildEvent, failure: ChildFailure) -> None:
        if node.state not in TERMINAL:
            outcome = self.store.sessions.get_outcome(node.id)
            outcome.error, node.failure = self.store.redactor(failure.message), failure.kind
            self.store.sessions.set_outcome(node.id, outcome)
            self.handle_event(node, event)

    def _finish_child(self, node: Node) -> None:
        chain = self.tree.get_ancestor_chain(node)
        self.budgets.reservations.release_budgets(node.id)
        self.mailbox.close_question(node)
        self.tree.save_sessions(chain)
        self.tree.remove_unfinished(node)
        # Children that outlive their parent would wait for its answer forever.
        for child in self.tree.list_unfinished_children(node):
            if child.state not in TERMINAL and (question := self.mailbox.find_question(child)):
                self.ask_question(child, question)
                self.mailbox.close_question(child)
        if (batch := self._open_batches.get(node.batch_id)) and batch[1].pop(node.id, None):
            batch[0].count_child(node.state)
            self._apply_policy(node.batch_id)
        for ancestor in chain[1:]:
            self._notify_if_descendants_ended(ancestor, chain[-1])

    def _notify_if_descendants_ended(self, node: Node, root: Node) -> None:
        documents = self.store.documents
        if (
            (node.state in TERMINAL or node.kind == "coordinator")
            and documents.find_document(root.id, _NOTIFY_DOCUMENTS, node.id, bool)
            and not self.tree.list_unfinished_descendants(node)
        ):
            documents.remove_document(root.id, _NOTIFY_DOCUMENTS, node.id)
            self.tree.record_event(node, "orchestrator.descendants.finished")
            text = "Its children have ended, and can be collected."
            self.mailbox.post_message(node, root, "report", text)

    def track_batch(self, batch: Batch) -> None:
        """Enforce the batch's policy from now on."""
        if batch.policy == "best_effort":
            return
        tally, unfinished = BatchTally(batch.policy, len(batch.children), batch.quorum), {}
        for child in map(self.tree.get_session, batch.children):
            if child.id in self.tree.unfinished:
                unfinished[child.id] = child
            else:
                tally.count_child(child.state)
        self._open_batches[batch.id] = tally, unfinished
        self._apply_policy(batch.id)

    def _apply_policy(self, batch_id: str | None) -> None:
        tally, unfinished = self._open_batches[batch_id]
        if (reason := tally.find_stop_reason()) or not unfinished:
            del self._open_batches[batch_id]
            for child in unfinished.values():
                self.stop_session(child, reason or "")
