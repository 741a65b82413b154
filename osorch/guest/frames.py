"""Frames and series as Parquet.

The file is a flat table that R or any other reader opens, with categories as factors. The pandas
metadata (labels, exact dtypes, the index) is JSON under the metadata key `osorch`.
"""

from __future__ import annotations

import datetime
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from . import pandas_json
from .errors import InvalidRequest
from .pandas_json import pack_dtype, pack_value, unpack_value

_METADATA_KEY = b"osorch"
_NATIVE_TYPES = (str, bytes, bool, float, datetime.date)
_NULL_TYPES = {type(None), float, type(pd.NA)}


def write_frame(value: Any, path: Path) -> None:
    """Write `value`, and read it back to verify that nothing changed."""
    if type(value) not in (pd.DataFrame, pd.Series):
        raise InvalidRequest(
            f"A {type(value).__name__} would be loaded as a plain frame or series. Convert it "
            "with pandas.DataFrame(...), or save it to a file in its own format."
        )
    with _convert_errors("The frame"):
        pq.write_table(_build_table(value), path)
        _check_round_trip(value, read_frame(path))


def read_frame(path: Path) -> Any:
    with pq.ParquetFile(path) as file:
        table = file.read(use_threads=False)
    layout = json.loads((table.schema.metadata or {}).get(_METADATA_KEY, b"{}"))
    # Arrow tools keep metadata when they change a table, and it then describes another one.
    if layout.get("fields") != table.column_names or table.num_rows not in (0, layout["rows"]):
        return _convert_foreign_table(table)
    parts = list(map(_decode_column, table.columns, layout["parts"]))
    columns = pandas_json.unpack_index(layout["columns"])
    index = pandas_json.unpack_index(layout["index"], parts[len(columns) :])
    if "series" in layout:
        value = parts[0]
        value.name = unpack_value(layout["series"])
    else:
        value = pd.DataFrame(dict(enumerate(parts[: len(columns)])), index=range(len(index)))
        value.columns = columns
    value.index = index
    value.attrs = unpack_value(layout["attrs"])
    return value


def _convert_foreign_table(table: Any) -> Any:
    frame = table.to_pandas(use_threads=False)
    if table.schema.pandas_metadata is None:
        # R's integers and logicals may hold NA, which would turn them into floats and objects.
        for index, column in enumerate(table.columns):
            is_integral = pa.types.is_integer(column.type) or pa.types.is_boolean(column.type)
            if is_integral and column.null_count:
                exact = pd.Series(pd.arrays.ArrowExtensionArray(column))
                frame.isetitem(index, exact.convert_dtypes(dtype_backend="numpy_nullable"))
    return frame


@contextmanager
def _convert_errors(subject: str) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError, OverflowError, RecursionError, pa.ArrowException) as error:
        raise InvalidRequest(
            f"{subject} cannot be saved unchanged: {error}. Convert it to numbers, text, dates or "
            "categories, for example with .astype(str), or drop it."
        ) from None


def _list_columns(value: Any) -> list[tuple[Any, Any]]:
    """Return the label and cells of each column, and then of each level of the index."""
    if isinstance(value, pd.Series):
        parts = [("value" if value.name is None else value.name, value)]
    else:  # By position, since pandas 2 cannot look every label up.
        parts = [(label, value.iloc[:, index]) for index, label in enumerate(value.columns)]
    if not isinstance(value.index, pd.RangeIndex):
        levels = pandas_json.get_levels(value.index)
        for index, name in enumerate(value.index.names):
            label = f"__index_level_{index}__" if name is None else name
            parts.append((label, levels[index]))
    return [(label, pd.Series(cells.array, dtype=cells.dtype)) for label, cells in parts]


def _build_table(value: Any) -> Any:
    parts = _list_columns(value)
    fields = _make_unique_names([label for label, _ in parts])
    encoded, encodings = {}, []
    for index, (label, cells) in enumerate(parts):
        with _convert_errors(f"Column {label!r}"):
            encoded[fields[index]], encoding = _encode_column(cells)
            encodings.append(encoding | {"dtype": pack_dtype(cells.dtype)})
    is_series = isinstance(value, pd.Series)
    columns = pd.RangeIndex(1) if is_series else value.columns
    layout = {
        "fields": fields,
        "rows": len(value),
        "parts": encodings,
        "columns": pandas_json.pack_index(columns),
        "index": pandas_json.pack_index(value.index, include_cells=False),
        "attrs": pack_value(value.attrs),
    }
    if is_series:
        layout["series"] = pack_value(value.name)
    table = pa.Table.from_pandas(pd.DataFrame(encoded), preserve_index=False, nthreads=1)
    # With this, plain pandas.read_parquet finds the index too.
    pandas_metadata = table.schema.pandas_metadata | {"index_columns": fields[len(columns) :]}
    metadata = {b"pandas": json.dumps(pandas_metadata), _METADATA_KEY: json.dumps(layout)}
    return table.combine_chunks().replace_schema_metadata(metadata)


