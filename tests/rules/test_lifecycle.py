from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from osorch.contracts.errors import Conflict
from osorch.contracts.results import PARKED, TERMINAL, State
from osorch.rules.lifecycle import (
    TRANSITIONS,
    ChildEvent,
    Instruction,
    ProcessPhase,
    get_transition,
)

EVENT_LISTS = st.lists(st.sampled_from(ChildEvent), max_size=40)


def apply_events(events):
    """Yield the transition of each valid event, beginning with a new child."""
    state, phase = State.CREATED, ProcessPhase.IDLE
    for event in events:
        with suppress(Conflict):
            state, phase, _ = transition = get_transition(state, phase, event)
            yield transition


@given(EVENT_LISTS)
def test_terminal_state_never_changes_without_resume(events):
    events = [event for event in events if event is not ChildEvent.RESUMED]
    transitions = list(apply_events(events))
    states = [transition.state for transition in transitions]
    first_end = next((index for index, state in enumerate(states) if state in TERMINAL), None)

    assert first_end is None or set(states[first_end:]) == {states[first_end]}
    assert sum(Instruction.FINISH in transition.instructions for transition in transitions) <= 1


@given(EVENT_LISTS)
def test_slot_is_released_exactly_when_no_process_remains(events):
    has_process = False
    for _, phase, instructions in apply_events(events):
        had_process, has_process = (
            has_process,
            phase in (ProcessPhase.WORKING, ProcessPhase.CLOSING),
        )
        if had_process:
            assert (Instruction.RELEASE_SLOT in instructions) != has_process


def test_every_state_is_reachable_and_can_finish():
    edges = {}
    for (state, phase, _), transition in TRANSITIONS.items():
        edges.setdefault((state, phase), set()).add((transition.state, transition.phase))

    def find_reachable(start):
        reached, pending = {start}, [start]
        while pending:
            pending += (targets := edges.get(pending.pop(), set()) - reached)
            reached |= targets
        return reached

    reachable = find_reachable((State.CREATED, ProcessPhase.IDLE))
    assert {state for state, _ in reachable} == set(State)
    for status in reachable:
        assert any(phase is ProcessPhase.FINISHED for _, phase in find_reachable(status))


def test_cancelled_child_keeps_its_slot_until_its_outcome_is_stored():
    events = [ChildEvent.ADMITTED, ChildEvent.STARTED, ChildEvent.CANCELLED]
    *_, cancelled, stored = apply_events([*events, ChildEvent.OUTCOME_STORED])

    assert cancelled.instructions == (Instruction.WITHDRAW_ITEMS, Instruction.ABORT_WORK)
    assert stored == (State.CANCELLED, "finished", (Instruction.RELEASE_SLOT, Instruction.FINISH))


def test_only_unparking_lets_a_parked_child_work_again():
    events = {
        event
        for (state, _, event), transition in TRANSITIONS.items()
        if state in PARKED and transition.state not in PARKED | TERMINAL
    }

    assert events == {ChildEvent.UNPARKED}


def test_child_that_never_started_cannot_complete():
    with pytest.raises(Conflict, match="outcome_stored is invalid for a child that is created"):
        get_transition(State.CREATED, ProcessPhase.IDLE, ChildEvent.OUTCOME_STORED)
