"""Ends a wait on a suspended or hung host, but never on a host that responds.

A socket timeout cannot tell a long export from a hung host, so a waiting client pings the host
over a second connection.
"""

import math
import socket
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any

lazy import psutil

from osorch.contracts import limits
from osorch.contracts.discovery import LOG_FILE, PING_ROUTE, STORE_DIRECTORY, HostConnectionInfo
from osorch.contracts.errors import HostUnavailable

CHECK_INTERVAL_SECONDS = 0.25
UNRESPONSIVE_SECONDS = 4
"""With the intervals of checks and pings, a call ends at most 5 seconds after its timeout."""
SUSPENDED_TIMEOUT_SECONDS = 20
_PING_INTERVAL_SECONDS = 0.5
_PING_REQUEST = f"GET {PING_ROUTE} HTTP/1.1\r\nHost: localhost\r\n\r\n".encode()

_deadline: ContextVar[float | None] = ContextVar("deadline", default=None)


def compute_deadline(timeout: Any) -> float:
    """An invalid `timeout` gives no deadline, and is left for the host to reject."""
    with suppress(TypeError, ValueError, OverflowError):
        if (seconds := float(timeout)) >= 0:
            return time.monotonic() + seconds
    return math.inf


def get_tool_timeout(arguments: Any) -> float:
    """Return the timeout of an MCP tool call, which always has one."""
    with suppress(TypeError, ValueError, OverflowError, KeyError):
        if 0 <= (seconds := float(arguments["timeout"])) < limits.MCP_WAIT_SECONDS:
            return seconds
    return limits.MCP_WAIT_SECONDS


def get_deadline() -> float:
    deadline = _deadline.get()
    return math.inf if deadline is None else deadline


@contextmanager
def apply_timeout(timeout: Any) -> Iterator[None]:
    """Apply `timeout` to every request in the block.

    The outermost block wins, even with None: inner timeouts are only intervals of polling.
    """
    deadline = _deadline.get()
    token = _deadline.set(compute_deadline(timeout) if deadline is None else deadline)
    try:
        yield
    finally:
        _deadline.reset(token)


class HostMonitor:
    """Watches the host during one request. Call `check` every `CHECK_INTERVAL_SECONDS`."""

    def __init__(self, host: HostConnectionInfo, deadline: float, warns: bool = True) -> None:
        self.deadline = deadline
        self._host, self._warns = host, warns
        self._ping: socket.socket | None = None
        self._checked_at = time.monotonic()
        self._silent_seconds = 0.0

    def check(self) -> None:
        """Raise HostUnavailable if the wait must end. This does not block."""
        now = time.monotonic()
        # Capped, since a job scheduler suspends the client along with the host.
        self._silent_seconds += min(now - self._checked_at, 4 * CHECK_INTERVAL_SECONDS)
        self._checked_at = now
        # A child's connections are limited, and only the user's clients report on the host.
        is_child_waiting = not self._host.pid and now < self.deadline - UNRESPONSIVE_SECONDS
        if is_child_waiting or self._poll_ping():
            self._silent_seconds = 0
        if self._silent_seconds < UNRESPONSIVE_SECONDS:
            return
        state = _get_process_state(self._host.pid)
        is_timed_out = state == "suspended" and self._silent_seconds >= SUSPENDED_TIMEOUT_SECONDS
        if is_timed_out or now >= self.deadline:
            raise HostUnavailable(
                f"{self._format_state(state)} The request was not sent again, and may still take "
                "effect: check before you repeat it."
            )
        if self._warns:
            self._warns = False
            message = f"osorch: {self._format_state(state)} Still waiting."
            print(message, file=sys.stderr, flush=True)

    def close(self) -> None:
        if self._ping:
            self._ping.close()
            self._ping = None

    def _poll_ping(self) -> bool:
        """Return whether the last ping was answered, and send the next when it is due."""
        try:
            if self._ping:
                is_answered = bool(self._ping.recv(1024))
                self.close()
                return is_answered
            if self._silent_seconds >= _PING_INTERVAL_SECONDS:
                self._ping = socket.socket(socket.AF_UNIX)
                self._ping.setblocking(False)
                self._ping.connect(self._host.socket)
                self._ping.send(_PING_REQUEST)
        except BlockingIOError:  # No answer yet, or a full backlog, for which `recv` fails next.
            pass
        except OSError:  # The host is ending, which the request's own connection reports.
            self.close()
        return False

    def _format_state(self, state: str) -> str:
        pid, duration = self._host.pid, f"has not responded for {self._silent_seconds:.0f} seconds"
        if not pid:
            return f"The host {duration}. Its pid is in the project's {STORE_DIRECTORY}/host.json."
        restart = f"end it with `kill -KILL {pid}`, after which the next call starts a new host"
        if state == "suspended":
            return (
                f"The host (pid {pid}) is suspended (stopped by a signal or a debugger) and "
                f"{duration}. Resume it with `kill -CONT {pid}`, or {restart}."
            )
        return (
            f"The host (pid {pid}, state: {state}) {duration}, so it is busy or hung. If that "
            f"persists, see {STORE_DIRECTORY}/{LOG_FILE} and {restart}."
        )


def _get_process_state(pid: int) -> str:
    with suppress(ImportError), suppress(psutil.Error):  # A kernel may have only ipykernel.
        state: str = psutil.Process(pid).status() if pid else "unknown"
        return "suspended" if state in ("stopped", "tracing-stop") else state
    return "unknown"


class MonitoredSocket(socket.socket):
    """A Unix socket that checks `monitor` while it blocks."""

    def __init__(self, monitor: HostMonitor) -> None:
        super().__init__(socket.AF_UNIX)
        self.monitor = monitor
        self.settimeout(CHECK_INTERVAL_SECONDS)

    def connect(self, address: Any) -> None:
        while True:
            try:
                return super().connect(address)
            except BlockingIOError, TimeoutError:  # The host's backlog of connections is full.
                time.sleep(CHECK_INTERVAL_SECONDS)
                self.monitor.check()

    def recv_into(self, *arguments: Any, **options: Any) -> int:
        while True:
            try:
                return super().recv_into(*arguments, **options)
            except TimeoutError:
                self.monitor.check()

    def sendall(self, data: Any, flags: int = 0, /) -> None:
        remaining = memoryview(data)
        while remaining:
            try:
                remaining = remaining[self.send(remaining, flags) :]
            except TimeoutError:
                self.monitor.check()
