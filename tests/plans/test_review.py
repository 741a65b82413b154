"""Agents in a plan: their prompts, tools, reviews and corrections."""

import socket
import threading
from pathlib import Path

import pytest
import uvicorn
from starlette.responses import Response

from tests.backends.scripted import Fail, Hold, call_tool, run_cell, submit_result
from tests.plans import library
from tests.plans.plans import (
    approve_and_run,
    build_plan,
    build_steps,
    build_track,
    build_verdict,
    build_writer,
    get_tracks,
    wait_for_state,
)
from tests.projects import wait_until


def build_agent_track(name, script, **fields):
    return build_track(name, task=script.task, **fields)


def test_prompt_has_the_desired_outputs_and_only_the_tracks_steps(session, model):
    first = model.script(call_tool("update_step", step_id="weigh", note="Stable."), "Weighed.")
    second = model.script("Matched.")
    both = [
        build_agent_track("a", first, steps=build_steps("weigh")),
        build_agent_track("b", second, steps=build_steps("match")),
    ]

    approve_and_run(session, build_plan(both, desired_outputs=["forest.png"]))

    for script, expected, other in ((first, "weigh", "match"), (second, "match", "weigh")):
        prompt = script.requests[0]
        assert "forest.png" in prompt.text
        assert f"All of {expected}." in prompt.text
        assert f"All of {other}." not in prompt.text
        assert "update_step" in prompt.tools
        assert not {"propose_plan", "run_plan", "use_connector"} & set(prompt.tools)
    [step] = get_tracks(session)["a"].steps
    assert (step.status, step.note, step.reported) == ("completed", "Stable.", True)


def test_reviewer_is_a_read_only_leaf_with_the_producers_records(session, model):
    inspection_code = """
import json, osorch
seen = [claim["response"], result, open("work/out.txt").read()]
seen.append(any("SECRET_STEP" in str(entry) for entry in json.load(open("transcript.json"))))
seen.append("SECRET_STEP" in open("executed.ipynb").read())
for attempt in (
    lambda: open("work/out.txt", "w"),
    lambda: open("new.txt", "w"),
    lambda: osorch.connect().delegate({"code": "1"}),
    lambda: osorch.connect().approve("p_0"),
):
    try:
        attempt()
    except (OSError, osorch.Forbidden):
        seen.append("refused")
"""
    producer = model.script(
        run_cell(build_writer("out.txt", "kept", "SECRET_STEP = 2 + 2")),
        submit_result("SECRET_STEP"),
        "Added.",
    )
    reviewer = model.script(
        run_cell(inspection_code), submit_result("{'verdict': 'ACCEPT', 'seen': seen}")
    )

    result = approve_and_run(
        session, build_plan([build_agent_track("a", producer, review={"task": reviewer.task})])
    )

    assert (result.status, result.unresolved) == ("completed", [])
    [review] = get_tracks(session)["a"].reviews
    seen = session.collect(review.reviewer_id).value["seen"]
    assert seen == ["Added.", 4, "kept", True, True, *["refused"] * 4]
    assert "SECRET_STEP" not in reviewer.requests[0].text
    assert not {"delegate", "send_message", "write_file", "add_artifact"} & set(
        reviewer.requests[0].tools
    )


def test_host_findings_are_corrected_before_a_reviewer_starts(session, model):
    script = model.script(
        *(run_cell("effect = 6.88 / 2"), submit_result("effect"), "The effect is 4.1 kg."),
        *(run_cell(build_writer("table.csv")), "The effect is 3.44 kg."),
    )
    reviewed = build_agent_track(
        "a", script, delivers=["table.csv"], review={"code": build_verdict("ACCEPT")}
    )

    result = approve_and_run(session, build_plan([reviewed]))

    first, second = get_tracks(session)["a"].reviews
    assert [(finding.kind, finding.resolved) for finding in first.findings] == [
        ("missing_deliverable", True),
        ("unsupported_number", True),
    ]
    assert (first.reviewer_id, first.corrected, second.verdict) == (None, True, "ACCEPT")
    assert second.reviewer_id
    assert first.entries[1] == second.entries[0]
    assert "table.csv is missing" in script.requests[3].text
    assert (result.status, result.results["a"].value) == ("completed", 3.44)


