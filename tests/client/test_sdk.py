import dataclasses
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import osorch
from tests.client.helpers import SLEEP_CODE
from tests.projects import wait_until


def test_delegate_returns_a_list_for_a_list_and_one_result_for_a_dict(session):
    results = session.delegate({"name": f"n{n}", "code": f"{n} * 2"} for n in range(3))
    assert [result.value for result in results] == [0, 2, 4]
    assert results["n1"].value == session.collect("n1").value == 2
    assert session.delegate({"code": "seed = 1", "seed": np.int32(5)}).seed == 5
    assert session.delegation_stats().total == len(session.children()) == 4
    assert session.collect([]) == []


def test_frames_round_trip_through_inputs_and_parameters(session):
    frame = pd.DataFrame({"arm": pd.Categorical([2, 1]), 7: pd.array([1, None], "Int8")})
    data = session.add(frame, name="trial")
    result = session.delegate(
        {
            "code": "{'both': [trial, weights * 2], 'odd': odd}",
            "artifact_ids": [data],
            "parameters": {"weights": np.ones(2, "float32"), "odd": [float("inf"), 2**80]},
        }
    )
    loaded_frame, weights = result.value["both"]
    pd.testing.assert_frame_equal(loaded_frame, frame)
    assert (weights.tolist(), weights.dtype) == ([2, 2], "float32")
    assert result.value["odd"] == [float("inf"), 2**80]


def test_files_load_by_their_suffix_and_can_be_saved(session):
    Path("in.txt").write_text("é")
    code = """\
        import shutil
        shutil.copyfile("in.txt", "out.txt")
        open("t.csv", "w").write("a\\n0.1\\n"); open("raw", "wb").write(b"\\xff")
    """
    result = session.delegate({"code": code, "artifact_ids": [Path("in.txt")]})
    artifacts = result.artifacts
    assert (artifacts["out.txt"].load(), artifacts["raw"].load()) == ("é", b"\xff")
    assert artifacts["t.csv"].load().a.tolist() == [0.1]
    assert any("copyfile" in cell.source for cell in result.notebook.load().cells)
    assert artifacts["out.txt"].save().read_text() == "é"
    with pytest.raises(osorch.InvalidRequest, match="exists"):
        artifacts["out.txt"].save()
    assert artifacts["raw"] in session.artifacts()
    assert dataclasses.asdict(result)["name"] == result.to_json()["name"]
    assert pickle.loads(pickle.dumps(result)).artifacts["out.txt"].load() == "é"


def test_a_changed_reference_is_not_loaded(session):
    Path("big.txt").write_text("before")
    reference = session.add("big.txt", copy=False)
    Path("big.txt").write_text("and after")
    with pytest.raises(osorch.OsorchError, match="changed"):
        reference.load()


def test_non_json_request_is_rejected_with_its_index_and_field(session):
    requests = [{"code": "1"}, {"code": "1", "parameters": {"f": print}}, "text", {"seed": {1}}]
    with pytest.raises(osorch.PreflightError) as raised:
        session.delegate(requests)
    locations = [(violation.index, violation.field) for violation in raised.value.errors]
    assert locations == [(1, "parameters"), (2, "request"), (3, "seed")]
    with pytest.raises(osorch.PreflightError, match=r"request 0, parameters.*no character"):
        session.delegate({"code": "1", "parameters": {"name": "\udcff"}})
    with pytest.raises(osorch.InvalidRequest, match="timeout"):
        session.delegate({"code": "1"}, timeout=-1)
    assert session.children() == []


def test_a_failure_shows_its_traceback_as_text_and_has_no_value(session):
    code = r"raise ValueError('<img src=x>\x1b]0;title\x07')"
    results = session.delegate([{"name": "<b>", "code": code}, {"code": "1"}])
    assert "ValueError: <img src=x>" in repr(results)
    assert "\x1b" not in repr(results)
    assert "ValueError: &lt;img src=x&gt;" in results._repr_html_()
    assert "<img" not in results._repr_html_()
    with pytest.raises(osorch.Conflict, match="ValueError"):
        _ = results[0].value
    retried = session.retry(results)
    assert [result.attempt for result in retried] == [2, 1]


def test_reuse_is_reported(session):
    request = {"code": "'reused by the SDK'", "seed": 1}
    first, second = (session.delegate(request, reuse=True) for _ in range(2))
    assert (first.reused, second.reused, second.value) == (False, True, first.value)


def test_a_short_call_costs_two_round_trips(session, monkeypatch):
    monkeypatch.setattr("osorch.client.waiting.QUIET_SECONDS", 100)
    session.delegate({"code": "1"})  # The first call also records the calling script.
    operations, call = [], session.transport.call
    monkeypatch.setattr(session.transport, "call", lambda *a: operations.append(a[0]) or call(*a))
    session.delegate({"code": "1"})
    assert operations == ["delegate", "collect"]


def test_interrupt_leaves_children_collectable_and_prints_a_hint(session):
    def send_interrupt():
        wait_until(session.children)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    threading.Thread(target=send_interrupt).start()
    with pytest.raises(KeyboardInterrupt, match=f"osorch collect --run {session.id}"):
        session.delegate({"name": "slow", "code": SLEEP_CODE})
    assert session.collect("slow", timeout=1.2).status == "running"
    assert session.stop_child("slow").status == "cancelled"


def test_a_child_adds_delegates_and_loads_through_its_own_socket(session):
    code = """\
        import os, sys, osorch
        session = osorch.connect()
        os.makedirs("folder/deep"); open("folder/deep/a.txt", "w").write("a")
        folder, numbers = session.add("folder"), session.add([1, 2], name="numbers")
        work = "open('b.txt', 'w').write(open('folder/deep/a.txt').read() * sum(numbers))"
        made = session.delegate({"code": work, "artifact_ids": [folder, numbers]}).artifacts
        [made["b.txt"].load(), (folder.load() / "deep/a.txt").read_text(),
         session.inputs["given"].load(), "pydantic" in sys.modules]
    """
    result = session.delegate({"code": code, "artifact_ids": [session.add({"a": 1}, "given")]})
    assert result.value == ["aaa", "a", {"a": 1}, False]


def test_transcript_and_events_record_a_child(session):
    result = session.delegate({"code": "print('hello')"})
    cells = [entry.data for entry in session.transcript(result) if entry.kind == "cell"]
    assert cells[-1]["source"] == "print('hello')"
    assert result.id in {event.session_id for event in session.events()}


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_threads_and_forks_share_a_session(session):
    def round_trip_values(number):
        assert all(session.add([number, n], name="n").load() == [number, n] for n in range(5))

    forks = [
        multiprocessing.get_context("fork").Process(target=round_trip_values, args=[n])
        for n in range(2)
    ]
    for fork in forks:
        fork.start()
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(round_trip_values, range(2, 6)))
    for fork in forks:
        fork.join()
    assert [fork.exitcode for fork in forks] == [0, 0]


def test_client_imports_no_heavy_dependency():
    code = """if True:
        import sys, osorch.client.cli.delegation, osorch.client.cli.tree
        osorch.connect
        print({"pydantic", "numpy", "IPython", "asyncio", "psutil"} & sys.modules.keys())
    """
    assert (
        subprocess.check_output([sys.executable, "-c", code], text=True, env=os.environ)
        == "set()\n"
    )
