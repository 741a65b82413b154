"""The Dask task that represents a child: it holds a thread and resources, and computes nothing."""

import queue
from collections import Counter
from typing import Any, Literal

from distributed import get_worker, secede
from distributed.core import Status

TOPIC = "osorch"

_POLL_INTERVAL_SECONDS = 0.2
_TERMINAL_STATUSES = (Status.closing, Status.closed, Status.failed)

reservations: dict[tuple[str, str], WorkerReservation] = {}
"""By worker address and task key."""


class WorkerReservation:
    """Its methods are called on the worker's event loop, and send `commands` to the task."""

    def __init__(self, worker: Any, key: str) -> None:
        self._state = worker.state
        self._resources = dict(worker.state.tasks[key].resource_restrictions or {})
        self.is_suspended = self.is_in_use = False
        self.gpus: list[str] = []
        self.commands: queue.SimpleQueue[Literal["secede", "exit"]] = queue.SimpleQueue()

    def assign_gpus(self, installed: list[str], count: int) -> None:
        """Prefer unused GPUs, and then those of suspended reservations."""
        others = list(reservations.values())
        busy_gpus = {*other.gpus for other in others if not other.is_suspended}
        user_counts = Counter(gpu for other in others for gpu in other.gpus)
        self.gpus = sorted(installed, key=lambda gpu: (gpu in busy_gpus, user_counts[gpu]))[:count]

    def set_suspended(self, is_suspended: bool) -> None:
        """A parent that kept its resources could starve the children that it waits for."""
        if is_suspended != self.is_suspended:
            self.is_suspended = is_suspended
            # Seceding frees a task's thread, but not its resources.
            for name, amount in self._resources.items():
                self._state.available_resources[name] += amount if is_suspended else -amount
            if is_suspended:
                self.commands.put("secede")

    def close(self) -> None:
        self.set_suspended(False)
        self.gpus = []
        self.commands.put("exit")


def hold_reservation(key: str) -> None:
    """Publish this worker's address, and block until the reservation is closed or cancelled."""
    worker, has_seceded = get_worker(), False
    reservation = reservations[worker.address, key] = WorkerReservation(worker, key)
    try:
        worker.log_event(TOPIC, {"key": key, "worker": worker.address})
        while worker.status not in _TERMINAL_STATUSES:
            try:
                if reservation.commands.get(timeout=_POLL_INTERVAL_SECONDS) == "exit":
                    return
                if not has_seceded:
                    has_seceded = True
                    secede()
            except queue.Empty:
                if not reservation.is_in_use and worker.state.tasks[key].state == "cancelled":
                    return
    finally:
        del reservations[worker.address, key]
