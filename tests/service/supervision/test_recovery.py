"""Recovery of agents after their host is killed."""

import shutil

from tests.backends.scripted import run_cell, submit_result
from tests.host.mcp.clients import Coordinator
from tests.service.supervision.scripted_run import call_delegate, send_message


def test_agents_recover_their_states_and_messages(isolated_run):
    run = isolated_run
    completed = run.execute_agent(run.create_agent(submit_result("1 + 1")))
    holds = [run.create_hold(), run.create_hold()]
    running = run.create_agent(
        run_cell("open('n', 'w').write('41')"), holds[0], submit_result("open('n').read()")
    )
    without_thread = run.create_agent(holds[1])
    parked = run.create_agent(
        send_message("parent", "Which unit?", "question"), "I wait.", "In kg."
    )
    started = [run.start_agent(agent) for agent in (running, without_thread, parked)]
    for hold, child in zip(holds, started, strict=False):
        hold.wait()
        assert run.user.send_message(child, "Use IPW.").outcome == "steered"
    run.wait_until_idle(started[2])

    run.project.kill_host()
    shutil.rmtree(run.project.path / ".osorch" / "homes" / started[1].child_session_id)
    resumed, replayed = run.collect_result(started[:2])
    assert (resumed.structured_output, replayed.status) == ("41", "completed")
    for agent in (running, without_thread):
        assert (
            agent.last_request_text.count("# Task"),
            agent.last_request_text.count("Use IPW."),
        ) == (1, 1)
        assert "Your kernel is a new one" in agent.last_request_text
    assert (
        run.collect_result(completed).structured_output,
        run.get_node(completed)["restarts"],
    ) == (2, 0)

    assert (run.get_node(started[2])["state"], len(parked.script.requests)) == ("waiting-user", 2)
    run.user.answer(run.wait_for_item(), "Kilograms.")
    assert run.collect_result(started[2]).response == "In kg."
    assert "Kilograms." in parked.last_request_text


def test_agent_with_network_access_restarts_only_after_approval(isolated_run):
    run = isolated_run
    holds = [run.create_hold(), run.create_hold()]
    agents = [run.create_agent(hold, permission_profile="network") for hold in holds]
    started = [run.start_agent(agent) for agent in agents]
    for hold in holds:
        hold.wait()
    run.project.kill_host()
    items = run.user.pending()
    assert [(item.kind, "had the network" in item.title) for item in items] == [
        ("recovery", True)
    ] * 2
    assert [run.get_node(child)["state"] for child in started] == ["waiting-user"] * 2
    run.user.approve(items[0]), run.user.deny(items[1])
    assert [result.failure for result in run.collect_result(started)] == [None, "denied"]
    assert [len(agent.script.requests) for agent in agents] == [2, 1]


def test_agent_tree_recovers_without_starting_a_child_twice(isolated_run):
    run = isolated_run
    coordinator, hold = Coordinator(run.project), run.create_hold()
    asking_agent = run.create_agent(
        send_message("parent", "Which unit?", "question"), "I wait.", "Still.", name="q"
    )
    [asking] = coordinator.delegate(asking_agent.request)
    run.wait_until_idle(asking["child_session_id"])
    inner = run.create_agent(hold, submit_result("6 * 7"), name="inner")
    online = {"name": "online", "code": "1", "permission_profile": "network"}
    call = call_delegate(inner.request, online)
    started = run.start_agent(
        run.create_agent(call, call, submit_result("inner_result + online_result"))
    )
    hold.wait()

    run.project.kill_host()
    assert run.get_node("online")["state"] == "waiting-permission"
    run.user.approve(run.wait_for_item())
    result = run.collect_result(started)
    assert (result.structured_output, result.usage.children) == (43, 2)

    run.wait_until_idle(asking["child_session_id"], 2)
    coordinator.url = coordinator.user.call("open_mcp")["url"]
    coordinator.call("send_message", target="q", message="Kilograms.", kind="clarify")
    assert coordinator.call("collect").results[0]["status"] == "completed"
    assert "Kilograms." in asking_agent.last_request_text
