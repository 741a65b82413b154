"""Decides which queued children may start.

While a parent has descendants, they may use its slot, cores, memory and GPUs. So waiting parents
can never fill the machine and starve the children that they wait for.
"""

from collections import OrderedDict
from dataclasses import dataclass


@dataclass(frozen=True)
class Capacity:
    slots: int
    cpus: int
    memory: int
    devices: tuple[str, ...] = ()


@dataclass(frozen=True)
class ResourceReservation:
    id: str
    ancestors: tuple[str, ...]
    """Nearest first."""
    cpus: int = 0
    memory: int = 0
    gpus: int = 0


class Admission:
    def __init__(self, capacity: Capacity) -> None:
        self.capacity = capacity
        self.peer: Admission | None = None
        """Admits the children of the same trees that have another placement."""
        self._queues: dict[tuple[str, ...], OrderedDict[str, ResourceReservation]] = {}
        self._admitted: dict[str, tuple[ResourceReservation, tuple[str, ...]]] = {}

    def enqueue_child(self, reservation: ResourceReservation) -> None:
        self._queues.setdefault(reservation.ancestors, OrderedDict())[reservation.id] = reservation

    def remove_child(self, child_id: str, ancestors: tuple[str, ...]) -> None:
        """Remove a child, whether it is queued or admitted."""
        self._admitted.pop(child_id, None)
        if (queue := self._queues.get(ancestors)) is not None:
            queue.pop(child_id, None)
            if not queue:
                del self._queues[ancestors]

    def get_slot_holders(self) -> set[str]:
        """Return the ids of the admitted children that have no admitted descendant."""
        ancestor_ids = {*reservation.ancestors for reservation, _ in self._admitted.values()}
        return self._admitted.keys() - ancestor_ids

    def admit_next(self) -> tuple[str, tuple[str, ...]] | None:
        """Admit one child, and return its id and devices. Siblings start in order."""
        slot_holders = self.get_slot_holders()
        has_free_slot = len(slot_holders) < self.capacity.slots
        # Deepest first, so that started subtrees finish before others start.
        for ancestors in sorted(self._queues, key=len, reverse=True):
            must_start = self._would_deadlock(ancestors, slot_holders)
            if not (has_free_slot or must_start) and slot_holders.isdisjoint(ancestors):
                continue
            queue = self._queues[ancestors]
            reservation = next(iter(queue.values()))
            devices = self._allocate_devices(reservation, set() if must_start else slot_holders)
            if devices is None:
                continue
            self.remove_child(reservation.id, ancestors)
            if queue:
                # Round robin, so that one large batch does not starve other parents.
                self._queues[ancestors] = self._queues.pop(ancestors)
            self._admitted[reservation.id] = (reservation, devices)
            return reservation.id, devices
        return None

    def _would_deadlock(self, ancestors: tuple[str, ...], slot_holders: set[str]) -> bool:
        """Return whether an ancestor in `peer` waits, while every slot holder waits too."""
        peer = self.peer
        if not peer or not any(ancestor_id in peer._admitted for ancestor_id in ancestors):
            return False
        peer_ancestors = (reservation.ancestors for reservation, _ in peer._admitted.values())
        return not slot_holders.difference(*self._queues, *peer._queues, *peer_ancestors)

    def _allocate_devices(
        self, reservation: ResourceReservation, slot_holders: set[str]
    ) -> tuple[str, ...] | None:
        if not (reservation.cpus or reservation.memory or reservation.gpus):
            return ()
        supervising = {*ancestors for ancestors in self._queues}
        holders = [self._admitted[child_id] for child_id in slot_holders - supervising]
        busy = {*devices for _, devices in holders}
        assigned = {*devices for _, devices in self._admitted.values()}
        free = [device for device in self.capacity.devices if device not in busy]
        free.sort(key=assigned.__contains__)
        cpus = reservation.cpus + sum(holder.cpus for holder, _ in holders)
        memory = reservation.memory + sum(holder.memory for holder, _ in holders)
        fits = cpus <= self.capacity.cpus and memory <= self.capacity.memory
        return tuple(free[: reservation.gpus]) if fits and reservation.gpus <= len(free) else None
