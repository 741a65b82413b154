"""What every adapter must do, with the real programs and the real host.

The programs are slow to start, so each test checks several behaviours of one child.
"""

from contextlib import suppress

import psutil
import pytest

from tests.backends.children import (
    SCHEMA,
    collect_completed,
    find_agent_processes,
    find_files_containing,
    start_child,
)
from tests.backends.model_apis import INPUT_TOKENS, OUTPUT_TOKENS
from tests.backends.scripted import BACKENDS, KEY, Fail, Hold, call_tool, run_cell, submit_result
from tests.projects import is_alive, wait_until


def start_pinned_child(session, model, backend, steps):
    """Start a child that is pinned to its backend's second model, with a high effort."""
    script = model.script(*steps)
    fields = {"model": BACKENDS[backend][2], "reasoning_effort": "high", "output_schema": SCHEMA}
    return script, start_child(session, backend, script, **fields)


def assert_pinned(requests, backend):
    requested = {(request.model, request.effort) for request in requests if request.body}
    assert requested == {(BACKENDS[backend][2], "high")}


def wait_until_saved(project, child, text):
    """Programs save their threads a moment after each step."""
    wait_until(lambda: find_files_containing(text, project.path / ".osorch" / "homes" / child.id))


def test_child_is_steered_asks_its_parent_and_corrects_its_output(session, model, backend):
    question = call_tool("send_message", target="parent", kind="question", message="Which cohort?")
    steps = [
        run_cell("x = 6 * 7\nprint('漢\\n' * 20000, 'x is', x)"),
        hold := Hold(run_cell("1")),
        question,
        "I wait.",
    ]
    steps += [submit_result("{'x': str(x)}"), "Done.", submit_result("{'x': x}"), "It is 42."]
    request_offset = len(model.requests)
    script, child = start_pinned_child(session, model, backend, steps)
    hold.wait()

    detail = session.call("show", session=child)
    is_steerable = "steer" in detail["capabilities"]
    assert is_steerable == (backend != "opencode")
    delivery = session.send_message(child, "Use the median.", kind="steer")
    assert delivery.outcome == ("steered" if is_steerable else "queued")
    hold.release()

    [item] = wait_until(session.pending)
    wait_until(lambda: any(entry.text == "I wait." for entry in session.transcript(child)))
    assert session.collect(child, timeout=0).state == "waiting-user"
    assert ("Use the median." in script.requests[-1].text) == is_steerable
    session.answer(item, "The smokers of 1971.")
    result = collect_completed(session, child)

    last_request = script.requests[-1].text
    assert (last_request.count("Use the median."), last_request.count("The smokers of 1971.")) == (
        1,
        1,
    )
    assert "cannot be accepted" in last_request
    assert "x is 42" in last_request, "the end of a long output was truncated"
    assert (result.structured_output, result.structured_output_origin) == ({"x": 42}, "computed")
    assert (result.response, result.structured_output_satisfied) == ("It is 42.", True)
    assert result.model == BACKENDS[backend][2]
    assert_pinned(model.requests[request_offset:], backend)

    entries = session.transcript(result, native=True)
    tool_ends = [entry.data for entry in entries if entry.kind == "tool_end"]
    assert "run_cell" in tool_ends[0]["name"] and "42" in str(tool_ends[0]["output"])
    assert [bool(entry.native) for entry in entries if entry.kind == "message"] == [True] * 3
    # Codex drops the request that is open when it is steered.
    assert len(tool_ends) == 5 or (len(tool_ends) == 4 and backend.startswith("codex"))
    usage, response_count = result.usage, len(tool_ends) + 3
    assert (usage.input_tokens, usage.output_tokens) == (
        response_count * INPUT_TOKENS,
        response_count * OUTPUT_TOKENS,
    )
    assert (usage.turns, usage.cost_usd is not None) == (3, "cost" in detail["capabilities"])
    assert BACKENDS[backend][0].get("adapter") in (None, detail["node"]["adapter"])


@pytest.mark.parametrize(
    ("backend", "status", "failure"),
    [(name, *error) for name in BACKENDS for error in [(401, "auth"), (429, "rate_limit")]]
    + [(name, 400, "bad_request") for name in ("claude", "codex-acp", "model")]
    + [(name, 500, "server") for name in ("claude-acp", "codex", "model-anthropic")],
)
def test_model_error_fails_the_child_with_its_class(session, model, backend, status, failure):
    script = model.script(Fail(status, f"No, not with {KEY}"))

    result = session.collect(start_child(session, backend, script), timeout=120)

    assert (result.status, result.failure) == ("failed", failure), result.error
    assert backend in result.error and script.requests
    assert KEY not in f"{result.error} {session.transcript(result, native=True)}"


def test_thread_resumes_after_a_killed_program_and_a_cancellation(
    session, model, backend, agents_project
):
    has_program = not backend.startswith("model")
    holds = [Hold() for _ in range(1 + has_program)]
    steps = [run_cell("print('first', 'cell')"), *holds, submit_result("{'x': 6 * 7}"), "Resumed."]
    request_offset = len(model.requests)
    script, child = start_pinned_child(session, model, backend, steps)
    holds[0].wait()
    wait_until_saved(agents_project, child, "first cell")
    for process in find_agent_processes(agents_project):
        with suppress(psutil.NoSuchProcess):
            process.kill()
    holds[-1].wait()
    assert session.call("show", session=child)["node"]["restarts"] == has_program
    processes = find_agent_processes(agents_project)
    assert bool(processes) == has_program

    assert session.stop_child(child).status == "cancelled"
    wait_until(lambda: not any(map(is_alive, processes)))
    assert session.send_message(child, "Go on.", kind="resume").outcome == "resumed"
    result = collect_completed(session, child)
    for hold in holds:
        hold.release()

    assert (result.response, result.structured_output) == ("Resumed.", {"x": 42})
    assert "first cell" in script.requests[-1].text, "the thread was not continued"
    assert_pinned(model.requests[request_offset:], backend)
    node = session.call("show", session=child)["node"]
    assert node["unreported"] == ["cost_usd", "tokens"], (
        "the usage of interrupted turns must be marked as unreported"
    )


def test_every_adapter_continues_its_thread_after_the_host_is_killed(
    session, model, agents_project
):
    started = {}
    for backend in BACKENDS:
        steps = run_cell("print('first', 'cell')"), (hold := Hold()), submit_result("{'x': 6 * 7}")
        started[backend] = (hold, *start_pinned_child(session, model, backend, steps))
    for hold, _, child in started.values():
        hold.wait()
        wait_until_saved(agents_project, child, "first cell")

    orphans = agents_project.kill_host()
    wait_until(lambda: not any(map(is_alive, orphans)))

    for backend, (hold, script, child) in started.items():
        assert collect_completed(session, child).structured_output == {"x": 42}, backend
        hold.release()
        assert session.call("show", session=child)["node"]["restarts"] == 1, backend
        assert "first cell" in script.requests[-1].text, f"{backend} lost its thread"
        assert_pinned(script.requests, backend)
