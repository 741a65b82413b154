"""Generates the view's TypeScript types from the JSON Schema of the Python contracts."""

import json
from pathlib import Path

from pydantic import TypeAdapter
from pydantic.json_schema import GenerateJsonSchema

from osorch.contracts.operations import OPERATIONS
from osorch.extension.projects import ProjectSummary

COMMAND = "python labextension/generate_types.py"
OUTPUT_PATH = Path(__file__).parent / "src/model/contracts.ts"
_PRIMITIVE_TYPES = {
    "boolean": "boolean",
    "integer": "number",
    "null": "null",
    "number": "number",
    "string": "string",
}


class _SchemaGenerator(GenerateJsonSchema):
    def field_is_required(self, field, total):
        """A request may omit a field that has a default, whereas the host always sends it."""
        return self.mode == "serialization" or super().field_is_required(field, total)


def _is_generic(name):
    """Pydantic names `Box[int]` "Box_int_". Such names are unreadable, so the type is inlined."""
    return "_" in name


def _format_name(name):
    """A model that is in both a request and a result has two schemas, such as "Tolerance-Input"."""
    return name.replace("-", "")


def _format_union(members):
    return " | ".join(dict.fromkeys(members))


def format_type(schema, definitions):
    """Return the TypeScript type of `schema`, whose references are keys of `definitions`."""
    match schema:
        case {"$ref": name} if _is_generic(name):
            return format_type(definitions[name], definitions)
        case {"$ref": name}:
            return _format_name(name)
        case {"const": value}:
            return json.dumps(value)
        case {"enum": values}:
            return _format_union(map(json.dumps, values))
        case {"anyOf": members} | {"oneOf": members}:
            return _format_union(format_type(member, definitions) for member in members)
        case {"properties": properties} if properties:
            return f"{{ {' '.join(_format_fields(schema, definitions))} }}"
        case {"type": "object", "additionalProperties": False}:
            return "Record<string, never>"
        case {"type": "object"}:
            value_type = format_type(schema.get("additionalProperties", True), definitions)
            return f"Record<string, {value_type}>"
        case {"type": "array"}:
            item_type = format_type(schema.get("items", True), definitions)
            return f"({item_type})[]" if " | " in item_type else f"{item_type}[]"
        case {"type": name}:
            return _PRIMITIVE_TYPES[name]
        case _:
            return "unknown"


def _format_fields(schema, definitions):
    for name, field in schema["properties"].items():
        key = name if name.isidentifier() else json.dumps(name)
        marker = "" if name in schema.get("required", ()) else "?"
        yield f"{key}{marker}: {format_type(field, definitions)};"


def _format_interface(name, fields):
    return "\n  ".join([f"export interface {name} {{", *fields]) + "\n}"


def _format_declaration(name, definitions):
    schema = definitions[name]
    if schema.get("properties"):
        return _format_interface(_format_name(name), _format_fields(schema, definitions))
    return f"export type {_format_name(name)} = {format_type(schema, definitions)};"


def generate_module():
    """Return the types of every operation that the user may call, and of the project listing."""
    operations = [operation for operation in OPERATIONS.values() if "user" in operation.callers]
    inputs = [("projects", "serialization", TypeAdapter(ProjectSummary))]
    for operation in operations:
        inputs.append((operation.name, "validation", TypeAdapter(operation.request)))
        inputs.append((operation.name, "serialization", TypeAdapter(operation.result)))
    schemas, document = TypeAdapter.json_schemas(
        inputs, ref_template="{model}", schema_generator=_SchemaGenerator
    )
    definitions = document["$defs"]
    types = {key: format_type(schema, definitions) for key, schema in schemas.items()}
    signatures = []
    for operation in operations:
        request, result = (types[operation.name, mode] for mode in ("validation", "serialization"))
        signatures.append(f"{operation.name}: {{ request: {request}; result: {result} }};")
    sections = [
        f"// Generated from the Python contracts by `{COMMAND}`. Do not edit.",
        _format_interface("Operations", signatures),
        *(_format_declaration(name, definitions) for name in definitions if not _is_generic(name)),
    ]
    return "\n\n".join(sections) + "\n"


if __name__ == "__main__":
    OUTPUT_PATH.write_text(generate_module())
