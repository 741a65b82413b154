"""The MCP endpoint: its bearer keys, its loopback port and its route on the owner's socket."""

import asyncio
import hashlib
import re
import secrets
import sys
import time
from collections.abc import Callable, MutableMapping
from typing import Any

from tornado import web
from tornado.httpserver import HTTPServer
from tornado.netutil import bind_sockets

from osorch.backends.port import ToolAccess
from osorch.concurrency import BackgroundTasks, import_in_thread
from osorch.contracts.errors import Conflict, OsorchError
from osorch.contracts.operations.mcp import McpAccess, OpenMcp, RevokeMcp
from osorch.contracts.operations.table import Caller
from osorch.host.rest import Api, OperationHandler
from osorch.store.project import Store
lazy from osorch.host.mcp import protocol

_PROTOCOL_MODULE = "osorch.host.mcp.protocol"
_LOOPBACK = r"(127\.0\.0\.1|localhost|\[::1\])(:\d+)?"
_JSON_RPC_INVALID_REQUEST = -32600
_KEY_DOCUMENT = "mcp_key"
# A request to a port cannot restart a host, so a host whose URL a client holds stays a working day.
_URL_IDLE_SECONDS = 12 * 3600


class McpEndpoint:
    def __init__(self, store: Store, get_api: Callable[[], Api]) -> None:
        """`get_api` is late-bound, because the service itself grants its agents access."""
        self._store = store
        self._get_api = get_api
        self._transient_key_hashes: dict[str, set[str]] = {}
        self._import_tasks = BackgroundTasks()
        self._http_server: HTTPServer | None = None
        self._url = ""
        self._url_last_used: dict[str, float] = {}

    async def grant(self, session_id: str) -> ToolAccess:
        return ToolAccess(self._open_port(), self._issue_key(session_id))

    def revoke(self, session_id: str) -> None:
        self._url_last_used.pop(session_id, None)
        self._transient_key_hashes.pop(session_id, None)
        for key_hash in self._store.documents.list_documents(session_id, _KEY_DOCUMENT, bool):
            self._store.documents.remove_document(session_id, _KEY_DOCUMENT, key_hash)

    async def open_mcp(self, caller: Caller, request: OpenMcp) -> McpAccess:
        node = self._get_api().tree.get_caller_session(caller)
        if node.kind != "coordinator":
            raise Conflict(
                f"{node.id} is a {node.kind} session, and only a coordinator's has an MCP key. "
                "`osorch mcp` with no --session opens one."
            )
        key = self._issue_key(node.id, persistent=request.over != "stdio")
        if request.over != "http":
            return McpAccess(session_id=node.id, key=key, url=None)
        self._url_last_used[node.id] = time.monotonic()
        return McpAccess(session_id=node.id, key=key, url=self._open_port())

    async def revoke_mcp(self, caller: Caller, request: RevokeMcp) -> None:
        self.revoke(self._get_api().tree.get_caller_session(caller).id)

    @property
    def expects_clients(self) -> bool:
        cutoff = time.monotonic() - _URL_IDLE_SECONDS
        return any(last_used > cutoff for last_used in self._url_last_used.values())

    async def close(self) -> None:
        if self._http_server:
            self._http_server.stop()
            await self._http_server.close_all_connections()

    def build_routes(self, *, on_port: bool = False) -> list[Any]:
        return [(r"/mcp/?", _McpHandler, {"find_caller": self._find_caller, "on_port": on_port})]

    def _issue_key(self, session_id: str, *, persistent: bool = False) -> str:
        """A `persistent` key, which only a root can have, stays valid after the host exits."""
        # The SDK is imported in the background, while the agent that will use the key starts.
        self._import_tasks.start_task(import_in_thread(_PROTOCOL_MODULE))
        key = f"osorch.{session_id}.{secrets.token_hex(24)}"
        key_hash = self._hash_key(key)
        if persistent:
            self._store.documents.put_document(session_id, _KEY_DOCUMENT, key_hash, True)
        else:
            self._transient_key_hashes.setdefault(session_id, set()).add(key_hash)
        return key

    def _find_caller(self, key: str) -> Caller | None:
        session_id, key_hash = key.removeprefix("osorch.").partition(".")[0], self._hash_key(key)
        is_valid = key_hash in self._transient_key_hashes.get(session_id, ()) or (
            self._store.documents.find_document(session_id, _KEY_DOCUMENT, key_hash, bool)
        )
        if not (is_valid and (node := self._store.sessions.find_by_id(session_id))):
            return None
        self._get_api().dispatcher.record_activity()  # So that a ping resets the idle timer.
        if session_id in self._url_last_used:
            self._url_last_used[session_id] = time.monotonic()
        return Caller("agent" if node.parent_id else "coordinator", session_id, "mcp")

    def _hash_key(self, key: str) -> str:
        """Only hashes are stored. The install secret makes those of a cloned store invalid."""
        return hashlib.sha256(f"{self._store.install_secret} {key}".encode()).hexdigest()

    def _open_port(self) -> str:
        """Return the loopback URL, listening on it from the first call."""
        if not self._http_server:
            [listener] = bind_sockets(0, "127.0.0.1", backlog=1024)
            routes = self.build_routes(on_port=True)
            application = web.Application(routes, api=self._get_api(), log_function=lambda _: None)
            # The handler streams bodies and enforces its own limit.
            self._http_server = HTTPServer(application, max_body_size=sys.maxsize)
            self._http_server.add_socket(listener)
            self._url = f"http://127.0.0.1:{listener.getsockname()[1]}/mcp"
        return self._url


