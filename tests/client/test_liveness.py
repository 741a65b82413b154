"""Calls to a host that is suspended, hung, or slow but responsive."""

import asyncio
import os
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
from mcp import Client, StdioServerParameters

import osorch
from osorch.client import hosts, liveness
from osorch.client.transport import HostTransport
from osorch.contracts.discovery import HostConnectionInfo
from tests.client.helpers import run_cell
from tests.extension.server import JupyterServer

MAX_SECONDS = 12
"""A timeout of 1 second, the margin of 5, and slack for a loaded machine."""


@contextmanager
def suspend_host(project):
    """Yield the hint that an error must name."""
    host = project.find_host()
    host.suspend()
    try:
        yield f"kill -CONT {host.pid}"
    finally:
        host.resume()


@pytest.fixture
def short_margin(monkeypatch):
    monkeypatch.setattr(liveness, "UNRESPONSIVE_SECONDS", 1.5)


def test_every_sdk_wait_ends_on_a_suspended_host(project, short_margin):
    session = project.connect()
    result = session.delegate({"code": "1"})
    calls = [
        lambda: session.collect(timeout=1.5),
        lambda: session.delegate({"code": "#" * 2**22}, timeout=1),
        lambda: session.delegate({"code": "1", "artifact_ids": [project.config]}, timeout=1),
        lambda: session.retry(result, timeout=1),
        lambda: session.messages(timeout=1),
        lambda: session.run_plan(timeout=1),
        lambda: session.draft_plan("Why?", timeout=1),
        lambda: session.run_workers("B1", timeout=1),
        lambda: session.collect_workers("absent", timeout=1),
    ]
    with ThreadPoolExecutor(len(calls)) as pool, suspend_host(project) as hint:
        for future in [pool.submit(call) for call in calls]:
            with pytest.raises(osorch.HostUnavailable, match=f"is suspended.*{hint}"):
                future.result(MAX_SECONDS)
    assert session.collect(result).value == 1


def test_magic_ends_on_a_suspended_host(shell, shared_project, short_margin):
    run_cell(shell, "%%delegate --name first\n1")
    with suspend_host(shared_project) as hint:
        started = time.monotonic()
        with pytest.raises(osorch.HostUnavailable, match=hint):
            run_cell(shell, "%collect first --timeout 1")
        assert time.monotonic() - started < MAX_SECONDS


def test_cli_and_server_extension_end_on_a_suspended_host(project):
    session = project.connect()
    with JupyterServer(project) as server, ThreadPoolExecutor() as pool:
        server.call("runs")
        with suspend_host(project) as hint:
            query, request = {"session": session.id}, {"code": "#" * 2**22}
            responses = [
                pool.submit(server.post, "collect", query, timeout=1),
                pool.submit(server.post, "delegate", query, requests=[request], timeout=1),
                pool.submit(server.http.post, "osorch/mcp", headers={"Authorization": "Bearer a"}),
            ]
            process = project.run_cli("collect", "--timeout", 1, timeout=MAX_SECONDS)
            assert process.returncode == 1 and hint in process.stderr
            for future in responses:
                response = future.result(MAX_SECONDS)
                assert response.status_code == 503 and hint in response.text
        assert server.call("status")["pid"] == project.find_host().pid


def test_mcp_over_stdio_ends_on_a_suspended_host_and_recovers(project):
    async def call_tools():
        parameters = StdioServerParameters(
            command=sys.executable,
            args=["-m", "osorch", "mcp"],
            cwd=project.path,
            env=os.environ | project.variables,
        )
        async with Client(parameters) as client:
            await client.list_tools()
            with suspend_host(project) as hint:
                async with asyncio.timeout(MAX_SECONDS):
                    result = await client.call_tool("collect", {"timeout": 1})
            assert result.is_error and hint in result.content[0].text
            assert not (await client.call_tool("children", {})).is_error

    asyncio.run(call_tools())


def test_call_without_timeout_warns_and_then_ends(project, short_margin, monkeypatch, capsys):
    monkeypatch.setattr(liveness, "SUSPENDED_TIMEOUT_SECONDS", 2.5)
    session = project.connect()
    session.close()
    host = hosts.find_host(project.path)
    with suspend_host(project) as hint:
        for _ in range(1100):  # Fills the backlog, after which a blocking connect would hang.
            with socket.socket(socket.AF_UNIX) as connection:
                connection.setblocking(False)
                connection.connect_ex(host.socket)
        with pytest.raises(osorch.HostUnavailable, match=hint):
            session.children()
    assert "Still waiting" in capsys.readouterr().err


@pytest.fixture
def silent_listener(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind("host.sock")
        listener.listen()
        yield listener


def test_hung_host_ends_only_a_call_with_a_deadline(silent_listener, short_margin, capsys):
    host = HostConnectionInfo("", os.getpid(), "host.sock", "", "")
    timed, untimed = (
        liveness.HostMonitor(host, liveness.compute_deadline(timeout)) for timeout in (0, None)
    )
    with pytest.raises(osorch.HostUnavailable, match=f"pid {host.pid}, state: .*busy or hung"):
        for _ in range(100):
            untimed.check()
            timed.check()
            time.sleep(0.1)
    time.sleep(0.5)
    untimed.check()
    timed.close()
    untimed.close()
    assert "Still waiting" in capsys.readouterr().err


def test_request_to_a_hung_host_is_sent_once(silent_listener, short_margin, tmp_path):
    with pytest.raises(osorch.HostUnavailable, match="may still take effect"):
        HostTransport(tmp_path, "host.sock").call("collect", {"timeout": 0})
    silent_listener.setblocking(False)
    methods = []
    with pytest.raises(BlockingIOError):
        while True:
            with silent_listener.accept()[0] as connection:
                methods.append(connection.recv(4))
    assert methods.count(b"POST") == 1


def test_responsive_host_never_times_out(session, short_margin, capsys):
    with liveness.apply_timeout(0):
        assert session.messages(timeout=4) == []
    assert capsys.readouterr().err == ""
