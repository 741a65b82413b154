from collections import Counter

import pytest

from osorch.contracts.results import State
from osorch.rules.policies import BatchTally


@pytest.mark.parametrize(
    ("policy", "counts", "should_stop"),
    [
        ("best_effort", {"failed": 4}, False),
        ("fail_fast", {"completed": 2, "cancelled": 1}, False),
        ("fail_fast", {"failed": 1}, True),
        ("quorum", {"completed": 2, "failed": 2}, False),
        ("quorum", {"completed": 3}, True),
        ("quorum", {"failed": 2, "cancelled": 1}, True),
    ],
)
def test_policy_stops_a_batch_of_five_with_a_quorum_of_three(policy, counts, should_stop):
    tally = BatchTally(policy, size=5, quorum=3)
    for state in Counter(counts).elements():
        tally.count_child(State(state))

    assert bool(tally.find_stop_reason()) is should_stop
