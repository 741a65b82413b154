"""The barrier and the conflict matrix."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from osorch.contracts.teams import BarrierRules
from osorch.plans.teams import (
    build_conflict_matrix,
    evaluate_barrier,
    extract_positions,
    is_blended,
)
from tests.plans.strategies import TEXTS, VALUES


@pytest.mark.parametrize(
    ("merged_value", "expected"),
    [
        (3.4, False),
        ({"b": 2.5, "a": 3.4}, False),
        ([2.5, 3.4], False),
        (2.95, True),
        ([2.5, 2.95, 3.4], True),
        ({"a": 2.5, "b": 3.4}, True),
    ],
)
def test_merged_value_must_be_one_position_or_all(merged_value, expected):
    [row] = build_conflict_matrix({"a": {"effect": 3.4}, "b": {"effect": 2.5}})

    assert is_blended(row, merged_value) == expected


@given(st.integers(0, 12), st.integers(0, 12), st.integers(0, 3), st.integers(0, 100))
def test_barrier_applies_the_ratio_exactly(passed, failed, skipped, percent):
    statuses = ["passed"] * passed + ["failed", "blocked"][failed % 2 :][:1] * failed
    statuses += ["skipped"] * skipped
    enough = passed and passed * 100 >= percent * (passed + failed)

    lenient = evaluate_barrier(statuses, BarrierRules(min_success_ratio=percent / 100))
    strict = evaluate_barrier(
        statuses, BarrierRules(min_success_ratio=percent / 100, on_failure="block")
    )

    assert lenient == ("ok" if not failed else "degraded" if enough else "blocked")
    assert strict == ("blocked" if failed else "ok")


@given(st.dictionaries(TEXTS, st.dictionaries(st.sampled_from("xyz"), VALUES), max_size=4))
def test_matrix_contains_every_position_unchanged(positions):
    rows = build_conflict_matrix(positions)

    recorded = {
        (worker, row.topic): value for row in rows for worker, value in row.positions.items()
    }
    assert recorded == {
        (worker_id, topic): value
        for worker_id, topics in positions.items()
        for topic, value in topics.items()
    }
    for row in rows:
        first, *others = row.positions.values()
        assert row.status == "conflict" or all(other == first for other in others)


@pytest.mark.parametrize(
    ("output", "expected"),
    [
        (None, {}),
        (3, {"result": 3}),
        ({"$artifact": "result.parquet"}, {}),
        ({"effect": 1, "confidence": "low"}, {"effect": 1}),
        ({"claims": {"effect": 1}, "verdict": "BLOCK", "n": 2}, {"verdict": "BLOCK", "effect": 1}),
    ],
)
def test_positions_exclude_the_workers_metadata(output, expected):
    assert extract_positions(output) == expected
