"""Plans that agents propose, through the magic and over MCP, and teams from the command line."""

import json
from pathlib import Path

import pandas as pd
import pytest
from IPython.core.interactiveshell import InteractiveShell

import osorch
from osorch.client import magics
from osorch.client.magics import plan_magics
from osorch.formats.plan_yaml import dump_yaml
from tests.backends.scripted import build_backend_settings, call_tool, run_cell, submit_result
from tests.host.mcp.clients import Coordinator
from tests.plans.plans import (
    WAIT_FOR_MESSAGE_CODE,
    build_plan,
    build_steps,
    build_track,
    build_verdict,
    build_writer,
    wait_for_state,
)


def test_planner_asks_and_proposes_without_executing_cells(session, model):
    total = build_track("total", build_writer("sum.txt", then="int(frame.x.sum()) * times"))
    proposed = build_plan([total], desired_outputs=["sum.txt"])
    unassessed = {name: value for name, value in proposed.items() if name != "feasibility"}
    script = model.script(
        call_tool("send_message", target="parent", kind="question", message="A table or a figure?"),
        "I wait.",
        run_cell("frame.x.sum()"),
        call_tool("propose_plan", plan=unassessed),
        call_tool("propose_plan", plan=dump_yaml(proposed)),
        "One track sums it.",
    )
    namespace = {"frame": pd.DataFrame({"x": [1, 2]}), "times": 10}

    question = plan_magics.run_plan_magic(session, namespace, f"-i frame,times {script.task}", None)
    assert question.title == "A table or a figure?"
    session.answer(question, "A table.")
    planner = session.collect("planner")

    assert set(script.requests[0].tools) == {
        "propose_plan",
        "send_message",
        "read_artifact",
        "list_artifacts",
    }
    assert not [entry for entry in session.transcript(planner) if entry.kind == "cell"]
    assert "Assess it first" in script.requests[4].text
    view = plan_magics.run_plan_magic(session, namespace, "", None)
    assert (view.status, view.versions[0].proposed_by) == ("awaiting_approval", planner.id)
    assert "int(frame.x.sum())" in repr(view)
    result = plan_magics.run_plan_magic(session, namespace, "--approve --run", None)
    assert (result.status, result.results["total"].value) == ("completed", 30)


def test_planner_cannot_reference_a_hidden_file(session, model):
    Path(".secret").write_text("key")
    script = model.script(
        call_tool(
            "propose_plan",
            plan=build_plan([build_track("a", files=[".secret"])], desired_outputs=["a.txt"]),
        )
    )

    planner = plan_magics.run_plan_magic(session, {}, script.task, None)

    assert (planner.status, session.plan()) == ("completed", None)
    assert "is hidden or outside the project" in script.requests[1].text


@pytest.fixture
def shell(session, monkeypatch):
    """Runs a cell with the magics loaded, and returns its value."""
    monkeypatch.setattr(magics, "get_current_session", lambda: session)
    ipython = InteractiveShell()
    magics.load_ipython_extension(ipython)

    def execute_source(source):
        execution = ipython.run_cell(source)
        execution.raise_error()
        return execution.result

    return execute_source


def test_plan_magic_accepts_a_verbatim_question_or_a_yaml_cell(shell, model):
    script = model.script("These data cannot tell.")
    text = dump_yaml(build_plan([build_track("a", "sum(doses) * 7")]))

    planner = shell(f"%plan {script.task} Does {{x}} cost $5?")
    shell("doses = [1, 2, 3]")
    result = shell(f"%%plan -i doses --approve --run\n{text}")

    assert "Does {x} cost $5?" in script.requests[0].text
    assert (planner.response, result.results["a"].value) == ("These data cannot tell.", 42)


def test_plan_magic_proposes_a_file_and_stops_the_plan(shell, session):
    Path("waiting.yaml").write_text(
        dump_yaml(build_plan([build_track("a", WAIT_FOR_MESSAGE_CODE)]))
    )

    assert shell("%plan --file waiting.yaml").status == "awaiting_approval"
    shell("%plan --approve --run --no-wait")
    wait_for_state(session, "a")

    assert shell("%plan --stop").status == "stopped"
    for arguments in ("-i waiting.yaml", "--model one"):
        with pytest.raises(osorch.InvalidRequest, match="question"):
            shell(f"%plan {arguments}")


def test_run_workers_magic_runs_a_team(shell):
    text = dump_yaml({"workers": [build_track("a", "dose * 2"), build_track("b", "dose")]})
    shell("dose = 21")

    result = shell(f"%%run_workers -i dose --max-workers 1 --worker-mode auto\n{text}")

    assert (result.verdict, [worker.result.value for worker in result.workers]) == (
        "ACCEPT",
        [42, 21],
    )


def test_osorch_run_asks_a_planner_and_waits_for_approval(session, plan_project, model):
    Path("data.txt").write_text("12")
    reader = build_track("a", build_writer("a.txt", then="int(open('data.txt').read())"))
    script = model.script(
        call_tool("propose_plan", plan=build_plan([reader], desired_outputs=["a.txt"]))
    )

    process = plan_project.run_cli(
        "run", "--ask", script.task, "-i", "data.txt", "--json", cwd=Path.cwd()
    )

    view = json.loads(process.stdout)
    assert (process.returncode, view["status"]) == (0, "awaiting_approval")
    with plan_project.connect(session_id=view["run"]) as same:
        same.approve(view["pending"]["id"])
        assert same.run_plan().results["a"].value == 12


