"""One notebook output that displays a run, in every MIME type that a frontend may need."""

import os
import threading
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from html import escape
from pathlib import Path
from typing import Any

lazy from IPython.display import display

from osorch.client import frontend, rendering, text, text_tree, wire
from osorch.client.channel import SessionChannel
from osorch.client.widget.tree_cache import get_tree_cache
from osorch.contracts.discovery import SERVER_ROOT_VARIABLE, is_served
from osorch.contracts.operations import Trait, select_operations
from osorch.contracts.results import TERMINAL, Item
from osorch.formats.text import truncate_middle
lazy from osorch.client.widget.model import TreeWidget

TREE_MIME_TYPE = "application/vnd.osorch.tree+json"
"""JupyterLab renders this from the server, so it needs no kernel."""
_MAX_SNAPSHOT_NODES = 100
_MAX_ITEMS = 5
_COLUMNS = ("name", "id", "state", "backend", "time", "artifacts", "usage")
_cell_views: dict[str, TreeView] = {}
"""The running cell's view of each run. All delegations of a cell share it."""
os.register_at_fork(after_in_child=_cell_views.clear)


@dataclass
class CellScope:
    """The root's children that were created while a cell ran, and others that were returned to it.

    A time interval keeps the saved output small for any number of children.
    """

    since: float
    returned_ids: set[str]
    includes_plan: bool
    until: float | None = None

    def includes_time(self, timestamp: float) -> bool:
        return self.since <= timestamp <= (self.until or timestamp)

    def includes_node(self, node: Any) -> bool:
        is_planned = self.includes_plan and bool(node["role"])
        return node["id"] in self.returned_ids or is_planned or self.includes_time(node["created"])


class TreeView:
    """A run's tree. Without a `scope` it displays the whole run."""

    def __init__(self, channel: SessionChannel, scope: CellScope | None) -> None:
        self._project, self._root_id, self._scope = channel.transport.project, channel.id, scope
        self._cache = get_tree_cache(self._project, channel.id)
        self._cache.fetch_changes()
        self._lock = threading.Lock()
        self._display_handle: Any = None
        self._saved_bundle: dict[str, Any] = {}
        self.widget: TreeWidget | None = None
        with suppress(ImportError, FileNotFoundError):  # A kernel may have only ipykernel.
            self.widget = TreeWidget(self._repr_mimebundle_) if _is_interactive() else None
        if self.widget:
            self._send_snapshot()
            self._cache.add_listener(self._handle_change)

    def display_output(self) -> None:
        self._saved_bundle = self._build_bundle()
        self._display_handle = display(self._saved_bundle, raw=True, display_id=True)

    def extend_scope(self, returned_ids: set[str], *, includes_plan: bool) -> None:
        assert self._scope
        self._scope.returned_ids = self._scope.returned_ids | returned_ids
        if includes_plan and not self._scope.includes_plan:
            self._scope.includes_plan = True
            self._update_output()

    def end_cell(self) -> None:
        assert self._scope
        self._scope.until = time.time()
        self._cache.try_fetch_changes()
        self._send_snapshot()
        self._update_output()

    def __repr__(self) -> str:
        self._cache.try_fetch_changes()
        return str(_build_static_bundle(*self._select_in_scope())["text/plain"])

    def _repr_mimebundle_(self, **options: Any) -> dict[str, Any]:
        self._cache.try_fetch_changes()
        return self._build_bundle()

    def _handle_change(self) -> bool:
        """Update the widget, and return whether the scope can still change."""
        self._send_snapshot()
        if not (self._scope and self._scope.until):
            return True
        nodes, pending = self._select_in_scope()
        if pending or any(node["state"] not in TERMINAL for node in nodes[1:]):
            return True
        self._update_output()
        return self._scope.includes_plan

    def _select_in_scope(self) -> tuple[list[Any], list[Any]]:
        """Return the nodes and the pending items."""
        scope, root_id = self._scope, self._root_id
        nodes, pending = self._cache.nodes, self._cache.pending
        if not scope:
            return list(nodes.values()), pending
        selected = {root_id: nodes[root_id]}
        for node in nodes.values():
            parent_id = node["parent_id"]
            if scope.includes_node(node) if parent_id == root_id else parent_id in selected:
                selected[node["id"]] = node

        def is_in_scope(item: Any) -> bool:
            if item["session_id"] == root_id:
                return scope.includes_plan or scope.includes_time(item["created"])
            return item["session_id"] in selected

        return list(selected.values()), list(filter(is_in_scope, pending))

    def _build_reference(self, project: Path | str) -> dict[str, Any]:
        reference: dict[str, Any] = {"project": str(project), "run": self._root_id, "scope": None}
        if scope := self._scope:
            nodes = self._cache.nodes
            returned = (nodes[child_id] for child_id in sorted(scope.returned_ids & nodes.keys()))
            also = [node["id"] for node in returned if not scope.includes_time(node["created"])]
            interval = {"since": scope.since, "until": scope.until}
            reference["scope"] = interval | {"plan": scope.includes_plan, "also": also}
        return reference

    def _send_snapshot(self) -> None:
        """Send the tree through the kernel, for a page that cannot reach the host."""
        if not self.widget:
            return
        with self._lock, self.widget.hold_sync():
            nodes, pending = self._select_in_scope()
            visible_ids = text_tree.select_visible_ids(nodes, _MAX_SNAPSHOT_NODES) | {self._root_id}
            self.widget.reference = self._build_reference(self._project)
            self.widget.snapshot = {
                "nodes": [node for node in nodes if node["id"] in visible_ids],
                "pending": [item for item in pending if item["session_id"] in visible_ids],
                "states": dict(Counter(node["state"] for node in nodes[1:])),
            }

    def _update_output(self) -> None:
        with self._lock:
            if self._display_handle and (bundle := self._build_bundle()) != self._saved_bundle:
                self._saved_bundle = bundle
                self._display_handle.update(bundle, raw=True)

    def _build_bundle(self) -> dict[str, Any]:
        bundle = _build_static_bundle(*self._select_in_scope())
        if self.widget:
            bundle |= self.widget.build_view_bundle()
        root = os.environ.get(SERVER_ROOT_VARIABLE)
        if root and _is_interactive() and is_served(self._project, Path(root)):
            # The path is relative, so that a saved notebook names no home directory.
            path = self._project.relative_to(root) if self._project.is_relative_to(root) else ""
            bundle[TREE_MIME_TYPE] = self._build_reference(path)
        return bundle


