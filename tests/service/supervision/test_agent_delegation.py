"""Delegation by agents: isolation, collection, wake-ups, limits and parent termination."""

import pandas as pd
import pytest

from tests.backends.scripted import Fail, call_tool, run_cell, submit_result
from tests.client.conftest import shell  # noqa: F401
from tests.service.supervision.scripted_run import call_delegate


def test_three_agents_run_concurrently_on_separate_models_and_end_independently(run, coordinator):
    holds = [
        run.create_hold(submit_result("2 + 2")),
        run.create_hold(Fail(400, "no such thing")),
        run.create_hold(),
    ]
    agents = [
        run.create_agent(hold, model=model, backend=None)
        for hold, model in zip(holds, ("one", "two", "three"), strict=True)
    ]
    started = coordinator.delegate(*(agent.request for agent in agents), wait=False)
    assert [result["status"] for result in started] == ["running"] * 3
    for hold in holds:
        hold.wait()
    assert [agent.script.requests[0].model for agent in agents] == ["one", "two", "three"]

    coordinator.call("stop_child", children=started[2]["child_session_id"])
    waiting = coordinator.call("collect", timeout=0.05).results
    assert [result["status"] for result in waiting] == ["running", "running", "cancelled"]
    holds[0].release(), holds[1].release()
    completed, failed, _ = coordinator.call("collect").results
    assert (completed["structured_output"], completed["usage"]["input_tokens"]) == (4, 200)
    assert (failed["status"], "no such thing" in failed["error"]) == ("failed", True)


def test_child_receives_only_its_request_and_no_parent_state(run):
    secret = run.project.path / "private.txt"
    secret.write_text("in-the-project")
    inspection_code = "import os; print(os.listdir(), 'hidden' in dir())"
    child = run.create_agent(
        run_cell(inspection_code),
        run_cell(f"open({str(secret)!r}).read()"),
        context_summary="Doses are in mg.",
    )
    parent = run.create_agent(
        run_cell("hidden = 'in-the-kernel'; open('draft.txt', 'w').write('in-the-workspace')"),
        call_delegate(child.request),
        context_summary="in-the-conversation",
    )
    assert run.execute_agent(parent).status == "completed"
    assert "Doses are in mg." in child.last_request_text
    assert child.tool_results[0] == "[] False"
    assert "Error" in child.tool_results[1]
    assert "in-the-" not in child.last_request_text
    assert parent.script.task not in child.last_request_text


def test_child_cannot_read_or_overwrite_a_file_in_its_parents_workspace(run, coordinator):
    coordinator.cell("open('notes.txt', 'w').write('original')")
    path = str(run.project.path / ".osorch" / "workspaces" / coordinator.id / "notes.txt")
    child = run.create_agent(
        run_cell(f"open({path!r}).read()"),
        run_cell(f"open({path!r}, 'w').write('changed')"),
        call_tool("add_artifact", path=path),
        call_tool("add_artifact", path=f"../{coordinator.id}/notes.txt"),
        call_tool("write_file", path="notes.txt", content="changed"),
    )
    [result] = coordinator.delegate(child.request)
    assert all("Error" in text for text in child.tool_results[:2])
    assert not any("sha256" in text for text in child.tool_results[2:4])
    assert [artifact["name"] for artifact in result["artifacts"]] == ["notes.txt"]
    with open(path) as file:
        assert file.read() == "original"


def test_agent_can_pass_only_artifacts_that_are_visible_to_it(run, session):
    withheld = run.user.add([1], name="withheld")
    foreign = session.add([2], name="foreign")
    requests = [
        {"code": "1", "artifact_ids": [artifact_id]}
        for artifact_id in (withheld.id, foreign.id, "a")
    ]
    agent = run.create_agent(
        call_delegate(*requests), call_tool("read_artifact", artifact_id=withheld.id)
    )
    assert run.execute_agent(agent).usage.children == 0
    assert all(
        f"request {index}, artifact_ids: No artifact" in agent.tool_results[0] for index in range(3)
    )
    assert "No artifact" in agent.tool_results[1]


@pytest.mark.parametrize("profile", ["workspace", "read_only"])
def test_collected_result_is_bound_in_the_kernel_as_a_recorded_input(run, profile):
    data = run.user.add([1, 2, 3], name="doses")
    write_code = "open('sum.txt', 'w').write('6'); " * (profile == "workspace")
    read_code = " + int(open('children/part/sum.txt').read())" if write_code else " + 6"
    part = {"name": "part", "code": write_code + "{'sum': sum(doses)}", "artifact_ids": [data.id]}
    agent = run.create_agent(
        call_delegate(part),
        submit_result(f"part_result['sum']{read_code}"),
        artifact_ids=[data.id],
        permission_profile=profile,
    )
    result = run.execute_agent(agent)
    assert (result.structured_output, result.structured_output_origin) == (12, "computed")
    assert not result.artifacts
    inputs = [entry.data for entry in run.user.transcript(result) if entry.kind == "input"]
    assert {binding["child_id"] for binding in inputs} == {run.get_node("part")["id"]}


