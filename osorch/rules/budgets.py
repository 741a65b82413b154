"""Budgets, summed over subtrees.

A budget that a request states is reserved from its ancestors' budgets at dispatch. A default budget
is only a cap: such children spend from the unreserved part of their ancestors' budgets.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from osorch.contracts.results import Node

AncestorChain = Sequence[Node]
"""A session followed by its ancestors."""


@dataclass(frozen=True)
class BudgetShortage:
    node: Node
    name: str

    def __str__(self) -> str:
        spent, cap = self.node.spent.get(self.name, 0), self.node.budget[self.name]
        suffix = ", and the rest is reserved" if spent < cap else ""
        return (
            f"The {self.name} budget of {self.node.name!r} is used up: {round(spent, 4):.10g} of "
            f"{cap:.10g} spent{suffix}. Delegate again with a larger budget."
        )


class BudgetReservations:
    def __init__(self) -> None:
        self._reservations: dict[str, tuple[AncestorChain, frozenset[str]]] = {}

    def reserve_budgets(self, chain: AncestorChain, names: Iterable[str]) -> None:
        if reserved_names := frozenset(names):
            self._reservations[chain[0].id] = (chain, reserved_names)

    def release_budgets(self, session_id: str) -> None:
        self._reservations.pop(session_id, None)

    def get_available(self, chain: AncestorChain, name: str) -> float:
        """Return how much the session may still spend or reserve."""
        return min(
            (self._get_unreserved(node, name) for node in self._find_payers(chain, name)),
            default=math.inf,
        )

    def find_shortage(self, chain: AncestorChain, names: Iterable[str]) -> BudgetShortage | None:
        """Return the first budget that has nothing available."""
        for name in names:
            for node in self._find_payers(chain, name):
                if self._get_unreserved(node, name) <= 0:
                    return BudgetShortage(node, name)
        return None

    def find_reservation_overrun(
        self, chain: AncestorChain, names: Iterable[str]
    ) -> BudgetShortage | None:
        """Return the first budget in which the session has spent what others reserved."""
        for name in names:
            for node in self._find_payers(chain, name):
                if self._get_unreserved(node, name, excluded=chain[0]) < 0:
                    return BudgetShortage(node, name)
        return None

    def _find_payers(self, chain: AncestorChain, name: str) -> Iterable[Node]:
        for node in chain:
            if name in node.budget:
                yield node
            if node.id in self._reservations and name in self._reservations[node.id][1]:
                return  # Its ancestors' budgets already account for this reservation.

    def _get_unreserved(self, payer: Node, name: str, excluded: Node | None = None) -> float:
        reserved = sum(
            max(0, _get_unspent(chain[0], name))
            for chain, names in self._reservations.values()
            if name in names
            and any(node is payer for node in self._find_payers(chain[1:], name))
            and not any(node is excluded for node in chain)
        )
        return _get_unspent(payer, name) - reserved


def _get_unspent(node: Node, name: str) -> float:
    return node.budget[name] - node.spent.get(name, 0)


def get_allowance(chain: AncestorChain, name: str) -> float | None:
    """Return what the session could still spend if nothing were reserved, or None if uncapped."""
    return min((_get_unspent(node, name) for node in chain if name in node.budget), default=None)


def find_overrun(chain: AncestorChain, names: Iterable[str]) -> BudgetShortage | None:
    """Return the first exceeded budget, which stops work in the middle of a turn."""
    for name in names:
        for node in chain:
            if name in node.budget and _get_unspent(node, name) < 0:
                return BudgetShortage(node, name)
    return None


def charge_ancestors(chain: AncestorChain, amounts: Mapping[str, float]) -> None:
    for node in chain:
        for name, amount in amounts.items():
            node.spent[name] = node.spent.get(name, 0) + amount