def _make_unique_names(items: Any) -> list[str]:
    names: dict[str, None] = {}
    for index, item in enumerate(items):
        name = ".".join(map(str, item)) if isinstance(item, tuple) else str(item)
        while name in names:
            name += f".{index}"
        names[name] = None
    return list(names)


def _encode_column(cells: Any) -> tuple[Any, dict[str, Any]]:
    """Return `cells` converted to a Parquet type, and the encoding that restores them."""
    dtype = cells.dtype
    if isinstance(dtype, pd.CategoricalDtype):
        levels = _make_unique_names(dtype.categories)
        # As objects they become plain Arrow strings, the only levels that nanoparquet recognises.
        factor = pd.CategoricalDtype(pd.Index(levels, dtype=object), dtype.ordered)
        codes = pd.Categorical.from_codes(cells.cat.codes, dtype=factor)
        return pd.Series(codes), {"levels": levels}
    if isinstance(dtype, pd.SparseDtype):
        return _encode_column(cells.sparse.to_dense())
    if isinstance(dtype, pd.DatetimeTZDtype) and "dateutil" in str(dtype):
        return cells.dt.tz_convert("UTC"), {}
    if isinstance(dtype, pd.PeriodDtype):
        return cells.astype(str).where(cells.notna()), {}
    if dtype == np.float16:
        return cells.astype(np.float32), {}
    if dtype == np.object_ and (encoding := _get_native_encoding(cells)):
        return cells, encoding
    if dtype == np.object_ or dtype.kind == "c" or isinstance(dtype, pd.IntervalDtype):
        texts = [json.dumps(pack_value(cell)) for cell in cells]
        return pd.Series(texts, dtype=object), {"packed": True}
    return cells, {}


def _get_native_encoding(cells: Any) -> dict[str, Any] | None:
    """Return the encoding for objects of one native type with one type of null, else None."""
    missing = cells.isna()
    present = cells[~missing]
    cell_types = set(map(type, present))
    null_values = {type(null): null for null in cells[missing]}
    is_int64 = cell_types == {int} and -(2**63) <= present.min() <= present.max() < 2**63
    is_native = is_int64 or (len(cell_types) == 1 and cell_types <= set(_NATIVE_TYPES))
    if is_native and len(null_values) <= 1 and null_values.keys() <= _NULL_TYPES:
        return {"gap": pack_value(next(iter(null_values.values()), None))}
    return None


def _decode_column(column: Any, encoding: dict[str, Any]) -> Any:
    dtype = pandas_json.unpack_dtype(encoding["dtype"])
    if "levels" in encoding:
        import pyarrow.compute as pc

        levels = pa.array(encoding["levels"], pa.large_string())
        codes = pc.index_in(column.cast(levels.type), value_set=levels).fill_null(-1).to_numpy()
        return pd.Series(pd.Categorical.from_codes(codes, dtype=dtype))
    if "packed" in encoding:
        cells = [unpack_value(json.loads(text)) for text in column.to_pylist()]
        return pandas_json.build_series(cells, dtype)
    if "gap" in encoding:
        null = unpack_value(encoding["gap"])
        cells = [null if cell is None else cell for cell in column.to_pylist()]
        return pandas_json.build_series(cells, dtype)
    if isinstance(dtype, pd.ArrowDtype):
        return pd.Series(pd.arrays.ArrowExtensionArray(column.cast(dtype.pyarrow_dtype)))
    if hasattr(dtype, "__from_arrow__") and dtype.kind in "iufb":
        return pd.Series(dtype.__from_arrow__(column))
    return column.to_pandas(use_threads=False).astype(dtype).copy()


def _check_round_trip(value: Any, loaded: Any) -> None:
    loaded_columns = _list_columns(loaded)
    for index, (label, cells) in enumerate(_list_columns(value)):
        with _convert_errors(f"Column {label!r}"):
            _check_column(cells, loaded_columns[index][1])
    if isinstance(value, pd.DataFrame) and not value.columns.equals(loaded.columns):
        raise ValueError("its column labels would change")
    for axis, restored in zip(value.axes, loaded.axes):
        if not np.array_equal(getattr(axis, "codes", ()), getattr(restored, "codes", ())):
            raise ValueError("its labels would change")
    if list(map(_list_frequencies, value.axes)) != list(map(_list_frequencies, loaded.axes)):
        raise ValueError("the frequency of its index has no name (set index.freq = None)")


def _list_frequencies(index: Any) -> list[Any]:
    return [getattr(level, "freq", None) for level in getattr(index, "levels", [index])]


def _check_column(cells: Any, loaded: Any) -> None:
    if pack_dtype(cells.dtype) != pack_dtype(loaded.dtype) and cells.dtype != loaded.dtype:
        raise ValueError(f"its dtype {cells.dtype} would become {loaded.dtype}")
    # Objects were checked type by type as they were stored, and may not be comparable.
    if cells.dtype != np.object_ and not cells.equals(loaded):
        raise ValueError("its values would change")
