"""GPU assignment on one worker, without a cluster."""

from types import SimpleNamespace

import pytest

from osorch.kernels.dask import reservation


@pytest.fixture
def reserve_gpu(monkeypatch):
    monkeypatch.setattr(reservation, "reservations", {})

    def create_reservation(key):
        tasks = {key: SimpleNamespace(resource_restrictions=None)}
        worker = SimpleNamespace(state=SimpleNamespace(tasks=tasks))
        created = reservation.WorkerReservation(worker, key)
        reservation.reservations["worker", key] = created
        created.assign_gpus(["0", "1"], 1)
        return created

    return create_reservation


def test_child_shares_a_gpu_with_its_suspended_parent_and_not_with_a_running_child(reserve_gpu):
    unrelated, parent = reserve_gpu("unrelated"), reserve_gpu("parent")
    parent.set_suspended(True)

    assert reserve_gpu("child").gpus == parent.gpus != unrelated.gpus


def test_closed_reservation_frees_its_gpu(reserve_gpu):
    reserve_gpu("first")
    reserve_gpu("second").close()

    assert reserve_gpu("third").gpus == ["1"]
