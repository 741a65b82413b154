"""Messages that wait, durably, for their recipient."""

from collections.abc import Sequence
from dataclasses import dataclass

from osorch.contracts.results import Message, Node
from osorch.contracts.transcript import MessageNote
from osorch.rules.prompts import HOST, USER
from osorch.service.tree import SessionTree
from osorch.store.project import Store

_QUESTION_DOCUMENTS = "question_to_parent"
_DELIVERED_COUNT_DOCUMENTS = "messages_heard"


@dataclass
class Mailbox:
    store: Store
    tree: SessionTree

    def post_message(
        self, sender: Node, recipient: Node, kind: str, text: str, *, sender_name: str = ""
    ) -> None:
        text = self.store.redactor(text)
        if not sender_name:
            # An agent chooses its children's names, and none may pass for the user.
            is_reserved = " ".join(sender.name.lower().split()) in (USER, HOST)
            sender_name = f"session {sender.id}" if is_reserved else sender.name
        self.store.inbox.add_message(recipient.id, sender.id, sender_name, kind, text)
        note = MessageNote(
            sender_id=sender.id, sender_name=sender_name, recipient_id=recipient.id, kind=kind
        )
        for session_id in {sender.id, recipient.id}:
            self.store.transcripts.append_entry(session_id, note, text)
        event_type = "orchestrator.message.sent"
        self.tree.record_event(recipient, event_type, sender_id=sender.id, kind=kind)
        if kind == "question":
            self.store.documents.put_document(sender.root_id, _QUESTION_DOCUMENTS, sender.id, text)
        elif sender.depth < recipient.depth:
            self.close_question(recipient)
        self.tree.notify_session(recipient.id)

    def find_question(self, child: Node) -> str | None:
        """Return what `child` asked a parent that is an agent, until that parent replies."""
        return self.store.documents.find_document(child.root_id, _QUESTION_DOCUMENTS, child.id, str)

    def close_question(self, child: Node) -> None:
        self.store.documents.remove_document(child.root_id, _QUESTION_DOCUMENTS, child.id)

    def has_messages(self, node: Node) -> bool:
        return bool(self.store.inbox.list_undelivered(node.id))

    def take_messages(self, node: Node) -> list[Message]:
        messages = self.store.inbox.list_undelivered(node.id)
        for message in messages:
            self.store.inbox.remove_message(message)
        return messages

    def restore_messages(self, node: Node, messages: Sequence[Message]) -> None:
        for message in (*messages, *self.take_messages(node)):
            self.store.inbox.add_message(
                node.id, message.sender_id, message.sender_name, message.kind, message.text
            )
        self.tree.notify_session(node.id)

    def mark_delivered(self, node: Node) -> None:
        """Call this after an agent's turn, when its thread has every message that it took."""
        undelivered = self.store.inbox.list_undelivered(node.id)
        if count := len(self._list_received(node)) - len(undelivered):
            documents = self.store.documents
            documents.put_document(node.root_id, _DELIVERED_COUNT_DOCUMENTS, node.id, count)

    def take_for_new_process(self, node: Node, *, has_thread: bool) -> list[Message]:
        """Also return the messages that an interrupted turn or a lost thread had taken."""
        self.take_messages(node)
        documents = self.store.documents
        count = documents.find_document(node.root_id, _DELIVERED_COUNT_DOCUMENTS, node.id, int)
        return self._list_received(node)[count if has_thread else 0 :]

    def _list_received(self, node: Node) -> list[Message]:
        return [
            Message(
                id=entry.number,
                sender_id=note.sender_id,
                sender_name=note.sender_name,
                kind=note.kind,
                text=entry.text or "",
            )
            for entry in self.store.transcripts.list_entries(node.id, "note")
            if isinstance(note := entry.data, MessageNote) and note.recipient_id == node.id
        ]
