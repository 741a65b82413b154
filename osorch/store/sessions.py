"""The records of sessions: nodes, specs, outcomes, adoptions and batches."""

from collections.abc import Iterable
from typing import Any
from weakref import WeakValueDictionary, finalize

from osorch.contracts.errors import DamagedStore
from osorch.contracts.records import Batch, Outcome, Spec
from osorch.contracts.results import Node
from osorch.store.codec import decode_json, encode_json, encode_typed
from osorch.store.database import Database

_IS_UNFINISHED = "parent_id IS NOT NULL AND state NOT IN ('completed', 'failed', 'cancelled')"
_HAS_PARENT = "(parent_id = ?1 OR id IN (SELECT child_id FROM adoptions WHERE parent_id = ?1))"
_SESSION_TABLES = ("specs", "outcomes", "entries", "sweep_items", "artifacts", "items", "messages")


class Sessions:
    def __init__(self, database: Database) -> None:
        self._database = database
        # An identity map: one object per session, so that every holder sees each change.
        self._nodes: WeakValueDictionary[str, Node] = WeakValueDictionary()
        self._specs: dict[str, Spec] = {}

    def insert_node(self, node: Node, spec: Spec | None = None) -> None:
        self._nodes[node.id] = node
        columns = (node.id, node.root_id, node.parent_id, node.name, node.state, node.revision)
        self._database.insert_row("sessions", None, *columns, encode_typed(Node, node))
        if spec:
            self._cache_spec(node, spec)
            artifact_ids = [spec.notebook_id, *(binding.artifact_id for binding in spec.inputs)]
            self._database.insert_row(
                "specs", node.id, spec.reuse_key, encode_json(artifact_ids), encode_json(spec)
            )

    def save_node(self, node: Node) -> None:
        def update_row() -> None:
            sql = "UPDATE sessions SET state = ?, revision = ?, body = ? WHERE id = ?"
            body = encode_typed(Node, node)
            self._database.execute_write(sql, node.state, node.revision, body, node.id)

        self._database.defer_write(node.id, update_row)

    def find_by_id(self, session_id: str) -> Node | None:
        return self._nodes.get(session_id) or self._select_newest("id = ?", session_id)

    def find_by_name(self, name: str, parent_id: str | None = None) -> Node | None:
        """Return the newest match among the children of `parent_id`, or else in the project."""
        if parent_id:
            return self._select_newest(f"name = ?2 AND {_HAS_PARENT}", parent_id, name)
        return self._select_newest("name = ?", name)

    def list_children(self, parent_id: str) -> list[Node]:
        """Return the direct children, including reused ones."""
        return self._select_nodes(f"{_HAS_PARENT} ORDER BY position", parent_id)

    def list_child_ids(self, parent_id: str) -> list[str]:
        return self._select_ids(_HAS_PARENT, parent_id)

    def sort_by_creation(self, session_ids: Iterable[str]) -> list[str]:
        condition = "id IN (SELECT value FROM json_each(?))"
        return self._select_ids(condition, encode_json(list(session_ids)))

    def list_for_run(self, root_id: str, after: int = -1) -> list[Node]:
        return self._select_nodes("root_id = ? AND revision > ? ORDER BY position", root_id, after)

    def list_roots_with_work(self, limit: int) -> list[Node]:
        """Return the roots that have children or items, most recently changed first."""
        return self._select_nodes(
            """parent_id IS NULL AND (
                EXISTS (SELECT 1 FROM sessions AS child WHERE child.parent_id = sessions.id)
                OR id IN (SELECT parent_id FROM adoptions) OR id IN (SELECT root_id FROM items)
            ) ORDER BY revision DESC LIMIT ?""",
            limit,
        )

    def list_unfinished(self) -> list[Node]:
        return self._select_nodes(f"{_IS_UNFINISHED} ORDER BY position")

    def count_children(self, parent_id: str) -> dict[str, int]:
        return self._count_by_state("parent_id = ?", parent_id)

    def count_descendants(self, root_id: str) -> dict[str, int]:
        return self._count_by_state("root_id = ? AND parent_id IS NOT NULL", root_id)

    def list_completed_by_reuse_key(self, reuse_key: str) -> list[Node]:
        return self._select_nodes(
            "id IN (SELECT session_id FROM specs WHERE reuse_key = ?) AND state = 'completed' "
            "ORDER BY position DESC",
            reuse_key,
        )

    def adopt_child(self, parent_id: str, child_id: str) -> None:
        sql = "INSERT OR IGNORE INTO adoptions VALUES (?, ?)"
        self._database.execute_write(sql, parent_id, child_id)

    def list_adoptions(self, root_id: str) -> list[tuple[str, str]]:
        """Return (parent id, child id) for each child that a session of the run reused."""
        return self._database.fetch_rows(
            "SELECT adoptions.parent_id, child_id FROM adoptions CROSS JOIN sessions "
            "ON id = adoptions.parent_id WHERE root_id = ?",
            root_id,
        )

    def get_spec(self, session_id: str) -> Spec:
        """Return a child's spec, which is cached for as long as its `Node` is in memory."""
        if not (spec := self._specs.get(session_id)):
            sql = "SELECT body FROM specs WHERE session_id = ?"
            spec = self._fetch_required(Spec, sql, session_id)
            if node := self._nodes.get(session_id):
                self._cache_spec(node, spec)
        return spec

    def _cache_spec(self, node: Node, spec: Spec) -> None:
        self._specs[node.id] = spec
        finalize(node, self._specs.pop, node.id, None)

    def get_outcome(self, session_id: str) -> Outcome:
        sql = "SELECT body FROM outcomes WHERE session_id = ?"
        return self._database.fetch_record(Outcome, sql, session_id) or Outcome()

    def set_outcome(self, session_id: str, outcome: Outcome) -> None:
        sql = "REPLACE INTO outcomes VALUES (?, ?)"
        self._database.execute_write(sql, session_id, encode_json(outcome))

    def add_batch(self, batch: Batch) -> None:
        body = encode_json(batch)
        self._database.insert_row("batches", batch.id, batch.parent_id, batch.key, body)

    def get_batch(self, batch_id: str) -> Batch:
        return self._fetch_required(Batch, "SELECT body FROM batches WHERE id = ?", batch_id)

    def find_batch_by_key(self, parent_id: str, key: str) -> Batch | None:
        sql = "SELECT body FROM batches WHERE parent_id = ? AND key = ? ORDER BY rowid DESC LIMIT 1"
        return self._database.fetch_record(Batch, sql, parent_id, key)

    def remove_run(self, root_id: str) -> None:
        execute = self._database.execute_write
        in_run = "IN (SELECT id FROM sessions WHERE root_id = ?)"
        for table in _SESSION_TABLES:
            execute(f"DELETE FROM {table} WHERE session_id {in_run}", root_id)
        for table in ("adoptions", "batches"):
            execute(f"DELETE FROM {table} WHERE parent_id {in_run}", root_id)
        for table in ("events", "documents", "sessions"):
            execute(f"DELETE FROM {table} WHERE root_id = ?", root_id)
        for node in [node for node in self._nodes.values() if node.root_id == root_id]:
            del self._nodes[node.id]

    def list_dependent_runs(self, root_id: str) -> list[str]:
        """Return the other runs that reused a child of this one, or took its artifact as input."""
        return self._database.fetch_column(
            """
            WITH members AS (SELECT id FROM sessions WHERE root_id = ?1)
            SELECT DISTINCT root_id FROM sessions WHERE root_id != ?1 AND id IN (
                SELECT parent_id FROM adoptions WHERE child_id IN members
                UNION
                SELECT specs.session_id FROM specs, json_each(specs.artifact_ids) AS input
                JOIN artifacts ON artifacts.id = input.value WHERE artifacts.session_id IN members
            )
            """,
            root_id,
        )

    def _fetch_required[T](self, record_type: type[T], sql: str, record_id: str) -> T:
        if (record := self._database.fetch_record(record_type, sql, record_id)) is None:
            raise DamagedStore.from_cause(f"it has no {record_type.__name__} for {record_id}")
        return record

    def _count_by_state(self, condition: str, *arguments: Any) -> dict[str, int]:
        self._database.flush_deferred()
        sql = f"SELECT state, count(*) FROM sessions WHERE {condition} GROUP BY state"
        return dict(self._database.fetch_rows(sql, *arguments))

    def _select_ids(self, condition: str, *arguments: Any) -> list[str]:
        sql = f"SELECT id FROM sessions WHERE {condition} ORDER BY position"
        return self._database.fetch_column(sql, *arguments)

    def _select_newest(self, condition: str, *arguments: Any) -> Node | None:
        nodes = self._select_nodes(f"{condition} ORDER BY position DESC LIMIT 1", *arguments)
        return nodes[0] if nodes else None

    def _select_nodes(self, condition: str, *arguments: Any) -> list[Node]:
        self._database.flush_deferred()
        sql = f"SELECT id, body FROM sessions WHERE {condition}"
        return [
            self._nodes.get(node_id) or self._nodes.setdefault(node_id, decode_json(Node, body))
            for node_id, body in self._database.fetch_rows(sql, *arguments)
        ]
