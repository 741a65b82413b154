"""Compares raster images by their pixels."""

import hashlib
import struct
from pathlib import Path
from typing import Any

lazy from PIL import Image, ImageChops

from osorch.provenance.compare.diff import Diff, IncomparableError, read_bounded

SUFFIXES = (".jpg", ".jpeg", ".gif", ".bmp", ".tif", ".tiff", ".webp")
_MAX_PIXELS = 64_000_000
_FORMATS = ("PNG", "JPEG", "GIF", "BMP", "TIFF", "WEBP")
_PNG_METADATA_CHUNKS = (b"tIME", b"tEXt", b"zTXt", b"iTXt", b"eXIf")
_BITS_PER_SAMPLE_TAG, _ORIENTATION_TAG = 258, 274
_TIFF_STORAGE_TAGS = (259, 273, 278, 279, 305, 306, 317, 324, 325)
"""Compression, strips, tiles, software and date. Other tags give scale and georeference."""


def compare_pngs(old: Path, new: Path, diff: Diff) -> None:
    """Compare without Pillow in the common case, in which only metadata chunks differ."""
    if _hash_without_metadata(read_bounded(old)) == _hash_without_metadata(read_bounded(new)):
        diff.ignore_aspect("embedded dates and notes")
    else:
        compare_images(old, new, diff)


def _hash_without_metadata(png: bytes) -> bytes:
    digest, offset = hashlib.sha256(png[:8]), 8
    while offset + 8 <= len(png):
        length, chunk_type = struct.unpack_from(">I4s", png, offset)
        if chunk_type not in _PNG_METADATA_CHUNKS or png[1:4] != b"PNG":
            digest.update(png[offset : offset + length + 12])
        offset += length + 12
    digest.update(png[offset:])
    return digest.digest()


def compare_images(old_path: Path, new_path: Path, diff: Diff) -> None:
    with Image.open(old_path, "r", _FORMATS) as old, Image.open(new_path, "r", _FORMATS) as new:
        frame_count = getattr(old, "n_frames", 1)
        if not diff.check_equal("number of frames", frame_count, getattr(new, "n_frames", 1)):
            return
        for index in range(frame_count):
            old.seek(index)
            new.seek(index)
            label = f"frame {index + 1}: " if frame_count > 1 else ""
            if diff.check_equal(f"{label}size", old.size, new.size):
                diff.check_equal(f"{label}properties", _get_properties(old), _get_properties(new))
                frames = _decode_frame(old, old_path, diff), _decode_frame(new, new_path, diff)
                _compare_pixels(*frames, label, diff)
    diff.ignore_aspect("compression, embedded dates and notes")


def _get_properties(image: Any) -> dict[Any, Any]:
    all_tags = getattr(image, "tag_v2", {})
    tags = {tag: repr(value) for tag, value in all_tags.items() if tag not in _TIFF_STORAGE_TAGS}
    rendering = {key: image.info.get(key) for key in ("duration", "gamma", "icc_profile")}
    return tags | rendering | {"orientation": image.getexif().get(_ORIENTATION_TAG, 1)}


def _decode_frame(image: Any, path: Path, diff: Diff) -> Any:
    pixel_count = image.width * image.height
    if pixel_count > _MAX_PIXELS:
        raise IncomparableError(f"it has over {_MAX_PIXELS:,} pixels")
    diff.count_unpacked(4 * pixel_count)
    if image.mode.startswith(("I", "F", "CMYK")):
        return image.copy()
    bit_depth = max(getattr(image, "tag_v2", {}).get(_BITS_PER_SAMPLE_TAG, [8]))
    if image.format == "PNG":
        with path.open("rb") as file:
            bit_depth = file.read(25)[24]
    if bit_depth > 8:
        raise IncomparableError(f"Pillow reads only 8 of its {bit_depth} bits per channel")
    return image.convert("RGBA")


def _compare_pixels(old: Any, new: Any, label: str, diff: Diff) -> None:
    if not diff.check_equal(f"{label}pixel format", old.mode, new.mode):
        return
    buffers = old.tobytes(), new.tobytes()
    if buffers[0] == buffers[1]:
        return
    pixel_bytes = len(buffers[0]) // (old.width * old.height)
    planes = (Image.frombytes("L", (old.width * pixel_bytes, old.height), raw) for raw in buffers)
    left, top, right, bottom = ImageChops.difference(*planes).getbbox() or (0, 0, 0, 0)
    diff.add_difference(
        f"{label}pixels differ in the box from ({left // pixel_bytes}, {top}) "
        f"to ({(right - 1) // pixel_bytes}, {bottom - 1}) of {old.width} x {old.height}"
    )
