"""Charges what children spend, and detects a budget that has run out."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from osorch.contracts.errors import BackendError
from osorch.contracts.results import PARKED, Node
from osorch.rules import budgets
from osorch.service.tree import SessionTree

_CHECK_INTERVAL_SECONDS = 0.1
_SAVE_INTERVAL_SECONDS = 30
# After a usage report exceeds a budget, the turn has this long to return its response.
_GRACE_SECONDS = 2
_MODEL_BUDGETS = ("tokens", "cost_usd")
_TURN_BUDGETS = ("turns", "seconds", "tokens", "cost_usd")


@dataclass
class _Meter:
    chain: list[Node]
    on_overrun: Callable[[str], None]
    read_at: float
    saved_at: float
    in_turn: bool = False
    reported_at: float = 0


class BudgetTracker:
    def __init__(self, tree: SessionTree) -> None:
        self._tree = tree
        self.reservations = budgets.BudgetReservations()
        self._meters: dict[str, _Meter] = {}
        self._pause_counts: Counter[str | None] = Counter()
        """Separate from the meters, because a child's first wait may begin before its meter."""
        self._timer: asyncio.TimerHandle | None = None

    @contextmanager
    def measure_time(self, node: Node, on_overrun: Callable[[str], None]) -> Iterator[None]:
        """Charge a child's working time. `on_overrun` receives the reason if it overspends."""
        now, chain = time.monotonic(), self._tree.get_ancestor_chain(node)
        meter = self._meters[node.id] = _Meter(chain, on_overrun, now, now)
        self._schedule_check()
        try:
            yield
        finally:
            self._read_meter(meter)
            del self._meters[node.id]

    @contextmanager
    def pause_clock(self, session_id: str | None) -> Iterator[None]:
        """Exclude a wait for children, whose own time is charged to the same budgets."""
        self._count_pause(session_id, 1)
        try:
            yield
        finally:
            self._count_pause(session_id, -1)

    def _count_pause(self, session_id: str | None, change: int) -> None:
        if meter := self._meters.get(session_id or ""):
            self._read_meter(meter)
        if count := self._pause_counts.pop(session_id, 0) + change:
            self._pause_counts[session_id] = count

    def find_shortage(self, node: Node) -> budgets.BudgetShortage | None:
        """Return why this agent cannot start a turn."""
        return self.reservations.find_shortage(self._tree.get_ancestor_chain(node), _TURN_BUDGETS)

    @contextmanager
    def charge_turn(self, node: Node) -> Iterator[None]:
        if shortage := self.find_shortage(node):
            raise BackendError(str(shortage), "budget")
        node.usage.turns += 1
        self.charge_amounts(node, {"turns": 1})
        meter = self._meters[node.id]
        meter.in_turn, meter.reported_at = True, time.monotonic()
        was_interrupted = bool(node.restarts)
        try:
            yield
        except asyncio.CancelledError:
            was_interrupted = True
            raise
        except BackendError as error:
            # The agent's program stopped at the limit that `cost_allowance` gave it.
            if error.failure == "budget":
                was_interrupted = True
                if shortage := budgets.find_overrun(meter.chain, _MODEL_BUDGETS):
                    raise BackendError(str(shortage), "budget") from error
            raise
        finally:
            meter.in_turn = False
            self._mark_unreported(meter.chain, was_interrupted)
        if node.usage.cost_usd is None and any("cost_usd" in item.budget for item in meter.chain):
            raise BackendError(
                f"{node.backend} reported no cost for {node.model}, so the cap on cost cannot be "
                "kept. Cap tokens or turns instead.",
                "budget",
            )

    def stop_if_overspent(self, node: Node) -> None:
        """Call this when an agent is about to continue its turn."""
        if meter := self._meters.get(node.id):
            overrun = budgets.find_overrun(meter.chain, _MODEL_BUDGETS)
            if overrun := overrun or self.reservations.find_reservation_overrun(
                meter.chain, _MODEL_BUDGETS
            ):
                meter.on_overrun(str(overrun))

    def report_usage(self, node: Node, usage: Mapping[str, Any]) -> None:
        amounts: dict[str, float] = {}
        for field in ("input_tokens", "output_tokens", "cost_usd"):
            if usage.get(field) is not None:
                amount = max(0, usage[field])
                setattr(node.usage, field, (getattr(node.usage, field) or 0) + amount)
                name = "cost_usd" if field == "cost_usd" else "tokens"
                amounts[name] = amounts.get(name, 0) + amount
        self.charge_amounts(node, amounts)
        if meter := self._meters.get(node.id):
            meter.reported_at = time.monotonic()

    def _mark_unreported(self, chain: list[Node], was_interrupted: bool) -> None:
        """An interrupted turn has spent more than it reported."""
        reported = {"tokens": chain[0].usage.input_tokens, "cost_usd": chain[0].usage.cost_usd}
        missing = {name for name, amount in reported.items() if amount is None or was_interrupted}
        for node in chain:
            node.unreported = sorted({*node.unreported, *missing})
        self._tree.save_sessions(chain)

    def charge_amounts(self, node: Node, amounts: Mapping[str, float]) -> None:
        chain = self._tree.get_ancestor_chain(node)
        budgets.charge_ancestors(chain, amounts)
        self._tree.save_sessions(chain)

    def _read_meter(self, meter: _Meter) -> None:
        now, node = time.monotonic(), meter.chain[0]
        if node.id not in self._pause_counts and node.state not in PARKED:
            node.usage.seconds += now - meter.read_at
            budgets.charge_ancestors(meter.chain, {"seconds": now - meter.read_at})
        meter.read_at = now

    def _schedule_check(self) -> None:
        if self._meters and not self._timer:
            self._timer = asyncio.get_running_loop().call_later(
                _CHECK_INTERVAL_SECONDS, self._check_meters
            )

    def _check_meters(self) -> None:
        self._timer = None
        for meter in list(self._meters.values()):
            self._read_meter(meter)
            is_past_grace = meter.in_turn and meter.read_at - meter.reported_at > _GRACE_SECONDS
            names = ("seconds", *_MODEL_BUDGETS) if is_past_grace else ("seconds",)
            if shortage := budgets.find_overrun(meter.chain, names):
                meter.on_overrun(str(shortage))
            elif meter.read_at - meter.saved_at > _SAVE_INTERVAL_SECONDS:
                meter.saved_at = meter.read_at
                self._tree.save_sessions(meter.chain)
        self._schedule_check()
