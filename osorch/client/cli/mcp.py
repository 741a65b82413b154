"""`osorch mcp`: the tools for a coordinating agent that runs outside osorch."""

import json
import os
import signal
import sys
from contextlib import closing, suppress
from typing import Any
lazy import asyncio

lazy import httpx2
lazy from mcp import MCPError, types
lazy from mcp.server import Server
lazy from mcp.server.stdio import stdio_server

from osorch import __version__
from osorch.client import hosts, liveness
from osorch.client.channel import SessionChannel
from osorch.client.cli.invocation import Invocation, accept_argument
from osorch.client.environment import capture_environment
from osorch.client.session import Session
from osorch.contracts import limits
from osorch.contracts.discovery import HostConnectionInfo
from osorch.contracts.errors import Forbidden, HostUnavailable, InvalidRequest, OsorchError
from osorch.contracts.operations import Trait, select_operations

_BUDGET_EXAMPLE = '{"tokens": 500000}'
_PING_INTERVAL_SECONDS = 20
_MAX_ATTEMPTS = 3
_REPEATABLE = select_operations(Trait.MCP_REPEATABLE)
_INSTRUCTIONS = (
    "osorch runs analyses in confined Jupyter kernels, and records them so that they can be run "
    "again without a model. Pass files with add_artifact, and start independent parts at "
    "once with delegate. Compute with run_cell. Only the user can approve what a child waits for."
)


@accept_argument("--session", metavar="ID", help="resume this coordinator; default: a new run")
@accept_argument("--name", help="the new run's name")
@accept_argument("--budget", metavar="JSON", help=f"the run's limits, as in {_BUDGET_EXAMPLE}")
@accept_argument(
    "--on-exit",
    choices=("finish", "keep", "stop"),
    default="finish",
    help="what happens to unfinished children when the client exits (default: finish)",
)
@accept_argument("--url", action="store_true", help="print a URL and a key for HTTP, and exit")
@accept_argument("--revoke", action="store_true", help="revoke every key of --session")
def serve_mcp(invocation: Invocation) -> None:
    """Serve osorch's tools over stdio. They can approve nothing: only you can."""
    options = invocation.options
    if invocation.transport.in_child:
        raise Forbidden("A child cannot open a coordinator. Use osorch.connect() to delegate.")
    if options.revoke:
        if not (session_id := options.session):
            raise InvalidRequest("--revoke needs the coordinator's id: pass --session ID.")
        invocation.open_session(session_id).call("revoke_mcp")
        invocation.print_output({"revoked": session_id}, f"Revoked the keys of {session_id}.")
        return
    session = _open_coordinator(invocation)
    # Requested before the lazy import of the MCP SDK, so that both processes load it at once.
    access = session.call("open_mcp", over="http" if options.url else "stdio")
    if options.url:
        template = "Session  {session_id}\nURL      {url}\nHeader   Authorization: Bearer {key}"
        invocation.print_output(access, template.format(**access))
        return

    def exit_immediately(*_: object) -> None:
        # The thread that reads standard input cannot be stopped, so the stack is not unwound.
        try:
            _release_children(session, options.on_exit)
        finally:
            os._exit(0)

    for signal_number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(signal_number, exit_immediately)
    try:
        asyncio.run(_serve_stdio(session.channel, access["key"]))
    finally:
        _release_children(session, options.on_exit)


def _open_coordinator(invocation: Invocation) -> Session:
    options = invocation.options
    try:
        budget = json.loads(options.budget or "null")
    except ValueError:
        raise InvalidRequest(f"--budget must be JSON, such as {_BUDGET_EXAMPLE}.") from None
    if options.session and (kind := invocation.get_node(options.session)["kind"]) != "coordinator":
        raise InvalidRequest(
            f"{options.session} is a {kind} session, not a coordinator's. Omit --session."
        )
    request = {"session_id": options.session, "name": options.name, "budget": budget}
    request |= {"kind": "coordinator", "environment": capture_environment()}
    return Session(invocation.transport, request)


@liveness.apply_timeout(0)
def _release_children(session: Session, policy: str) -> None:
    if policy != "stop" and not hosts.find_host(session.project):
        return
    if running_count := sum(child.status == "running" for child in session.children()):
        session.stop_child([session.id], "Its coordinator left.", descendants=policy)
        outcome = "were stopped" if policy == "stop" else "continue"
        hint = f"`osorch mcp --session {session.id}` resumes the run"
        print(f"osorch: {running_count} unfinished children {outcome}; {hint}.", file=sys.stderr)


