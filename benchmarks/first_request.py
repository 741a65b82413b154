"""From `delegate` on a warm host to the model's first request, beside the agent started by hand.

By hand, the same program takes one task on its command line, with the same settings, in a home that
it has used before. It is not confined, and has no kernel and no MCP server.
"""

import json
import os
import statistics
import subprocess
import time
from pathlib import Path
from unittest import mock

import claude_agent_sdk
from codex_cli_bin import bundled_codex_path

from benchmarks.common import build_row, open_scratch_project
from osorch.backends.agent_manifest import load_shipped_manifests, resolve_manifest
from osorch.backends.home import write_settings
from osorch.backends.launch import fill_placeholders
from tests.backends.scripted import BACKENDS, KEY, PROGRAMS, ScriptedModel, build_backend_settings

REPEATS = 7
AGENT_COMMANDS = {
    "claude": [Path(claude_agent_sdk.__file__).parent / "_bundled" / "claude", "-p"],
    "codex": [bundled_codex_path(), "exec", "--skip-git-repo-check"],
    "opencode": [PROGRAMS / "opencode", "run"],
}


def time_first_request(model, run_task):
    arrivals = []
    script = model.script(lambda request: arrivals.append(time.perf_counter()) or "Hello.")
    start_time = time.perf_counter()
    assert run_task(script.task).strip() == "Hello."
    return arrivals[0] - start_time


def prepare_direct_agent(name, model, home):
    manifest = resolve_manifest([load_shipped_manifests()[name]], ["key", "base_url"])
    values = {"home": str(home), "desk": str(home), "model": BACKENDS[name][1], "key": KEY}
    values |= {"base_url_root": model.url, "base_url_v1": f"{model.url}/v1"}
    values |= dict.fromkeys(("effort", "login_folder", "tools_url", "tools_key"))
    home.mkdir()
    for file, content in fill_placeholders(manifest.files, values).items():
        if isinstance(content, dict):
            content.pop("mcp_servers", None)
        write_settings(home, file, content)
    variables = {"HOME": str(home), "PATH": os.defpath, manifest.keys[0]: KEY}
    for variable, value in fill_placeholders(manifest.env, values).items():
        variables[variable] = value if isinstance(value, str) else json.dumps(value)
    options = {"cwd": home, "env": variables, "stdin": subprocess.DEVNULL, "check": True}
    return lambda task: (
        subprocess.run(
            [*AGENT_COMMANDS[name], task], capture_output=True, text=True, **options
        ).stdout
    )


def run_benchmark():
    rows = []
    with ScriptedModel() as model:
        agents, keys = build_backend_settings(AGENT_COMMANDS, model)
        with (
            mock.patch.dict(os.environ, keys | {"PATH": os.defpath}, clear=True),
            open_scratch_project(agents=agents) as project,
            project.connect() as session,
        ):
            for name in AGENT_COMMANDS:

                def run_osorch(task, name=name):
                    result = session.delegate({"task": task, "backend": name})
                    assert result.status == "completed", result.error
                    return result.response

                runners = run_osorch, prepare_direct_agent(name, model, project.path.parent / name)
                rounds = [
                    [time_first_request(model, runner) for runner in runners]
                    for _ in range(REPEATS + 1)
                ]
                osorch_seconds, peer_seconds = map(statistics.median, zip(*rounds[1:], strict=True))
                rows.append(
                    build_row(
                        f"First request of {name}, warm host",
                        osorch_seconds,
                        "by hand",
                        peer_seconds,
                    )
                )
    return rows
