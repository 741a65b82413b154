"""Exact JSON encodings of data that has no Parquet type: dtypes, labels and Python objects."""

from __future__ import annotations

import base64
import datetime
import decimal
import io
import uuid
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa


def pack_dtype(dtype: Any) -> Any:
    """Return the name of `dtype`, or its parameters if the name is ambiguous."""
    if isinstance(dtype, pd.CategoricalDtype):
        return {"categories": pack_index(dtype.categories), "ordered": bool(dtype.ordered)}
    if isinstance(dtype, pd.DatetimeTZDtype):
        return {"unit": dtype.unit, "zone": _pack_zone(dtype.tz)}
    if isinstance(dtype, pd.IntervalDtype):
        return {"bounds": pack_dtype(dtype.subtype), "closed": dtype.closed}
    if isinstance(dtype, pd.SparseDtype):
        return {"dense": pack_dtype(dtype.subtype), "fill": pack_value(dtype.fill_value)}
    if isinstance(dtype, pd.StringDtype):
        return {"storage": dtype.storage, "nan": dtype.na_value is not pd.NA}
    if isinstance(dtype, pd.ArrowDtype):
        schema = pa.schema([("", dtype.pyarrow_dtype)])
        return {"arrow": _encode_base64(schema.serialize().to_pybytes())}
    return str(dtype)


def unpack_dtype(packed: Any) -> Any:
    if isinstance(packed, str):
        return pd.api.types.pandas_dtype(packed)
    if "categories" in packed:
        return pd.CategoricalDtype(unpack_index(packed["categories"]), packed["ordered"])
    if "zone" in packed:
        return pd.DatetimeTZDtype(packed["unit"], _unpack_zone(packed["zone"]))
    if "bounds" in packed:
        return pd.IntervalDtype(unpack_dtype(packed["bounds"]), packed["closed"])
    if "dense" in packed:
        return pd.SparseDtype(unpack_dtype(packed["dense"]), unpack_value(packed["fill"]))
    if "arrow" in packed:
        schema = pa.ipc.read_schema(pa.py_buffer(base64.b64decode(packed["arrow"])))
        return pd.ArrowDtype(schema.types[0])
    if not packed["nan"]:
        return pd.StringDtype(packed["storage"])
    try:
        return pd.StringDtype(packed["storage"], np.nan)
    except TypeError:  # Before 2.3, pandas keeps such text as objects.
        return np.dtype(object)


def pack_index(index: Any, *, include_cells: bool = True) -> dict[str, Any]:
    """Encode `index`. With `include_cells=False`, the caller stores its values in columns."""
    packed: dict[str, Any] = {"names": pack_value(list(index.names))}
    if isinstance(index, pd.RangeIndex):
        return packed | {"range": [int(index.start), int(index.stop), int(index.step)]}
    packed["multi"] = isinstance(index, pd.MultiIndex)
    packed["freq"] = index.freqstr if isinstance(index, _TIME_INDEXES) else None
    if include_cells:
        packed["levels"] = [_pack_level(level) for level in get_levels(index)]
    if packed["multi"]:
        # A level's order, frequency and unused labels affect `unstack`, and are not in the cells.
        implied = _build_multi_index(get_levels(index), names=None).levels
        pairs = zip(index.levels, implied)
        packed["choices"] = [None if _is_implied(*pair) else pack_index(pair[0]) for pair in pairs]
    return packed


def _pack_level(level: Any) -> list[Any]:
    is_numpy = isinstance(level.dtype, np.dtype) and level.dtype.kind in "iufbmM"
    return [pack_dtype(level.dtype), pack_value(level.to_numpy() if is_numpy else list(level))]


def _is_implied(level: Any, other: Any) -> bool:
    has_frequency = isinstance(level, _TIME_INDEXES) and level.freq is not None
    return not has_frequency and level.dtype == other.dtype and level.equals(other)


def _build_multi_index(parts: list[Any], names: Any) -> Any:
    parts = [
        type(part)(part, freq=None) if isinstance(part, _TIME_INDEXES) else part for part in parts
    ]
    return pd.MultiIndex.from_arrays(parts, names=names)


def _restore_levels(index: Any, packed_levels: list[Any]) -> Any:
    levels, codes = list(index.levels), list(index.codes)
    for position, packed in enumerate(packed_levels):
        if packed:
            level = unpack_index(packed)
            # The appended element maps -1, the code of a missing value, to itself.
            codes[position] = np.append(level.get_indexer(levels[position]), -1)[codes[position]]
            levels[position] = level
    return pd.MultiIndex(levels, codes, names=index.names)


def unpack_index(packed: dict[str, Any], levels: list[Any] | None = None) -> Any:
    names = unpack_value(packed["names"])
    if "range" in packed:
        return pd.RangeIndex(*packed["range"], name=names[0])
    if levels is None:
        pairs = packed["levels"]
        levels = [build_series(unpack_value(cells), unpack_dtype(dtype)) for dtype, cells in pairs]
    parts = [pd.Index(level, dtype=level.dtype, tupleize_cols=False) for level in levels]
    if packed["multi"]:
        return _restore_levels(_build_multi_index(parts, names), packed["choices"])
    index = parts[0]
    index.name = names[0]
    return type(index)(index, freq=packed["freq"]) if packed["freq"] else index