def _is_interactive() -> bool:
    """Return False under papermill and nbconvert, which would save a widget's code as output."""
    if not frontend.in_kernel():
        return False
    return bool(frontend.get_shell().kernel.get_parent().get("content", {}).get("allow_stdin"))


def _build_static_bundle(nodes: list[Any], pending: list[Any]) -> dict[str, Any]:
    """Return the text and HTML that a saved notebook keeps, for GitHub and nbconvert."""
    rows = text_tree.build_rows(nodes, text_tree.select_visible_ids(nodes, rendering.MAX_ROWS))
    heading = f"{text.format_line(nodes[0]['name'], 60)}: {text_tree.format_states(nodes)}"
    items = wire.decode_value(list[Item], pending[:_MAX_ITEMS])
    notes = [truncate_middle(rendering.format_item(item), 2000) for item in items]
    if hidden_count := len(nodes) - 1 - len(rows):
        notes.insert(0, f"and {hidden_count:,} more: `osorch tree {nodes[0]['id']}` lists all")
    table = rendering.render_table(rendering.drop_empty_columns([_COLUMNS, *rows]))
    footer = "".join(f"<pre>{escape(note)}</pre>" for note in notes)
    return {
        "text/plain": "\n".join(filter(None, [heading, text.format_table(rows), *notes])),
        "text/html": rendering.disable_mathjax(f"<b>{escape(heading)}</b>{table}{footer}"),
    }


def display_under_cell(channel: SessionChannel, operation: str, since: float, result: Any) -> None:
    """Display the work that `operation` has just started."""
    if threading.current_thread() is not threading.main_thread():
        return
    is_plan = operation in select_operations(Trait.SHOWS_PLAN)
    ids = set() if is_plan else {child["child_session_id"] for child in result["results"]}
    if view := _cell_views.get(channel.id):
        view.extend_scope(ids, includes_plan=is_plan)
    elif ids or is_plan:
        if not _cell_views:
            frontend.get_shell().events.register("post_execute", _end_cell)
        view = _cell_views[channel.id] = TreeView(channel, CellScope(since, ids, is_plan))
        view.display_output()


def has_live_widget(channel: SessionChannel) -> bool:
    """Return whether the running cell already displays this run's progress."""
    view = _cell_views.get(channel.id)
    return bool(view and view.widget)


def _end_cell() -> None:
    frontend.get_shell().events.unregister("post_execute", _end_cell)
    while _cell_views:
        _cell_views.popitem()[1].end_cell()
