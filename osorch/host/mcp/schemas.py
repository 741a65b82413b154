"""Tools' input schemas, and the coercion of the arguments that models send to match them.

The schemas use only the subset of JSON Schema that every client and model provider accepts.
"""

import inspect
from contextlib import suppress
from functools import cache
from typing import Any

import pydantic_core
from pydantic.alias_generators import to_snake

from osorch.contracts import limits
from osorch.contracts.delegation import DelegateRequest
from osorch.contracts.errors import FieldError
from osorch.contracts.operations.table import Operation

Schema = dict[str, Any]

_USER_ONLY_FIELDS = frozenset({"environment", "descendants", "copy"})
"""Fields of shared operations that only the user may set."""

_RETAINED_KEYWORDS = ("type", "enum", "required")
# Descriptions that only agents need.
_TOOL_HINTS = {
    "delegate": (
        "Give each request a task for an agent, or code or a notebook to run with no model. A "
        "child has its own kernel and sees only its request. Children that are still running when "
        "this returns go on: call collect. Repeating a call starts nothing twice."
    ),
    "collect": (
        "If some are still running, call it again. What you collect also enters your kernel: "
        "`in_kernel` names the variable with a child's structured output, and its directory."
    ),
    "add_artifact": "A file of the project also enters your kernel, read-only, at `in_kernel`.",
    "run_cell": "You get its text, shortened if long, and its figures.",
}
_FIELD_HINTS = {
    "requests": "One request for each child.",
    "wait": "False returns at once.",
    "timeout": "Seconds to wait, 45 at most. The work goes on after that.",
    "children": "Ids or names.",
    "name": "A short name.",
    "backend": "Such as claude, codex, opencode or model. Leave it out for the default.",
    "model": "Leave it out for the default.",
    "seed": "Seeds the child's random numbers.",
    "permission_profile": "Anything above your own waits for the user's approval.",
    "target": 'A child\'s id or name, or "parent".',
    "path": "Relative to your kernel's working directory.",
    "expression": "Such as {'estimate': fit.params['x']}. Compute the values; do not type them.",
}
_CHILD_ALIASES = ("child", "child_id", "child_session_id", "session_id")
_ALIASES = {
    "children": {*_CHILD_ALIASES, *(f"{name}s" for name in _CHILD_ALIASES[1:]), "ids"},
    "target": {*_CHILD_ALIASES, "target_session_id"},
    "requests": {"request"},
}
_PYTHON_TYPES: dict[str, type | tuple[type, ...]] = {
    "object": dict,
    "array": (list, dict),
    "integer": int,
    "number": (int, float),
    "boolean": bool,
}


def get_tool_description(operation: Operation) -> str:
    text = f"{inspect.getdoc(operation.request)} {_TOOL_HINTS.get(operation.name, '')}"
    return " ".join(text.split())


@cache
def get_tool_schema(operation: Operation) -> Schema:
    full = operation.request.model_json_schema()
    simplified = _simplify_schema(full, full.get("$defs", {}))
    simplified.pop("description", None)
    properties = simplified.get("properties", {})
    simplified["properties"] = {
        name: properties[name] for name in properties if name not in _USER_ONLY_FIELDS
    }
    return simplified


def _simplify_schema(schema: Schema, definitions: Schema) -> Schema:
    if schema.get("title") == DelegateRequest.__name__ and "properties" not in schema:
        schema = DelegateRequest.model_json_schema()
        definitions = schema["$defs"]
    annotations = {name: schema[name] for name in ("description", "default") if name in schema}
    if reference := schema.get("$ref"):
        target = definitions[reference.rpartition("/")[2]]
        return _simplify_schema(target | annotations, definitions)
    if choices := schema.get("anyOf") or schema.get("oneOf"):
        # The first is the common type. The host still accepts the others.
        first = next(choice for choice in choices if choice.get("type") != "null")
        return _simplify_schema(first | annotations, definitions)
    simplified = {name: schema[name] for name in _RETAINED_KEYWORDS if name in schema}
    if "const" in schema:
        simplified["enum"] = [schema["const"]]
    if "description" in schema:
        simplified["description"] = " ".join(schema["description"].split())
    if schema.get("default") is not None:
        simplified["default"] = schema["default"]
    if schema.get("type") == "array":
        simplified["items"] = _simplify_schema(schema.get("items", {}), definitions)
    if "properties" in schema:
        simplified["properties"] = {
            name: _add_hint(name, _simplify_schema(field, definitions))
            for name, field in schema["properties"].items()
        }
    elif schema.get("type") == "object":
        simplified["additionalProperties"] = True
    return simplified


def _add_hint(name: str, field: Schema) -> Schema:
    if name == "children" and field.get("type") == "integer":
        return field | {"description": "How many descendants it may start."}
    if name in _FIELD_HINTS and (name == "timeout" or "description" not in field):
        return field | {"description": _FIELD_HINTS[name]}
    return field


def normalize_arguments(schema: Schema, arguments: dict[str, Any]) -> dict[str, Any]:
    properties = schema["properties"]
    fields: dict[str, Any] = _coerce_value(arguments, schema)
    if "options" not in properties and "options" in fields:
        options = _coerce_value(fields.pop("options"), schema) or {}
        fields = (options if isinstance(options, dict) else {"options": options}) | fields
    if "requests" in properties and "requests" not in fields:
        request = {name: fields.pop(name) for name in list(fields) if name not in properties}
        if request:
            fields["requests"] = _coerce_value(request, properties["requests"])
    for name in sorted(_USER_ONLY_FIELDS & fields.keys()):
        raise FieldError(name, "Only the user can set this. Leave it out.")
    if "timeout" in properties:
        fields["timeout"] = _cap_timeout(
            fields.get("timeout", properties["timeout"].get("default"))
        )
    return fields


def _cap_timeout(timeout: Any) -> Any:
    if timeout is None:
        return limits.MCP_WAIT_SECONDS
    with suppress(TypeError, ValueError, OverflowError):
        return min(float(timeout), limits.MCP_WAIT_SECONDS)
    return timeout


def _coerce_value(value: Any, schema: Schema) -> Any:
    """Coerce `value` to `schema`. A mismatch is left unchanged, for validation to report."""
    json_type = schema.get("type")
    if isinstance(value, str) and json_type in _PYTHON_TYPES:
        with suppress(ValueError):
            decoded = pydantic_core.from_json(value)
            value = decoded if isinstance(decoded, _PYTHON_TYPES[json_type]) else value
    if json_type == "array":
        items = value if isinstance(value, list) else [value]
        return [_coerce_value(item, schema["items"]) for item in items]
    # An object that declares no fields holds the caller's own data, whose names must not change.
    if "properties" in schema and isinstance(value, dict):
        return _rename_fields(value, schema["properties"])
    return value


def _rename_fields(arguments: dict[str, Any], properties: Schema) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for key, value in arguments.items():
        name = _resolve_alias(key, properties)
        if value is None and name in properties:
            continue
        value = _coerce_value(value, properties.get(name, {}))
        if fields.setdefault(name, value) != value:
            raise FieldError(name, f"It is also given as {key!r}. Give only one of the two.")
    return fields


def _resolve_alias(key: str, properties: Schema) -> str:
    if key in properties:
        return key
    name = to_snake(key)
    matches = (field for field in properties if name in _ALIASES.get(field, ()))
    return name if name in properties else next(matches, name)
