"""One HTTP exchange with a host, streamed in both directions with backpressure.

It uses Tornado's connection class, because httpx2 adds a third to a small request's latency.
"""

import asyncio
import json
import math
import socket
import sys
from collections.abc import Awaitable, Mapping
from contextlib import closing, suppress
from typing import Any

from tornado.http1connection import HTTP1Connection, HTTP1ConnectionParameters
from tornado.httputil import HTTPHeaders, HTTPMessageDelegate, RequestStartLine
from tornado.iostream import IOStream, StreamClosedError

from osorch.client import liveness
from osorch.contracts.discovery import CLIENT_HEADER, WATCHER, HostConnectionInfo
from osorch.contracts.errors import HostUnavailable, decode_error
from osorch.contracts.limits import MIB

_PARAMETERS = HTTP1ConnectionParameters(
    no_keep_alive=True, max_body_size=sys.maxsize, chunk_size=MIB
)


def build_owner_headers(host: HostConnectionInfo, client: str) -> dict[str, str]:
    return {"Authorization": f"Bearer {host.key}", CLIENT_HEADER: client}


class HostExchange(HTTPMessageDelegate):
    """Buffers the response in `status` and `body`, unless a subclass streams it."""

    def __init__(self, host: HostConnectionInfo, *, warns: bool = True) -> None:
        self.status, self.body = 0, bytearray()
        self.monitor = liveness.HostMonitor(host, math.inf, warns=warns)
        self._host, self._is_complete = host, False
        self._monitor_error: HostUnavailable | None = None
        self._monitor_task = asyncio.create_task(self._monitor_host())
        self._stream = IOStream(socket.socket(socket.AF_UNIX))
        self._connection = HTTP1Connection(self._stream, True, _PARAMETERS)

    async def _monitor_host(self) -> None:
        try:
            while True:
                await asyncio.sleep(liveness.CHECK_INTERVAL_SECONDS)
                self.monitor.check()
        except HostUnavailable as error:
            self._monitor_error = error
            self.close()

    async def send_headers(self, method: str, target: str, headers: Mapping[str, str]) -> None:
        try:
            await self._stream.connect(self._host.socket)
            await self._connection.write_headers(
                RequestStartLine(method, target, "HTTP/1.1"),
                HTTPHeaders({"Host": "localhost", **headers}),
            )
        except OSError:
            self.close()
            raise HostUnavailable(
                f"The project's host (pid {self._host.pid}) has just exited, or accepts no more "
                "connections. Try again, or check that the process is not suspended."
            ) from None

    async def send_chunk(self, chunk: bytes) -> None:
        """If the host has closed the connection, `read_response` reports it."""
        try:
            await self._connection.write(chunk)
        except StreamClosedError:
            self.close()

    async def read_response(self) -> None:
        with closing(self), suppress(StreamClosedError):
            if not self._stream.closed():
                self._connection.finish()
                await self._connection.read_response(self)
        if not self._is_complete:
            raise self._monitor_error or HostUnavailable(
                "The project's host exited before it responded. The request may have taken "
                "effect: check before you repeat it."
            )

    def headers_received(self, start_line: Any, headers: HTTPHeaders) -> None:
        self.status = start_line.code

    def data_received(self, chunk: bytes) -> Awaitable[None] | None:
        self.body += chunk
        return None

    def finish(self) -> None:
        self._is_complete = True

    def close(self) -> None:
        self._monitor_task.cancel()
        self.monitor.close()
        self._stream.close()


async def fetch_events(host: HostConnectionInfo, after: int | None, timeout: float = 0) -> Any:
    """A `WATCHER`'s requests do not count as activity, so an idle host still exits."""
    with closing(HostExchange(host, warns=False)) as exchange:
        await exchange.send_headers("POST", "/api/events", build_owner_headers(host, WATCHER))
        await exchange.send_chunk(json.dumps({"after": after, "timeout": timeout}).encode())
        await exchange.read_response()
    if exchange.status >= 400:
        raise decode_error(json.loads(exchange.body)["error"])
    return json.loads(exchange.body)


async def is_valid_mcp_key(host: HostConnectionInfo, authorization: str) -> bool:
    """Send no body, because the host disconnects an unauthorized client before reading one."""
    with closing(HostExchange(host)) as exchange:
        exchange.monitor.deadline = liveness.compute_deadline(0)
        await exchange.send_headers("GET", "/mcp", {"Authorization": authorization})
        await exchange.read_response()
    return exchange.status != 401
