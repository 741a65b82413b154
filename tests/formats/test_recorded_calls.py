"""Matching a replayed kernel's requests to recorded children."""

import pytest

from osorch.contracts.manifest import SessionRecord
from osorch.contracts.steps import DelegateStep
from osorch.formats.recorded_calls import RecordedCalls
from tests.store.builders import build_node

CODE, AGENT = {"code": "1"}, {"task": "Think."}


@pytest.fixture
def calls():
    kinds = {"by_tool": False, "first": False, "agent": True, "second": False}
    children = {
        name: SessionRecord(**vars(build_node(name, agent=is_agent)))
        for name, is_agent in kinds.items()
    }
    steps = [
        DelegateStep(children=["by_tool"]),
        DelegateStep(children=["first", "agent", "second"], from_kernel=True),
    ]
    return RecordedCalls(SessionRecord(**vars(build_node("parent")), steps=steps), children)


def match_names(calls, *requests, **options):
    return [child and child.name for child in calls.match_requests(requests, **options)]


@pytest.mark.parametrize(
    ("requests", "expected"),
    [
        ([CODE, CODE, CODE], ["first", "second", None]),
        ([AGENT, {"notebook": "n.ipynb"}, AGENT], ["agent", "first", None]),
        ([CODE | {"name": "second"}, CODE], ["second", "first"]),
        ([CODE | {"name": "agent"}, CODE | {"name": "by_tool"}], [None, None]),
    ],
)
def test_request_matches_the_first_kernel_child_of_its_name_and_kind(calls, requests, expected):
    assert match_names(calls, *requests) == expected


def test_retry_matches_either_kind(calls):
    assert match_names(calls, CODE | {"name": "agent"}, is_retry=True) == ["agent"]


def test_child_matches_again_until_it_is_consumed(calls):
    assert match_names(calls, CODE) == match_names(calls, CODE) == ["first"]

    calls.consume_matches(calls.match_requests([CODE]))

    assert match_names(calls, CODE) == ["second"]
