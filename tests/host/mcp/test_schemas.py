"""Schemas, arguments and the size of replies, with no host."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jsonschema import Draft202012Validator

from osorch.contracts.errors import FieldError
from osorch.contracts.operations import OPERATIONS
from osorch.contracts.operations.table import AGENTS
from osorch.host.mcp import children
from osorch.host.mcp.bounds import MAX_REPLY_CHARACTERS, dump_json, fit_json
from osorch.host.mcp.schemas import get_tool_description, get_tool_schema, normalize_arguments

TOOLS = [operation for operation in OPERATIONS.values() if operation.callers & AGENTS]
PORTABLE_KEYWORDS = {"type", "enum", "required", "description", "default", "additionalProperties"}
JSON = st.recursive(
    st.none() | st.integers() | st.text(max_size=300),
    lambda inner: st.lists(inner, max_size=40) | st.dictionaries(st.text(), inner, max_size=40),
)


def list_keywords(schema):
    yield from schema.keys() - {"properties", "items"}
    for inner in (*schema.get("properties", {}).values(), *filter(None, [schema.get("items")])):
        yield from list_keywords(inner)


@pytest.mark.parametrize("operation", TOOLS, ids=lambda operation: operation.name)
def test_every_tool_has_a_portable_schema_and_a_short_description(operation):
    schema = get_tool_schema(operation)
    Draft202012Validator.check_schema(schema)
    assert schema["type"] == "object"
    assert set(list_keywords(schema)) <= PORTABLE_KEYWORDS
    assert 20 < len(get_tool_description(operation)) < 1024


@pytest.mark.parametrize("arguments", [{}, {"timeout": None}, {"timeout": "3600"}])
def test_every_timeout_is_under_fifty_seconds(arguments):
    waiting = [tool for tool in TOOLS if "timeout" in tool.request.model_fields]
    assert {"delegate", "collect", "run_cell", "poll_cell"} <= {tool.name for tool in waiting}
    assert all(
        normalize_arguments(get_tool_schema(tool), arguments)["timeout"] < 50 for tool in waiting
    )


def normalize_call(tool, **arguments):
    return normalize_arguments(get_tool_schema(OPERATIONS[tool]), arguments)


def test_string_field_is_not_parsed_as_json():
    fields = normalize_call("delegate", code="[1, 2]", name="7")
    assert fields["requests"] == [{"code": "[1, 2]", "name": "7"}]
    assert normalize_call("collect", children="7")["children"] == ["7"]


def test_conflicting_aliases_are_rejected():
    with pytest.raises(FieldError, match="only one"):
        normalize_call("collect", children=["a"], childId="b")


@settings(max_examples=50)
@given(JSON, st.integers(200, 2000))
def test_fit_json_is_identity_or_within_max_length(data, max_length):
    pruned = fit_json(data, max_length)
    assert len(dump_json(pruned)) <= max_length
    assert pruned == data or len(dump_json(data)) > max_length


@settings(max_examples=30)
@given(st.sampled_from([1, 3, 20, 45, 150, 400, 1200]), st.integers(0, 30_000), JSON)
def test_truncated_reply_retains_every_id_and_status(count, length, output):
    results = [
        {
            "child_session_id": f"s_{number:014}",
            "name": f"fit-{number}",
            "status": "failed" if number % 3 else "completed",
            "state": "failed" if number % 3 else "completed",
            "response": "\n" * length,
            "error": "e" * (length // 2),
            "structured_output": output,
        }
        for number in range(count)
    ]
    reply = children.render_results({"results": results, "messages": []})
    statuses = {row["child_session_id"]: row["status"] for row in reply.get("results", [])}
    statuses |= {
        child_id: status
        for status, ids in reply.get("ids_by_status", {}).items()
        for child_id in ids
    }
    assert statuses == {row["child_session_id"]: row["status"] for row in results}
    assert len(dump_json(reply)) <= MAX_REPLY_CHARACTERS


def test_truncated_plan_result_retains_every_id_and_status():
    ids = [f"s_{number:014}" for number in range(200)]
    results = {
        child_id: {"child_session_id": child_id, "status": "failed", "error": "e" * 999}
        for child_id in ids
    }
    reply = children.fit_nested_results({"status": "failed", "results": results})
    assert (reply["status"], reply["ids_by_status"]) == ("failed", {"failed": ids})
    assert len(dump_json(reply)) <= MAX_REPLY_CHARACTERS