class _HostMcpClient:
    """A client of the host's MCP route, which reconnects when a new host takes over."""

    def __init__(self, channel: SessionChannel, key: str) -> None:
        self._channel, self._project = channel, channel.transport.project
        self._lock = asyncio.Lock()
        self._host = hosts.find_host(self._project)
        self._client = _create_client(self._host, key) if self._host else None

    async def list_tools(self, context: object, params: object) -> types.ListToolsResult:
        try:
            with liveness.apply_timeout(limits.MCP_WAIT_SECONDS):
                result = await self._send_request("tools/list", {}, is_repeatable=True)
        except OsorchError as error:
            raise MCPError(types.INTERNAL_ERROR, str(error)) from None
        return types.ListToolsResult.model_validate(result)

    async def call_tool(
        self, context: object, params: types.CallToolRequestParams
    ) -> types.CallToolResult:
        call = {"name": params.name, "arguments": params.arguments}
        try:
            with liveness.apply_timeout(liveness.get_tool_timeout(params.arguments)):
                result = await self._send_request("tools/call", call, params.name in _REPEATABLE)
        except OsorchError as error:
            return types.CallToolResult(content=[types.TextContent(text=str(error))], is_error=True)
        return types.CallToolResult.model_validate(result)

    async def keep_host_alive(self) -> None:
        """An idle host would exit, and the coordinator's kernel with it."""
        while True:
            await asyncio.sleep(_PING_INTERVAL_SECONDS)
            if hosts.find_host(self._project):
                with suppress(OsorchError, MCPError):
                    await self._send_request("ping", {}, is_repeatable=False)

    async def _send_request(self, method: str, params: dict[str, Any], is_repeatable: bool) -> Any:
        message = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
        for _ in range(_MAX_ATTEMPTS):
            try:
                response = (await self._post_message(message)).json()
            except httpx2.TransportError as error:
                if is_repeatable or isinstance(error, httpx2.ConnectError):
                    continue
                break
            if rpc_error := response.get("error"):
                raise MCPError(rpc_error["code"], rpc_error["message"])
            return response["result"]
        raise HostUnavailable(
            "The host ended before it answered, and your kernel with it. The call may have taken "
            "effect: check before you repeat it. The next call starts a new host."
        )

    async def _post_message(self, message: dict[str, Any]) -> httpx2.Response:
        async with self._lock:
            if not self._client or hosts.find_host(self._project) != self._host:
                host = await asyncio.to_thread(hosts.ensure_host, self._project)
                key = await asyncio.to_thread(self._reopen_session)
                self._host, self._client = host, _create_client(host, key)
        assert self._host
        warns = message["method"] != "ping"
        with closing(liveness.HostMonitor(self._host, liveness.get_deadline(), warns)) as monitor:
            task = asyncio.create_task(self._client.post("http://localhost/mcp", json=message))
            try:
                while not (await asyncio.wait([task], timeout=liveness.CHECK_INTERVAL_SECONDS))[0]:
                    monitor.check()
                return task.result()
            finally:
                task.cancel()

    def _reopen_session(self) -> str:
        """Send a new host the caller's environment and model keys, and return a new MCP key."""
        channel = self._channel
        channel.call("open_session", session_id=channel.id, environment=channel.get_environment())
        return str(channel.call("open_mcp", over="stdio")["key"])


def _create_client(host: HostConnectionInfo, key: str) -> httpx2.AsyncClient:
    return httpx2.AsyncClient(
        transport=httpx2.AsyncHTTPTransport(uds=host.socket, verify=False),
        headers={"Authorization": f"Bearer {key}", "Accept": "application/json"},
        timeout=None,
        trust_env=False,
    )


async def _serve_stdio(channel: SessionChannel, key: str) -> None:
    """Serve until the client closes standard input."""
    host_client = _HostMcpClient(channel, key)
    server = Server(
        "osorch",
        version=__version__,
        instructions=_INSTRUCTIONS,
        on_list_tools=host_client.list_tools,
        on_call_tool=host_client.call_tool,
    )
    ping_task = asyncio.create_task(host_client.keep_host_alive())
    try:
        async with stdio_server() as (read_stream, write_stream):
            await server.run(read_stream, write_stream, server.create_initialization_options())
    finally:
        ping_task.cancel()
