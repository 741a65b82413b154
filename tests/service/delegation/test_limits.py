import pytest

import osorch

TIMED_CODE = "import time; start = time.time(); time.sleep(0.3); [start, time.time()]"
NESTING_CODE = """
import osorch
def sum_children():
    request = {"code": source, "parameters": {"source": source, "depth": depth - 1}}
    return sum(result.value for result in osorch.connect().delegate([request] * 2))
sum_children() if depth else 1
"""


def build_nested_request(depth):
    return {"code": NESTING_CODE, "parameters": {"source": NESTING_CODE, "depth": depth}}


def get_max_concurrency(results):
    intervals = [result.structured_output for result in results]
    return max(sum(start <= instant < end for start, end in intervals) for instant, _ in intervals)


def test_limits_reject_the_whole_batch_and_name_their_setting(project):
    project.configure(max_fan_out=3, max_children=5, max_depth=1, max_running=2)
    session = project.connect()

    with pytest.raises(osorch.PreflightError, match=r"Osorch\.max_fan_out"):
        session.delegate([{"code": "1"}] * 4)
    assert get_max_concurrency(session.delegate([{"code": TIMED_CODE}] * 3)) <= 2
    assert "Osorch.max_depth" in session.delegate(build_nested_request(1)).error
    with pytest.raises(osorch.PreflightError, match=r"Osorch\.max_children"):
        session.delegate([{"code": "1"}] * 2)
    assert len(session.children()) == 4


def test_waiting_parents_do_not_starve_their_queued_children(project):
    project.configure(max_running=1)

    results = project.connect().delegate([build_nested_request(2)] * 2, timeout=120)

    assert [result.structured_output for result in results] == [4, 4]


def test_children_that_reserve_most_of_the_memory_run_sequentially(session):
    memory = session.call("doctor")["capacity"]["memory"] * 2 // 3

    assert (
        get_max_concurrency(
            session.delegate([{"code": TIMED_CODE, "resources": {"memory": memory}}] * 3)
        )
        == 1
    )


def test_parent_ends_after_its_uncollected_children(session):
    code = f"import osorch; osorch.connect().delegate({{'code': {TIMED_CODE!r}}}, wait=False); 1"

    assert session.delegate({"code": code}).status == "completed"
    assert [node["state"] for node in session.call("tree", root_id=session.id)["nodes"]] == [
        "completed"
    ] * 3


def test_failed_parent_cancels_its_children(session):
    code = "import osorch; osorch.connect().delegate({'code': 'while 1: pass'}, wait=False); 1 / 0"

    session.delegate({"code": code})

    nodes = session.call("tree", root_id=session.id)["nodes"]
    assert [node["state"] for node in nodes[1:]] == ["failed", "cancelled"]


def test_child_socket_is_authorized_only_for_its_session(session):
    other = session.delegate({"code": "open('private.txt', 'w').write('x')"})
    code = """
import osorch
session, error_types = osorch.connect(), []
for operation, fields in attempts:
    try:
        session.call(operation, **fields)
    except osorch.OsorchError as error:
        error_types.append(type(error).__name__)
error_types
"""
    attempts = [
        ["collect", {"children": [other.child_session_id]}],
        ["stop_child", {"children": [root := session.id]}],
        ["get_artifact", {"artifact_id": other.artifact_ids[0]}],
        ["add_artifact", {"path": "secret.txt"}],
        ["tree", {"root_id": root}],
        ["decide", {"item_id": "p_1", "approve": True}],
        ["send_message", {"target": other.child_session_id, "message": "hello"}],
    ]

    result = session.delegate({"code": code, "parameters": {"attempts": attempts}})

    assert result.structured_output == ["NotFound"] * 3 + ["Forbidden"] * 4


def test_oversized_request_is_rejected_with_a_hint(session):
    with pytest.raises(osorch.OsorchError, match="Pass large values with"):
        session.delegate({"code": "#" * 70_000_000})


def test_spent_children_is_an_integer(session):
    session.delegate({"code": "1"})

    assert repr(session.delegation_stats().spent["children"]) == "1"
