import random

import pytest

from osorch.rules.budgets import BudgetReservations, charge_ancestors, find_overrun, get_allowance
from tests.store.builders import build_node

TURNS = ["turns"]


def test_reserved_budget_is_unavailable_to_siblings_until_released():
    root = build_node("root", budget={"turns": 10})
    holder = [build_node("holder", root, budget={"turns": 6}), root]
    sibling = [build_node("sibling", root), root]
    reservations = BudgetReservations()
    reservations.reserve_budgets(holder, TURNS)

    charge_ancestors(holder, {"turns": 1})
    charge_ancestors(sibling, {"turns": 4})

    assert reservations.get_available(holder, "turns") == 5
    assert "the rest is reserved" in str(reservations.find_shortage(sibling, TURNS))
    assert reservations.find_reservation_overrun(sibling, TURNS) is None
    charge_ancestors(sibling, {"turns": 1})
    assert reservations.find_reservation_overrun(sibling, TURNS).node is root
    reservations.release_budgets("holder")
    assert reservations.get_available(sibling, "turns") == get_allowance(sibling, "turns") == 4


def test_overrun_requires_spending_above_the_cap():
    chain = [build_node("root", budget={"turns": 2})]

    charge_ancestors(chain, {"turns": 2, "tokens": 99})
    assert find_overrun(chain, ["turns", "tokens"]) is None
    charge_ancestors(chain, {"turns": 1})
    assert "3 of 2 spent" in str(find_overrun(chain, TURNS))


@pytest.mark.parametrize("seed", range(20))
def test_spending_only_available_amounts_never_overruns_any_budget(seed):
    generator, reservations = random.Random(seed), BudgetReservations()
    chains = [[build_node("root", budget={"turns": 100})]]
    for index in range(60):
        chain = generator.choice(chains)
        amount = generator.randint(0, min(20, reservations.get_available(chain, "turns")))
        if generator.random() < 0.6:
            charge_ancestors(chain, {"turns": amount})
        elif generator.random() < 0.5:  # A default budget, which only caps.
            chains.append([build_node(str(index), chain[0], budget={"turns": 30}), *chain])
        else:
            chains.append([build_node(str(index), chain[0], budget={"turns": amount}), *chain])
            reservations.reserve_budgets(chains[-1], TURNS)

        assert not any(find_overrun(chain, TURNS) for chain in chains)