def test_idle_parent_is_woken_by_a_prompt_without_the_result(run):
    hold = run.create_hold("The estimate is in my head.")
    child = run.create_agent(hold, name="slow")
    parent = run.create_agent(
        call_delegate(child.request, wait=False), "I wait.", call_tool("collect"), "Got it."
    )
    started = run.start_agent(parent)
    run.wait_until_idle(started)
    assert run.get_node(started)["state"] == "running"
    hold.release()
    assert run.collect_result(started).response == "Got it."
    notice = run.list_entries(started, "prompt")[1].text
    assert ('"slow"' in notice, "in my head" in notice) == (True, False)
    assert parent.parse_tool_result(1)["results"][0]["response"] == "The estimate is in my head."


def test_agents_nest_only_to_max_depth(run):
    deepest = run.create_agent(call_delegate({"code": "1"}))
    middle = run.create_agent(call_delegate(deepest.request))
    result = run.execute_agent(run.create_agent(call_delegate(middle.request)))
    assert "max_depth" in deepest.tool_results[0]
    assert run.get_node(result)["spent"]["children"] == 2


def test_concurrent_agents_are_limited_to_max_running(run, coordinator):
    holds = [run.create_hold() for _ in range(5)]
    coordinator.delegate(*(run.create_agent(hold).request for hold in holds), wait=False)
    for hold in holds[:4]:
        hold.wait()
    stats = coordinator.call("delegation_stats").data
    assert (stats["running"], stats["queued"]) == (4, 1)
    holds[0].release()
    holds[4].wait()


@pytest.mark.parametrize("descendants", ["stop", "finish", "keep"])
def test_descendants_option_applies_to_the_children_of_a_stopped_parent(run, descendants):
    hold = run.create_hold("I finished.")
    started = run.start_agent(
        run.create_agent(call_delegate(run.create_agent(hold, name="inner").request))
    )
    hold.wait()
    assert run.user.stop_child(started, descendants=descendants).status == "cancelled"
    hold.release()
    inner = run.collect_result(run.get_node("inner")["id"])
    expected = ("cancelled", None) if descendants == "stop" else ("completed", "I finished.")
    assert (inner.status, inner.response) == expected
    assert len(run.user.messages()) == (descendants == "finish")


def test_failed_parent_cancels_its_child(run):
    hold = run.create_hold()
    child = run.create_agent(hold, name="inner")
    result = run.execute_agent(
        run.create_agent(call_delegate(child.request, wait=False), Fail(400))
    )
    assert result.status == "failed"
    run.wait_for_state("inner", "cancelled")


def test_invalid_output_gets_at_most_max_corrections(run):
    schema = {"type": "object", "required": ["ate"]}
    always_invalid = run.create_agent(
        *[submit_result("{'att': 1}"), "Done."] * 5, output_schema=schema
    )
    correcting = run.create_agent("Done.", submit_result("{'ate': 1 + 2}"), output_schema=schema)
    failed, corrected = run.user.delegate([always_invalid.request, correcting.request])
    assert (failed.failure, failed.usage.turns) == ("output_schema", 3)
    assert (failed.structured_output, failed.structured_output_satisfied) == (None, False)
    assert "'ate' is a required property" in always_invalid.tool_results[0]
    assert (corrected.structured_output, corrected.usage.turns) == ({"ate": 3}, 2)


def test_turn_that_ends_during_a_cell_gets_a_correction(run):
    slow_cell = call_tool("run_cell", code="import time; time.sleep(600)", timeout=0.2)
    agent = run.create_agent(
        run_cell("1"), slow_cell, "Done.", call_tool("poll_cell", interrupt=True), "Now done."
    )
    result = run.execute_agent(agent)
    assert (result.response, result.warnings) == ("Now done.", [])
    assert "still running" in run.list_entries(result, "prompt")[1].text


def test_transcript_and_show_contain_every_agent_action(run):
    agent = run.create_agent(
        run_cell("open('a.txt', 'w').write('x')"), submit_result("1 + 1"), "It is 2."
    )
    result = run.execute_agent(agent)
    entries = run.user.transcript(result, native=True)
    kinds = {"prompt", "tool_start", "cell", "tool_end", "result", "message", "usage"}
    assert {entry.kind for entry in entries} >= kinds
    assert (
        next(entry for entry in entries if entry.kind == "tool_start").native["name"] == "run_cell"
    )
    output = run.project.run_cli("show", result.child_session_id).stdout
    assert all(part in output for part in ("completed", "a.txt", "It is 2."))


class TestDelegateMagic:
    @pytest.fixture
    def shared_project(self, supervised_project):
        return supervised_project

    def test_frame_is_bound_in_the_kernel_and_only_described_in_the_prompt(self, run, shell):  # noqa: F811
        agent = run.create_agent(submit_result("int(frame.dose.sum())"))
        shell.user_ns["frame"] = pd.DataFrame({"dose": [987650, 4]})
        shell.run_line_magic("delegate", f"--backend model -o total {agent.script.task} -i frame")
        assert shell.user_ns["total"] == 987654
        prompt = agent.script.requests[0].text
        assert ("variable frame" in prompt, "dose" in prompt) == (True, True)
        assert "987650" not in prompt