def test_replay_difference_is_a_finding(session, model):
    script = model.script(
        run_cell("import os\ndraw = os.urandom(8).hex()"), submit_result("draw"), "Drawn."
    )
    review = {"code": build_verdict("ACCEPT"), "max_corrections": 0}

    result = approve_and_run(
        session,
        build_plan(
            [
                build_agent_track("a", script, review=review),
                build_track("steady", review=review | {"replay": True}),
            ]
        ),
    )

    assert [(finding.track_id, finding.kind) for finding in result.unresolved] == [
        ("a", "replay_differs")
    ]
    assert result.status == "incomplete"


def test_corrections_are_bounded_and_unresolved_findings_reach_the_synthesis(session, model):
    uncorrected, other, synthesis = model.script(), model.script(), model.script()
    review = {
        "code": build_verdict("REVISE", "Positivity fails."),
        "max_corrections": 2,
        "replay": False,
    }
    first = [build_agent_track("a", uncorrected, review=review), build_agent_track("b", other)]

    result = approve_and_run(
        session,
        build_plan(first, {"synthesis": True, "delegations": [build_agent_track("s", synthesis)]}),
    )

    assert (len(uncorrected.requests), len(other.requests)) == (3, 1)
    [finding] = result.unresolved
    assert (finding.session_id, finding.round) == (result.results["a"].id, 3)
    assert "a (reviewer): Positivity fails." in synthesis.requests[0].text
    assert result.status == "incomplete"
    kinds = [event.type for event in session.events()]
    assert kinds.count("orchestrator.review.correction_requested") == 2


def test_blocked_result_reaches_no_later_track(session):
    blocked = build_track("a", review={"code": build_verdict("BLOCK", "Wrong cohort.")})

    result = approve_and_run(session, build_plan([blocked], [build_track("b", needs=["a"])]))

    assert (result.status, result.tracks) == ("blocked", {"a": "blocked", "b": "planned"})
    assert "Wrong cohort." in result.reason


def test_retry_after_a_failed_reviewer_repeats_only_the_review(session, model):
    reviewer = model.script(Fail(401))
    failed = approve_and_run(
        session, build_plan([build_track("a", review={"task": reviewer.task})])
    )
    assert (failed.status, [finding.kind for finding in failed.unresolved]) == (
        "failed",
        ["review_failed"],
    )

    reviewer.steps[:] = [submit_result(build_verdict("ACCEPT"))]
    result = session.run_plan(retry=True)

    assert (result.status, result.results["a"].id) == ("completed", failed.results["a"].id)


def test_coordinator_track_is_reviewed(session):
    reviewer_code = "{'verdict': 'ACCEPT' if claim['steps'][0]['note'] == 'Checked.' else 'REVISE', 'findings': ['Check it.']}"  # noqa: E501
    expected = build_track(
        "own", owner="coordinator", steps=build_steps("sum"), review={"code": reviewer_code}
    )
    approve_and_run(session, build_plan([expected]))

    session.update_step("sum")
    assert "Check it." in session.run_plan().your_steps[0].note
    session.update_step("sum", note="Checked.")

    assert session.run_plan().status == "completed"
    assert [review.verdict for review in get_tracks(session)["own"].reviews] == ["REVISE", "ACCEPT"]


def test_agent_executes_no_cell_while_a_revision_is_pending(session, model):
    hold = Hold(then=run_cell("x = 1"))
    script = model.script(hold, "I wait.", run_cell("x = 6 * 7"), submit_result("x"))
    approve_and_run(
        session, build_plan([build_agent_track("a", script)], [build_track("b", "1")]), wait=False
    )
    hold.wait()

    item = session.propose_plan(
        build_plan([build_agent_track("a", script)], [build_track("b", "2")])
    )
    hold.release()
    parked = wait_for_state(session, "a", "waiting-user")
    wait_until(lambda: len(script.requests) == 2)

    assert not [entry for entry in session.transcript(parked) if entry.kind == "cell"]
    session.approve(item)
    assert [child.value for child in session.run_plan().results.values()] == [42, 2]


