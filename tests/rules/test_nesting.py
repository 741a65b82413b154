from osorch.contracts import limits
from osorch.rules.nesting import exceeds_json_depth


def test_json_depth_limit_is_inclusive():
    value = 1
    for depth in range(limits.JSON_DEPTH):
        value = [value] if depth % 2 else {"key": value}

    assert not exceeds_json_depth(value)
    assert exceeds_json_depth([value])
