"""The checker that the shared fixtures use must itself be able to fail."""

import pytest

from tests.invariants import EVENT_TYPES, find_violations

ROOT = {"id": "root", "parent_id": None, "depth": 0}
CHILD = {"id": "child", "name": "fit", "parent_id": "root", "depth": 1, "reused": False}
COMPLETED = CHILD | {"state": "completed", "ended": 1.0, "failure": None}
HISTORY = ["created", "dispatching", "running", "completed"]


@pytest.mark.parametrize(
    ("changes", "history", "pending_items", "expected"),
    [
        ({}, HISTORY, [], None),
        ({"depth": 2}, HISTORY, [], "has no parent one level above it"),
        ({}, HISTORY[:-1], [], "differs from its last event"),
        ({}, ["created", "completed"], [], "changed state outside the table"),
        ({"ended": None}, HISTORY, [], "has the wrong end time"),
        ({"failure": "error"}, HISTORY, [], "has the wrong failure class"),
        ({}, HISTORY, [{"session_id": "child"}], "has ended with a pending item"),
    ],
)
def test_checker_reports_exactly_the_broken_invariant(changes, history, pending_items, expected):
    events = [
        {"type": EVENT_TYPES[state], "session_id": "child", "data": {"state": state}}
        for state in history
    ]

    violations = find_violations([ROOT, COMPLETED | changes], pending_items, events)

    assert [text.partition(") ")[2] for text in violations] == ([expected] if expected else [])
