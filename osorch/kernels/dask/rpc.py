"""Remote calls in both directions between a host and a worker, over one Dask connection.

A call names a target, such as a child's key, and a method that the peer exposes for that target.
A payload is a dictionary of JSON data, which may also hold bytes under `data`.
"""

import asyncio
import inspect
import itertools
import json
import logging
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator
from contextlib import aclosing, contextmanager, suppress
from typing import Any

lazy from distributed.protocol.serialize import Serialize

from osorch.contracts.errors import KernelError, OsorchError, decode_error
from osorch.contracts.limits import MIB

WORKER_TARGET = "worker"
"""The target of the methods that concern no running child."""

type Payload = dict[str, Any]
type _Handler = Callable[..., Awaitable[Payload | None] | AsyncGenerator[Payload] | None]

_WINDOW_SIZE = 4  # The maximum number of unacknowledged items in a stream. This bounds memory.
_log = logging.getLogger(__name__)


class ConnectionLost(KernelError):
    """The peer has died, has left or cannot be reached."""


class RpcConnection:
    def __init__(self, comm: Any, peer: str) -> None:
        self._comm, self.peer = comm, peer
        self.loss_callbacks: dict[str, Callable[[], object]] = {}
        self.is_lost = False
        self._call_ids = itertools.count()
        self._write_lock = asyncio.Lock()
        self._targets: dict[str, dict[str, _Handler]] = {}
        self._outgoing: dict[int, asyncio.Queue[tuple[str, Payload]]] = {}
        self._incoming: dict[int, tuple[asyncio.Task[None], asyncio.Semaphore]] = {}

    @contextmanager
    def expose_methods(self, target: str, *methods: _Handler) -> Iterator[None]:
        """Allow the peer to call `methods` by name, within this context."""
        self._targets[target] = {method.__name__: method for method in methods}
        try:
            yield
        finally:
            del self._targets[target]

    async def serve_calls(self) -> None:
        """Dispatch the peer's messages until the connection closes."""
        try:
            with suppress(OSError):
                while not self.is_lost:
                    await self._dispatch_message(await self._comm.read())
        finally:
            self.abort()
            tasks = [task for task, _ in self._incoming.values()]
            await asyncio.gather(*tasks, return_exceptions=True)

    def abort(self) -> None:
        if self.is_lost:
            return
        self.is_lost = True
        self._comm.abort()
        for callback in list(self.loss_callbacks.values()):
            callback()
        for replies in self._outgoing.values():
            replies.put_nowait(("lost", {}))
        for task, _ in self._incoming.values():
            if not task.cancelling():  # A second cancellation would interrupt its cleanup.
                task.cancel()

    def check_open(self) -> None:
        if self.is_lost:
            raise ConnectionLost(f"The connection to {self.peer} was lost.") from None

    @contextmanager
    def attribute_errors(self) -> Iterator[None]:
        """Prefix the peer's name to the errors that its methods raise."""
        try:
            yield
        except ConnectionLost:
            raise
        except OsorchError as error:
            raise KernelError(f"On {self.peer}: {error}") from None

    async def call_method(self, target: str, method: str, **arguments: Any) -> Payload:
        replies = [reply async for reply in self.stream_method(target, method, **arguments)]
        return replies[0] if replies else {}

    async def stream_method(
        self, target: str, method: str, **arguments: Any
    ) -> AsyncGenerator[Payload]:
        """Yield the items of the peer's `method`. Closing this generator cancels that method."""
        call_id, message_type = next(self._call_ids), "call"
        replies = self._outgoing[call_id] = asyncio.Queue()
        try:
            await self._send_message(
                "call", call_id, arguments | {"target": target, "method": method}
            )
            while True:
                message_type, payload = await replies.get()
                if message_type == "lost":
                    self.check_open()
                if message_type == "error":
                    raise decode_error(payload)
                if message_type == "item" or payload:
                    yield payload
                if message_type == "end":
                    return
                await self._send_message("ack", call_id, {})
        finally:
            del self._outgoing[call_id]
            if message_type in ("call", "item"):
                with suppress(ConnectionLost):
                    await self._send_message("cancel", call_id, {})

    async def _send_message(self, message_type: str, call_id: int, payload: Payload) -> None:
        body = json.dumps({name: value for name, value in payload.items() if name != "data"})
        if (data := payload.get("data")) and len(data) >= MIB:
            data = Serialize(memoryview(data))  # Dask then sends the buffer without copying it.
        async with self._write_lock:
            self.check_open()
            try:
                await self._comm.write([message_type, call_id, body, data])
            except OSError:
                self.abort()
                self.check_open()

    async def _dispatch_message(self, message: Any) -> None:
        message_type, call_id, body, data = message
        payload = await asyncio.to_thread(json.loads, body) if len(body) > MIB else json.loads(body)
        if data is not None:
            payload["data"] = data
        if message_type == "call":
            window = asyncio.Semaphore(_WINDOW_SIZE)
            task = asyncio.create_task(self._run_handler(call_id, payload, window))
            self._incoming[call_id] = task, window
            task.add_done_callback(lambda _: self._incoming.pop(call_id))
        elif message_type == "ack" and call_id in self._incoming:
            self._incoming[call_id][1].release()
        elif message_type == "cancel" and call_id in self._incoming:
            self._incoming[call_id][0].cancel()
        elif message_type in ("item", "end", "error") and call_id in self._outgoing:
            self._outgoing[call_id].put_nowait((message_type, payload))

    async def _run_handler(self, call_id: int, call: Payload, window: asyncio.Semaphore) -> None:
        try:
            if not (methods := self._targets.get(call.pop("target"))):
                raise OsorchError("The child has ended.")
            result = methods[call.pop("method")](**call)
            reply = None
            if inspect.isawaitable(result):
                reply = await result
            elif result:
                async with aclosing(result):
                    async for item in result:
                        await window.acquire()
                        await self._send_message("item", call_id, item)
            await self._send_message("end", call_id, reply or {})
        except Exception as error:
            with suppress(ConnectionLost):
                await self._send_message("error", call_id, self._convert_error(error).to_wire())

    def _convert_error(self, error: Exception) -> OsorchError:
        if isinstance(error, OsorchError):
            return error
        if isinstance(error, OSError):
            return KernelError(f"{error}. Check disk space and permissions on host and worker.")
        _log.exception("A call from %s failed", self.peer)
        return KernelError(f"Internal osorch error ({error!r}). See the worker's or host's log.")
