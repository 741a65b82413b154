"""Agents, supervised from a terminal and from a notebook."""

import json
import os
import re
import subprocess
import sys

import pandas as pd

from tests.backends.scripted import (
    KEY,
    ScriptedModel,
    build_backend_settings,
    call_tool,
    submit_result,
)
from tests.client.helpers import run_cell


def test_blocked_cli_prints_the_question_and_the_answer_command(project):
    with ScriptedModel() as model:
        agents, variables = build_backend_settings("model", model)
        project.configure(agents=agents)
        project.variables |= variables
        question = call_tool(
            "send_message", target="parent", kind="question", message="Which cohort?"
        )
        script = model.script(question, "I wait.", "Smokers it is.", "Still smokers.")
        command = [sys.executable, "-m", "osorch", "delegate", script.task, "--name", "asker"]
        command += ["--backend", "model"]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        with subprocess.Popen(command, env=os.environ | project.variables, **pipes) as process:
            try:
                hint = next((line for line in process.stderr if "osorch answer" in line), None)
                assert hint, process.stdout.read()
                item = re.search(r"osorch answer (\S+) TEXT", hint)[1]
                assert [
                    record["id"]
                    for record in json.loads(project.run_cli("pending", "--json").stdout)
                ] == [item]
                assert "Which cohort?" in project.run_cli("tree").stdout
                assert project.run_cli("answer", item, "Those", "of", "1971").returncode == 0
                assert "Smokers it is." in process.stdout.read()
            finally:
                process.kill()
        assert "Those of 1971" in script.requests[-1].text
        assert project.run_cli("send", "asker", "Are you sure?").stdout.startswith("resumed")
        assert "Still smokers." in project.run_cli("collect", "asker").stdout


def test_agent_receives_and_returns_a_notebook_variable(shell, monkeypatch):
    shell.push({"frame": pd.DataFrame({"kg": [1.5, 2.5]})})
    with ScriptedModel() as model:
        monkeypatch.setenv("ANTHROPIC_API_KEY", KEY)
        monkeypatch.setenv("ANTHROPIC_BASE_URL", model.url)
        script = model.script(submit_result("{'mean': frame.kg.mean()}"), "Done.")
        task = f"{script.task} What's {{frame}}'s mean?"
        result = run_cell(shell, f"%delegate --backend model -i frame -o found {task}")
    assert shell.user_ns["found"] == {"mean": 2.0}, result.error
    assert task in script.requests[0].text
    assert "'kg' (float64)" in script.requests[0].text
