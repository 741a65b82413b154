"""Plans as YAML and JSON text."""

import json

from hypothesis import given

from osorch.formats.plan_yaml import dump_yaml, parse_plan
from tests.plans.strategies import TEXTS, VALUES


@given(VALUES, TEXTS)
def test_plan_round_trips_through_yaml_and_json(value, code):
    data = {"parameters": {"value": value}, "code": code}

    for text in (dump_yaml(data), json.dumps(data), json.dumps(data, ensure_ascii=False)):
        assert json.dumps(parse_plan(text).data) == json.dumps(data)


def test_find_line_falls_back_to_the_enclosing_field():
    document = parse_plan("task_summary: A study\nphases:\n  - id: first\n")

    assert document.find_line(("phases", 0, "id")) == 3
    assert document.find_line(("phases", 1, "id")) == 2


def test_merge_key_gives_way_to_explicit_keys():
    document = parse_plan("a: &base {name: x, seed: 1}\nb: {<<: *base, seed: 2}\n")

    assert document.data["b"] == {"name": "x", "seed": 2}
