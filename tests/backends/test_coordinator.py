"""A real agent coordinates three others, each of which estimates an effect in NHEFS."""

import threading

import pytest
import statsmodels.formula.api as smf
from causaldata import nhefs_complete

from tests.backends.children import find_files_containing
from tests.backends.scripted import KEY, call_tool, run_cell, submit_result

FORMULAS = {
    "crude": "wt82_71 ~ qsmk",
    "adjusted": "wt82_71 ~ qsmk + age + wt71",
    "full": "wt82_71 ~ qsmk + age + wt71 + smokeintensity + smokeyrs",
}
CHILDREN = {
    "crude": ("claude-acp", "claude-opus-4-6"),
    "adjusted": ("codex", "gpt-5.5"),
    "full": ("opencode", "two"),
}
SCHEMA = {"type": "object", "properties": {"effect": {"type": "number"}}, "required": ["effect"]}


def test_claude_code_delegates_nhefs_to_three_agents_at_once(session, model):
    frame = nhefs_complete.load_pandas().data
    data = session.add(frame, name="nhefs")
    barrier = threading.Barrier(len(CHILDREN), timeout=120)

    def build_script(formula):
        def fit_model(request):
            barrier.wait()  # Passes only while all three have a request open.
            fit = f"smf.ols({formula!r}, nhefs).fit()"
            return run_cell(f"import statsmodels.formula.api as smf\neffect = {fit}.params['qsmk']")

        return model.script(fit_model, submit_result("{'effect': effect}"), "Estimated.")

    scripts = {name: build_script(formula) for name, formula in FORMULAS.items()}
    requests = [
        {"name": name, "task": scripts[name].task, "backend": backend, "model": model_name}
        | {"artifact_ids": [data.id], "output_schema": SCHEMA}
        for name, (backend, model_name) in CHILDREN.items()
    ]

    def collect_all(request):
        states = [node["state"] for node in session.call("tree", root_id=session.id)["nodes"][2:]]
        if set(states) - {"completed", "failed"}:
            coordinator.steps.insert(0, collect_all)
        return call_tool("collect")

    effects = ", ".join(f"{name!r}: {name}_result['effect']" for name in FORMULAS)
    coordinator = model.script(
        call_tool("delegate", requests=requests, wait=False),
        collect_all,
        submit_result(f"{{{effects}}}"),
    )

    result = session.delegate(
        {"task": coordinator.task, "backend": "claude", "artifact_ids": [data.id]}
        | {"context_summary": "The grant is due on Friday."}
    )

    assert result.status == "completed", result.error
    expected = {
        name: smf.ols(formula, frame).fit().params["qsmk"] for name, formula in FORMULAS.items()
    }
    assert result.structured_output == pytest.approx(expected)
    assert result.structured_output["crude"] == pytest.approx(2.54, abs=0.005)
    assert result.structured_output_origin == "computed"
    for name, script in scripts.items():
        assert {request.model for request in script.requests} == {CHILDREN[name][1]}
        assert not any("Friday" in request.text for request in script.requests)

    session.export("run")
    assert find_files_containing("smf.ols", "run") and not find_files_containing(KEY, "run")
