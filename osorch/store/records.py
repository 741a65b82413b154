"""The small records: events, pending items, undelivered messages and documents."""

import time
from dataclasses import dataclass
from typing import Any

from osorch.contracts.results import Event, Item, Message, Node
from osorch.store.codec import decode_json, encode_json
from osorch.store.database import Database

PROJECT_SCOPE = ""
"""The `root_id` of documents that belong to no run."""


class EventLog:
    def __init__(self, database: Database) -> None:
        self._database = database
        self.cursor: int = database.fetch_value("SELECT revision FROM clock")
        """The latest revision. Event ids are revisions, so they increase but have gaps."""

    def allocate_revision(self) -> int:
        self.cursor += 1
        self._database.defer_write("clock", self._save_cursor)
        return self.cursor

    def _save_cursor(self) -> None:
        self._database.execute_write("UPDATE clock SET revision = ?", self.cursor)

    def append_event(self, event_type: str, node: Node, data: dict[str, Any]) -> int:
        event = Event(
            id=self.allocate_revision(),
            type=event_type,
            time=time.time(),
            root_id=node.root_id,
            session_id=node.id,
            data=data,
        )
        self._database.insert_row("events", event.id, node.root_id, encode_json(event))
        return event.id

    def list_after(self, cursor: int, root_id: str | None, limit: int) -> list[Event]:
        condition, arguments = ("AND root_id = ?", [root_id]) if root_id else ("", [])
        sql = f"SELECT body FROM events WHERE id > ? {condition} ORDER BY id LIMIT ?"
        return self._database.fetch_records(Event, sql, cursor, *arguments, limit)


@dataclass
class Items:
    database: Database

    def save_item(self, item: Item) -> None:
        self.database.execute_write(
            "INSERT INTO items VALUES (?1, ?2, ?3, ?4, ?5) "
            "ON CONFLICT (id) DO UPDATE SET status = ?4, body = ?5",
            *(item.id, item.root_id, item.session_id, item.status, encode_json(item)),
        )

    def find_by_id(self, item_id: str) -> Item | None:
        return self.database.fetch_record(Item, "SELECT body FROM items WHERE id = ?", item_id)

    def list_for_session(self, session_id: str) -> list[Item]:
        return self._select_items("session_id = ?", session_id)

    def list_pending(self, root_id: str | None = None) -> list[Item]:
        return self._select_items("status = 'pending' AND (?1 IS NULL OR root_id = ?1)", root_id)

    def _select_items(self, condition: str, *arguments: Any) -> list[Item]:
        sql = f"SELECT body FROM items WHERE {condition} ORDER BY rowid"
        return self.database.fetch_records(Item, sql, *arguments)


@dataclass
class Inbox:
    database: Database

    def add_message(
        self, recipient_id: str, sender_id: str, sender_name: str, kind: str, text: str
    ) -> Message:
        message_id = (self.database.fetch_value("SELECT max(id) FROM messages") or 0) + 1
        message = Message(
            id=message_id, sender_id=sender_id, sender_name=sender_name, kind=kind, text=text
        )
        self.database.insert_row("messages", message_id, recipient_id, encode_json(message))
        return message

    def list_undelivered(self, recipient_id: str) -> list[Message]:
        sql = "SELECT body FROM messages WHERE session_id = ? ORDER BY id"
        return self.database.fetch_records(Message, sql, recipient_id)

    def remove_message(self, message: Message) -> None:
        self.database.execute_write("DELETE FROM messages WHERE id = ?", message.id)


@dataclass
class Documents:
    database: Database

    def put_document(self, root_id: str, kind: str, key: str, record: Any) -> None:
        self.database.execute_write(
            "INSERT INTO documents VALUES (?1, ?2, ?3, ?4) "
            "ON CONFLICT (root_id, kind, key) DO UPDATE SET body = ?4",
            *(root_id, kind, key, encode_json(record)),
        )

    def find_document[T](self, root_id: str, kind: str, key: str, record_type: type[T]) -> T | None:
        sql = "SELECT body FROM documents WHERE root_id = ? AND kind = ? AND key = ?"
        return self.database.fetch_record(record_type, sql, root_id, kind, key)

    def list_documents[T](self, root_id: str, kind: str, record_type: type[T]) -> dict[str, T]:
        """Return the records by key, in insertion order."""
        sql = "SELECT key, body FROM documents WHERE root_id = ? AND kind = ? ORDER BY rowid"
        rows = self.database.fetch_rows(sql, root_id, kind)
        return {key: decode_json(record_type, body) for key, body in rows}

    def remove_document(self, root_id: str, kind: str, key: str) -> None:
        sql = "DELETE FROM documents WHERE root_id = ? AND kind = ? AND key = ?"
        self.database.execute_write(sql, root_id, kind, key)
