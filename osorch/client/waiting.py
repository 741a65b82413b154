"""Waits for children while displaying their progress. An interrupt ends only the wait."""

import math
import shutil
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from typing import Any

lazy from IPython.display import display

from osorch.client import frontend, liveness, rendering, text, wire
from osorch.client.channel import SessionChannel
from osorch.contracts.operations import Trait, select_operations
from osorch.contracts.results import TERMINAL, Item
from osorch.formats import units
lazy from osorch.client.widget.view import display_under_cell, has_live_widget

QUIET_SECONDS = 1.0
"""A wait that ends within this time displays nothing and costs one call."""
_REDRAW_SECONDS = 0.5


def call_and_display(channel: SessionChannel, operation: str, fields: Mapping[str, Any]) -> Any:
    """Run `operation`. In a notebook, display the tree of the work that it starts, if any."""
    with liveness.apply_timeout(fields.get("timeout")):
        start_time = time.time()
        response = channel.call_encoded(operation, fields)
        shows_tree = operation in select_operations(Trait.SHOWS_TREE)
        if shows_tree and not channel.in_child and frontend.in_kernel():
            display_under_cell(channel, operation, start_time, response)
    return response


@contextmanager
def explain_interrupt(hint: str) -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        raise KeyboardInterrupt(f"Only the wait was interrupted: {hint}") from None


def wait_for_children(channel: SessionChannel, ids: list[str] | None, timeout: Any) -> Any:
    """Return the results as JSON data, once all children have ended or `timeout` has expired."""
    start_time = time.monotonic()
    is_long = timeout is None or (isinstance(timeout, int | float) and timeout > QUIET_SECONDS)
    shows_progress = is_long and not channel.in_child
    first_timeout = QUIET_SECONDS if shows_progress else timeout
    results = channel.call("collect", children=ids, timeout=first_timeout)["results"]
    if not (shows_progress and any(result["status"] == "running" for result in results)):
        return results
    ids = [result["child_session_id"] for result in results]

    def poll_status(seconds: float) -> str | None:
        counts = channel.call("progress", children=ids, timeout=seconds)["states"]
        ended, total = sum(counts.get(state, 0) for state in TERMINAL), sum(counts.values())
        status = f"{ended:,}/{total:,} ended ({text.format_state_counts(counts)})"
        return status if ended < total else None

    poll_with_progress(channel, poll_status, start_time, timeout, _REDRAW_SECONDS)
    return channel.call("collect", children=ids, timeout=0)["results"]


def poll_with_progress(
    channel: SessionChannel,
    poll_status: Callable[[float], str | None],
    start_time: float,
    timeout: float | None,
    interval: float,
) -> None:
    """Display what `poll_status(seconds)` returns, until that is None or `timeout` expires."""
    deadline = start_time + (math.inf if timeout is None else timeout)
    is_silent = frontend.in_kernel() and has_live_widget(channel)
    with closing(_ProgressLine(channel)) as line:
        while True:
            status = poll_status(max(0, min(interval, deadline - time.monotonic())))
            if status is None or time.monotonic() >= deadline:
                return
            if not is_silent:
                elapsed = units.format_duration(time.monotonic() - start_time)
                line.show_status(f"{status}, {elapsed}")
                line.announce_pending()


class _ProgressLine:
    """One line of progress in a terminal or a notebook. A pipe or a log gets none."""

    def __init__(self, channel: SessionChannel) -> None:
        self._channel = channel
        self._is_terminal = not frontend.in_kernel() and bool(sys.stderr) and sys.stderr.isatty()
        self._display_handle: Any = None
        self._announced_ids: set[str] = set()

    def close(self) -> None:
        self._redraw_terminal("")
        if self._display_handle:
            self._display_handle.update({"text/plain": ""}, raw=True)

    def show_status(self, status: str) -> None:
        if not frontend.in_kernel():
            self._redraw_terminal(status[: shutil.get_terminal_size().columns - 1])
        elif self._display_handle:
            self._display_handle.update({"text/plain": status}, raw=True)
        else:
            self._display_handle = display({"text/plain": status}, raw=True, display_id=True)

    def announce_pending(self) -> None:
        """Print each pending item once, also to a log: the wait cannot end until it is decided."""
        for item in wire.decode_value(list[Item], self._channel.call("pending")):
            if item.id not in self._announced_ids:
                self._announced_ids.add(item.id)
                self._redraw_terminal("")
                print(rendering.format_item(item), file=sys.stderr, flush=True)

    def _redraw_terminal(self, line: str) -> None:
        if self._is_terminal:
            print(f"\r\x1b[K{line}", end="", file=sys.stderr, flush=True)
