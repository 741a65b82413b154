"""Keep-alive HTTP to a host over its Unix socket, safe across threads and forks."""

import json
import os
import select
import shutil
import time
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, suppress
from http.client import HTTPConnection, HTTPException, HTTPResponse
from pathlib import Path
from typing import IO, Any, Protocol
from urllib.parse import quote, urlencode

from osorch.client import hosts, liveness
from osorch.contracts import discovery, limits
from osorch.contracts.discovery import HostConnectionInfo
from osorch.contracts.errors import HostUnavailable, InvalidRequest, LimitExceeded, decode_error
from osorch.contracts.operations import Trait, select_operations

_MAX_ATTEMPTS = 6


class Transport(Protocol):
    """Executes operations for the SDK. `session` is a session id; fields and results are JSON."""

    project: Path
    in_child: bool

    def call(self, operation: str, fields: Mapping[str, Any], session: str | None = ...) -> Any: ...
    def upload(self, content: IO[bytes], meta: Mapping[str, Any], session: str) -> Any: ...
    def download(self, artifact_id: str, target: IO[bytes], session: str) -> None: ...
    def close(self) -> None: ...


class _UnixConnection(HTTPConnection):
    sock: liveness.MonitoredSocket

    def __init__(self, peer: HostConnectionInfo, monitor: liveness.HostMonitor) -> None:
        super().__init__("localhost", blocksize=limits.MIB)
        self.peer = peer
        self._owner_pid = os.getpid()
        self.sock = liveness.MonitoredSocket(monitor)
        try:
            with closing(monitor):
                self.sock.connect(peer.socket)
        except BaseException:
            self.close()
            raise

    def is_usable(self) -> bool:
        """Return False in a forked process, and after the host has closed the connection."""
        if self.sock is None or self._owner_pid != os.getpid():
            return False
        poll = select.poll()
        poll.register(self.sock, select.POLLIN)
        return not poll.poll(0)

    def send_request(self, url: str, body: bytes | IO[bytes] | None, client: str) -> HTTPResponse:
        headers = {discovery.CLIENT_HEADER: client}
        if self.peer.key:
            headers["Authorization"] = f"Bearer {self.peer.key}"
        if isinstance(body, bytes):
            headers["Content-Type"] = "application/json"
        elif body is not None:
            headers["Content-Type"] = "application/octet-stream"
            headers["Content-Length"] = str(body.seek(0, os.SEEK_END))
            body.seek(0)
        try:
            self.request("GET" if body is None else "POST", url, body, headers)
        except BrokenPipeError:
            # A host that rejects a body disconnects early, but its response is still readable.
            response = HTTPResponse(self.sock)
            response.begin()
            return response
        return self.getresponse()


def _drain_pool(pool: list[_UnixConnection]) -> Iterator[_UnixConnection]:
    with suppress(IndexError):  # `pop` is atomic, whereas a test for emptiness would race.
        while True:
            yield pool.pop()


def _close_pool(pool: list[_UnixConnection]) -> None:
    for connection in _drain_pool(pool):
        connection.close()