def test_agent_workers_receive_their_artifact_globs_and_mcp_servers(session, model):
    report = "{'claims': {'hits': found['result']['hits']}, 'evidence': {'hits': 'library'}}"
    searcher = model.script(
        call_tool("use_connector", server="broken", tool="search"),
        call_tool("use_connector", server="library", tool="search", arguments={"query": "smoking"}),
        run_cell(
            "[found] = [v for name, v in list(globals().items()) if name.startswith('library_')]"
        ),
        submit_result(report),
    )
    other = model.script(submit_result("{'claims': {'hits': 9}}"))
    merge = model.script(
        submit_result("{'claims': {'hits': 8}}"), "Averaged.", submit_result("{'gaps': ['Hits.']}")
    )
    reviewer = model.script(submit_result(build_verdict("ACCEPT")))
    artifact_globs = {"allowed_artifacts": ["notes/**"], "forbidden_artifacts": ["final.csv"]}

    result = session.run_workers(
        {
            "workers": [
                build_track("a", goal=searcher.task, required_mcp=["library"], **artifact_globs),
                build_track("b", goal=other.task),
            ],
            "merge": {"task": merge.task},
            "final_review": {"task": reviewer.task},
        }
    )

    prompt = searcher.requests[0].text
    assert all(text in prompt for text in ("notes/**", "final.csv", "Count the records"))
    assert "Your MCP servers are: library" in searcher.requests[1].text
    assert "use_connector" not in other.requests[0].tools
    assert result.conflict_matrix[0].positions == {"a": 7, "b": 9}
    assert 'hits: {"a": 7, "b": 9}' in merge.requests[0].text
    assert "No worker reported the merged value" in merge.requests[2].text
    assert "worker-merge-report.md" in reviewer.requests[0].text
    assert (result.verdict, result.unresolved) == ("ACCEPT", [])


@pytest.fixture
def library_over_http():
    """Yields an `mcp_servers` entry. The server rejects a request without its header."""
    app = library.server.streamable_http_app()

    async def require_key(scope, receive, send):
        is_authorized = scope["type"] != "http" or (b"x-key", b"reader") in scope["headers"]
        await (app if is_authorized else Response(status_code=401))(scope, receive, send)

    server = uvicorn.Server(uvicorn.Config(require_key, log_level="error"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        port = listener.getsockname()[1]
        yield {"url": f"http://127.0.0.1:{port}/mcp", "headers": {"X-Key": "reader"}}
        server.should_exit = True
        thread.join()


def test_required_mcp_server_can_be_a_url(project, library_over_http):
    without_key = {"url": library_over_http["url"]}
    project.configure(mcp_servers={"keyed": library_over_http, "keyless": without_key})
    stop_fields = {"stop_conditions": ["required_mcp_unavailable"]}
    workers = [
        build_track(name, required_mcp=[name], **stop_fields) for name in ("keyed", "keyless")
    ]

    result = project.connect().run_workers({"workers": workers})

    assert [worker.status for worker in result.workers] == ["passed", "blocked"]


def test_merge_inherits_worker_tasks_and_files_in_mode_none(session, model):
    Path("data.txt").write_text("12")
    script = model.script(submit_result("int(open('data.txt').read())"))
    team = {"workers": [build_track("a", goal=script.task, files=["data.txt"])]}

    result = session.run_workers(
        team, orchestration_mode="none", final_review={"code": build_verdict("ACCEPT")}
    )

    assert (result.workers["a"].status, result.merge.value) == ("skipped", 12)


@pytest.mark.parametrize(
    ("adapter", "backend"), [("codex_subagent", "codex"), ("claude_cowork", "claude")]
)
def test_platform_adapter_selects_the_workers_backend(session, model, adapter, backend):
    script = model.script(submit_result("{'status': 'passed'}"))
    code_fields = {"merge": {"code": "1"}, "final_review": {"code": build_verdict("ACCEPT")}}

    result = session.run_workers(
        {"workers": [build_track("a", goal=script.task)]} | code_fields, platform_adapter=adapter
    )

    assert (result.adapter, result.notes, result.verdict) == (adapter, [], "ACCEPT")
    assert result.workers[0].result.backend == backend
