"""The invariants of a session tree, which the shared fixtures check after every test."""

import json
import sqlite3
from collections import defaultdict
from contextlib import closing
from itertools import pairwise

from osorch.contracts.results import TERMINAL
from osorch.rules.lifecycle import EVENT_TYPES, TRANSITIONS

STATE_CHANGES = {(key[0], transition.state) for key, transition in TRANSITIONS.items()}
STATE_EVENT_TYPES = {"orchestrator.child.created", *EVENT_TYPES.values()}


def find_violations(nodes, pending_items, events):
    """Yield a message for each broken invariant. All arguments are JSON data of one revision."""
    nodes_by_id = {node["id"]: node for node in nodes}
    asking_ids = {item["session_id"] for item in pending_items}
    histories = defaultdict(list)
    for event in events:
        if event["type"] in STATE_EVENT_TYPES:
            histories[event["session_id"]].append(event["data"]["state"])
    for node in nodes:
        if not node["parent_id"] or node["reused"]:
            continue
        state, history = node["state"], histories[node["id"]]
        parent = nodes_by_id.get(node["parent_id"])
        checks = {
            "has no parent one level above it": parent and parent["depth"] == node["depth"] - 1,
            "differs from its last event": history[-1:] == [state],
            "changed state outside the table": {*pairwise(history)} <= STATE_CHANGES,
            "has the wrong end time": (node["ended"] is not None) == (state in TERMINAL),
            "has the wrong failure class": bool(node["failure"])
            == (state in ("failed", "cancelled")),
            "has ended with a pending item": state not in TERMINAL or node["id"] not in asking_ids,
            "waits for no item": state != "waiting-permission" or node["id"] in asking_ids,
        }
        for message, holds in checks.items():
            if not holds:
                yield f"{node['name']} ({' > '.join(history)}) {message}"


def assert_run_invariants(session):
    """Check one run through its host, which may still be changing it."""
    tree = session.call("tree", root_id=session.id)
    events, cursor = [], 0
    while page := session.call("events", root_id=session.id, after=cursor, limit=10_000)["events"]:
        events += [event for event in page if event["id"] <= tree["revision"]]
        cursor = page[-1]["id"]
    assert list(find_violations(tree["nodes"], tree["pending"], events)) == []


def assert_store_invariants(project_directory):
    """Check every run in the store of a host that has exited."""
    path = project_directory / ".osorch" / "store.sqlite"
    if not path.is_file():
        return
    queries = ("sessions", "items WHERE status = 'pending'", "events ORDER BY id")
    with closing(sqlite3.connect(path)) as connection:
        tables = [connection.execute(f"SELECT body FROM {query}").fetchall() for query in queries]
    records = [[json.loads(body) for [body] in rows] for rows in tables]
    assert list(find_violations(*records)) == []
