"""Compares delimited text and Parquet in batches of rows."""

import csv
import re
from collections.abc import Iterator
from decimal import Decimal
from itertools import chain, zip_longest
from pathlib import Path
from typing import Any

lazy import pyarrow as pa
lazy import pyarrow.parquet as pq

from osorch.contracts.limits import MIB
from osorch.provenance.compare.arrays import mask_differences
from osorch.provenance.compare.diff import Diff, IncomparableError
from osorch.provenance.compare.text import iter_lines
from osorch.provenance.compare.values import compare_values, is_tolerance_applicable, parse_json

_NUMBER = re.compile(r"-?(?:0|[1-9][0-9]{0,30})(\.[0-9]{1,40})?([eE][-+]?[0-9]{1,3})?")
_BATCH_ROWS = 4096
_MAX_ROW_GROUP_BYTES = 2048 * MIB


def guess_delimiter(header_line: str) -> str:
    return max(",;\t", key=header_line.count)


def compare_delimited(old: Path, new: Path, diff: Diff) -> None:
    delimiter = guess_delimiter(next(iter_lines(old), ""))
    old_rows = csv.reader(iter_lines(old), delimiter=delimiter, strict=True)
    new_rows = csv.reader(iter_lines(new), delimiter=delimiter, strict=True)
    header, new_header = next(old_rows, []), next(new_rows, [])
    if len(header) != len(new_header):
        return diff.add_change("the first line", header, new_header)
    row_pairs = chain([(header, new_header)], zip_longest(old_rows, new_rows))
    for number, (old_row, new_row) in enumerate(row_pairs):
        if old_row == new_row:
            continue
        location = f"row {number}" if number else "the first line"
        if old_row is None or new_row is None:
            row_count = number + sum(1 for _ in row_pairs)
            counts = (number - 1, row_count) if old_row is None else (row_count, number - 1)
            return diff.add_change("number of rows", *counts)
        diff.check_equal(f"{location}, number of fields", len(old_row), len(new_row))
        for index, (old_field, new_field) in enumerate(zip(old_row, new_row, strict=False)):
            if old_field == new_field:
                continue
            if _differs_by_rounding(old_field, new_field, diff):
                diff.ignore_rounding()
            else:
                column = repr(header[index][:80]) if number and index < len(header) else index + 1
                diff.add_change(f"{location}, column {column}", old_field, new_field)
    return diff.ignore_aspect("quoting or line ends")


def _differs_by_rounding(old: str, new: str, diff: Diff) -> bool:
    """Two spellings of one number are not rounding: 007 and 7, or 250.1 and 250.10, are codes."""
    matches = filter(None, map(_NUMBER.fullmatch, (old, new)))
    numbers = [float(match[0]) if match[1] or match[2] else int(match[0]) for match in matches]
    if len(numbers) < 2 or not is_tolerance_applicable(*numbers):
        return False
    if Decimal(old) == Decimal(new):
        return old.lstrip("-") == new.lstrip("-")
    return numbers[0] != numbers[1] and diff.is_within_tolerance(*numbers)


def compare_parquet(old_path: Path, new_path: Path, diff: Diff) -> None:
    with pq.ParquetFile(old_path) as old_file, pq.ParquetFile(new_path) as new_file:
        schemas = old_file.schema_arrow, new_file.schema_arrow
        if not diff.check_equal("columns", *(schema.names for schema in schemas)):
            return
        diff.check_equal("number of rows", old_file.metadata.num_rows, new_file.metadata.num_rows)
        comparable_columns = {
            index: old.name
            for index, (old, new) in enumerate(zip(*schemas, strict=True))
            if old.type == new.type
            or diff.check_equal(f"type of column {old.name!r}", str(old.type), str(new.type))
        }
        start = 0
        for old, new in _align_batches(_iter_batches(old_file), _iter_batches(new_file)):
            for index, name in comparable_columns.items():
                _compare_column(old[index], new[index], start, name, diff)
            start += len(old)
        compare_values(_get_metadata(schemas[0]), _get_metadata(schemas[1]), diff, "metadata")
    diff.ignore_aspect("how the table is stored")


def _iter_batches(file: Any) -> Iterator[Any]:
    for index in range(file.num_row_groups):
        if file.metadata.row_group(index).total_byte_size > _MAX_ROW_GROUP_BYTES:
            raise IncomparableError(f"row group {index} is over {_MAX_ROW_GROUP_BYTES // MIB} MiB")
        yield from file.iter_batches(_BATCH_ROWS, row_groups=[index], use_threads=False)


def _align_batches(old_batches: Iterator[Any], new_batches: Iterator[Any]) -> Iterator[Any]:
    old, new = next(old_batches, None), next(new_batches, None)
    while old is not None and new is not None:
        row_count = min(len(old), len(new))
        yield old[:row_count], new[:row_count]
        old = old[row_count:] if len(old) > row_count else next(old_batches, None)
        new = new[row_count:] if len(new) > row_count else next(new_batches, None)


def _compare_column(old: Any, new: Any, start: int, name: str, diff: Diff) -> None:
    if pa.types.is_dictionary(old.type):
        if not start:
            categories = old.dictionary.to_pylist(), new.dictionary.to_pylist()
            diff.check_equal(f"categories of column {name!r}", *categories)
        old, new = old.dictionary_decode(), new.dictionary_decode()
    if old.equals(new):
        return
    rows: Any = range(len(old))
    if pa.types.is_floating(old.type):
        nulls = [column.is_null().to_numpy(zero_copy_only=False) for column in (old, new)]
        arrays = old.to_numpy(zero_copy_only=False), new.to_numpy(zero_copy_only=False)
        rows = (mask_differences(*arrays, diff) | (nulls[0] != nulls[1])).nonzero()[0]
    for row in rows:
        if not old[row : row + 1].equals(new[row : row + 1]):
            location = f"row {start + row + 1}, column {name!r}"
            compare_values(old[row].as_py(), new[row].as_py(), diff, location)


def _get_metadata(schema: Any) -> dict[str, Any]:
    """Return the index, dtypes and units of a table, without its writers' versions."""
    raw_metadata = schema.metadata or {}
    metadata = {key.decode(errors="replace"): value for key, value in raw_metadata.items()}
    if "pandas" in metadata:
        versions = {"creator": None, "pandas_version": None}
        metadata["pandas"] = parse_json(metadata["pandas"]) | versions
    if "osorch" in metadata:
        metadata["osorch"] = parse_json(metadata["osorch"])
    return metadata | {"fields": [field.metadata for field in schema]}
