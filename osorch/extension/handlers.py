"""The routes under `{base_url}osorch/`."""

import asyncio
import json
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any, cast
from urllib.parse import quote, urlencode

from jupyter_core.utils import ensure_async
from jupyter_server.auth.decorator import allow_unauthenticated, ws_authenticated
from jupyter_server.base.handlers import APIHandler, JupyterHandler
from jupyter_server.base.websocket import WebSocketMixin
from tornado import web, websocket
from tornado.httputil import HTTPHeaders
from tornado.iostream import StreamClosedError

from osorch.client import liveness
from osorch.contracts import errors, limits
from osorch.contracts.discovery import HostConnectionInfo
from osorch.contracts.errors import Forbidden, InvalidRequest, OsorchError
from osorch.contracts.operations import Trait, select_operations
from osorch.extension.host_watcher import HostWatcher
from osorch.extension.projects import has_store
from osorch.extension.upstream import HostExchange, build_owner_headers, is_valid_mcp_key

WATCHER_SETTING = "osorch_watcher"
_RESOURCE = "osorch"
_LOCAL_ARGUMENTS = ("project", "token", "_xsrf", "no_track_activity", "download")
_FORWARDED_REQUEST_HEADERS = ("Accept", "Content-Type", "Content-Length", "Last-Event-ID")
_FORWARDED_RESPONSE_HEADERS = ("content-type", "allow")


class _AuthorizingHandler(JupyterHandler):
    auth_resource = _RESOURCE

    @property
    def watcher(self) -> HostWatcher:
        return cast(HostWatcher, self.settings[WATCHER_SETTING])

    async def authorize_action(self, action: str) -> None:
        if not (user := self.current_user):
            raise web.HTTPError(403)
        if not await ensure_async(self.authorizer.is_authorized(self, user, action, _RESOURCE)):
            raise web.HTTPError(403, f"You are not authorized to {action} on {_RESOURCE}.")


class _JsonHandler(_AuthorizingHandler, APIHandler):
    @property
    def content_security_policy(self) -> str:
        return f"{super().content_security_policy}; sandbox"

    def compute_etag(self) -> None:
        return None

    def log_exception(self, *exc_info: Any) -> None:
        if not isinstance(exc_info[1], OsorchError):
            super().log_exception(*exc_info)

    def write_error(self, status_code: int, **context: Any) -> None:
        """Use the host's error format, so that a client parses only one."""
        error = context.get("exc_info", (None, None))[1]
        if isinstance(error, OsorchError):
            self.set_status(error.http_status)
        elif status_code == 403 and not self.current_user:
            error = Forbidden("Log in to Jupyter, or send its token.")
        elif isinstance(error, web.HTTPError):
            error_class = Forbidden if status_code == 403 else InvalidRequest
            hint = f"HTTP {status_code}: check the path, the method and the origin."
            error = error_class(error.log_message or hint)
        else:
            error = OsorchError("The server extension failed. See the Jupyter server's log.")
        if status_code == 401:
            self.set_header("WWW-Authenticate", "Bearer")
        self.finish(json.dumps({"error": error.to_wire()}))


class ProjectsHandler(_JsonHandler):
    _track_activity = False

    @web.authenticated
    async def get(self) -> None:
        await self.authorize_action("read")
        self.finish(json.dumps(await self.watcher.list_projects()))


class _StreamedExchange(HostExchange):
    """Writes the host's response to the client of `handler`, as it arrives."""

    def __init__(self, host: HostConnectionInfo, handler: _ProxyHandler) -> None:
        super().__init__(host)
        self._handler = handler

    def headers_received(self, start_line: Any, headers: HTTPHeaders) -> None:
        self._handler.copy_response_headers(start_line.code, headers)

    async def data_received(self, chunk: bytes) -> None:
        self._handler.write(chunk)
        with suppress(StreamClosedError):
            await self._handler.flush()


