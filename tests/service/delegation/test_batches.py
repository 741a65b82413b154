import json
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import osorch
from tests.projects import is_alive, wait_until

SLEEP_CODE = "import time; time.sleep(600)"


def get_state(session, child):
    return session.collect(child, timeout=0).state


def test_results_are_in_request_order(session):
    requests = [
        {"code": f"import time; time.sleep({0.3 - index / 10}); {index}"} for index in range(3)
    ]

    assert [result.structured_output for result in session.delegate(requests)] == [0, 1, 2]


def test_invalid_requests_start_nothing_and_each_error_names_its_field(session):
    requests = [
        {"code": "1"},
        {"code": "1", "sead": 3},
        {"code": "1", "artifact_ids": ["data.csv"]},
        {"code": "1", "output_schema": {"type": "invalid"}},
        {"notebook": "absent.ipynb"},
        {"code": "1", "kernel": "absent"},
        {"code": "1", "resources": {"cpus": 10**6}},
        {"code": "1", "parameters": {"not a name": 1}},
        {"code": "1", "outputs": ["../*"]},
        {"code": "1", "model": "large"},
        {"name": "idle"},
    ]

    with pytest.raises(osorch.PreflightError) as raised:
        session.delegate(requests)

    fields = (
        "sead artifact_ids output_schema notebook kernel resources parameters outputs model task"
    )
    assert [(error.index, error.field) for error in raised.value.errors] == list(
        enumerate(fields.split(), 1)
    )
    assert "Did you mean 'seed'" in str(raised.value)
    assert session.children() == []


def test_failed_or_cancelled_child_does_not_affect_its_siblings(session):
    code = "import time; time.sleep(0.5); open('out.txt', 'w').write('complete'); 42"
    children = session.delegate(
        [{"code": code}, {"code": "1 / 0"}, {"code": SLEEP_CODE}], wait=False
    )
    wait_until(lambda: get_state(session, children[2]) == "running")

    session.stop_child(children[2], reason="not needed")
    completed, failed, stopped = session.collect(children)

    assert (completed.structured_output, completed.artifacts["out.txt"].load()) == (42, "complete")
    assert (failed.status, failed.failure) == ("failed", "error")
    assert "1 / 0" in failed.error and "ZeroDivisionError" in failed.error
    assert (stopped.status, stopped.error) == ("cancelled", "not needed")


def test_stop_child_is_idempotent_and_ignores_a_completed_child(session):
    completed, running = (
        session.delegate({"code": "1"}),
        session.delegate({"code": SLEEP_CODE}, wait=False),
    )

    for reason in ("first", "second"):
        session.stop_child([completed, running], reason=reason)

    assert [(result.status, result.error) for result in session.collect([completed, running])] == [
        ("completed", None),
        ("cancelled", "first"),
    ]


def test_cancelled_child_keeps_its_files_and_its_processes_exit(project):
    code = (
        "import subprocess, time; open('part.txt', 'w').write('so far')\n"
        "subprocess.Popen(['sleep', '617'], start_new_session=True); time.sleep(600)"
    )
    session = project.connect()
    child = session.delegate({"code": code}, wait=False)
    [process] = wait_until(lambda: project.find_processes("sleep", "617"))

    session.stop_child(child)

    assert not is_alive(process)
    assert session.collect(child).artifacts["part.txt"].load() == "so far"


def test_timeout_returns_unfinished_children_as_running(session):
    quick = session.delegate({"code": "1"})
    slow = session.delegate({"code": SLEEP_CODE}, timeout=0.2)

    assert [result.status for result in session.collect([quick, slow], timeout=0.1)] == [
        "completed",
        "running",
    ]
    stats = session.delegation_stats()
    assert (stats.total, stats.states["completed"]) == (2, 1)
    session.stop_child(slow)


def test_children_omits_payloads(session):
    session.delegate({"name": "big", "code": "print('x' * 5000); [0] * 1000"})

    [result] = session.children()

    assert (result.name, result.status) == ("big", "completed")
    assert (result.response, result.structured_output) == (None, None)


def test_four_children_run_concurrently_by_default(session):
    children = session.delegate([{"code": SLEEP_CODE}] * 4, wait=False)

    wait_until(lambda: {child.state for child in session.children()} == {"running"})

    assert len(session.stop_child(children)) == 4


def test_batch_of_500_is_within_the_default_limits(session):
    results = session.delegate([{"code": "k * k", "parameters": {"k": k}} for k in range(500)])

    assert [result.structured_output for result in results] == [k * k for k in range(500)]
    assert len({result.seed for result in results}) == 500


def test_fail_fast_cancels_the_remaining_children(session):
    results = session.delegate(
        [{"code": SLEEP_CODE}, {"code": "1 / 0"}, *[{"code": SLEEP_CODE}] * 6], policy="fail_fast"
    )

    assert [result.status for result in results] == ["cancelled", "failed", *["cancelled"] * 6]
    assert "fail_fast" in results[0].error


@pytest.mark.parametrize(("code", "status"), [("1", "completed"), ("1 / 0", "failed")])
def test_quorum_ends_the_batch_when_met_or_unreachable(session, code, status):
    results = session.delegate(
        [{"code": code}, {"code": SLEEP_CODE}, {"code": code}], policy="quorum"
    )

    assert [result.status for result in results] == [status, "cancelled", status]


def test_idempotency_key_starts_its_batch_once(session):
    with ThreadPoolExecutor(4) as pool:
        results = list(
            pool.map(lambda _: session.delegate({"code": "1"}, idempotency_key="k"), range(4))
        )

    assert len({result.child_session_id for result in results}) == len(session.children()) == 1
    with pytest.raises(osorch.OsorchError, match="used for other requests"):
        session.delegate({"code": "2"}, idempotency_key="k")


def test_retry_runs_only_failed_children_with_their_seeds(session):
    failing_code = f"import time\nassert time.time() > {time.time() + 600}"
    first = session.delegate([{"name": "good", "code": "1"}, {"name": "bad", "code": failing_code}])

    second = session.retry(first)
    third = session.retry(first)

    assert second[0].child_session_id == first[0].child_session_id
    assert [
        (results[1].name, results[1].seed, results[1].attempt) for results in (first, second, third)
    ] == [("bad", first[1].seed, attempt) for attempt in (1, 2, 3)]
    assert len(session.children()) == 4


def test_seconds_budget_stops_an_infinite_loop(session):
    result = session.delegate({"code": "while True: pass", "budget": {"seconds": 1}})

    assert (result.status, result.failure) == ("failed", "budget")


def test_events_follow_the_lifecycle_and_contain_no_code(session):
    child = session.delegate({"code": "'a private phrase'"})

    events = session.call("events", root_id=session.id)["events"]

    event_names = [
        event["type"].rpartition(".")[2]
        for event in events
        if event["session_id"] == child.child_session_id
    ]
    assert event_names == ["created", "dispatched", "running", "completed", "collected"]
    assert "private phrase" not in json.dumps(events)
