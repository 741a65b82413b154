"""The user's decisions and their effect on a parked child. No agent's operation can make one."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from osorch.contracts.errors import Conflict, InvalidRequest
from osorch.contracts.operations.supervision import Answer, Decide, ListPending
from osorch.contracts.operations.table import Caller
from osorch.contracts.results import PARKED, Item, Node
from osorch.contracts.transcript import DecisionNote
from osorch.rules import prompts
from osorch.rules.lifecycle import ChildEvent, ProcessPhase
from osorch.service.lifecycle import ChildFailure, Lifecycle
from osorch.service.mailbox import Mailbox
from osorch.service.pending_items import PendingItems
from osorch.service.tree import SessionTree
from osorch.store.project import Store

_CARRIED_DOCUMENTS = "carried_decision"


@dataclass
class Decisions:
    store: Store
    tree: SessionTree
    items: PendingItems
    mailbox: Mailbox
    lifecycle: Lifecycle

    async def list_pending(self, caller: Caller, request: ListPending) -> list[Item]:
        root_id = self.tree.get_caller_session(caller).root_id if caller.session_id else None
        return self.store.items.list_pending(root_id)

    async def decide_item(self, caller: Caller, request: Decide) -> Item:
        """This never suspends, so the caller's next writes are in the same commit."""
        item = self.items.get_item(request.item_id)
        if item.kind == "question" and request.approve:
            raise InvalidRequest(f"{item.id} is a question. Answer it, or deny it.")
        status: Literal["approved", "denied"] = "approved" if request.approve else "denied"
        return self._resolve_item(caller, item, status, request.reason)

    async def answer_question(self, caller: Caller, request: Answer) -> Item:
        item = self.items.get_item(request.item_id)
        if item.kind != "question":
            raise InvalidRequest(f"{item.id} is no question. Approve it, or deny it.")
        return self._resolve_item(caller, item, "answered", request.text)

    def _resolve_item(
        self,
        caller: Caller,
        item: Item,
        status: Literal["approved", "denied", "answered"],
        answer: str | None,
    ) -> Item:
        answer = answer and self.store.redactor(answer)
        if item.status == status and (status != "answered" or item.answer == answer):
            return item
        if item.status != "pending":
            raise Conflict(
                f"{item.id} is already {item.status}. `osorch pending` lists open items."
            )
        item.status, item.answer, item.decided_through = status, answer, caller.interface
        note, text = DecisionNote(item_id=item.id, answer=answer), f"The user {status} this"
        self.store.transcripts.append_entry(item.session_id, note, f"{text}: {item.title}")
        self._close_item(item)
        return item

    def withdraw_item(self, item_id: str) -> Item:
        item = self.items.get_item(item_id)
        if item.status == "pending":
            self._close_item(item)
        return item

    def _close_item(self, item: Item) -> None:
        self.items.close_item(item)
        node = self.tree.get_session(item.session_id)
        if item.kind == "question" and item.status != "withdrawn":
            text = item.answer if item.status == "answered" else "The user declined to answer."
            root = self.tree.get_session(node.root_id)
            self.mailbox.post_message(root, node, "clarify", text or "", sender_name=prompts.USER)
        if node.state not in PARKED:
            return
        if self.tree.get_phase(node) is ProcessPhase.IDLE:
            was_working = node.agent and node.started is not None and item.kind != "recovery"
            if item.status == "denied" and not was_working:
                reason = f" ({item.answer})" if item.answer else ""
                message = f"The user denied this{reason}: {item.title}"
                self.lifecycle.fail_child(node, ChildFailure("denied", message))
                return
            if was_working and item.kind == "permission":
                self.store.documents.put_document(node.root_id, _CARRIED_DOCUMENTS, item.id, item)
        if not self.items.list_open_items(node):
            self.lifecycle.handle_event(node, ChildEvent.UNPARKED)

    def list_carried_decisions(self, node: Node) -> list[Item]:
        """Return what the user decided for an agent whose process died while it was asking."""
        items = self.store.documents.list_documents(node.root_id, _CARRIED_DOCUMENTS, Item)
        return [item for item in items.values() if item.session_id == node.id]

    async def ask_permission(self, node: Node, title: str, action: Mapping[str, Any]) -> bool:
        """Park `node` until the user decides. Cancelling this withdraws the request."""
        new = self.items.build_item(node, "permission", title, action)
        for item in self.list_carried_decisions(node):
            if (item.title, item.action) == (new.title, new.action):
                self.store.documents.remove_document(item.root_id, _CARRIED_DOCUMENTS, item.id)
                break
        else:
            item = self.lifecycle.ask_user(node, "permission", title, action)
        try:
            await self.tree.wait_until(
                node.id, lambda: self.items.get_item(item.id).status != "pending"
            )
        finally:
            if not self.tree.is_suspended:
                self.withdraw_item(item.id)
        await self.store.database.wait_until_synced()
        return self.items.get_item(item.id).status == "approved"
