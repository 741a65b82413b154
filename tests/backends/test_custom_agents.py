"""Agents that osorch ships no manifest for."""

import json

import pytest

from tests.backends.children import (
    SCHEMA,
    collect_completed,
    complete_child,
    start_child,
)
from tests.backends.scripted import Call, Fail, run_cell, submit_result
from tests.projects import wait_until


@pytest.mark.parametrize("backend", ["gemini", "gemini-shell"])
def test_gemini_cli_works_with_only_a_manifest(session, model, backend):
    script = model.script(run_cell("x = 6 * 7"), submit_result("{'x': x}"), "It is 42.")

    result = complete_child(
        session, backend, script, output_schema=SCHEMA, model="gemini-2.5-flash"
    )

    assert (result.structured_output, result.response) == ({"x": 42}, "It is 42.")
    assert {request.model for request in script.requests} == {"gemini-2.5-flash"}
    detail = session.call("show", session=result)
    assert "resume" in detail["capabilities"] and "steer" not in detail["capabilities"]
    assert not detail["items"], "osorch's own tools need no approval"


def test_model_error_of_a_custom_agent_is_classified(session, model):
    result = session.collect(start_child(session, "gemini", model.script(Fail(401))))

    assert (result.status, result.failure) == ("failed", "auth")


@pytest.mark.parametrize("profile", ["workspace", "read_only"])
def test_natively_written_file_is_an_authored_artifact(session, model, profile):
    write = Call("write_file", {"file_path": "notes/plan.md", "content": "Two arms."})
    script = model.script(write, "Written.")

    result = complete_child(session, "gemini-shell", script, permission_profile=profile)

    written = {name: (file.origin, file.load()) for name, file in result.artifacts.items()}
    assert written == (
        {"notes/plan.md": ("authored", "Two arms.")} if profile == "workspace" else {}
    )


def test_agent_without_http_gets_the_tools_over_stdio(session):
    result = session.delegate({"task": "compute print(1234 * 1001)", "backend": "minimal"})

    assert "1235234" in result.response, result.error
    assert (result.usage.input_tokens, result.usage.cost_usd) == (None, None)
    capabilities = session.call("show", session=result)["capabilities"]
    assert not {"resume", "steer", "model", "tokens"} & set(capabilities)


def test_an_agent_starts_with_an_empty_environment(session):
    result = session.delegate({"task": "environment", "backend": "minimal"})

    names = {name for name in json.loads(result.response) if "CERT" not in name}
    names = {name for name in names if "PROXY" not in name.upper()}
    assert names - {"PWD"} == {"HOME", "TMPDIR", "LANG", "PATH"}


def test_line_of_many_megabytes_is_not_truncated(session):
    result = session.delegate({"task": "flood 8000000", "backend": "minimal"})

    assert result.status == "completed", result.error
    assert result.response.startswith("x" * 1000)


def test_unreported_model_fails_the_child(session):
    result = session.delegate({"task": "compute 1", "backend": "minimal", "model": "large"})

    assert (result.status, result.failure) == ("failed", "model_mismatch")


def test_fallback_to_another_model_fails_the_child(session):
    request = {"backend": "minimal-large", "model": "large"}

    unchanged, changed = session.delegate(
        [request | {"task": f"switch {model_name}"} for model_name in ("large", "small")]
    )

    assert (unchanged.status, unchanged.response) == ("completed", "Mine.")
    assert changed.failure == "model_mismatch" and "'small'" in changed.error


@pytest.mark.parametrize(
    ("reason", "failure"),
    [
        ("max_tokens", "truncated"),
        ("refusal", "refusal"),
        ("cancelled", "backend"),
        ("?", "backend"),
    ],
)
def test_stop_reason_other_than_end_turn_fails_the_child(session, reason, failure):
    assert session.delegate({"task": f"stop {reason}", "backend": "minimal"}).failure == failure


def test_repeatedly_crashing_program_fails_with_its_stderr(session):
    result = session.delegate({"task": "crash out of memory", "backend": "minimal"})

    assert (result.status, result.failure) == ("failed", "disconnected")
    assert all(phrase in result.error for phrase in ("3 restarts", "status 1", "out of memory"))


def test_crashed_program_with_network_restarts_only_on_approval(session):
    request = {"task": "crash oops", "backend": "minimal", "permission_profile": "network"}
    child = session.delegate(request, wait=False)

    [item] = wait_until(session.pending)
    assert (item.kind, session.collect(child, timeout=0).state) == ("recovery", "waiting-user")
    session.approve(item)
    [second_item] = wait_until(session.pending)
    session.deny(second_item)

    assert session.collect(child).failure == "denied"


def test_variables_that_a_manifest_names_as_secret_are_redacted(session, monkeypatch):
    monkeypatch.setenv("LAB_PASS", "marmot-pass")
    monkeypatch.setenv("LAB_HEADERS", "X-Lab: physiology\nAuthorization: Basic marmot-header")

    task = "crash physiology: marmot-pass marmot-header"
    result = session.delegate({"task": task, "backend": "minimal-keyed"})

    assert "physiology: [redacted] [redacted]" in result.error
    assert "marmot" not in str(session.transcript(result, native=True))


def test_agent_without_resume_gets_its_task_again(session, agents_project):
    child = session.delegate({"task": "stall", "backend": "minimal"}, wait=False)
    wait_until(lambda: any(entry.kind == "cell" for entry in session.transcript(child)))

    agents_project.kill_host()

    assert collect_completed(session, child).response == "started afresh"
