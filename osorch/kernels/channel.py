"""Exchanges Jupyter messages with one kernel over ZeroMQ. Incoming messages are untrusted."""

import asyncio
import contextlib
import hmac
import itertools
import json
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any, NamedTuple

import zmq

MAX_MESSAGE_BYTES = 128 << 20
_DELIMITER = b"<IDS|MSG>"
_MAX_MESSAGES_PER_CALLBACK = 50


class KernelMessage(NamedTuple):
    msg_type: str
    parent_id: object
    content: dict[str, Any]
    size: int
    sequence_number: int
    """A forked kernel numbers its messages, to order them against the text in its pipes."""


def _parse_message(frames: list[bytes]) -> KernelMessage | None:
    try:
        start = len(frames) - frames[::-1].index(_DELIMITER)
        raw_header, parent, _, body = frames[start + 1 : start + 5]
        header, parent_id = json.loads(raw_header), (json.loads(parent) or {}).get("msg_id")
        content = dict(json.loads(body, parse_constant=lambda _: None) or {})
        number = int(header.get("number", 0))
        return KernelMessage(str(header["msg_type"]), parent_id, content, len(body), number)
    except ValueError, TypeError, LookupError, AttributeError, RecursionError, OverflowError:
        return None


class KernelChannel:
    def __init__(self, on_message: Callable[[KernelMessage], None], key: str) -> None:
        self._on_message, self._key = on_message, key.encode()
        self._sockets: dict[str, zmq.Socket[bytes]] = {}
        self._ids = itertools.count(1)
        self._loop = asyncio.get_running_loop()

    def connect_socket(self, name: str, address: str) -> None:
        socket_type = zmq.SUB if name == "iopub" else zmq.DEALER
        socket: zmq.Socket[bytes] = zmq.Context.instance().socket(socket_type)
        self._sockets[name] = socket
        socket.linger = 0
        socket.maxmsgsize = MAX_MESSAGE_BYTES
        # A cell could replace the socket file with a link, so the address is resolved only once.
        socket.reconnect_ivl = -1
        # A publisher drops messages at the high-water mark, whereas a forked kernel blocks.
        socket.rcvhwm = 100_000 if name == "iopub" else 4
        if name == "iopub":
            socket.subscribe(b"")
        else:  # A kernel routes an input_request to the identity that sent the cell.
            socket.routing_id = b"osorch"
        socket.connect(address)
        self._loop.add_reader(socket.fileno(), self._receive_messages, socket)

    def send_message(self, msg_type: str, content: dict[str, Any], name: str = "shell") -> str:
        """Send a message on the socket `name`, and return its id."""
        message_id = str(next(self._ids))
        header = {
            "msg_id": message_id,
            "msg_type": msg_type,
            "session": "osorch",
            "username": "osorch",
            "date": datetime.now(UTC).isoformat(),
            "version": "5.3",
        }
        parts = [json.dumps(header).encode(), b"{}", b"{}", json.dumps(content).encode()]
        signature = hmac.digest(self._key, b"".join(parts), "sha256").hex() if self._key else ""
        socket = self._sockets[name]
        with contextlib.suppress(zmq.Again):  # The kernel died, which its sandbox parent reports.
            socket.send_multipart([_DELIMITER, signature.encode(), *parts], zmq.NOBLOCK)
        # Sending can consume the descriptor's edge-triggered read event.
        self._loop.call_soon(self._receive_messages, socket)
        return message_id

    def _receive_messages(self, socket: zmq.Socket[bytes]) -> None:
        for _ in range(_MAX_MESSAGES_PER_CALLBACK):
            if socket.closed or not int(socket.getsockopt(zmq.EVENTS)) & 1:
                return
            if message := _parse_message(socket.recv_multipart(zmq.NOBLOCK)):
                self._on_message(message)
        self._loop.call_soon(self._receive_messages, socket)

    def drain_sockets(self) -> None:
        for socket in self._sockets.values():
            self._receive_messages(socket)

    def close(self) -> None:
        for socket in self._sockets.values():
            self._loop.remove_reader(socket.fileno())
            socket.close()
