"""The REST interface as an OpenAPI document, generated from the table of operations."""

import asyncio
import functools
import inspect
from typing import Any

from pydantic import TypeAdapter

from osorch import __version__
from osorch.contracts.operations import OPERATIONS
from osorch.contracts.operations.artifacts import Upload
from osorch.contracts.results import ArtifactInfo
from osorch.host.rest import ApiHandler

_STRING = {"type": "string"}
_BYTES: dict[str, Any] = {"application/octet-stream": {}}
_ERROR = {
    "type": "object",
    "required": ["error"],
    "properties": {
        "error": {
            "type": "object",
            "required": ["type", "message"],
            "properties": {
                "type": _STRING,
                "message": _STRING,
                "errors": {"type": "array", "items": {"type": "object"}},
            },
        }
    },
}


def _wrap_json(schema: Any) -> dict[str, Any]:
    return {"application/json": {"schema": schema}}


def _describe_query(name: str, description: str) -> dict[str, Any]:
    return {"name": name, "in": "query", "description": description, "schema": _STRING}


def _describe_route(name: str, description: str, content: Any, *parameters: Any) -> dict[str, Any]:
    return {
        "operationId": name,
        "summary": description.partition("\n")[0],
        "description": description,
        "parameters": [
            *({"$ref": f"#/components/parameters/{key}"} for key in ("project", "session")),
            *parameters,
        ],
        "responses": {
            "200": {"description": "Done.", "content": content},
            "default": {"$ref": "#/components/responses/Error"},
        },
    }


@functools.cache
def build_document() -> dict[str, Any]:
    operations = [operation for operation in OPERATIONS.values() if "user" in operation.callers]
    types = [*operation.load_types() for operation in operations] + [Upload, ArtifactInfo]
    type_schemas, definitions = TypeAdapter.json_schemas(
        [(model, "validation", TypeAdapter(model)) for model in dict.fromkeys(types)],
        ref_template="#/components/schemas/{model}",
    )
    schemas = {model: _wrap_json(schema) for (model, _), schema in type_schemas.items()}
    paths: dict[str, Any] = {}
    for operation in operations:
        description = inspect.getdoc(operation.request) or ""
        route = _describe_route(operation.name, description, schemas[operation.result])
        body = {"content": schemas[operation.request]}
        paths[f"/{operation.name}"] = {"post": route | {"requestBody": body}}
    paths["/events"]["get"] = _describe_route(
        "stream_events",
        "Stream events, resuming after the header Last-Event-ID.",
        {"text/event-stream": {}},
        _describe_query("after", "The id of the last event seen."),
        _describe_query("root_id", "One run's events only."),
    )
    meta = {"name": "meta", "in": "query", "required": True, "content": schemas[Upload]}
    route = _describe_route(
        "upload", "Store a file, or a tar as a directory.", schemas[ArtifactInfo], meta
    )
    paths["/upload"] = {"post": route | {"requestBody": {"content": _BYTES}}}
    paths["/content/{artifact_id}"] = {
        "get": _describe_route(
            "content",
            "Send a file, or a directory as a tar stream.",
            _BYTES,
            {"name": "artifact_id", "in": "path", "required": True, "schema": _STRING},
            _describe_query("member", "One file of a directory."),
        )
    }
    token = {"type": "apiKey", "in": "header", "name": "Authorization"}
    return {
        "openapi": "3.1.0",
        "info": {"title": "osorch", "version": __version__},
        "servers": [{"url": "."}],
        "security": [{"jupyter": []}],
        "paths": paths,
        "components": {
            "schemas": definitions["$defs"],
            "parameters": {
                "project": _describe_query(
                    "project", "Its path. The default is the server's root."
                ),
                "session": _describe_query("session", "The session to act as, from open_session."),
            },
            "responses": {"Error": {"description": "An error.", "content": _wrap_json(_ERROR)}},
            "securitySchemes": {"jupyter": token | {"description": "`token JUPYTER_TOKEN`"}},
        },
    }


class OpenApiHandler(ApiHandler):
    async def get(self) -> None:
        self.send_json(await asyncio.to_thread(build_document))
