"""The operations that send messages between a parent and its direct children."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass

from osorch.contracts.errors import Conflict, Forbidden, NotFound
from osorch.contracts.operations.delegation import ReadMessages, SendMessage
from osorch.contracts.operations.table import Caller
from osorch.contracts.results import PARKED, TERMINAL, Delivery, Message, Node
from osorch.rules import permissions, prompts, topology
from osorch.rules.lifecycle import ChildEvent, ProcessPhase
from osorch.service.budget_tracker import BudgetTracker
from osorch.service.lifecycle import Lifecycle
from osorch.service.mailbox import Mailbox
from osorch.service.ports import WorkPolicy
from osorch.service.supervisor import AttemptSupervisor
from osorch.service.tree import SessionTree
from osorch.store.project import Store


@dataclass
class Messaging:
    store: Store
    tree: SessionTree
    budgets: BudgetTracker
    mailbox: Mailbox
    lifecycle: Lifecycle
    policy: WorkPolicy
    attempts: AttemptSupervisor

    async def send_message(self, caller: Caller, request: SendMessage) -> Delivery:
        tree, by_user = self.tree, caller.role == "user"
        recipient = self._resolve_recipient(caller, request.target)
        sender = tree.get_session(caller.session_id or recipient.root_id)
        kind = topology.resolve_message_kind(sender, recipient, request.kind, by_user=by_user)
        if kind in topology.UPWARD:
            return self._send_to_parent(sender, recipient, kind, request.message)
        if recipient.state in TERMINAL or tree.get_phase(recipient) is ProcessPhase.CLOSING:
            kind = request.kind or "resume"
            _check_resumable(recipient, kind, None if by_user else sender)
            await tree.wait_until_finished(recipient)
            self.policy.check_may_work(recipient)
            if shortage := self.budgets.find_shortage(recipient):
                raise Conflict(str(shortage))
        name = prompts.USER if by_user else ""
        self.mailbox.post_message(sender, recipient, kind, request.message, sender_name=name)
        return await self._deliver_to_child(recipient)

    def _resolve_recipient(self, caller: Caller, target: str) -> Node:
        parent_id = self.tree.get_caller_session(caller).parent_id if caller.session_id else None
        if target in ("parent", parent_id):
            if not parent_id:
                raise Conflict("A root has no parent. Name one of its children.")
            return self.tree.get_session(parent_id)
        try:
            return self.tree.resolve_reference(caller, target)
        except NotFound:
            if caller.role == "user":
                raise
            raise Forbidden(topology.NO_EDGE) from None

    def _send_to_parent(self, child: Node, parent: Node, kind: str, text: str) -> Delivery:
        can_answer = parent.kind == "coordinator" or (parent.agent and parent.state not in TERMINAL)
        if kind == "question" and child.state in TERMINAL:  # Its processes are still exiting.
            raise Conflict(f"{child.name!r} has ended, so it cannot ask a question.")
        if kind == "question" and not can_answer:
            self.lifecycle.ask_question(child, text)
            note = "The user was asked. End your turn and wait."
            return Delivery(outcome="asked_user", note=note)
        self.mailbox.post_message(child, parent, kind, text)
        if kind == "question":
            return Delivery(outcome="queued", note="Your parent was asked. End your turn and wait.")
        return Delivery(outcome="queued", note="It is in your parent's messages.")

    async def _deliver_to_child(self, child: Node) -> Delivery:
        if child.state in TERMINAL:
            self.lifecycle.handle_event(child, ChildEvent.RESUMED)
            note = "It is running again. Collect it for the new result."
            return Delivery(outcome="resumed", note=note)
        await self.store.database.wait_until_synced()
        runner = self.attempts.agent_runners.get(child.id)
        if runner and await runner.steer_turn():
            return Delivery(outcome="steered", note="It was put into the running turn.")
        if child.state in PARKED:
            note = "It still waits for the user's decision, and will read this afterwards."
        elif child.agent:
            note = "It will read this at its next turn."
        else:
            note = "It will read this if its code calls messages()."
        return Delivery(outcome="queued", note=note)

    async def read_messages(self, caller: Caller, request: ReadMessages) -> list[Message]:
        node = self.tree.get_caller_session(caller)
        with suppress(TimeoutError):
            async with asyncio.timeout(request.timeout):
                await self.tree.wait_until(node.id, lambda: self.mailbox.has_messages(node))
        return self.mailbox.take_messages(node)


def _check_resumable(child: Node, kind: str, parent: Node | None) -> None:
    """`parent` is None if the user sends the message."""
    if not child.agent:
        raise Conflict(f"{child.name!r} ran code and has ended. Use `retry`, or delegate again.")
    if kind != "resume":
        raise Conflict(f'{child.name!r} has ended. Send kind "resume" to start it again.')
    if child.started is None:
        raise Conflict(f"{child.name!r} never started, so it cannot resume. Delegate it again.")
    if parent and (
        child.failure == "denied"
        or permissions.exceeds_ceiling(child.permission_profile, parent.permission_profile)
    ):
        raise Forbidden(
            f"The user decided what {child.name!r} may do, so only the user can resume it. "
            "Delegate the new task instead."
        )