class _McpHandler(OperationHandler):
    """Authenticates a request, and forwards it to the MCP SDK's ASGI application."""

    def initialize(self, find_caller: Callable[[str], Caller | None], on_port: bool) -> None:
        self._find_caller, self._on_port = find_caller, on_port

    def authenticate_caller(self) -> None:
        # A browser reaches the owner's socket only through the Jupyter server, which checks these.
        if self._on_port and not self._has_loopback_headers():
            raise web.HTTPError(403, "The Host and Origin headers must name this machine.")
        scheme, _, key = self.request.headers.get("Authorization", "").partition(" ")
        caller = self._find_caller(key.strip()) if scheme.lower() == "bearer" else None
        if not caller:
            raise web.HTTPError(
                401, "Send a session's key as `Authorization: Bearer KEY`. See `osorch mcp --url`."
            )
        self.caller = caller

    def _has_loopback_headers(self) -> bool:
        origin = self.request.headers.get("Origin", "http://localhost")
        return bool(
            re.fullmatch(_LOOPBACK, self.request.host, re.IGNORECASE)
            and re.fullmatch(f"https?://{_LOOPBACK}", origin, re.IGNORECASE)
        )

    async def handle_post(self) -> None:
        await import_in_thread(_PROTOCOL_MODULE)
        scope = {
            "type": "http",
            "method": "POST",
            "path": "/mcp",
            "query_string": b"",
            "headers": [
                (name.lower().encode("latin-1"), value.encode("latin-1"))
                for name, value in self.request.headers.get_all()
            ],
            "state": {"dispatcher": self.api.dispatcher, "caller": self.caller},
        }
        messages = [{"type": "http.request", "body": self._body.take_bytes()}]

        async def receive_message() -> MutableMapping[str, Any]:
            # A disconnect cancels this task, so no further message is needed.
            return messages.pop() if messages else await asyncio.Future()

        await protocol.handle_request(scope, receive_message, self._send_message)

    async def _send_message(self, message: MutableMapping[str, Any]) -> None:
        if message["type"] == "http.response.start":
            self.set_status(message["status"])
            self.clear_header("Content-Type")
            for name, value in message["headers"]:
                self.set_header(name.decode("latin-1"), value)
        elif message.get("more_body"):
            self.write(message["body"])
            await self.flush()
        else:
            self.finish(message.get("body"))

    def send_failure(self, status_code: int, error: BaseException | None) -> None:
        if status_code == 401:
            self.set_header("WWW-Authenticate", "Bearer")
        elif status_code == 405:
            self.set_header("Allow", "POST")
        if isinstance(error, web.HTTPError):
            message = error.log_message or "This endpoint is stateless: POST each message to it."
        else:
            message = str(error) if isinstance(error, OsorchError) else "See .osorch/host.log."
        rpc_error = {"code": _JSON_RPC_INVALID_REQUEST, "message": message}
        self.send_json({"jsonrpc": "2.0", "id": None, "error": rpc_error})
