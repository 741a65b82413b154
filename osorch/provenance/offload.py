"""Keeps the host responsive while it reads or writes a large export."""

import asyncio
import gc
import pickle
import subprocess
import sys
import time
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from osorch.contracts.errors import OsorchError, decode_error

_TIME_SLICE_SECONDS = 0.002
_saved_thresholds: list[tuple[int, int, int]] = []


async def iterate_cooperatively[T](items: Iterable[T]) -> AsyncIterator[T]:
    """Yield `items`, and let other tasks run after each time slice."""
    started = time.monotonic()
    for item in items:
        yield item
        if time.monotonic() - started > _TIME_SLICE_SECONDS:
            await asyncio.sleep(0)
            started = time.monotonic()


@contextmanager
def defer_full_collections() -> Iterator[None]:
    """A full garbage collection would block the host while it traverses a whole manifest."""
    _saved_thresholds.append(gc.get_threshold())
    gc.set_threshold(*_saved_thresholds[0][:2], 2**30)
    try:
        yield
    finally:
        gc.set_threshold(*_saved_thresholds.pop())  # The last one to exit restores the original.


async def run_blocking[T](function: Callable[..., T], *arguments: Any, is_large: bool) -> T:
    """Call `function` in a thread, or in a subprocess if `is_large`.

    A busy thread makes each of the host's system calls wait for the interpreter lock.
    """
    if is_large:
        return await asyncio.to_thread(_run_in_subprocess, function, arguments)
    return await asyncio.to_thread(function, *arguments)


def _run_in_subprocess[T](function: Callable[..., T], arguments: tuple[Any, ...]) -> T:
    """Both ends of the pipes are this module. No content of an export is unpickled."""
    command = [sys.executable, "-P", "-m", __name__]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as worker:
        assert worker.stdin and worker.stdout
        with suppress(BrokenPipeError), worker.stdin:
            pickle.dump((function, arguments), worker.stdin)
        response = worker.stdout.read()
    if worker.returncode:
        raise OsorchError(
            f"The export's worker process exited with status {worker.returncode}. "
            "See .osorch/host.log, and try again."
        )
    result: T
    error, result = pickle.loads(response)
    if error:
        raise decode_error(error)
    return result


def _serve_request() -> object:
    gc.disable()  # The process is short-lived, and allocates many objects.
    function, arguments = pickle.load(sys.stdin.buffer)
    try:
        return None, function(*arguments)
    except OsorchError as error:
        return error.to_wire(), None


if __name__ == "__main__":
    pickle.dump(_serve_request(), sys.stdout.buffer)
