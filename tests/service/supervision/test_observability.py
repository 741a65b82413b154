"""Events record each transition, and no record contains a secret."""

import json
from dataclasses import asdict

from tests.backends.scripted import KEY, Fail, run_cell, submit_result
from tests.service.supervision.scripted_run import call_delegate, send_message

PASTED_TOKEN = "ghp_" + "a1B2" * 9


def test_events_follow_the_lifecycle_and_contain_no_text(run):
    inner = run.create_agent(send_message("parent", "marker-report"), Fail(400, "marker-error"))
    agent = run.create_agent(
        send_message("parent", "marker-question", "question"),
        "marker-words",
        call_delegate(inner.request),
        submit_result("'marker-result'"),
        context_summary="marker-context",
        agent_profile="sceptic",
    )
    agent.request["task"] += " marker-task"
    started = run.start_agent(agent)
    run.wait_until_idle(started)
    run.user.answer(run.wait_for_item(), "marker-answer")
    assert run.collect_result(started).structured_output == "marker-result"
    run.user.stop_child(run.start_agent(run.create_agent(run.create_hold())), "marker-reason")

    events = run.user.events()
    child_events = [event for event in events if event.session_id == started.child_session_id]
    expected_names = ["created", "dispatched", "running", "waiting", "running", "completed"]
    assert [
        event.type.rpartition(".")[2] for event in child_events if ".child." in event.type
    ] == expected_names
    assert child_events[-1].type == "orchestrator.result.collected"
    assert (child_events[-1].data["model"], child_events[-1].data["usage"]["turns"] >= 2) == (
        "one",
        True,
    )
    failures = {event.type: event.data.get("failure") for event in events}
    assert failures["orchestrator.child.failed"] == "bad_request"
    assert failures["orchestrator.child.cancelled"] == "stopped"
    logged = (
        json.dumps([*map(asdict, events)]) + (run.project.path / ".osorch/host.log").read_text()
    )
    assert not any(text in logged for text in ("marker", "confounding", agent.script.task))


def test_secrets_are_absent_from_kernels_and_from_every_view(run, tmp_path):
    secrets = f"{KEY} {PASTED_TOKEN}"
    agent = run.create_agent(
        run_cell("import os; print(dict(os.environ))"),
        run_cell(f"print({secrets!r})"),
        send_message("parent", f"Is {secrets} right?", "question"),
        f"I was given {secrets}.",
        Fail(401, f"Wrong key {secrets}"),
        name=f"uses {KEY}",
    )
    agent.request["task"] += f" Use {secrets} and password=hunter2hunter2"
    started = run.start_agent(agent)
    run.wait_until_idle(started)
    item = run.wait_for_item()
    run.user.answer(item, f"Yes, {secrets}")
    result = run.collect_result(started)
    assert result.failure == "auth"
    assert ("PATH" in agent.tool_results[0], KEY in agent.tool_results[0]) == (True, False)

    assert "hunter2" not in run.get_node(result)["task_preview"]
    run.user.export(tmp_path / "run")
    views = {
        "export": [file.read_bytes() for file in tmp_path.rglob("*") if file.is_file()],
        "tree": run.user.call("tree", root_id=run.user.id),
        "detail": run.user.call("show", session=result.child_session_id),
        "item": asdict(item),
        "events": [*map(asdict, run.user.events())],
        "transcript": [*map(asdict, run.user.transcript(result, native=True))],
        "notebook": result.notebook.path.read_text(),
        "log": (run.project.path / ".osorch" / "host.log").read_text(),
    }
    leaks = [name for name, data in views.items() if KEY in str(data) or PASTED_TOKEN in str(data)]
    assert leaks == []
    assert "[redacted]" in str(views["transcript"]) and "[redacted]" in str(views["export"])
