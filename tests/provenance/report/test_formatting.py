"""The report's filters."""

import pytest

from osorch.provenance.report import formatting


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (3.4405123, "3.44051"),
        (1234567.89, "1234568"),
        ({"$artifact": "result.parquet"}, "see result.parquet"),
        (list(range(10)), "[0, 1, 2, 3, 4, 5, 6, 7, … 10 in all]"),
        (None, "null"),
    ],
)
def test_format_value(value, expected):
    assert formatting.format_value(value) == expected


@pytest.mark.parametrize(
    ("amounts", "expected"),
    [([0.02], "$0.0200"), ([0.25, None], "at least $0.25"), ([0, None], "unknown")],
)
def test_total_with_an_unknown_term_is_a_lower_bound(amounts, expected):
    assert formatting.format_total(amounts, is_money=True) == expected


def test_flatten_value_names_leaves_by_path():
    value = {"fit": {"slope": 2}, "rows": [{"n": 1}], "ci": [1, 3]}

    assert dict(formatting.flatten_value(value)) == {"fit.slope": 2, "rows[0].n": 1, "ci": [1, 3]}
    assert dict(formatting.flatten_value(7)) == {"result": 7}