def test_coordinator_agent_executes_cells_only_during_its_steps(plan_project):
    agent = Coordinator(plan_project)
    coordinator_track = build_track(
        "write", owner="coordinator", steps=build_steps("sum"), needs=["a", "b"]
    )
    proposed = build_plan(
        [build_track("a", "2"), build_track("b", "3")],
        [coordinator_track],
        desired_outputs=["sum.txt"],
    )

    item = agent.call("propose_plan", plan=proposed).data
    assert "decide" not in agent.tools()
    assert agent.cell("1").failed and agent.call("run_plan").failed
    agent.user.approve(item["id"])
    assert "belong to children" in agent.cell("1").text
    assert "belong to children" in agent.call("delegate", requests=[{"code": "1"}]).text

    assert agent.call("run_plan").data["your_steps"][0]["id"] == "sum"
    assert not agent.cell(build_writer("sum.txt", then="assert a_result + b_result == 5")).failed
    agent.call("add_artifact", path="sum.txt")
    agent.call("update_step", step_id="sum")
    assert agent.call("run_plan").data["status"] == "completed"


def test_agent_team_requires_approval_to_write_into_the_project(plan_project):
    agent = Coordinator(plan_project)
    merge = {"code": build_writer("by-agent.txt"), "output_artifacts": ["by-agent.txt"]}
    team = {"workers": [build_track("a")], "merge": merge}

    waiting = agent.call("run_workers", worker_plan=team, wait=False).data
    assert (waiting["status"], agent.user.children()) == ("awaiting_approval", [])
    agent.user.approve(agent.user.pending()[0])
    finished = agent.call("run_workers", worker_plan=team).data

    assert (finished["run_id"], finished["verdict"]) == (waiting["run_id"], "ACCEPT")
    assert (plan_project.path / "by-agent.txt").read_text() == "text"


def test_osorch_run_proposes_a_file_and_revises_its_run(session, plan_project):
    Path("study").mkdir()
    Path("study/data.txt").write_text("12")
    reader = build_track("a", "int(open('data.txt').read())", files=["data.txt"])
    path = Path("study/plan.yaml").absolute()

    def run_cli(*arguments, code=None):
        if code:
            path.write_text(dump_yaml(build_plan([reader], [build_track("b", code, needs=["a"])])))
        process = plan_project.run_cli("run", *arguments, "--json")
        return process.returncode, json.loads(process.stdout)

    status, failed = run_cli(path, code="a_result / 0")
    assert (status, failed["status"]) == (1, "failed")
    status, waiting = run_cli(path, "--run", failed["run"], "--propose", code="a_result / 2")
    assert (status, waiting["status"]) == (0, "awaiting_approval")
    assert run_cli("--run", failed["run"])[0] == 2
    plan_project.run_cli("approve", waiting["pending"]["id"])
    status, finished = run_cli("--run", failed["run"])
    assert (status, finished["results"]["b"]["structured_output"]) == (0, 6)
    assert (
        finished["results"]["a"]["child_session_id"] == failed["results"]["a"]["child_session_id"]
    )


def test_worker_flags_validate_their_values(session, plan_project):
    path = Path("team.json").absolute()
    path.write_text(json.dumps({"worker_plan": {"workers": [build_track("a"), build_track("b")]}}))
    flags = ["--worker-mode", "review-swarm", "--worker-adapter", "generic_prompt"]

    started = plan_project.run_cli("run", path, *flags, "--max-workers", 1, "--no-wait", "--json")
    process = plan_project.run_cli("run", "--run", json.loads(started.stdout)["run"], "--json")

    result = json.loads(process.stdout)
    assert (process.returncode, result["barrier"], result["verdict"]) == (0, "ok", "ACCEPT")
    assert [worker["status"] for worker in result["workers"]] == ["passed", "passed"]
    assert "Mode: review_swarm" in result["merge_report"]
    for bad in (
        ["--worker-mode", "swarm"],
        ["--worker-adapter", "x"],
        ["--max-workers", "0"],
        ["--retry"],
    ):
        assert plan_project.run_cli("run", path, *bad).returncode == 2


def test_unavailable_platform_adapter_degrades_unless_strict_or_pinned(project, model, monkeypatch):
    agents, variables = build_backend_settings("model", model)
    project.configure(agents=agents | {"codex": {"adapter": "acp", "command": "no-such-program"}})
    monkeypatch.setenv("OPENAI_API_KEY", variables["OPENAI_API_KEY"])
    worker = build_track("a", goal=model.script(submit_result("{}")).task)
    team = {"platform_adapter": "codex_subagent", "workers": [worker]}
    team |= {"merge": {"code": "1"}, "final_review": {"code": build_verdict("ACCEPT")}}
    session = project.connect()

    with pytest.raises(osorch.PreflightError, match="strict"):
        session.run_workers(team, strict_adapter=True)
    with pytest.raises(osorch.PreflightError, match="'one' is pinned"):
        session.run_workers(team, workers=[worker | {"model": "one"}])
    assert session.children() == []
    result = session.run_workers(team)

    assert (result.adapter, result.workers[0].result.backend) == ("generic_prompt", "model")
    assert "degraded to generic_prompt" in result.notes[0]
    assert "degraded to generic_prompt" in result.merge_report
