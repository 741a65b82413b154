"""The queues of children that wait for a slot, on this machine and on Dask."""

import asyncio

from osorch.contracts import limits
from osorch.rules.admission import Admission, Capacity, ResourceReservation
from osorch.service.tree import SessionTree, UnfinishedChild


class Scheduler:
    def __init__(self, tree: SessionTree, capacity: Capacity, max_on_dask: int) -> None:
        self._tree = tree
        self._local = Admission(capacity)
        # Dask finds the workers. This bounds only what such children hold here: a socket each, and
        # an agent's process, which counts as a core.
        self._dask = Admission(Capacity(max_on_dask, limits.AGENTS_ON_DASK, 0))
        self._local.peer, self._dask.peer = self._dask, self._local
        self._has_changed = asyncio.Event()

    def enqueue_child(self, child: UnfinishedChild) -> None:
        node, request = child.node, child.spec.request
        ancestor_ids, resources = self._list_ancestor_ids(child), request.resources
        if request.placement == "local":
            amounts = resources.cpus or 0, resources.memory or 0, resources.gpus
            self._local.enqueue_child(ResourceReservation(node.id, ancestor_ids, *amounts))
        else:
            self._dask.enqueue_child(ResourceReservation(node.id, ancestor_ids, int(node.agent)))
        self._has_changed.set()

    def release_slot(self, child: UnfinishedChild) -> None:
        """Remove `child`, whether it is queued or admitted."""
        admission = self._local if child.spec.request.placement == "local" else self._dask
        admission.remove_child(child.node.id, self._list_ancestor_ids(child))
        self._has_changed.set()

    async def admit_next(self) -> tuple[UnfinishedChild, tuple[str, ...]]:
        """Wait until a child may start, and return it with its GPUs."""
        while not (admitted := self._local.admit_next() or self._dask.admit_next()):
            self._has_changed.clear()
            await self._has_changed.wait()
        child_id, devices = admitted
        return self._tree.unfinished[child_id], devices

    def _list_ancestor_ids(self, child: UnfinishedChild) -> tuple[str, ...]:
        return tuple(node.id for node in self._tree.get_ancestor_chain(child.node)[1:])
