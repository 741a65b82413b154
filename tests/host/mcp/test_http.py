"""The endpoint: keys, headers, protocol versions and the owner's socket."""

import asyncio
import json
import shutil
import subprocess
import sys

import httpx2
import pytest
from mcp import Client
from mcp.client.streamable_http import streamable_http_client

import osorch
from osorch.client import hosts
from osorch.contracts import limits
from tests.host.mcp.clients import HEADERS, Coordinator, connect_owner_socket
from tests.projects import Project, wait_until

PING = json.dumps({"jsonrpc": "2.0", "id": 1, "method": "ping"})


@pytest.mark.parametrize("mode", ["auto", "legacy"])
def test_official_client_runs_a_cell(coordinator, mode):
    async def call_tools():
        headers = {"Authorization": f"Bearer {coordinator.key}"}
        async with (
            httpx2.AsyncClient(headers=headers, trust_env=False, timeout=60) as http,
            Client(streamable_http_client(coordinator.url, http_client=http), mode=mode) as client,
        ):
            stats = await client.call_tool("delegation_stats", {})
            return stats, await client.call_tool("run_cell", {"code": "6 * 7"})

    stats, cell = asyncio.run(call_tools())
    assert stats.structured_content["total"] == 0
    assert cell.content[0].text == "42"


def test_only_the_session_bearer_key_authenticates(coordinator, shared_project):
    other = Coordinator(shared_project)
    owner_key = hosts.find_host(shared_project.path).key
    forged_key = coordinator.key.replace(coordinator.id, other.id)
    invalid_headers = [None, "Bearer ", f"Bearer {owner_key}", f"Bearer {forged_key}", "Bearer é.é"]
    for header in invalid_headers:
        headers = {"Authorization": header, "Cookie": f"key={coordinator.key}"}
        assert coordinator.post(PING, headers)[0] == 401
        assert coordinator.post(PING, headers, connect_owner_socket(shared_project))[0] == 401
    large_body, wrong_headers = PING + " " * 2**23, {"Authorization": "Bearer wrong"}
    assert (
        coordinator.post(large_body, wrong_headers, connect_owner_socket(shared_project))[0] == 401
    )
    assert coordinator.post(PING)[0] == 200
    assert coordinator.post(PING, connection=connect_owner_socket(shared_project))[0] == 200


def test_session_key_grants_no_user_operation(coordinator, shared_project):
    connection = connect_owner_socket(shared_project)
    connection.request("POST", "/api/pending", "{}", {"Authorization": f"Bearer {coordinator.key}"})
    assert connection.getresponse().status == 401
    connection.close()
    for operation in ("decide", "answer", "pending", "open_mcp", "shutdown", "transcript"):
        assert operation not in coordinator.tools()
        assert "may not call" in coordinator.call(operation).text


@pytest.mark.parametrize(
    "header", [{"Host": "localhost.example"}, {"Origin": "https://example.org"}, {"Origin": "null"}]
)
def test_foreign_host_or_origin_is_rejected(coordinator, header):
    assert coordinator.post(PING, header)[0] == 403


def test_invalid_messages_get_protocol_errors(coordinator):
    assert coordinator.post("{not json")[0] == 400
    assert coordinator.post(None, method="GET")[0] == 405
    error = coordinator.request("tools/call", name="run_code")["error"]
    assert (error["code"], "run_cell" in error["message"]) == (-32602, True)


def test_oversized_body_gets_a_protocol_error(coordinator):
    status, body = coordinator.post(PING + " " * limits.REQUEST_BYTES)

    assert status == 413
    assert str(limits.REQUEST_BYTES) in json.loads(body)["error"]["message"]


def test_cell_outlives_a_disconnected_call(coordinator, shared_project):
    code = "import time; print('begun', flush=True); time.sleep(600)"
    params = {"name": "run_cell", "arguments": {"code": code}}
    body = json.dumps({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params})
    headers = HEADERS | {"Authorization": f"Bearer {coordinator.key}"}
    connection = connect_owner_socket(shared_project)
    connection.request("POST", "/mcp", body, headers)
    wait_until(lambda: "begun" in coordinator.call("poll_cell", timeout=0).text)
    connection.close()

    assert "still running" in coordinator.call("poll_cell", timeout=0.2).text
    assert "interrupted" in coordinator.call("poll_cell", interrupt=True).text
    assert "Traceback" not in (shared_project.path / ".osorch/host.log").read_text()


def test_only_a_coordinator_gets_a_key(session):
    with pytest.raises(osorch.OsorchError, match="only a coordinator"):
        session.call("open_mcp")


def test_key_survives_a_restart_but_not_a_copy_or_revocation(project, tmp_path_factory):
    coordinator = Coordinator(project)
    coordinator.cell("x = 1")
    project.kill_host()
    stored = b"".join(path.read_bytes() for path in project.path.glob(".osorch/store.sqlite*"))
    assert coordinator.id.encode() in stored
    assert coordinator.key.rpartition(".")[2].encode() not in stored

    with Project(tmp_path_factory.mktemp("copy")) as copy:
        shutil.copytree(project.path, copy.path, dirs_exist_ok=True)
        copy.connect()
        assert coordinator.post(PING, connection=connect_owner_socket(copy))[0] == 401

    coordinator.url = coordinator.user.call("open_mcp")["url"]
    assert "Your kernel is a new one" in coordinator.cell("x").text
    assert project.run_cli("mcp", "--revoke", "--session", coordinator.id).returncode == 0
    assert coordinator.post(PING)[0] == 401


def test_host_starts_without_importing_the_mcp_sdk():
    code = "import sys, osorch.host.process; sys.exit('mcp' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
