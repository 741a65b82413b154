"""Encodes records as JSON text, and generates their ids and hashes."""

import hashlib
import json
import secrets
from functools import cache
from typing import Any

import pydantic_core
from pydantic import TypeAdapter, ValidationError

from osorch.contracts.errors import DamagedStore


@cache
def _get_adapter(record_type: Any) -> TypeAdapter[Any]:
    return TypeAdapter(record_type)


def encode_json(record: Any) -> str:
    return pydantic_core.to_json(record, inf_nan_mode="constants", by_alias=True).decode()


def encode_typed(record_type: Any, record: Any) -> str:
    """Twice as fast as `encode_json`, but only for a `record_type` with no `Any` fields."""
    return _get_adapter(record_type).serializer.to_json(record).decode()


def decode_json[T](record_type: type[T], text: str) -> T:
    try:
        record: T = _get_adapter(record_type).validate_json(text)  # type: ignore[arg-type]
    except ValidationError as error:
        raise DamagedStore.from_cause(f"a record of type {error.title:.60} is invalid") from error
    return record


def hash_json(value: Any) -> str:
    """Return the SHA-256 of JSON data. Key order affects it, because code can observe it."""
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()


def generate_id(prefix: str) -> str:
    return f"{prefix}_{secrets.token_hex(7)}"
