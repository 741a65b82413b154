"""The host's handles on a kernel's processes: the sandbox parent's socket, and two text pipes."""

import asyncio
import codecs
import contextlib
import json
import os
import secrets
import signal
import socket
from collections.abc import Callable
from functools import partial
from typing import Any

from pydantic import ByteSize

_READ_BYTES = 1 << 20  # A read of this size empties a pipe, so it never splits a marker.
_MAX_BUFFERED_BYTES = 4 << 20
_SMALL_READ_BYTES = 2048
_PAUSE_SECONDS = 0.02


class TextPipe:
    """Forwards a stream's text, and buffers what was written after a message not yet handled."""

    def __init__(
        self, marker: bytes, on_text: Callable[[str], None], read_first: TextPipe | None = None
    ) -> None:
        """This pipe's text never overtakes that of `read_first`, even while that is paused."""
        self._marker, self._on_text, self._read_first = marker, on_text, read_first
        self._reader, self.writer = os.pipe()
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._buffer = b""
        self._last_handled: float = 0
        self._loop = asyncio.get_running_loop()
        self._resume_timer: asyncio.TimerHandle | None = None
        os.set_blocking(self._reader, False)
        self._resume_reading()

    def _resume_reading(self) -> None:
        self._loop.add_reader(self._reader, self._on_readable)

    def _on_readable(self) -> None:
        if self._read_first:
            self._read_first.read_available()
        size = self.read_available()
        # Waking for every line would cost more than most cells. Each message forces a read anyway.
        if size is not None and size < _SMALL_READ_BYTES:
            self._loop.remove_reader(self._reader)
            if size:
                self._resume_timer = self._loop.call_later(_PAUSE_SECONDS, self._resume_reading)

    def read_available(self) -> int | None:
        """Return the number of bytes read: 0 at end of file, and None if the pipe is empty."""
        try:
            data = os.read(self._reader, _READ_BYTES)
        except BlockingIOError:
            return None
        self._buffer += data
        self.release_text(self._last_handled)
        return len(data)

    def release_text(self, last_handled: float) -> None:
        """Forward the text up to the marker of the first message after number `last_handled`."""
        self._last_handled = last_handled
        if not self._buffer:
            return
        chunks, start = [], 0
        is_full = len(self._buffer) > _MAX_BUFFERED_BYTES
        while (index := self._buffer.find(self._marker, start)) >= 0:
            chunks.append(self._buffer[start:index])
            start = index + len(self._marker) + 8
            if int.from_bytes(self._buffer[start - 8 : start]) > last_handled and not is_full:
                self._buffer = self._buffer[index:]
                break
        else:
            chunks.append(self._buffer[start:])
            self._buffer = b""
        if text := self._decoder.decode(b"".join(chunks)):
            self._on_text(text)

    def close(self) -> None:
        if self._resume_timer:
            self._resume_timer.cancel()
        self._loop.remove_reader(self._reader)
        os.close(self._reader)


class SandboxedProcess:
    def __init__(self, on_text: Callable[[str, str], None]) -> None:
        self.marker = b"\xff" + secrets.token_bytes(11)
        stdout = TextPipe(self.marker, partial(on_text, "stdout"))
        self.pipes = [stdout, TextPipe(self.marker, partial(on_text, "stderr"), stdout)]
        self._control_socket, child_socket = socket.socketpair()
        self.child_descriptors = [child_socket.detach(), *(pipe.writer for pipe in self.pipes)]
        """The control socket, stdout and stderr, for the process that starts the sandbox parent."""
        self._loop = asyncio.get_running_loop()
        self.exit_report: asyncio.Future[dict[str, Any]] = self._loop.create_future()
        """The sandbox parent sends it after every process has exited."""
        self._loop.add_reader(self._control_socket, self._read_exit_report)

    def close_child_descriptors(self) -> None:
        while self.child_descriptors:
            os.close(self.child_descriptors.pop())

    def _read_exit_report(self) -> None:
        self._loop.remove_reader(self._control_socket)
        try:
            report = json.loads(self._control_socket.recv(1 << 16).partition(b"\n")[0])
        except OSError, ValueError:
            report = {}
        self.exit_report.set_result(report)

    def send_interrupt(self) -> None:
        with contextlib.suppress(OSError):
            self._control_socket.send(bytes([signal.SIGINT]), socket.MSG_DONTWAIT)

    def kill_processes(self) -> None:
        self.close_child_descriptors()
        with contextlib.suppress(OSError):
            self._control_socket.shutdown(socket.SHUT_WR)

    def abort_start(self) -> None:
        """Expect no exit report. A sandbox parent that still starts sees end of file, and exits."""
        self.kill_processes()
        self._loop.remove_reader(self._control_socket)
        if not self.exit_report.done():
            self.exit_report.set_result({})

    async def close(self) -> None:
        self.kill_processes()
        # A process that is blocked on a failed disk never exits.
        await asyncio.wait([self.exit_report], timeout=30)
        self._loop.remove_reader(self._control_socket)
        self._control_socket.close()
        for pipe in self.pipes:
            pipe.close()


def describe_exit(report: dict[str, Any]) -> str:
    match report:
        case {"failure": failure}:
            return f"The kernel could not be confined: {failure}. Run `osorch doctor`."
        case {"memory": limit}:
            return (
                f"The kernel used more than its {ByteSize(limit).human_readable()} of memory and "
                "was ended. Raise `resources.memory`."
            )
        case {"exhausted": usage}:
            return (
                f"The kernel was ended at {ByteSize(usage).human_readable()} because the machine "
                "was running out of memory. Use less, or set `resources.memory` so that fewer "
                "children run at once."
            )
        case {"processes": limit}:
            return f"The kernel was ended for running more than {limit} processes."
        case {"code": int(code)} if code >= 0:
            return f"The kernel exited with code {code}."
        case {"code": int(code)}:
            name = signal.Signals(-code).name if -code in signal.Signals else f"signal {-code}"
            hint = " The system may have run out of memory." if name == "SIGKILL" else ""
            return f"The kernel was killed by {name} ({signal.strsignal(-code)}).{hint}"
    return "The kernel was ended from outside."
