"""`osorch mcp`, as an agent's program starts it."""

import asyncio
import json
import os
import subprocess
import sys

import pytest
from mcp import Client, MCPError, StdioServerParameters

from osorch.backends.acp import relay
from tests.backends.scripted import KEY, ScriptedModel, build_backend_settings
from tests.host.mcp.clients import Coordinator
from tests.projects import wait_until

COMMAND = [sys.executable, "-m", "osorch", "mcp"]


def test_coordinator_resends_credentials_after_the_host_is_killed(project):
    async def call_tools(model):
        server = StdioServerParameters(
            command=COMMAND[0],
            args=COMMAND[1:],
            cwd=project.path,
            env=os.environ | project.variables | keys,
        )
        async with Client(server) as client:
            tools = {tool.name for tool in (await client.list_tools()).tools}
            await client.call_tool("delegate", {"code": "6 * 7", "name": "before"})
            project.kill_host()
            project.connect()  # This host has no model key of its own.
            task = model.script("It is done.").task
            result = await client.call_tool("delegate", {"task": task, "backend": "model"})
            return tools, result, await client.call_tool("run_cell", {"code": "before_result"})

    with ScriptedModel() as model:
        agents, keys = build_backend_settings("model", model)
        project.configure(agents=agents)
        tools, result, cell = asyncio.run(call_tools(model))
    assert "delegate" in tools
    assert not tools & {"decide", "answer", "pending"}
    assert result.structured_content["results"][0]["response"] == "It is done."
    assert model.requests[0].headers["authorization"] == f"Bearer {KEY}"
    assert cell.content[0].text == "42"


@pytest.mark.parametrize(("choice", "status"), [("finish", "running"), ("stop", "cancelled")])
def test_stdout_has_only_protocol_messages_and_exit_reports_children(
    shared_project, choice, status
):
    run = Coordinator(shared_project).user
    initialize_params = {"protocolVersion": "2025-06-18", "capabilities": {}}
    initialize_params["clientInfo"] = {"name": "test", "version": "1"}
    code = "print('stray'); import time; time.sleep(600)"
    call = {"name": "delegate", "arguments": {"code": code, "wait": False}}
    with subprocess.Popen(
        [*COMMAND, "--session", run.id, "--on-exit", choice],
        cwd=shared_project.path,
        text=True,
        **dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE),
    ) as server:
        for number, (method, params) in enumerate(
            [("initialize", initialize_params), ("tools/call", call)]
        ):
            message = {"jsonrpc": "2.0", "id": number, "method": method, "params": params}
            print(json.dumps(message), file=server.stdin, flush=True)
            response = json.loads(server.stdout.readline())
            assert (response["id"], "result" in response) == (number, True)
        if choice == "stop":
            server.terminate()
            server.wait()
        stdout, stderr = server.communicate()
    assert (server.returncode, stdout) == (0, "")
    assert f"--session {run.id}" in stderr
    assert [child.status for child in run.children()] == [status]
    if choice == "finish":
        run.stop_child(run.children())
        wait_until(
            lambda: "orchestrator.descendants.finished" in [event.type for event in run.events()]
        )


def test_printed_url_and_key_authenticate(shared_project, coordinator):
    access = json.loads(shared_project.run_cli("mcp", "--url", "--json").stdout)
    coordinator.url, coordinator.key = access["url"], access["key"]
    assert coordinator.call("delegation_stats").data["depth"] == 0


def test_notebook_run_is_rejected_as_a_coordinator(shared_project, session):
    process = shared_project.run_cli("mcp", "--session", session.id, stdin=subprocess.DEVNULL)
    assert (process.returncode, process.stdout) == (2, "")
    assert "not a coordinator" in process.stderr


@pytest.mark.parametrize("mode", ["legacy", "2026-07-28"])
def test_stdio_relay_serves_legacy_and_current_clients(coordinator, mode):
    variables = {relay.URL_VARIABLE: coordinator.url, relay.KEY_VARIABLE: coordinator.key}
    program = StdioServerParameters(
        command=sys.executable, args=["-I", "-S", relay.__file__], env=variables
    )

    async def call_tools():
        async with Client(program, mode=mode) as client:
            with pytest.raises(MCPError, match="Your tools are"):
                await client.call_tool("no_such_tool", {})
            return await client.call_tool("run_cell", {"code": "6 * 7"})

    assert asyncio.run(call_tools()).content[0].text == "42"
