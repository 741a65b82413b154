"""Values in open formats: Parquet, `.npy` and JSON, never pickle. Heavy imports are lazy."""

from __future__ import annotations

import dataclasses
import datetime
import decimal
import enum
import json
import numbers
import os
import sys
from collections.abc import Callable, Mapping
from pathlib import Path, PurePath
from typing import Any

from .errors import JSON_DEPTH, InvalidRequest, LimitExceeded

SUFFIXES = {"frame": ".parquet", "series": ".parquet", "array": ".npy", "json": ".json"}
ARTIFACT_MARKER = "$artifact"
"""In structured output, `{"$artifact": FILENAME}` stands for a frame, series or array."""

_TABLE_TYPES = {"frame": "pandas.DataFrame", "series": "pandas.Series", "array": "numpy.ndarray"}
_SCALAR_TYPES = (type(None), bool, int, float, str)
_EXACT_NUMPY_TYPES = ("numpy.bool_", "numpy.int64", "numpy.float64", "numpy.str_")
_MAX_DESCRIBED_COLUMNS = 60
_MAX_DESCRIPTION_CHARACTERS = 8000

KeyPath = tuple[str, ...]


def _is_instance(value: object, *type_names: str) -> bool:
    """`isinstance` that imports nothing: a library that is not loaded has no instances."""
    pairs = (type_name.split(".") for type_name in type_names)
    types = (getattr(sys.modules.get(module), name, ()) for module, name in pairs)
    return isinstance(value, tuple(types))


def detect_format(value: object) -> str | None:
    """Return the format of a frame, series or array, else None."""
    return next(
        (format for format, type_name in _TABLE_TYPES.items() if _is_instance(value, type_name)),
        None,
    )


def dump(value: Any, path: str | os.PathLike[str]) -> str:
    """Write `value` and return its format. Raise InvalidRequest if `load` would change it."""
    format = detect_format(value) or "json"
    if format == "json":
        Path(path).write_text(json.dumps(to_exact_json(value)), encoding="ascii")
    elif format == "array":
        _dump_array(value, Path(path))
    else:
        _import_frames().write_frame(value, Path(path))
    return format


def load(path: str | os.PathLike[str], format: str) -> Any:
    """Read a file in `format`, which `dump` or another program wrote."""
    if format == "json":
        return json.loads(Path(path).read_bytes())
    if format == "array":
        import numpy as np

        return np.load(path, allow_pickle=False)
    return _import_frames().read_frame(Path(path))


def _import_frames() -> Any:
    try:
        from . import frames
    except ModuleNotFoundError as error:
        raise InvalidRequest(
            f"Frames are stored as Parquet, which needs {error.name} in {sys.executable}. "
            "Run `pip install pandas pyarrow` there."
        ) from None
    return frames


def _dump_array(array: Any, path: Path) -> None:
    import numpy as np

    if type(array) not in (np.ndarray, np.memmap):
        raise InvalidRequest(
            f"A {type(array).__name__} would be loaded as a plain ndarray. Pass numpy.asarray(...) "
            "of it, and any mask or unit as a value of its own."
        )
    if array.dtype.hasobject:
        raise InvalidRequest(
            f"An array of dtype {array.dtype} can be saved only by pickling. Convert it with "
            ".astype(float), .astype('U') or .tolist()."
        )
    with path.open("wb") as file:
        np.save(file, np.asarray(array, order="C"), allow_pickle=False)


def describe_value(value: Any) -> str:
    """Return a value's type, shape, columns and dtypes, without its data."""
    format = detect_format(value)
    if format is None:
        size = f" of length {len(value)}" if isinstance(value, (str, list, dict)) else ""
        return type(value).__name__ + size
    if format == "array":
        text = f"NumPy array, shape {value.shape}, dtype {value.dtype}"
    elif format == "series":
        text = f"pandas Series {value.name!r}, {len(value)} rows, dtype {value.dtype}"
    else:
        row_count, column_count = value.shape
        dtypes = list(value.dtypes.items())[:_MAX_DESCRIBED_COLUMNS]
        text = f"pandas DataFrame, {row_count} rows x {column_count} columns: "
        text += ", ".join(f"{label!r} ({dtype})" for label, dtype in dtypes)
        if column_count > len(dtypes):
            text += f", and {column_count - len(dtypes)} more"
    if format != "array" and not _is_instance(value.index, "pandas.RangeIndex"):
        text += f"; {type(value.index).__name__} named {list(value.index.names)}"
    return text[:_MAX_DESCRIPTION_CHARACTERS]


def to_exact_json(value: Any, path: KeyPath = ()) -> Any:
    """Return `value` as JSON data. Raise InvalidRequest if a round trip would change it."""
    _check_depth(path)
    if type(value) in _SCALAR_TYPES:
        return value
    if _is_instance(value, *_EXACT_NUMPY_TYPES):
        return value.item()
    if type(value) is list:
        return [
            item if type(item) in _SCALAR_TYPES else to_exact_json(item, (*path, str(index)))
            for index, item in enumerate(value)
        ]
    if type(value) is dict:
        for key in value:
            if not isinstance(key, str):
                raise InvalidRequest(
                    f"The key {key!r}{_format_path(path)} would come back as text. "
                    "Use text keys, or a list of [key, value] lists."
                )
        return {key: to_exact_json(item, (*path, key)) for key, item in value.items()}
    raise InvalidRequest(
        f"The {type(value).__name__}{_format_path(path)} would not come back unchanged. "
        + _get_conversion_hint(value)
    )


