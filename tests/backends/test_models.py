"""Reading the model back, the `model` backend's own loop, and the live check."""

import json

import pytest

from tests.backends.children import (
    collect_completed,
    complete_child,
    start_child,
)
from tests.backends.scripted import (
    KEY,
    Call,
    Cut,
    Fail,
    Hold,
    build_backend_settings,
    run_cell,
    submit_result,
)

FIGURE = "import matplotlib.pyplot as plt\nplt.plot([1, 2])\nplt.show()"


@pytest.mark.parametrize("backend", ["claude", "model", "model-anthropic"])
def test_response_from_another_model_fails_the_child(session, model, backend):
    script = model.script("Hello.", answers_as="claude-haiku-4-5")

    result = session.collect(start_child(session, backend, script))

    assert (result.status, result.failure) == ("failed", "model_mismatch")
    assert "claude-haiku-4-5" in result.error


def test_a_dated_snapshot_is_the_same_model(session, model):
    script = model.script("Hello.", answers_as="one-2026-03-01")

    assert complete_child(session, "model", script).model == "one-2026-03-01"


@pytest.mark.parametrize("backend", ["claude", "claude-acp", "opencode"])
def test_unsupported_effort_fails_the_child(session, model, backend):
    result = session.collect(
        start_child(session, backend, model.script("Hello."), reasoning_effort="xhigh")
    )

    assert (result.status, result.failure) == ("failed", "model_mismatch")


@pytest.mark.parametrize("backend", ["model", "model-anthropic"])
def test_model_receives_a_figure_as_an_image(session, model, backend):
    script = model.script(run_cell(FIGURE))

    complete_child(session, backend, script)

    assert "image/png" in script.requests[-1].text and "iVBOR" in script.requests[-1].text


def test_request_is_retried_without_figures_for_a_text_only_model(session, model):
    script = model.script(
        run_cell(FIGURE), lambda request: Fail(400) if "iVBOR" in request.text else "Fine."
    )

    assert complete_child(session, "model", script).response == "Fine."
    assert "cannot be shown this figure" in script.requests[-1].text


@pytest.mark.parametrize("backend", ["claude", "claude-acp"])
def test_cost_accumulates_over_the_processes_of_one_thread(session, model, backend):
    script = model.script("One request.", run_cell("1"), run_cell("2"), "Three more.")
    first = complete_child(session, backend, script)

    session.send_message(first, "Go on.", kind="resume")

    assert collect_completed(session, first).usage.cost_usd == pytest.approx(
        4 * first.usage.cost_usd
    )


def test_malformed_call_returns_an_error_to_the_model(session, model):
    script = model.script(Call("run_cell", '{"code": '), Call("no_such_tool"), "Sorry.")

    assert complete_child(session, "model", script).response == "Sorry."
    tool_results = [
        m["content"] for m in script.requests[-1].body["messages"] if m["role"] == "tool"
    ]
    assert "not valid JSON" in tool_results[0] and "no_such_tool" in tool_results[1]


@pytest.mark.parametrize("backend", ["model", "model-anthropic"])
def test_interrupted_response_is_retried_and_discarded(session, model, backend):
    once, always = model.script(Cut(), "Whole."), model.script(Cut(), Cut(), Cut())

    retried, failed = session.collect(
        [start_child(session, backend, script) for script in (once, always)]
    )

    assert (retried.response, "Half" in once.requests[-1].text) == ("Whole.", False)
    assert (failed.failure, failed.response) == ("server", None)


def test_claude_code_fails_without_the_host_tools(session, model):
    result = session.collect(start_child(session, "claude-toolless", model.script("It is 42.")))

    assert result.status == "failed" and "tools" in result.error


def test_gateway_key_is_sent_to_the_gateway(project, model, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_API_KEY", KEY)
    monkeypatch.setenv("ANTHROPIC_BASE_URL", model.url)
    with project.connect() as session:
        for backend in ("claude", "model"):
            complete_child(session, backend, script := model.script("Hello."))
            headers = script.requests[0].headers  # Anthropic's clients differ in the key's header.
            assert headers.get("x-api-key") == KEY or headers["authorization"] == f"Bearer {KEY}"


def test_claude_code_resolves_aliases_and_reports_no_cost_for_other_models(project, model):
    project.configure(agents={"claude": {"base_url": model.url}})
    with project.connect() as session:
        script = model.script("Hello.")
        aliased = complete_child(session, "claude", script, model="sonnet")
        foreign = complete_child(session, "claude", model.script(), model="org/local:8b")

    assert aliased.model == script.requests[0].model != "sonnet" and aliased.usage.cost_usd > 0
    assert (foreign.model, foreign.usage.cost_usd) == ("org/local:8b", None)


def test_the_live_check_tries_each_ready_agent(project, model, monkeypatch):
    agents, _ = build_backend_settings(["model", "model-anthropic"], model)
    project.configure(agents=agents | {"unnamed": {"extends": "model", "base_url": model.url}})

    def select_step(request):
        if request.path.endswith("messages"):
            return Fail(401)
        step_index = sum(message["role"] == "tool" for message in request.body["messages"])
        return [run_cell("product = a * b"), submit_result("product"), "Done."][step_index]

    monkeypatch.setattr(model, "otherwise", select_step)

    process = project.run_cli("doctor", "--live", "--json")

    rows = {row["backend"]: row for row in json.loads(process.stdout)["live"]}
    assert {name: row["ok"] for name, row in rows.items()} == {
        "model": True,
        "model-anthropic": False,
        "unnamed": False,
    }
    assert "name the `model`" in rows["unnamed"]["problem"]
    assert "401" in rows["model-anthropic"]["problem"] and process.returncode == 1


@pytest.mark.parametrize("backend", ["claude", "codex", "model"])
def test_token_budget_stops_a_long_turn(session, model, backend):
    script = model.script(run_cell("1"), run_cell("2"), run_cell("3"), hold := Hold())

    result = session.collect(
        start_child(session, backend, script, budget={"tokens": 150}), timeout=120
    )
    hold.release()

    assert (result.status, result.failure) == ("failed", "budget")


def test_token_budget_stops_a_long_turn_of_opencode(session, model):
    script = model.script(
        run_cell("1"), run_cell("2"), run_cell("3"), run_cell("4"), hold := Hold()
    )

    result = session.collect(
        start_child(session, "opencode", script, budget={"tokens": 150}), timeout=120
    )
    hold.release()

    assert (result.status, result.failure) == ("failed", "budget")


@pytest.mark.parametrize("backend", ["claude", "claude-acp"])
def test_cost_budget_stops_claude_code_within_one_request(session, model, backend):
    script = model.script(*[run_cell("1")] * 6)

    result = session.collect(
        start_child(session, backend, script, budget={"cost_usd": 0.0007}), timeout=120
    )

    assert (result.failure, len(script.requests)) == ("budget", 2)
    assert "cost_usd budget" in result.error and 0.0007 < result.usage.cost_usd < 0.0014


def test_final_response_that_exceeds_the_cost_budget_is_kept(session, model):
    script = model.script(run_cell("1"), "Paid for.")

    result = complete_child(session, "claude", script, budget={"cost_usd": 0.0007})

    assert result.response == "Paid for." and result.usage.cost_usd > 0.0007


def test_failed_child_records_the_reported_model(session, model):
    script = model.script(run_cell("1"), Fail(400), answers_as="one-2026-03-01")

    result = session.collect(start_child(session, "model", script))

    assert (result.failure, result.model) == ("bad_request", "one-2026-03-01")