@web.stream_request_body
class _ProxyHandler(_JsonHandler):
    """Forwards a request to a host, without its cookies or Jupyter's token."""

    _exchange: HostExchange | None = None
    _rejection: Exception | None = None
    _is_disconnected = False
    _body: bytearray | None = None
    """A JSON body is buffered, so that its timeout is known before the host can block a write."""
    _content_type = "application/json"

    async def prepare(self) -> None:  # type: ignore[override]
        if self.request.method == "OPTIONS":
            await super().prepare()
            return
        try:
            await super().prepare()
            await self.admit_request()
        except (OsorchError, web.HTTPError) as error:
            # Responding before the body is read would reset the connection, and lose the error.
            self._rejection = error

    async def admit_request(self) -> None:
        """Authorize the caller, and call `open_exchange`."""
        raise NotImplementedError

    async def resolve_project(self) -> Path:
        path = self.get_query_argument("project", "", strip=False)
        return await asyncio.to_thread(self.watcher.projects.resolve_project, path)

    async def open_exchange(
        self, host: HostConnectionInfo, path: str, headers: dict[str, str]
    ) -> None:
        request = self.request
        arguments = request.query_arguments.items()
        query = {name: values for name, values in arguments if name not in _LOCAL_ARGUMENTS}
        for name in _FORWARDED_REQUEST_HEADERS:
            if name in request.headers:
                headers[name] = request.headers[name]
        if path != "/api/upload":
            self._body = bytearray()
        exchange, target = _StreamedExchange(host, self), f"{path}?{urlencode(query, doseq=True)}"
        await exchange.send_headers(str(request.method), target, headers)
        self._exchange = exchange
        if self._is_disconnected:
            exchange.close()

    async def data_received(self, chunk: bytes) -> None:
        if self._body is not None:
            self._body += chunk
            if len(self._body) <= limits.REQUEST_BYTES:
                return
            chunk, self._body = bytes(self._body), None
        if self._exchange:
            await self._exchange.send_chunk(chunk)

    def get_timeout(self, fields: dict[str, Any]) -> Any:
        return fields.get("timeout")

    async def _send_body(self, exchange: HostExchange) -> None:
        body, self._body = bytes(self._body or b""), None
        with suppress(ValueError, RecursionError):  # The host reports invalid JSON.
            fields = json.loads(body) if b'"timeout"' in body else {}
            if isinstance(fields, dict):
                exchange.monitor.deadline = liveness.compute_deadline(self.get_timeout(fields))
        if body:
            await exchange.send_chunk(body)

    async def complete_exchange(self) -> None:
        if self._rejection:
            raise self._rejection
        try:
            if self._exchange:
                await self._send_body(self._exchange)
                await self._exchange.read_response()
        except OsorchError:
            if not (self._headers_written or self._is_disconnected):
                raise
            self.detach().close()  # A truncated download must not appear complete.
            return
        self.finish(set_content_type=self._content_type)

    def copy_response_headers(self, status: int, headers: HTTPHeaders) -> None:
        self.set_status(status)
        self.set_header("Cache-Control", "no-store")
        self.set_header("X-Accel-Buffering", "no")
        self._content_type = headers.get("Content-Type", self._content_type)
        for name, value in headers.items():
            if name.lower().startswith("mcp-") or name.lower() in _FORWARDED_RESPONSE_HEADERS:
                self.set_header(name, value)

    def on_connection_close(self) -> None:
        self._is_disconnected = True
        super().on_connection_close()
        self.on_finish()

    def on_finish(self) -> None:
        if self._exchange:
            self._exchange.close()


