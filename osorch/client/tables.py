"""Reads CSV and TSV files as frames, without letting type inference change a cell."""

from pathlib import Path
from typing import Any

lazy import pandas as pd

from osorch.contracts.errors import InvalidRequest

_HINT = "Read its `path` with pandas and the options that it needs."
_LEADING_ZERO = r"\s*0\d+\s*"
_INTEGER = r"\s*[-+]?\d+\s*"
_LONG_INTEGER = r"\s*[-+]?\d{16,}\s*"


def read_table(path: Path, name: str, separator: str) -> Any:
    try:
        frame = pd.read_csv(path, sep=separator, low_memory=False)
        raw = pd.read_csv(path, sep=separator, header=None, dtype=str, na_filter=False)
    except ValueError as error:
        cause = str(error).strip()
        raise InvalidRequest(f"{name} is not a plain table: {cause}. {_HINT}") from None
    header, cells = list(raw.iloc[0]), raw.iloc[1:].reset_index(drop=True)
    if len(header) == 1 and any(character in header[0] for character in ",;\t|"):
        raise InvalidRequest(f"{name} is not separated by {separator!r}: {header[0]:.80}. {_HINT}")
    for offset, label in enumerate(header):
        # pandas and R leave their index unnamed. Any other empty label implies a title row.
        is_unnamed = not label and any(header[:offset]) and cells[offset].ne("").any()
        if is_unnamed or (label and label in header[:offset]):
            raise InvalidRequest(
                f"The first line of {name} gives column {offset + 1} no name of its own. {_HINT}"
            )
        column = _restore_column(frame.iloc[:, offset], cells[offset], f"{label!r} of {name}")
        frame.isetitem(offset, column)
    return frame


def _restore_column(parsed: Any, raw: Any, location: str) -> Any:
    """Return the `parsed` column, or rebuild it from `raw` if parsing lost information."""
    kind = pd.api.types.infer_dtype(parsed)
    if kind == "string":
        if (is_ambiguous := raw.eq("NA")).any():
            raise InvalidRequest(
                f"NA in row {is_ambiguous.idxmax() + 1} of column {location} may be text or "
                "missing. Read its `path` with pandas, with keep_default_na=False if it is text."
            )
        return raw.where(raw.ne(""))
    if kind in ("integer", "floating") and raw.str.fullmatch(_LEADING_ZERO).any():
        return raw.where(parsed.notna())
    if kind != "floating":
        return parsed
    present = raw[parsed.notna()]
    if present.str.fullmatch(_LONG_INTEGER).any() and present.str.fullmatch(_INTEGER).all():
        integers = pd.Series(list(map(int, present)), present.index, object).reindex(parsed.index)
        return pd.array([None if pd.isna(cell) else cell for cell in integers])
    # Before pandas 3.1, its own parser can be off in the last digit.
    return present.astype(object).astype(float).reindex(parsed.index)
