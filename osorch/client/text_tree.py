"""A run's tree as rows of text, for `osorch tree` and the widget's saved output.

Nodes stay JSON data, since both forward them as such and `osorch tree` must start quickly. A list
of `nodes` holds a root and then its descendants, parents first.
"""

import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

from osorch.client import text
from osorch.formats import units
from osorch.formats.text import format_count

_URGENCY = ("waiting-permission", "waiting-user", "running", "dispatching", "failed", "created")


def merge_nodes(nodes: dict[str, Any], changed: list[Any]) -> dict[str, Any]:
    """Return `nodes` with the changes. A child that its own run reused keeps its position."""
    return nodes | {
        node["id"]: node
        for node in changed
        if not node["reused"] or nodes.get(node["id"], node)["reused"]
    }


def select_visible_ids(nodes: list[Any], max_rows: int | None) -> set[str]:
    """Return the ids of the most urgent children, newest first, and of their ancestors."""
    nodes_by_id = {node["id"]: node for node in nodes}
    ranks = {state: rank for rank, state in enumerate(_URGENCY)}
    visible_ids: set[str] = set()
    newest_first = nodes[::-1]
    for node in sorted(newest_first, key=lambda node: ranks.get(node["state"], len(ranks))):
        if max_rows is not None and len(visible_ids) >= max_rows:
            break
        while node["parent_id"] and node["id"] not in visible_ids:
            visible_ids.add(node["id"])
            node = nodes_by_id[node["parent_id"]]
    return visible_ids


def format_states(nodes: list[Any]) -> str:
    return text.format_state_counts(Counter(node["state"] for node in nodes[1:])) or "no children"


def build_rows(nodes: list[Any], visible_ids: set[str]) -> list[list[str]]:
    children = defaultdict(list)
    for node in nodes:
        if node["id"] in visible_ids:
            children[node["parent_id"]].append(node)

    def walk_children(parent_id: str, indent: str) -> Iterator[list[str]]:
        for node in children[parent_id]:
            is_last = node is children[parent_id][-1]
            yield _build_row(node, indent + ("└─ " if is_last else "├─ "))
            yield from walk_children(node["id"], indent + ("   " if is_last else "│  "))

    return list(walk_children(nodes[0]["id"], ""))


def _build_row(node: Any, prefix: str) -> list[str]:
    seconds = node["started"] and (node["ended"] or time.time()) - node["started"]
    backend = " ".join(filter(None, [node["agent_profile"], node["backend"], node["model"]]))
    return [
        prefix + text.format_line(node["name"], 48),
        node["id"],
        node["state"] + (f" ({text.format_line(node['failure'])})" if node["failure"] else ""),
        text.format_line(backend),
        units.format_duration(seconds) if seconds else "",
        format_count(node["artifact_count"], "artifact") if node["artifact_count"] else "",
        format_spending(node),
    ]


def format_spending(node: Any) -> str:
    """Format tokens and cost against the budget. An unreported amount is never shown as zero."""
    parts = []
    for name, format_amount in (("tokens", "{:,.0f}".format), ("cost_usd", _format_dollars)):
        spent, limit = node["spent"].get(name, 0), node["budget"].get(name)
        amount = format_amount(spent) if spent else ""
        if name in node["unreported"]:
            amount = f"at least {amount}" if spent else "unknown"
        if amount:
            suffix = f"/{format_amount(limit)}" if limit else ""
            parts.append(f"{name.removesuffix('_usd')} {amount}{suffix}")
    return ", ".join(parts)


def _format_dollars(amount: float) -> str:
    return f"${amount:,.2f}" if amount >= 0.01 else f"${max(amount, 0.0001):.4f}"
