"""The host marks an agent's typed results and unsupported numbers."""

import pytest

from tests.backends.scripted import (
    ScriptedModel,
    build_backend_settings,
    call_tool,
    run_cell,
    submit_result,
)
from tests.projects import Project

COMPUTE_EFFECT = run_cell("effect = sum([3.1, 3.78]) / 2\nprint(effect)")


@pytest.fixture(scope="module")
def run_agent(tmp_path_factory):
    """Return a function that runs scripted steps, and returns the origin and flagged numbers."""
    with ScriptedModel() as model, Project(tmp_path_factory.mktemp("result_checks")) as project:
        agents, variables = build_backend_settings("model", model)
        project.configure(agents=agents)
        with pytest.MonkeyPatch.context() as patch:
            patch.chdir(project.path)
            for name, value in variables.items():
                patch.setenv(name, value)
            session = project.connect()

            def run_steps(*steps):
                script = model.script(COMPUTE_EFFECT, *steps)
                result = session.delegate({"task": script.task, "backend": "model"})
                assert result.status == "completed", result.error
                return result.structured_output_origin, result.unsupported_numbers

            yield run_steps


def test_wrong_number_is_flagged_even_if_submitted_as_a_literal(run_agent):
    correct, wrong = "The effect is 3.4 (95% CI shown above).", "The effect is 4.1 (95% CI above)."
    indirect_steps = run_cell("x = 4.1\nprint(x)"), submit_result("{'effect': float(x)}")

    assert run_agent(submit_result("{'effect': effect}"), correct) == ("computed", [])
    assert run_agent(submit_result("{'effect': effect}"), wrong) == ("computed", ["4.1"])
    assert run_agent(submit_result("{'effect': 4.1}"), wrong) == ("typed", ["4.1"])
    assert run_agent(*indirect_steps, wrong) == ("typed", ["4.1"])


def test_typed_result_file_supports_no_number(run_agent):
    write_step = call_tool("write_file", path="mine.json", content='{"effect": 4.1}')
    read_step = submit_result("__import__('json').load(open('mine.json'))")
    source = "import json\nwith open('result.json', 'w') as f:\n    json.dump({'effect': %s}, f)"

    assert run_agent(write_step, read_step, "It is 4.1.") == ("typed", ["4.1"])
    assert run_agent(run_cell(source % "4.1"), "It is 4.1.") == ("typed", ["4.1"])
    assert run_agent(run_cell(source % "effect * 3"), "It is 10.3.") == ("computed", [])
