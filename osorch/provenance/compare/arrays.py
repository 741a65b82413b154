"""Compares NumPy's `.npy` files block by block, without unpickling."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO, Literal

lazy import numpy as np
lazy from numpy.lib import format as npy

from osorch.contracts.limits import MIB
from osorch.provenance.compare.diff import (
    MAX_EXACT_INTEGER,
    MAX_IN_MEMORY_BYTES,
    Diff,
    IncomparableError,
)


def mask_differences(old: Any, new: Any, diff: Diff) -> Any:
    """Return where two arrays of one dtype differ: a vectorized `Diff.is_within_tolerance`."""
    if old.dtype.kind == "c":
        real_mask = mask_differences(old.real, new.real, diff)
        return real_mask | mask_differences(old.imag, new.imag, diff)
    if old.dtype.kind in "mM":
        return old.astype("int64") != new.astype("int64")
    if old.dtype.kind != "f":
        return old != new
    with np.errstate(all="ignore"):
        dtype = np.promote_types(old.dtype, "float64")
        old, new = old.astype(dtype), new.astype(dtype)
        is_unequal = (old != new) & ~(np.isnan(old) & np.isnan(new))
        magnitude = np.maximum(abs(old), abs(new))
        is_integral = (old == np.floor(old)) & (new == np.floor(new))
        is_close = is_unequal & (abs(old - new) <= diff.get_max_error(old))
        is_close &= np.isfinite(magnitude) & ~(is_integral & (magnitude <= MAX_EXACT_INTEGER))
    if is_close.any():
        diff.ignore_rounding()
    return is_unequal & ~is_close


def compare_arrays(old: Path, new: Path, diff: Diff) -> None:
    with old.open("rb") as old_file, new.open("rb") as new_file:
        # Each `np.save` to one open file appends another array.
        while old_file.peek(1) or new_file.peek(1):
            if not _compare_next_array(old_file, new_file, diff):
                return
    diff.ignore_aspect("how the array is stored")


def _read_header(file: BinaryIO) -> tuple[tuple[int, ...], bool, Any]:
    major_version, _ = npy.read_magic(file)
    reader = npy.read_array_header_1_0 if major_version == 1 else npy.read_array_header_2_0
    shape, is_fortran, dtype = reader(file)
    if dtype.hasobject:
        raise IncomparableError("it contains pickled objects, which are never loaded")
    if not 0 < dtype.itemsize <= MAX_IN_MEMORY_BYTES or any(length < 0 for length in shape):
        raise IncomparableError(f"its header is invalid: shape {shape}, dtype {dtype}")
    return shape, is_fortran, dtype


def _compare_next_array(old_file: BinaryIO, new_file: BinaryIO, diff: Diff) -> bool:
    """Return False if the headers differ, which leaves the files at unrelated offsets."""
    shape, is_fortran, dtype = _read_header(old_file)
    new_shape, new_is_fortran, new_dtype = _read_header(new_file)
    has_same_shape = diff.check_equal("shape", shape, new_shape)
    if not (diff.check_equal("dtype", dtype, new_dtype) and has_same_shape):
        return False
    size = math.prod(shape)
    order: Literal["C", "F"] = "F" if is_fortran else "C"
    block_size = max(1, 8 * MIB // dtype.itemsize if is_fortran == new_is_fortran else size)
    if block_size * dtype.itemsize > MAX_IN_MEMORY_BYTES:
        raise IncomparableError("one is row-major and one column-major, and they are too large")
    for start in range(0, size, block_size):
        count = min(block_size, size - start)
        old_block = np.frombuffer(old_file.read(count * dtype.itemsize), dtype, count)
        new_block = np.frombuffer(new_file.read(count * dtype.itemsize), dtype, count)
        if is_fortran != new_is_fortran:
            new_block = new_block.reshape(shape, order="C" if is_fortran else "F").ravel(order)
        for label, old, new in _iter_fields(old_block, new_block):
            for offset in zip(*mask_differences(old, new, diff).nonzero(), strict=True):
                index = np.unravel_index(start + offset[0], shape or (1,), order)
                values = old[offset], new[offset]
                if old.dtype.kind not in "mM":
                    values = values[0].item(), values[1].item()
                diff.add_change(f"index {list(map(int, index))}{label}", *values)
    return True


def _iter_fields(old: Any, new: Any, label: str = "") -> Iterator[tuple[str, Any, Any]]:
    if not old.dtype.names:
        yield label, old, new
    for name in old.dtype.names or ():
        yield from _iter_fields(old[name], new[name], f"{label}, field {name!r}")
