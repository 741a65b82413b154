"""The host's Unix sockets: one for the owner, and a rate-limited one for each kernel."""

import asyncio
import json
import secrets
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tornado import web
from tornado.httpserver import HTTPServer
from tornado.httputil import HTTPConnection, HTTPMessageDelegate
from tornado.iostream import IOStream
from tornado.netutil import bind_unix_socket

from osorch.concurrency import BackgroundTasks
from osorch.contracts import limits
from osorch.contracts.discovery import PING_ROUTE
from osorch.contracts.errors import LimitExceeded
from osorch.host.openapi import OpenApiHandler
from osorch.host.rest import Api, EventsHandler, OperationHandler, PingHandler
from osorch.host.transfer import ContentHandler, UploadHandler

_BURST_SECONDS = 1
_MAX_SMALL_BODY_BYTES = limits.MIB
_ROUTES: list[Any] = [
    (PING_ROUTE, PingHandler),
    (r"/api/openapi\.json", OpenApiHandler),
    (r"/api/upload", UploadHandler),
    (r"/api/content/([^/]+)", ContentHandler),
    (r"/api/(events)", EventsHandler),
    (r"/api/([^/]+)", OperationHandler),
]


@dataclass
class Sockets:
    directory: Path
    get_api: Callable[[], Api]
    """Late-bound, because the service behind the API itself opens sockets for its kernels."""
    _closing_tasks: BackgroundTasks = field(default_factory=BackgroundTasks, init=False)

    def serve_kernel(self, session_id: str) -> AbstractContextManager[Path]:
        return self._serve_routes(_ROUTES, _RateLimitedServer, kernel_session=session_id)

    def serve_owner(self, key: str, extra_routes: list[Any]) -> AbstractContextManager[Path]:
        return self._serve_routes([*extra_routes, *_ROUTES], HTTPServer, owner_key=key)

    @contextmanager
    def _serve_routes(
        self, routes: list[Any], server_type: type[HTTPServer], **settings: Any
    ) -> Iterator[Path]:
        path = self.directory / f"{secrets.token_hex(6)}.sock"
        application = web.Application(
            routes, api=self.get_api(), log_function=lambda handler: None, **settings
        )
        # Handlers stream their bodies and enforce their own limits.
        server = server_type(
            application, max_body_size=sys.maxsize, chunk_size=2**20, idle_connection_timeout=10**8
        )
        server.add_socket(bind_unix_socket(str(path), backlog=1024))
        try:
            yield path
        finally:
            server.stop()
            path.unlink(missing_ok=True)
            self._closing_tasks.start_task(server.close_all_connections())


class _RateLimitedServer(HTTPServer):
    """Limits a child's connections, call rate and buffered bytes, so it cannot starve others."""

    def initialize(self, *arguments: Any, **options: Any) -> None:
        super().initialize(*arguments, **options)
        self.large_body_lock = asyncio.Lock()
        """Large bodies are received one at a time, which bounds their memory."""
        self._next_call_time = 0.0

    def handle_stream(self, stream: IOStream, address: Any) -> None:
        if len(self._connections) < limits.CHILD_CONNECTIONS:
            super().handle_stream(stream, address)
            return
        error = LimitExceeded(
            f"This child has {limits.CHILD_CONNECTIONS} connections to the host. "
            "Delegate a list in one call, not one request per thread."
        )
        body = json.dumps({"error": error.to_wire()}).encode()
        head = b"HTTP/1.1 429 Too Many Requests\r\nConnection: close\r\nContent-Length: %d\r\n\r\n"
        with suppress(OSError):
            stream.socket.send(head % len(body) + body)
        stream.close()

    def start_request(self, server: object, request: HTTPConnection) -> HTTPMessageDelegate:
        return _LimitedRequest(self, super().start_request(server, request))

    async def wait_for_quota(self) -> None:
        now = time.monotonic()
        self._next_call_time = max(self._next_call_time, now - _BURST_SECONDS)
        self._next_call_time += 1 / limits.CHILD_CALLS_PER_SECOND
        if self._next_call_time > now:
            await asyncio.sleep(self._next_call_time - now)


class _LimitedRequest(HTTPMessageDelegate):
    def __init__(self, server: _RateLimitedServer, handler: HTTPMessageDelegate) -> None:
        self._server, self._handler = server, handler
        self._body_size = 0
        self._holds_lock = False

    async def headers_received(self, start_line: Any, headers: Any) -> None:
        await self._server.wait_for_quota()
        if pending := self._handler.headers_received(start_line, headers):
            await pending

    async def data_received(self, chunk: bytes) -> None:
        self._body_size += len(chunk)
        if self._body_size > _MAX_SMALL_BODY_BYTES and not self._holds_lock:
            self._holds_lock = await self._server.large_body_lock.acquire()
        if pending := self._handler.data_received(chunk):
            await pending

    def finish(self) -> None:
        self._release_lock()
        self._handler.finish()

    def on_connection_close(self) -> None:
        self._release_lock()
        self._handler.on_connection_close()

    def _release_lock(self) -> None:
        if self._holds_lock:
            self._holds_lock = False
            self._server.large_body_lock.release()