def get_levels(index: Any) -> list[Any]:
    if not isinstance(index, pd.MultiIndex):
        return [index]
    # Levels are selected by position, which integer names would override.
    unnamed = index.set_names([None] * index.nlevels)
    return [unnamed.get_level_values(position) for position in range(index.nlevels)]


def build_series(cells: list[Any], dtype: Any) -> Any:
    """Return a series of exactly `cells`, without type inference."""
    objects = np.fromiter(cells, dtype=object, count=len(cells))
    return pd.Series(objects, dtype=object).astype(dtype)


def pack_value(value: Any) -> Any:
    """Encode one label or cell. Raise TypeError for a type that would not round-trip."""
    value_type = type(value)
    if value is None or value_type in (bool, int, float, str):
        return value
    if value_type is list:
        return [pack_value(item) for item in value]
    name = "numpy" if isinstance(value, np.generic) else _CODEC_NAMES.get(value_type)
    if name is None:
        raise TypeError(f"it holds a {value_type.__name__}, which only pickle could save")
    return {name: pack_value(_CODECS[name][1](value))}


def unpack_value(packed: Any) -> Any:
    if isinstance(packed, list):
        return [unpack_value(item) for item in packed]
    if isinstance(packed, dict):
        ((name, parts),) = packed.items()
        return _CODECS[name][2](unpack_value(parts))
    return packed


def _encode_base64(content: bytes) -> str:
    return base64.b64encode(content).decode()


def _pack_array(value: Any) -> str:
    file = io.BytesIO()
    np.save(file, value, allow_pickle=False)
    return _encode_base64(file.getvalue())


def _unpack_array(text: str) -> Any:
    return np.load(io.BytesIO(base64.b64decode(text)), allow_pickle=False)


def _pack_zone(zone: Any) -> str | None:
    if zone is None:
        return None
    name: str = pa.lib.tzinfo_to_string(zone)
    from_dateutil = type(zone).__module__.startswith("dateutil") and name[0] not in "+-"
    return f"dateutil/{name}" if from_dateutil else name


def _unpack_zone(name: str | None) -> Any:
    return name and pd.DatetimeTZDtype(tz=name).tz


def _pack_timestamp(timestamp: Any) -> list[Any]:
    return [timestamp.to_datetime64(), _pack_zone(timestamp.tzinfo)]


def _unpack_timestamp(parts: list[Any]) -> Any:
    timestamp, zone = pd.Timestamp(parts[0]), _unpack_zone(parts[1])
    return timestamp if zone is None else timestamp.tz_localize("UTC").tz_convert(zone)


_TIME_INDEXES = (pd.DatetimeIndex, pd.TimedeltaIndex)
_CODECS: dict[str, tuple[type, Callable[[Any], Any], Callable[[Any], Any]]] = {
    "tuple": (tuple, list, tuple),
    "set": (set, lambda items: sorted(items, key=repr), set),
    "frozenset": (frozenset, lambda items: sorted(items, key=repr), frozenset),
    "dict": (dict, lambda items: [list(pair) for pair in items.items()], dict),
    "bytes": (bytes, _encode_base64, base64.b64decode),
    "complex": (complex, lambda value: [value.real, value.imag], lambda parts: complex(*parts)),
    "decimal": (decimal.Decimal, str, decimal.Decimal),
    "uuid": (uuid.UUID, str, uuid.UUID),
    "date": (datetime.date, str, datetime.date.fromisoformat),
    "time": (datetime.time, str, datetime.time.fromisoformat),
    "datetime": (
        datetime.datetime,
        lambda timestamp: _pack_timestamp(pd.Timestamp(timestamp)),
        lambda parts: _unpack_timestamp(parts).to_pydatetime(),
    ),
    "timedelta": (
        datetime.timedelta,
        lambda delta: [delta.days, delta.seconds, delta.microseconds],
        lambda parts: datetime.timedelta(*parts),
    ),
    "numpy": (np.generic, _pack_array, lambda text: _unpack_array(text)[()]),
    "array": (np.ndarray, _pack_array, _unpack_array),
    "NA": (type(pd.NA), lambda _: None, lambda _: pd.NA),
    "NaT": (type(pd.NaT), lambda _: None, lambda _: pd.NaT),
    "Timestamp": (pd.Timestamp, _pack_timestamp, _unpack_timestamp),
    "Timedelta": (pd.Timedelta, lambda delta: delta.to_timedelta64(), pd.Timedelta),
    "Period": (
        pd.Period,
        lambda period: [period.ordinal, period.freqstr],
        lambda parts: pd.Period(ordinal=parts[0], freq=parts[1]),
    ),
    "Interval": (
        pd.Interval,
        lambda interval: [interval.left, interval.right, interval.closed],
        lambda parts: pd.Interval(*parts),
    ),
}
_CODEC_NAMES = {value_type: name for name, (value_type, _, _) in _CODECS.items()}