class HostTransport:
    """Connects to a project's host as its user, or to a child's private `socket` as that child.

    It uses no lock, so an interrupt or a fork can never leave one acquired.
    """

    def __init__(self, project: Path, socket: str | None = None, client: str = "sdk") -> None:
        self.project, self.socket, self.client = project, socket, client
        self.in_child = socket is not None
        self.on_new_host: Callable[[], None] | None = None
        self._host = HostConnectionInfo(str(project), 0, socket, "", "") if socket else None
        self._environment = dict(os.environ)
        self._pool: list[_UnixConnection] = []
        weakref.finalize(self, _close_pool, self._pool)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.project, self.socket, self.client)

    def close(self) -> None:
        """Close the idle connections. A later call opens a new one."""
        _close_pool(self._pool)

    def call(self, operation: str, fields: Mapping[str, Any], session: str | None = None) -> Any:
        body = json.dumps(fields, separators=(",", ":")).encode()
        if len(body) > limits.REQUEST_BYTES:
            raise LimitExceeded(
                f"The request is over {limits.REQUEST_BYTES // limits.MIB} MiB. Pass large "
                "values with session.add, or send fewer requests per call."
            )
        has_key = bool(fields.get("idempotency_key"))
        is_repeatable = has_key or operation in select_operations(Trait.REPEATABLE)
        route = quote(operation, safe="")
        with liveness.apply_timeout(fields.get("timeout")):
            return self._call_route(route, {"session": session}, body, is_repeatable)

    def upload(self, content: IO[bytes], meta: Mapping[str, Any], session: str) -> Any:
        return self._call_route("upload", {"session": session, "meta": json.dumps(meta)}, content)

    def download(self, artifact_id: str, target: IO[bytes], session: str) -> None:
        def write_target(response: HTTPResponse) -> None:
            target.seek(0)
            shutil.copyfileobj(response, target)

        route = f"content/{quote(artifact_id, safe='')}"
        self._call_route(route, {"session": session}, None, read_body=write_target)

    def _call_route(
        self,
        route: str,
        query: Mapping[str, str | None],
        body: bytes | IO[bytes] | None,
        is_repeatable: bool = True,
        read_body: Callable[[HTTPResponse], Any] = json.load,
    ) -> Any:
        url = f"/api/{route}?{urlencode({key: value for key, value in query.items() if value})}"
        for attempt in range(_MAX_ATTEMPTS if is_repeatable else 1):
            if attempt:
                time.sleep(0.05 * attempt)  # A killed host's socket briefly accepts connections.
            connection = self._acquire_connection()
            connection.sock.monitor = self._create_monitor(connection.peer)
            try:
                with closing(connection.sock.monitor):
                    response = connection.send_request(url, body, self.client)
                    content = response.read() if response.status >= 400 else read_body(response)
            except ConnectionError, HTTPException:
                connection.close()
                continue
            except BaseException:
                connection.close()
                raise
            self._pool.append(connection)
            if response.status >= 400:
                raise _decode_error_response(response.status, content)
            return content
        hint = "" if is_repeatable else " It may have taken effect: check before you repeat it."
        raise HostUnavailable(
            f"The host ended before it answered `{route}`.{hint} "
            f"Its log is {self.project / discovery.STORE_DIRECTORY / discovery.LOG_FILE}."
        )

    def _acquire_connection(self) -> _UnixConnection:
        for connection in _drain_pool(self._pool):
            if connection.is_usable():
                return connection
            connection.close()
        for _ in range(_MAX_ATTEMPTS):
            if self._host is None:
                self._host = hosts.ensure_host(self.project, self._environment)
                if self.on_new_host:
                    self.on_new_host()
            try:
                return self._open_connection(self._host)
            except OSError as error:
                cause = error
                if self.socket:
                    break
                self._host = None
        raise HostUnavailable(f"Cannot reach the host of {self.project}: {cause}.")

    def _open_connection(self, host: HostConnectionInfo | None) -> _UnixConnection:
        # A newer host may listen at the same path, with another key.
        if host is None or (not self.socket and hosts.find_host(self.project) != host):
            raise ConnectionResetError("it has exited")
        return _UnixConnection(host, self._create_monitor(host))

    def _create_monitor(self, host: HostConnectionInfo) -> liveness.HostMonitor:
        warns = self.client != discovery.WATCHER
        return liveness.HostMonitor(host, liveness.get_deadline(), warns=warns)


def create_transport(project: str | os.PathLike[str] | None, client: str = "sdk") -> HostTransport:
    """Return a transport to the host of `project` or of this child. It connects on first use."""
    hosts.require_posix()
    if socket := os.environ.get(discovery.SOCKET_VARIABLE):
        return HostTransport(Path.cwd(), socket, client)
    if project is None:
        return HostTransport(discovery.find_project(Path.cwd()), client=client)
    if not (directory := Path(project).expanduser().resolve()).is_dir():
        raise InvalidRequest(f"project={directory} is not a directory. Create it, or pass another.")
    return HostTransport(directory, client=client)


def _decode_error_response(status: int, content: bytes) -> Exception:
    try:
        return decode_error(json.loads(content)["error"])
    except ValueError, KeyError, TypeError:
        return HostUnavailable(f"The host responded with status {status}: {content[:200]!r}")
