"""A cell's round trip over MCP, against jupyter-mcp-server, with the official client for both.

The peer runs in both of its modes, as a server extension and standalone, and the faster mode is
reported. It is installed on first use, in an environment of its own under `.tools`.
"""

import asyncio
import secrets
import socket
import statistics
import subprocess
import sys
import time
from contextlib import AsyncExitStack, ExitStack, contextmanager, suppress

import httpx2
from mcp import Client
from mcp.client.streamable_http import streamable_http_client

from benchmarks.common import build_row, open_scratch_project
from tests.host.mcp.clients import Coordinator
from tests.projects import wait_until
from tests.tools import TOOLS

PEER_ENVIRONMENT = TOOLS / "mcp-peer"
# It imports httpx without requiring it.
PACKAGES = [
    "jupyter-mcp-server==2.2.4",
    "httpx",
    "jupyterlab",
    "jupyter-collaboration",
    "ipykernel",
]
WARM_UP, ROUNDS = 3, 30


def install_peer():
    if not (PEER_ENVIRONMENT / "bin" / "jupyter-mcp-server").exists():
        subprocess.run([sys.executable, "-m", "venv", PEER_ENVIRONMENT], check=True)
        subprocess.run([PEER_ENVIRONMENT / "bin" / "pip", "install", "-qq", *PACKAGES], check=True)


@contextmanager
def start_peer_server(program, *arguments):
    """Start one of the peer's programs on a free loopback port, and yield its URL."""
    with socket.create_server(("127.0.0.1", 0)) as reserved:
        port = reserved.getsockname()[1]

    def is_listening():
        assert server.poll() is None, f"{program} ended"
        with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return True

    command = [PEER_ENVIRONMENT / "bin" / program, *arguments, f"--port={port}"]
    null_streams = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
    with subprocess.Popen(command, **null_streams) as server:
        try:
            wait_until(is_listening)
            yield f"http://127.0.0.1:{port}"
        finally:
            server.terminate()


async def connect_client(stack, url, key):
    headers = {"Authorization": f"Bearer {key}"}
    http = httpx2.AsyncClient(headers=headers, trust_env=False, timeout=120)
    await stack.enter_async_context(http)
    return await stack.enter_async_context(Client(streamable_http_client(url, http_client=http)))


async def time_round_trip(client, tool, field, number, **arguments):
    start = time.perf_counter()
    result = await client.call_tool(tool, {field: f"print({number} * 1001)", **arguments})
    seconds = time.perf_counter() - start
    assert any(str(number * 1001) in part.text for part in result.content), result
    return seconds


async def measure_medians(coordinator, peer_urls, key):
    """Return each variant's median seconds by tool. Every round runs every variant."""
    async with AsyncExitStack() as stack:
        osorch_client = await connect_client(stack, coordinator.url, coordinator.key)
        variants = [(osorch_client, "run_cell", "code", {})]
        for number, url in enumerate(peer_urls):
            peer = await connect_client(stack, f"{url}/mcp", key)
            notebook = {"notebook_name": "bench", "notebook_path": f"bench{number}.ipynb"}
            await peer.call_tool("use_notebook", notebook | {"mode": "create", "kernel_id": "NEW"})
            variants.append((peer, "insert_execute_code_cell", "cell_source", {"cell_index": -1}))
            variants.append((peer, "execute_code", "code", {}))
        rounds = [
            [
                await time_round_trip(*variant[:3], 1000 + number, **variant[3])
                for variant in variants
            ]
            for number in range(WARM_UP + ROUNDS)
        ]
    medians_by_tool = {}
    for variant, times in zip(variants, zip(*rounds[WARM_UP:], strict=True), strict=True):
        medians_by_tool.setdefault(variant[1], []).append(statistics.median(times))
    return medians_by_tool


def run_benchmark():
    install_peer()
    key = secrets.token_hex(16)
    with open_scratch_project() as project, ExitStack() as stack:
        options = ["--no-browser", "--allow-root", "--ip=127.0.0.1", "--port-retries=0"]
        lab = stack.enter_context(
            start_peer_server("jupyter-lab", *options, f"--IdentityProvider.token={key}")
        )
        options = ["--transport=streamable-http", "--host=127.0.0.1", f"--mcp-token={key}"]
        options += [f"--jupyter-url={lab}", f"--jupyter-token={key}"]
        standalone = stack.enter_context(start_peer_server("jupyter-mcp-server", "start", *options))
        medians_by_tool = asyncio.run(measure_medians(Coordinator(project), [lab, standalone], key))
    [osorch_seconds] = medians_by_tool.pop("run_cell")
    return [
        build_row(
            "A recorded cell over MCP", osorch_seconds, f"jupyter-mcp-server, `{tool}`", min(times)
        )
        for tool, times in medians_by_tool.items()
    ]
