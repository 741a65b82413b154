"""A child's whole state machine: an event goes in, and a transition with instructions comes out."""

from collections.abc import Iterable
from enum import StrEnum, auto
from typing import NamedTuple

from osorch.contracts.errors import Conflict
from osorch.contracts.results import PARKED, TERMINAL, State


class ProcessPhase(StrEnum):
    """The part of a child's state that only its host knows, and that is not stored."""

    IDLE = auto()
    """It has no process: it is queued, or parked outside the queue."""
    WORKING = auto()
    CLOSING = auto()
    """Its work has ended. Its processes are being stopped, or its files are being stored."""
    FINISHED = auto()
    """Its result is complete, and it holds no slot."""


class ChildEvent(StrEnum):
    QUEUED = auto()
    ADMITTED = auto()
    STARTED = auto()
    PERMISSION_ASKED = auto()
    USER_ASKED = auto()
    UNPARKED = auto()
    """The user has decided all that it waited for. No message causes this."""
    WORK_ENDED = auto()
    INTERRUPTED = auto()
    """Its Dask worker was lost, or the host is exiting."""
    RESTARTED = auto()
    """The processes of an interrupted attempt are gone, and it may start again."""
    OUTCOME_STORED = auto()
    FAILED = auto()
    CANCELLED = auto()
    RESUMED = auto()


class Instruction(StrEnum):
    ENQUEUE = auto()
    RELEASE_SLOT = auto()
    ABORT_WORK = auto()
    WITHDRAW_ITEMS = auto()
    CANCEL_DESCENDANTS = auto()
    FINISH = auto()
    """Release its budget, apply its batch's policy, and wake those who wait for it."""


class Transition(NamedTuple):
    state: State
    phase: ProcessPhase
    instructions: tuple[Instruction, ...] = ()


LIVE = frozenset(State) - TERMINAL
_ACTIVE = {State.DISPATCHING, State.RUNNING}
_IDLE, _WORKING, _CLOSING, _FINISHED = ProcessPhase
_ENQUEUE, _RELEASE, _ABORT, _WITHDRAW, _CANCEL_DESCENDANTS, _FINISH = Instruction

type _Row = tuple[Iterable[State], ProcessPhase, State | None, ProcessPhase, list[Instruction]]
"""From these states and this phase, to a state (None: the same) and a phase, with instructions."""


def _build_parking_rows(target: State) -> list[_Row]:
    return [
        (LIVE, _IDLE, target, _IDLE, [_RELEASE]),
        (LIVE, _WORKING, target, _WORKING, []),
        (LIVE, _CLOSING, target, _CLOSING, []),
    ]


def _build_ending_rows(target: State, *instructions: Instruction) -> list[_Row]:
    # A child keeps its slot until its processes have exited.
    return [
        (LIVE, _IDLE, target, _FINISHED, [_WITHDRAW, *instructions, _RELEASE, _FINISH]),
        (LIVE, _WORKING, target, _CLOSING, [_WITHDRAW, _ABORT, *instructions]),
        (LIVE, _CLOSING, target, _CLOSING, [_WITHDRAW, *instructions]),
    ]


_ROWS: dict[ChildEvent, list[_Row]] = {
    ChildEvent.QUEUED: [({State.CREATED}, _IDLE, None, _IDLE, [_ENQUEUE])],
    ChildEvent.ADMITTED: [({State.CREATED}, _IDLE, State.DISPATCHING, _WORKING, [])],
    ChildEvent.STARTED: [(_ACTIVE, _WORKING, State.RUNNING, _WORKING, [])],
    ChildEvent.PERMISSION_ASKED: _build_parking_rows(State.WAITING_PERMISSION),
    ChildEvent.USER_ASKED: _build_parking_rows(State.WAITING_USER),
    ChildEvent.UNPARKED: [
        (PARKED, _IDLE, State.CREATED, _IDLE, [_ENQUEUE]),
        (PARKED, _WORKING, State.RUNNING, _WORKING, []),
        (PARKED, _CLOSING, State.RUNNING, _CLOSING, []),
    ],
    ChildEvent.WORK_ENDED: [(LIVE, _WORKING, None, _CLOSING, [])],
    ChildEvent.INTERRUPTED: [(LIVE, _WORKING, None, _CLOSING, [_ABORT])],
    ChildEvent.RESTARTED: [
        (_ACTIVE, _IDLE, State.CREATED, _IDLE, [_ENQUEUE]),
        (_ACTIVE, _CLOSING, State.CREATED, _IDLE, [_RELEASE, _ENQUEUE]),
        (PARKED, _IDLE, None, _IDLE, []),
        (PARKED, _CLOSING, None, _IDLE, [_RELEASE]),
    ],
    ChildEvent.OUTCOME_STORED: [
        ({State.RUNNING}, _CLOSING, State.COMPLETED, _FINISHED, [_RELEASE, _FINISH]),
        (PARKED, _CLOSING, State.COMPLETED, _FINISHED, [_WITHDRAW, _RELEASE, _FINISH]),
        (TERMINAL, _CLOSING, None, _FINISHED, [_RELEASE, _FINISH]),
    ],
    ChildEvent.FAILED: _build_ending_rows(State.FAILED, _CANCEL_DESCENDANTS),
    ChildEvent.CANCELLED: _build_ending_rows(State.CANCELLED),
    ChildEvent.RESUMED: [(TERMINAL, _FINISHED, State.CREATED, _IDLE, [_ENQUEUE])],
}
TRANSITIONS = {
    (state, phase, event): Transition(next_state or state, next_phase, tuple(instructions))
    for event, rows in _ROWS.items()
    for states, phase, next_state, next_phase, instructions in rows
    for state in states
}
# These race with other events, so one that arrives too late changes nothing.
_MAY_BE_LATE = {ChildEvent.WORK_ENDED, ChildEvent.INTERRUPTED, ChildEvent.UNPARKED}

EVENT_TYPES = {
    State.CREATED: "orchestrator.child.queued",
    State.DISPATCHING: "orchestrator.child.dispatched",
    State.RUNNING: "orchestrator.child.running",
    State.WAITING_PERMISSION: "orchestrator.child.waiting",
    State.WAITING_USER: "orchestrator.child.waiting",
    State.COMPLETED: "orchestrator.child.completed",
    State.FAILED: "orchestrator.child.failed",
    State.CANCELLED: "orchestrator.child.cancelled",
}


def get_transition(state: State, phase: ProcessPhase, event: ChildEvent) -> Transition:
    """Raise `Conflict` for an event that has no row, unless it may be late or follows the end."""
    if transition := TRANSITIONS.get((state, phase, event)):
        return transition
    if state in TERMINAL or event in _MAY_BE_LATE:
        return Transition(state, phase)
    raise Conflict(f"The event {event} is invalid for a child that is {state} ({phase}).")
