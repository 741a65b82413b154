"""Serves the operations and the event stream over HTTP."""

import asyncio
import hmac
import logging
from collections.abc import Coroutine
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import pydantic_core
from tornado import web
from tornado.iostream import StreamClosedError

from osorch.contracts import limits
from osorch.contracts.discovery import CLIENT_HEADER, WATCHER
from osorch.contracts.errors import InvalidRequest, LimitExceeded, OsorchError, StoreError
from osorch.contracts.operations.table import Caller
from osorch.host.dispatch import Dispatcher
from osorch.service.artifact_operations import ArtifactOperations
from osorch.service.artifact_service import ArtifactService
from osorch.service.tree import SessionTree
from osorch.store.project import Store

log = logging.getLogger(__name__)

_HEARTBEAT_SECONDS = 15


@dataclass(frozen=True)
class Api:
    """The components that the REST handlers use."""

    dispatcher: Dispatcher
    store: Store
    tree: SessionTree
    artifacts: ArtifactService
    artifact_operations: ArtifactOperations


class ApiHandler(web.RequestHandler):
    """The application's settings hold `api`, and either `owner_key` or `kernel_session`."""

    caller: Caller
    _task: asyncio.Task[None] | None = None

    @property
    def api(self) -> Api:
        api: Api = self.settings["api"]
        return api

    def prepare(self) -> None:
        self.authenticate_caller()

    def authenticate_caller(self) -> None:
        if self.api.store.database.failure.done():
            # This host is exiting. Closing the connection sends the client to the next one.
            self.detach().close()
            return
        client = self.request.headers.get(CLIENT_HEADER, "")
        interface = client if client in ("sdk", "cli", "lab", WATCHER) else "rest"
        if session_id := self.settings.get("kernel_session"):
            self.caller = Caller("kernel", session_id, interface)
            return
        authorization = self.request.headers.get("Authorization", "").encode()
        if not hmac.compare_digest(authorization, f"Bearer {self.settings['owner_key']}".encode()):
            raise web.HTTPError(401)
        self.caller = Caller("user", self.get_query_argument("session", None) or None, interface)

    async def run_while_connected(self, coroutine: Coroutine[Any, Any, None]) -> None:
        """Run `coroutine`, and cancel it if the client disconnects."""
        self._task = task = asyncio.create_task(coroutine)
        await asyncio.wait([task])
        if not task.cancelled() and not isinstance(task.exception(), StreamClosedError):
            task.result()

    def on_connection_close(self) -> None:
        super().on_connection_close()
        if self._task:
            self._task.cancel()

    def encode_json(self, value: Any) -> bytes:
        is_python = self.request.headers.get(CLIENT_HEADER) in ("sdk", "cli")
        return pydantic_core.to_json(value, inf_nan_mode="constants" if is_python else "strings")

    def send_json(self, value: Any) -> None:
        self.set_header("Content-Type", "application/json")
        self.finish(self.encode_json(value))

    def compute_etag(self) -> None:
        return None

    def log_exception(self, *info: Any) -> None:
        if not isinstance(info[1], OsorchError | web.HTTPError):
            log.error("%s failed", self.request.path, exc_info=info)

    def write_error(self, status_code: int, **context: Any) -> None:
        error = context["exc_info"][1] if "exc_info" in context else None
        if isinstance(error, OsorchError):
            self.set_status(error.http_status)
        self.send_failure(status_code, error)

    def send_failure(self, status_code: int, error: BaseException | None) -> None:
        if status_code < 500:
            error = InvalidRequest(f"HTTP {status_code}: check the path, the method and the key.")
        elif isinstance(error, OSError):
            error = OsorchError(f"{error}. Check the disk's space and the project's permissions.")
        elif not isinstance(error, OsorchError):
            error = OsorchError(f"osorch itself failed ({error!r}). See .osorch/host.log.")
        self.send_json({"error": error.to_wire()})


class PingHandler(web.RequestHandler):
    async def get(self) -> None:
        # Every operation waits for this too, so a hung disk counts as a hung host.
        with suppress(StoreError):
            await self.settings["api"].store.database.wait_until_synced()
        self.set_status(204)


def parse_json(body: bytes | str) -> Any:
    try:
        return pydantic_core.from_json(body or "{}")
    except ValueError as error:
        raise InvalidRequest(f"The request is not usable JSON: {error}.") from None


@web.stream_request_body
class OperationHandler(ApiHandler):
    """Reads the whole body of a rejected POST, since a connection reset would lose the reason."""

    def prepare(self) -> None:
        self._body = bytearray()
        self._body_size = 0
        self._rejection: web.HTTPError | None = None
        try:
            self.authenticate_caller()
        except web.HTTPError as error:
            if self.request.method != "POST":
                raise
            self._rejection = error

    def data_received(self, chunk: bytes) -> None:
        self._body_size += len(chunk)
        if self._body_size <= limits.REQUEST_BYTES and not self._rejection:
            self._body += chunk

    async def post(self, *path_arguments: str) -> None:
        if self._rejection:
            raise self._rejection
        if self._body_size > limits.REQUEST_BYTES:
            raise LimitExceeded(
                f"The request has {self._body_size} bytes, and the limit is "
                f"{limits.REQUEST_BYTES}. Add large data as an artifact, not in code or parameters."
            )
        await self.run_while_connected(self.handle_post())

    async def handle_post(self) -> None:
        fields = parse_json(self._body.take_bytes())  # Frees the buffer: a call may wait for days.
        [name] = self.path_args
        self.send_json(await self.api.dispatcher.call_operation(self.caller, name, fields))


class EventsHandler(OperationHandler):
    """GET streams server-sent events, resuming after `Last-Event-ID` or the argument `after`."""

    async def get(self, name: str) -> None:
        await self.run_while_connected(self._stream_events())

    async def _stream_events(self) -> None:
        after = self.request.headers.get("Last-Event-ID") or self.get_query_argument("after", "0")
        fields = {"after": after, "root_id": self.get_query_argument("root_id", None), "timeout": 0}
        self.set_header("Content-Type", "text/event-stream")
        self.set_header("Cache-Control", "no-store")
        while True:
            page = await self.api.dispatcher.call_operation(self.caller, "events", fields)
            for event in page.events:
                self.write(b"id: %d\ndata: %b\n\n" % (event.id, self.encode_json(event)))
            if not page.events:
                self.write(b":\n\n")
            await self.flush()
            fields |= {"after": page.cursor, "timeout": _HEARTBEAT_SECONDS}