def _get_conversion_hint(value: Any) -> str:
    if detect_format(value):
        return "Pass it as a value of its own, with session.add(value, name=...)."
    if isinstance(value, (tuple, set, frozenset, range, list)):
        return "Convert it with list(...)."
    if isinstance(value, Mapping):
        return "Convert it with dict(...)."
    if _is_instance(value, "numpy.generic"):
        return "Convert it with .item()."
    if isinstance(value, (datetime.date, datetime.time, PurePath)):
        return "Convert it with str(...)."
    return "Pass a pandas frame or series, a NumPy array or JSON data, or save it to a file."


def to_json(value: Any, on_table: Callable[[KeyPath, Any], Any], path: KeyPath = ()) -> Any:
    """Return a child's result as JSON data. `on_table` converts each frame, series or array."""
    _check_depth(path)
    if type(value) in _SCALAR_TYPES:
        return value
    if _is_instance(value, "numpy.ndarray") and value.ndim == 0:
        value = value[()]
    if detect_format(value):
        return on_table(path, value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    elif isinstance(value, tuple) and hasattr(value, "_asdict"):
        value = value._asdict()
    if isinstance(value, Mapping):
        items = {_convert_key(key, path): item for key, item in value.items()}
        if len(items) != len(value):
            raise InvalidRequest(f"Two keys{_format_path(path)} are the same as text. Rename one.")
        return {key: to_json(item, on_table, (*path, key)) for key, item in items.items()}
    if isinstance(value, (set, frozenset)):
        value = sorted(value, key=_get_sort_key)
    if isinstance(value, (list, tuple, range)) or _is_instance(value, "pandas.Index"):
        return [to_json(item, on_table, (*path, str(index))) for index, item in enumerate(value)]
    return _convert_scalar(value, path)


def write_value(value: Any, stem: str) -> None:
    """Write a cell's `value` in the format that `osorch.kernels.capture` reads."""
    tables: list[dict[str, Any]] = []

    def write_table(keys: KeyPath, table: Any) -> None:
        tables.append({"keys": keys, "format": dump(table, f"{stem}.{len(tables)}")})

    try:
        text = json.dumps({"value": to_json(value, write_table), "tables": tables})
    except Exception as error:
        text = json.dumps({"problem": str(error)})
    with open(stem, "w", encoding="utf-8") as file:
        file.write(text)


def check_unicode(data: Any) -> Any:
    """Return `data`. Raise InvalidRequest for a lone surrogate, which no record can store."""
    try:
        json.dumps(data, ensure_ascii=False).encode()
    except UnicodeEncodeError as error:
        raise InvalidRequest(
            f"Its text holds {error.object[error.start]!r}, which is no character. "
            "Decode it again with the right encoding."
        ) from None
    return data


def _get_sort_key(item: Any) -> tuple[int, Any]:
    return (0, item) if isinstance(item, numbers.Real) else (1, repr(item))


def _convert_scalar(value: Any, path: KeyPath) -> Any:
    if type(value) in _SCALAR_TYPES:
        return value
    if isinstance(value, enum.Enum):
        return _convert_scalar(value.value, path)
    if type(value).__name__ in ("NAType", "NaTType"):
        return None
    if _is_instance(value, "numpy.datetime64", "numpy.timedelta64"):
        return None if value != value else str(value)
    if isinstance(value, (datetime.date, datetime.time)):
        return value.isoformat()
    if _is_instance(value, "numpy.bool_"):
        return bool(value)
    if isinstance(value, numbers.Integral):
        return int(value)
    if isinstance(value, (numbers.Real, decimal.Decimal)):
        return float(value)
    is_textual = isinstance(value, (str, PurePath, datetime.timedelta))
    if is_textual or _is_instance(value, "pandas.Period", "pandas.Interval"):
        return str(value)
    raise InvalidRequest(
        f"The {type(value).__name__}{_format_path(path)} has no JSON form. End with numbers, "
        "text, lists, dicts, frames or arrays, or save it to a file."
    )


def _convert_key(key: Any, path: KeyPath) -> str:
    if isinstance(key, tuple):
        return json.dumps([_convert_scalar(part, path) for part in key])
    scalar = _convert_scalar(key, path)
    return scalar if isinstance(scalar, str) else json.dumps(scalar)


def _format_path(path: KeyPath) -> str:
    return f" at {'/'.join(path)}" if path else ""


def _check_depth(path: KeyPath) -> None:
    if len(path) > JSON_DEPTH:
        raise LimitExceeded(
            f"The value contains itself, or is nested more than {JSON_DEPTH} deep. "
            "Flatten it, or save it to a file."
        )
