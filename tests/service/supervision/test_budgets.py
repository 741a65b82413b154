"""Budgets. Each request to the scripted model costs 110 tokens."""

import pytest

import osorch
from osorch.client.text_tree import format_spending
from tests.backends.scripted import build_backend_settings, run_cell, submit_result
from tests.projects import wait_until
from tests.service.supervision.scripted_run import call_delegate, send_message


def test_default_agent_budget_is_finite(run):
    assert run.get_node(run.execute_agent(run.create_agent()))["budget"].keys() == {
        "turns",
        "seconds",
        "tokens",
        "children",
    }


def test_no_turn_starts_after_the_turn_budget_is_exhausted(run):
    agent = run.create_agent(output_schema={"type": "object"}, budget={"turns": 2})
    result = run.execute_agent(agent)
    assert (result.failure, result.usage.turns, len(agent.script.requests)) == ("budget", 2, 2)
    with pytest.raises(osorch.OsorchError, match="turns budget"):
        run.user.send_message(result, "Again.")


def test_token_overrun_stops_the_next_step_and_keeps_the_files(run):
    steps = (run_cell(f"open('{index}', 'w').close()") for index in range(9))
    agent = run.create_agent(*steps, budget={"tokens": 300})
    result = run.execute_agent(agent)
    assert (result.failure, "330 of 300" in result.error) == ("budget", True)
    assert (sorted(result.artifacts), len(agent.script.requests)) == (["0", "1"], 3)


def test_final_response_over_the_token_budget_is_kept(run):
    result = run.execute_agent(
        run.create_agent(submit_result("1 + 1"), "Two.", budget={"tokens": 150})
    )
    assert (result.status, result.structured_output) == ("completed", 2)


def test_seconds_budget_stops_a_stalled_agent(run):
    result = run.execute_agent(run.create_agent(run.create_hold(), budget={"seconds": 0.5}))
    assert (result.failure, "seconds" in result.error) == ("budget", True)


def test_usage_is_summed_over_a_subtree_and_across_backends(run):
    children = [run.create_agent(run_cell("1")), run.create_agent(backend="other")]
    result = run.execute_agent(
        run.create_agent(call_delegate(*(child.request for child in children)))
    )
    for node in (run.get_node(result), run.get_node(run.user.id)):
        assert (node["spent"]["tokens"], node["spent"]["turns"]) == (550, 3)
        assert node["unreported"] == ["cost_usd"]
    assert (result.usage.input_tokens, result.usage.cost_usd) == (200, None)


def test_descendant_is_limited_by_its_ancestors_budget(run):
    inner = run.create_agent(*[run_cell("1")] * 9, name="inner")
    assert run.execute_agent(
        run.create_agent(call_delegate(inner.request), run_cell("1"), budget={"tokens": 300})
    ).failure
    assert (run.get_node("inner")["failure"], len(inner.script.requests)) == ("budget", 2)


def test_children_budget_counts_descendants_at_every_depth(run):
    inner = run.create_agent(
        call_delegate({"code": "1"}, {"code": "2"}), call_delegate({"code": "3"})
    )
    result = run.execute_agent(
        run.create_agent(call_delegate(inner.request), budget={"children": 2})
    )
    assert "over the limit, which leaves 1" in inner.tool_results[0]
    assert run.get_node(result)["spent"]["children"] == 2


def test_stated_budget_is_reserved_until_its_child_ends(run):
    run.user = run.project.connect(budget={"tokens": 1000})
    hold = run.create_hold()
    reserving = run.start_agent(run.create_agent(hold, budget={"tokens": 700}))
    hold.wait()
    with pytest.raises(osorch.PreflightError, match="reserve 400 tokens, and 300 are left"):
        run.start_agent(run.create_agent(budget={"tokens": 400}))
    unbudgeted = run.execute_agent(run.create_agent(*[run_cell("1")] * 20))
    assert (unbudgeted.failure, unbudgeted.usage.input_tokens) == ("budget", 300)
    hold.release()
    assert run.collect_result(reserving).status == "completed"
    assert run.execute_agent(run.create_agent(budget={"tokens": 400})).status == "completed"


def test_parent_waits_for_the_turns_that_its_child_reserved(run):
    inner = run.create_agent(send_message("parent", "Which unit?", "question"), budget={"turns": 4})
    parent = run.create_agent(call_delegate(inner.request, wait=False), budget={"turns": 5})
    assert run.execute_agent(parent).status == "completed"


def test_parked_queued_and_waiting_time_is_not_charged(run, coordinator):
    question = send_message("parent", "Which unit?", "question")
    holds = [run.create_hold()]
    parked = run.start_agent(run.create_agent(question))
    [asking_child] = coordinator.delegate(run.create_agent(question).request)
    waiting = run.start_agent(run.create_agent(call_delegate(run.create_agent(holds[0]).request)))
    run.start_agent(run.create_agent(run.create_hold()))
    queued = run.start_agent(run.create_agent())
    idle_ids = [parked.child_session_id, asking_child["child_session_id"]]
    for child in idle_ids:
        run.wait_until_idle(child)
    holds[0].wait()

    def get_seconds(child):
        return run.user.call("show", session=child)["node"]["usage"]["seconds"]

    def wait_for_charged_seconds(amount):
        nodes = run.user.call("tree", root_id=run.user.id)["nodes"]
        [inner] = [node["id"] for node in nodes if node["depth"] == 2]
        start = get_seconds(inner)
        wait_until(lambda: get_seconds(inner) > start + amount)

    idle_ids += [waiting.child_session_id, queued.child_session_id]
    wait_for_charged_seconds(0.5)
    before = [*map(get_seconds, idle_ids)]
    wait_for_charged_seconds(1)
    assert [*map(get_seconds, idle_ids)] == pytest.approx(before, abs=0.3)
    assert before[-1] == 0


def test_cost_budget_is_rejected_if_the_backend_reports_no_cost(run):
    agent = run.create_agent(budget={"cost_usd": 1})
    with pytest.raises(osorch.PreflightError, match="does not report cost"):
        run.execute_agent(agent)
    run.user = run.project.connect(budget={"cost_usd": 1})
    with pytest.raises(osorch.PreflightError, match="does not report cost"):
        run.execute_agent(run.create_agent())
    assert not agent.script.requests


def test_cost_budget_stops_an_agent_that_reports_its_cost(project, model):
    agents, variables = build_backend_settings("claude", model)
    project.configure(agents=agents)
    project.variables |= variables
    request = {"task": model.script().task, "backend": "claude", "output_schema": {}}
    result = project.connect().delegate(request | {"budget": {"cost_usd": 1e-6}})
    assert (result.failure, result.usage.turns, "cost_usd" in result.error) == ("budget", 1, True)
    assert result.usage.cost_usd > 1e-6


def test_cost_below_one_cent_is_formatted_with_more_decimals():
    node = {"spent": {"cost_usd": 0.0024}, "budget": {"cost_usd": 5}, "unreported": []}
    assert format_spending(node) == "cost $0.0024/$5.00"
