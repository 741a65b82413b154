from itertools import count

from hypothesis import given
from hypothesis import strategies as st

from osorch.rules.admission import Admission, Capacity, ResourceReservation

RESOURCES = st.tuples(st.integers(0, 4), st.integers(0, 8), st.integers(0, 2))
TREES = st.recursive(
    st.tuples(RESOURCES, st.just([])),
    lambda trees: st.tuples(RESOURCES, st.lists(trees, max_size=4)),
    max_leaves=20,
)


@given(st.lists(TREES, max_size=5), st.integers(1, 4), st.randoms(use_true_random=False))
def test_any_tree_of_waiting_parents_finishes_within_capacity(trees, slots, random):
    admission = Admission(Capacity(slots, cpus=4, memory=8, devices=("0", "1")))
    reservations, unspawned, running, numbers = {}, {}, {}, count()

    def spawn_children(ancestors, children):
        for resources, descendants in children:
            reservation = ResourceReservation(str(next(numbers)), ancestors, *resources)
            reservations[reservation.id], unspawned[reservation.id] = reservation, descendants
            admission.enqueue_child(reservation)

    spawn_children(("root",), trees)
    while reservations:
        while admitted := admission.admit_next():
            running[admitted[0]] = admitted[1]
            assert len(admitted[1]) == reservations[admitted[0]].gpus
            assert len(admission.get_slot_holders()) <= slots
        waiting = {
            ancestor_id
            for reservation in reservations.values()
            for ancestor_id in reservation.ancestors
        }
        runnable = sorted(running.keys() - waiting)
        assert runnable, "deadlock"
        selected = reservations[random.choice(runnable)]
        if children := unspawned.pop(selected.id, None):
            spawn_children((selected.id, *selected.ancestors), children)
        else:
            admission.remove_child(selected.id, selected.ancestors)
            del reservations[selected.id], running[selected.id]


def test_siblings_get_distinct_devices_in_order():
    admission = Admission(Capacity(8, cpus=4, memory=8, devices=("0", "1")))
    for name, gpus in (("a", 1), ("b", 1), ("c", 2), ("d", 0)):
        admission.enqueue_child(ResourceReservation(name, ("root",), gpus=gpus))

    assert list(iter(admission.admit_next, None)) == [("a", ("0",)), ("b", ("1",))]
    admission.remove_child("a", ("root",))
    assert admission.admit_next() is None
    admission.remove_child("b", ("root",))
    assert list(iter(admission.admit_next, None)) == [("c", ("0", "1")), ("d", ())]
