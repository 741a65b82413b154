"""Stores the items that wait for the user, with their events. It changes no child's state."""

import json
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from osorch.contracts.errors import NotFound
from osorch.contracts.results import Item, ItemKind, Node
from osorch.service.tree import SessionTree
from osorch.store.codec import encode_json, generate_id
from osorch.store.project import Store


def redact_record(store: Store, record: object) -> Any:
    """Return `record` as JSON data, with its secrets masked."""
    return json.loads(store.redactor(encode_json(record)))


@dataclass
class PendingItems:
    store: Store
    tree: SessionTree

    def build_item(self, node: Node, kind: ItemKind, title: str, action: Mapping[str, Any]) -> Item:
        return Item(
            id=generate_id("p"),
            kind=kind,
            root_id=node.root_id,
            session_id=node.id,
            session_name=node.name,
            title=self.store.redactor(title),
            action=redact_record(self.store, dict(action)),
            created=time.time(),
        )

    def open_item(self, node: Node, item: Item) -> None:
        self.store.items.save_item(item)
        event_type = "orchestrator.decision.requested"
        self.tree.record_event(node, event_type, item_id=item.id, kind=item.kind)

    def get_item(self, item_id: str) -> Item:
        if item := self.store.items.find_by_id(item_id):
            return item
        raise NotFound(f"No item {item_id!r} is in this project. `osorch pending` lists them.")

    def list_open_items(self, node: Node) -> list[Item]:
        items = self.store.items.list_for_session(node.id)
        return [item for item in items if item.status == "pending"]

    def close_item(self, item: Item) -> None:
        """Save `item`, which has its final status or else is withdrawn."""
        item.status = "withdrawn" if item.status == "pending" else item.status
        item.decided = time.time()
        self.store.items.save_item(item)
        self.tree.record_event(
            self.tree.get_session(item.session_id),
            "orchestrator.decision.made",
            item_id=item.id,
            kind=item.kind,
            status=item.status,
            through=item.decided_through,
        )
        self.tree.notify_session(item.session_id)
