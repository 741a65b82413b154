"""Validates JSON Schemas and values in subprocesses of this module, under a time limit.

One regular expression can block the interpreter for hours. Each request and reply is a JSON line.
"""

import json
import math
import resource
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Any
lazy import asyncio

lazy from jsonschema import Draft202012Validator, SchemaError, ValidationError, validators
lazy from jsonschema_specifications import REGISTRY
lazy from referencing import Resource
lazy from referencing.exceptions import Unresolvable
lazy from referencing.jsonschema import specification_with

from osorch.contracts import limits

_MAX_ERRORS = 10
_BOUND_KEYWORDS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
_MAX_WORKERS = 8
_SLOW_REQUEST_SECONDS = 1


class SchemaValidator:
    def __init__(self) -> None:
        self._workers = [_SchemaWorker()]
        self._idle_workers: asyncio.LifoQueue[_SchemaWorker] = asyncio.LifoQueue()
        self._idle_workers.put_nowait(self._workers[0])
        self._last_start_time = 0.0

    async def validate_schema(self, schema: Any) -> list[str]:
        if len(json.dumps(schema)) > limits.SCHEMA_BYTES:
            return [f"The schema is over {limits.SCHEMA_BYTES} bytes. Share parts through $defs."]
        return await asyncio.shield(self._send_request({"schema": schema}))

    async def validate_value(self, schema: Any, value: Any) -> list[str]:
        # Without the shield, a cancelled caller would leave its reply for the next one to read.
        return await asyncio.shield(self._send_request({"schema": schema, "value": value}))

    async def _send_request(self, request: dict[str, Any]) -> list[str]:
        worker = await self._acquire_worker()
        self._last_start_time = time.monotonic()
        try:
            return await worker.find_errors(request)
        finally:
            self._idle_workers.put_nowait(worker)

    async def _acquire_worker(self) -> _SchemaWorker:
        """Add a worker only when a slow request would otherwise delay those of other children."""
        while True:
            with suppress(TimeoutError):
                return await asyncio.wait_for(self._idle_workers.get(), _SLOW_REQUEST_SECONDS)
            is_stalled = time.monotonic() - self._last_start_time >= _SLOW_REQUEST_SECONDS
            if is_stalled and len(self._workers) < _MAX_WORKERS:
                self._workers.append(_SchemaWorker())
                return self._workers[-1]

    async def close(self) -> None:
        for worker in self._workers:
            if worker.process and worker.process.returncode is None:
                worker.process.kill()
                await worker.process.wait()


class _SchemaWorker:
    process: asyncio.subprocess.Process | None = None

    async def find_errors(self, request: dict[str, Any]) -> list[str]:
        if not self.process or self.process.returncode is not None:
            self.process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-m", __name__),
                stdin=asyncio.subprocess.PIPE,
                stdout=asyncio.subprocess.PIPE,
                limit=limits.MIB,
            )
        assert self.process.stdin and self.process.stdout
        self.process.stdin.write(json.dumps(request).encode() + b"\n")
        if line := await self.process.stdout.readline():
            return list(json.loads(line))
        await self.process.wait()
        return [
            f"The schema could not be checked within {limits.VALIDATION_SECONDS} s. Simplify "
            "its patterns and references, or return large data as a file."
        ]


def _select_validator_class(schema: Any) -> Any:
    declared = schema.get("$schema") if isinstance(schema, dict) else None
    if declared is None:
        return Draft202012Validator
    if isinstance(declared, str):
        # People write these URIs with either scheme.
        for scheme in ("http", "https"):
            uri = f"{scheme}:{declared.partition(':')[2]}"
            if draft := validators.validator_for({"$schema": uri}, default=None):  # type: ignore[arg-type]
                return draft
    raise SchemaError(
        f"{declared!r} is not a known draft. Use draft 3, 4, 6, 7, 2019-09 or 2020-12"
    )


def _check_bound(check: Any, validator: Any, bound: Any, value: Any, schema: Any) -> Iterator[Any]:
    """No comparison with NaN is true, so jsonschema accepts it for any bound."""
    if isinstance(value, float) and math.isnan(value):
        yield ValidationError("nan is not a number, so it lies within no bounds")
    else:
        yield from check(validator, bound, value, schema)


def _reject_nan_in_bounds() -> None:
    # Changed in place, since a `$ref` to a schema with `$schema` goes back to the library's class.
    for name in (3, 4, 6, 7, 201909, 202012):
        draft = getattr(validators, f"Draft{name}Validator")
        for keyword in draft.VALIDATORS.keys() & _BOUND_KEYWORDS:
            draft.VALIDATORS[keyword] = partial(_check_bound, draft.VALIDATORS[keyword])


def _check_references(resource: Resource[Any], resolver: Any) -> None:
    resolver = resolver.in_subresource(resource)
    for keyword in ("$ref", "$dynamicRef"):
        if isinstance(resource.contents, dict) and keyword in resource.contents:
            resolver.lookup(resource.contents[keyword])
    for subresource in resource.subresources():
        _check_references(subresource, resolver)


def _find_errors(request: dict[str, Any]) -> Iterator[str]:
    schema = request["schema"]
    try:
        draft = _select_validator_class(schema)
        if "value" in request:
            # With a registry given, no reference is ever fetched.
            for error in draft(schema, registry=REGISTRY).iter_errors(request["value"]):
                yield ": ".join(map(_abbreviate_message, (error.json_path, error.message)))
        else:
            draft.check_schema(schema)
            resource = specification_with(draft.ID_OF(draft.META_SCHEMA)).create_resource(schema)
            _check_references(resource, REGISTRY.resolver_with_root(resource))
    except SchemaError as error:
        detail = _abbreviate_message(f"{error.json_path}: {error.message}")
        yield f"Not a valid JSON Schema at {detail}."
    except Unresolvable as error:
        yield (
            f"The $ref {error.ref!r:.400} is not in the schema, and none is fetched. "
            "Put it in $defs."
        )
    except RecursionError:
        yield "The schema refers to itself without end. Break the loop of $ref."
    except MemoryError:
        yield f"The check needs over {limits.VALIDATION_BYTES} bytes. Simplify the schema."
    except Exception as error:  # The drafts allow schemas that the library cannot apply.
        yield f"The schema cannot be applied: {error!r:.400}."


def _abbreviate_message(message: str) -> str:
    return message if len(message) <= 400 else f"{message[:150]} … {message[-250:]}"


def _serve_requests() -> None:
    # jsonschema takes a second to import this optional package, for a format that is not checked.
    sys.modules["rfc3987_syntax"] = None  # type: ignore[assignment]
    with suppress(ValueError, OSError):  # The limit is lower already, or this is macOS.
        resource.setrlimit(resource.RLIMIT_AS, (limits.VALIDATION_BYTES,) * 2)
    _reject_nan_in_bounds()
    for line in sys.stdin.buffer:
        signal.alarm(limits.VALIDATION_SECONDS)
        print(json.dumps(list(islice(_find_errors(json.loads(line)), _MAX_ERRORS))), flush=True)
        signal.alarm(0)


if __name__ == "__main__":
    _serve_requests()
