"""Converts between Python objects and the JSON data of the host's operations."""

import dataclasses
import os
from collections.abc import Callable, Mapping
from enum import EnumType
from functools import cache
from pathlib import Path
from types import UnionType
from typing import Any, cast, get_args, get_origin, get_type_hints

from osorch.client.containers import ArtifactsByName, NamedList
from osorch.contracts import limits, results
from osorch.contracts.errors import InvalidRequest
from osorch.guest import values

type _Decoder = Callable[[Any, object], Any]
_CONTAINERS = (dict, list, NamedList, ArtifactsByName)


def encode_value(value: Any, path: values.KeyPath = ()) -> Any:
    """Return `value` as JSON data. Records become their ids, and paths become absolute."""
    if isinstance(value, results.ResultInfo):
        return value.child_session_id
    if isinstance(value, results.ArtifactInfo | results.Item | results.Node):
        return value.id
    if isinstance(value, os.PathLike):
        return to_absolute_path(value)
    if hasattr(value, "model_json_schema"):
        is_class = isinstance(value, type)
        return value.model_json_schema() if is_class else value.model_dump(exclude_unset=True)
    if len(path) <= limits.JSON_DEPTH:
        if isinstance(value, list | tuple):
            return [encode_value(item, (*path, str(index))) for index, item in enumerate(value)]
        if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
            return {key: encode_value(item, (*path, key)) for key, item in value.items()}
    # Seeds and counts are often NumPy integers, of any width.
    is_integer = getattr(getattr(value, "dtype", None), "kind", None) in ("i", "u")
    if is_integer and not values.detect_format(value):
        return int(value)
    return values.to_exact_json(value, path)


def to_absolute_path(path: str | os.PathLike[str]) -> str:
    if not isinstance(path, str | os.PathLike):
        raise InvalidRequest(f"Expected a path, not a {type(path).__name__}.")
    return os.path.join(os.getcwd(), os.path.expanduser(path))


def read_text_file(path: str | os.PathLike[str]) -> str:
    try:
        return Path(to_absolute_path(path)).read_text("utf-8-sig")
    except OSError as error:
        raise InvalidRequest(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        raise InvalidRequest(f"{path} is not UTF-8 ({error}). Save it as UTF-8.") from None


def decode_value[T](value_type: type[T], data: Any, channel: object = None) -> T:
    """Build a dataclass, or a collection of them, from its JSON form. Unknown keys are ignored.

    Each record whose class annotates `_channel` gets `channel` as that attribute.
    """
    decode = _find_decoder(value_type)
    return cast(T, decode(data, channel) if decode else data)


def _find_decoder(hint: Any) -> _Decoder | None:
    """Return None for a type that is its own JSON form."""
    container, arguments = get_origin(hint), get_args(hint)
    if container is UnionType:
        return _find_decoder(arguments[0])
    if container in _CONTAINERS and (decode := _find_decoder(arguments[-1])):
        if container is dict:
            return lambda data, channel: {key: decode(data[key], channel) for key in data}
        return lambda data, channel: container(decode(item, channel) for item in data)
    if isinstance(hint, EnumType):
        return lambda value, channel: hint(value)
    return _build_record_decoder(hint) if hasattr(hint, "__dataclass_fields__") else None


@cache
def _build_record_decoder(record_type: Any) -> _Decoder:
    hints = get_type_hints(record_type)  # Those of an SDK subclass override the contract's.
    names = [field.name for field in dataclasses.fields(record_type)]
    decoders = {name: decode for name in names if (decode := _find_decoder(hints[name]))}

    def decode_record(data: Any, channel: object) -> Any:
        fields = {name: data[name] for name in names if name in data}
        for name, decode in decoders.items():
            if fields.get(name) is not None:
                fields[name] = decode(fields[name], channel)
        record = record_type(**fields)
        if "_channel" in hints:
            record._channel = channel
        return record

    return decode_record