class ApiProxy(_ProxyHandler):
    """The host's REST interface, called with the owner's key."""

    SUPPORTED_METHODS = ("GET", "POST", "OPTIONS")

    async def admit_request(self) -> None:
        [route] = self.path_args
        is_read_only = self.request.method == "GET" or route in select_operations(Trait.READ_ONLY)
        # An open panel must not prevent an idle server from being culled.
        self._track_activity = not is_read_only
        await self.authorize_action("read" if is_read_only else "execute")
        if route.startswith("content/"):
            self.check_xsrf_cookie()  # As for /files/: no other site may embed it.
        self.request.connection.set_max_body_size(sys.maxsize)  # type: ignore[union-attr]
        project = await self.resolve_project()
        if route == "open_session" or await asyncio.to_thread(has_store, project):
            host = await self.watcher.ensure_host(project)
            await self.open_exchange(host, f"/api/{quote(route)}", build_owner_headers(host, "lab"))
        elif route in select_operations(Trait.EMPTY_WITHOUT_STORE):
            self.write("[]")
        else:
            raise errors.NotFound(f"{project} has no runs yet. Call open_session to begin one.")

    @web.authenticated
    async def get(self, route: str) -> None:
        await self.complete_exchange()

    post = get

    def copy_response_headers(self, status: int, headers: HTTPHeaders) -> None:
        super().copy_response_headers(status, headers)
        if status == 200 and self.path_args[0].startswith("content/"):
            name = self.get_query_argument("download", "") or self.path_args[0].split("/")[-1]
            self.set_header("Content-Disposition", f"attachment; filename*=utf-8''{quote(name)}")


class McpProxy(_ProxyHandler):
    """The host's MCP endpoint. It accepts only a session's key, and not Jupyter's login."""

    SUPPORTED_METHODS = ("GET", "POST", "DELETE", "OPTIONS")
    _track_activity = False

    def check_xsrf_cookie(self) -> None:
        """No cookie authorizes a request here."""

    def get_timeout(self, fields: dict[str, Any]) -> float:
        params = fields.get("params")
        arguments = params.get("arguments") if isinstance(params, dict) else None
        return liveness.get_tool_timeout(arguments)

    async def admit_request(self) -> None:
        headers = self.request.headers
        authorization = headers.get("Authorization", "")
        # One error for every cause, so that an unauthorized client cannot probe for directories.
        unauthorized = web.HTTPError(401, "Send a session's key as `Authorization: Bearer KEY`.")
        if not authorization.lower().startswith("bearer "):
            raise unauthorized
        try:
            project = await self.resolve_project()
        except InvalidRequest:
            raise unauthorized from None
        if not await asyncio.to_thread(has_store, project):
            raise unauthorized
        try:
            host = await self.watcher.ensure_host(project)
        except OsorchError as error:
            self.log.warning("osorch: %s", error)
            message = "The host cannot start. See the Jupyter server's log."
            raise errors.HostUnavailable(message) from None
        if not await is_valid_mcp_key(host, authorization):
            raise unauthorized
        mcp_headers = {name: headers[name] for name in headers if name.lower().startswith("mcp-")}
        await self.open_exchange(host, "/mcp", mcp_headers | {"Authorization": authorization})

    @allow_unauthenticated
    async def post(self) -> None:
        await self.complete_exchange()

    get = delete = post


class ChangesSocket(WebSocketMixin, websocket.WebSocketHandler, _AuthorizingHandler):
    """Sends the ids of the runs that change, in every project. All views of a page share one."""

    @ws_authenticated
    async def get(self) -> None:
        await self.authorize_action("read")
        await super().get()

    def open(self, *arguments: str, **keywords: str) -> None:
        super().open()
        self.set_nodelay(True)
        self.watcher.listeners.add(self._send_change)

    def _send_change(self, change: dict[str, Any]) -> None:
        with suppress(websocket.WebSocketClosedError):
            self.write_message(change).add_done_callback(lambda future: future.exception())

    def on_message(self, message: str | bytes) -> None:
        """Messages from the page are ignored."""

    def on_close(self) -> None:
        self.watcher.listeners.discard(self._send_change)


ROUTES = [
    (r"/osorch/api/projects", ProjectsHandler),
    (r"/osorch/api/changes", ChangesSocket),
    (r"/osorch/api/(content/[\w-]+|[\w.]+)", ApiProxy),
    (r"/osorch/mcp/?", McpProxy),
]
