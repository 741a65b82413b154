"""The generator of the view's TypeScript types."""

import pytest

from labextension import generate_types

STRING = {"type": "string"}


def test_committed_types_match_the_contracts():
    is_current = generate_types.OUTPUT_PATH.read_text() == generate_types.generate_module()
    assert is_current, f"contracts.ts is out of date. Run `{generate_types.COMMAND}`."


@pytest.mark.parametrize(
    ("schema", "expected"),
    [
        ({}, "unknown"),
        ({"anyOf": [{"type": "integer"}, {"type": "number"}, {"type": "null"}]}, "number | null"),
        ({"type": "array", "items": {"enum": ["a", "b"]}}, '("a" | "b")[]'),
        ({"type": "object", "additionalProperties": STRING}, "Record<string, string>"),
        ({"type": "object", "additionalProperties": False}, "Record<string, never>"),
        ({"$ref": "Tolerance-Input"}, "ToleranceInput"),
        ({"$ref": "Box_str_"}, '{ kind: "box"; "a-b"?: string; }'),
    ],
)
def test_schema_is_formatted_as_typescript(schema, expected):
    box = {"properties": {"kind": {"const": "box"}, "a-b": STRING}, "required": ["kind"]}
    assert generate_types.format_type(schema, {"Box_str_": box}) == expected
