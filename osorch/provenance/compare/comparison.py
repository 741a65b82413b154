"""Decides whether two results have the same bytes, the same data, or neither.

The files are untrusted. What cannot be read safely as data counts as different. Directories,
archives and notebooks contain other files, so they are compared here, recursively.
"""

import base64
import bz2
import gzip
import io
import lzma
import os
import re
import stat
import tarfile
import tempfile
import zipfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from osorch.contracts import limits
from osorch.contracts.manifest import Tolerance
from osorch.kernels.terminal import render_text
from osorch.provenance.compare import arrays, images, tables, text, values
from osorch.provenance.compare.diff import (
    Diff,
    DifferenceLimitReached,
    IncomparableError,
    read_bounded,
)

HASH_MISMATCH_MESSAGE = "Its hash differs, and the export lacks the old content."
_DEFAULT_TOLERANCE = Tolerance()
_FILE_TYPES = {stat.S_IFREG: "a file", stat.S_IFDIR: "a directory", stat.S_IFLNK: "a link"}
_DECOMPRESSORS: dict[str, Callable[[Path], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
}
_OUTPUT_SUFFIXES = {
    "image/png": ".png",
    "image/jpeg": ".jpg",
    "image/svg+xml": ".svg",
    "application/pdf": ".pdf",
}
_MEMORY_ADDRESS = re.compile(r" at 0x[0-9a-f]{6,16}(?=>)")


def compare_paths(
    old: Path, new: Path, filename: str, tolerance: Tolerance = _DEFAULT_TOLERANCE
) -> Diff:
    """Compare two files or directories. The suffix of `filename` selects the format."""
    diff = Diff(tolerance)
    with suppress(DifferenceLimitReached):
        _compare_files(old, new, filename, diff)
    return diff


def compare_json(old: Any, new: Any, tolerance: Tolerance = _DEFAULT_TOLERANCE) -> Diff:
    diff = Diff(tolerance)
    with suppress(DifferenceLimitReached):
        try:
            values.compare_values(old, new, diff)
        except RecursionError:
            diff.add_difference("it nests too deeply to compare")
    return diff


def _describe_file_type(path: Path) -> str:
    if not os.path.lexists(path):
        return "nothing"
    return _FILE_TYPES.get(stat.S_IFMT(path.lstat().st_mode), "a special file")


def _has_same_bytes(old: Path, new: Path) -> bool:
    if old.stat().st_size != new.stat().st_size:
        return False
    with old.open("rb") as old_file, new.open("rb") as new_file:
        while block := old_file.read(limits.MIB):
            if block != new_file.read(limits.MIB):
                return False
    return True


def _compare_files(old: Path, new: Path, filename: str, diff: Diff) -> None:
    file_type, suffix = _describe_file_type(old), os.path.splitext(filename)[1].lower()
    try:
        if len(diff.locations) > limits.JSON_DEPTH:
            raise IncomparableError(f"it nests deeper than {limits.JSON_DEPTH} levels")
        if file_type != _describe_file_type(new):
            diff.add_difference(f"{file_type} became {_describe_file_type(new)}")
        elif file_type == "a directory":
            _compare_directories(old, new, diff)
        elif file_type == "a link":
            diff.check_equal("target", os.readlink(old), os.readlink(new))
        elif file_type != "a file":
            raise IncomparableError(f"it is {file_type}")
        elif _has_same_bytes(old, new):
            return
        elif suffix in _DECOMPRESSORS:
            _compare_compressed(old, new, filename, diff)
        else:
            _COMPARATORS.get(suffix, text.compare_unknown)(old, new, diff)
    except DifferenceLimitReached:
        raise
    except Exception as error:  # Parsers raise many exception types on damaged files.
        cause = str(error).replace(str(old), "the old file").replace(str(new), "the new file")
        if isinstance(error, ImportError):
            cause = f"install {(error.name or 'its reader').replace('PIL', 'pillow')} for that"
        cause = cause or type(error).__name__
        diff.add_difference(f"it could not be compared as data: {cause:.200}")


def _iter_common_names(old: list[str], new: list[str], diff: Diff) -> Iterator[str]:
    """Yield the names in both lists, and record the others as differences."""
    old_names, new_names = set(old), set(new)
    if len(old_names) < len(old) or len(new_names) < len(new):
        raise IncomparableError("it contains a duplicate member name")
    for name in sorted(old_names | new_names):
        if name in old_names and name in new_names:
            yield name
        else:
            diff.add_difference(f"{name} was {'added' if name in new_names else 'removed'}")


def _compare_directories(old: Path, new: Path, diff: Diff) -> None:
    for name in _iter_common_names(os.listdir(old), os.listdir(new), diff):
        with diff.enter_location(name):
            _compare_files(old / name, new / name, name, diff)


def _compare_streams(old: Any, new: Any, filename: str, diff: Diff) -> None:
    """Compare two binary streams. `filename` selects the format, and is never used as a path."""
    with tempfile.TemporaryDirectory(prefix="osorch-compare-") as directory:
        paths = Path(directory, "old"), Path(directory, "new")
        for stream, path in zip((old, new), paths, strict=True):
            with stream, path.open("wb") as file:
                while block := stream.read(limits.MIB):
                    diff.count_unpacked(file.write(block))
        _compare_files(*paths, filename, diff)


def _compare_compressed(old: Path, new: Path, filename: str, diff: Diff) -> None:
    stem, suffix = os.path.splitext(filename.lower())
    with diff.enter_location("unpacked"):
        _compare_streams(_DECOMPRESSORS[suffix](old), _DECOMPRESSORS[suffix](new), stem, diff)
    diff.ignore_aspect("compression and embedded dates")


def _compare_zips(old: Path, new: Path, diff: Diff) -> None:
    with zipfile.ZipFile(old) as old_zip, zipfile.ZipFile(new) as new_zip:
        for name in _iter_common_names(old_zip.namelist(), new_zip.namelist(), diff):
            # An office document stores its dates in this member.
            filename = "core.xmp" if name == "docProps/core.xml" else name
            with diff.enter_location(name):
                _compare_streams(old_zip.open(name), new_zip.open(name), filename, diff)
    diff.ignore_aspect("compression and embedded dates")


def _compare_tars(old: Path, new: Path, diff: Diff) -> None:
    with tarfile.open(old, "r:") as old_tar, tarfile.open(new, "r:") as new_tar:
        indexes = [{member.name: member for member in tar} for tar in (old_tar, new_tar)]
        for name in _iter_common_names(old_tar.getnames(), new_tar.getnames(), diff):
            old_member, new_member = indexes[0][name], indexes[1][name]
            kinds = ((member.type, member.linkname) for member in (old_member, new_member))
            if diff.check_equal(f"kind of {name}", *kinds) and old_member.isfile():
                streams = old_tar.extractfile(old_member), new_tar.extractfile(new_member)
                with diff.enter_location(name):
                    _compare_streams(*streams, name, diff)
    diff.ignore_aspect("embedded dates and owners")


def _compare_notebooks(old: Path, new: Path, diff: Diff) -> None:
    old_cells, new_cells = (values.parse_json(read_bounded(path))["cells"] for path in (old, new))
    diff.check_equal("number of cells", len(old_cells), len(new_cells))
    for cell_number, (old_cell, new_cell) in enumerate(zip(old_cells, new_cells, strict=False), 1):
        with diff.enter_location(f"cell {cell_number}"):
            values.compare_values(_get_input(old_cell), _get_input(new_cell), diff, "cell")
            old_outputs, new_outputs = _normalize_outputs(old_cell), _normalize_outputs(new_cell)
            diff.check_equal("number of outputs", len(old_outputs), len(new_outputs))
            for output_number, pair in enumerate(zip(old_outputs, new_outputs, strict=False), 1):
                with diff.enter_location(f"output {output_number}"):
                    _compare_output(*pair, diff)
    diff.ignore_aspect("timings, counters, ids and other metadata")


def _get_input(cell: dict[str, Any]) -> dict[str, Any]:
    source, attachments = "".join(cell["source"]), cell.get("attachments") or {}
    return {"type": cell["cell_type"], "source": source, "attachments": attachments}


def _normalize_outputs(cell: dict[str, Any]) -> list[dict[str, Any]]:
    """Return each output's content by media type. Streams are joined: chunking is arbitrary."""
    streams: dict[str, list[str]] = {}
    bundles = []
    for output in cell.get("outputs", ()):
        if output["output_type"] == "stream":
            streams.setdefault(output["name"], []).extend(output["text"])
        elif output["output_type"] == "error":
            bundles.append({"error": f"{output['ename']}: {output['evalue']}"})
        else:
            bundles.append(output["data"])
    return [{name: render_text("".join(streams[name]))} for name in sorted(streams)] + bundles


def _compare_output(old: dict[str, Any], new: dict[str, Any], diff: Diff) -> None:
    if not diff.check_equal("kinds", sorted(old), sorted(new)):
        return
    for media_type, old_content in old.items():
        if old_content == new[media_type] or media_type.endswith("jupyter.widget-view+json"):
            continue
        if media_type.endswith("json"):
            values.compare_values(old_content, new[media_type], diff, media_type)
            continue
        texts = "".join(old_content), "".join(new[media_type])
        with diff.enter_location(media_type):
            if suffix := _OUTPUT_SUFFIXES.get(media_type):
                contents = map(str.encode if suffix == ".svg" else base64.b64decode, texts)
                old_stream, new_stream = map(io.BytesIO, contents)
                _compare_streams(old_stream, new_stream, f"output{suffix}", diff)
            elif media_type == "text/html":
                text.compare_texts(*texts, text.normalize_markup, diff)
            else:
                text.compare_texts(*texts, lambda output: _MEMORY_ADDRESS.sub("", output), diff)


_COMPARATORS: dict[str, Callable[[Path, Path, Diff], None]] = {
    ".npy": arrays.compare_arrays,
    ".ipynb": _compare_notebooks,
    ".png": images.compare_pngs,
    ".pdf": text.compare_pdfs,
    ".tar": _compare_tars,
    ".tgz": lambda old, new, diff: _compare_compressed(old, new, "archive.tar.gz", diff),
    **dict.fromkeys([".csv", ".tsv", ".tab"], tables.compare_delimited),
    **dict.fromkeys([".parquet", ".pq"], tables.compare_parquet),
    **dict.fromkeys([".json", ".geojson"], values.compare_json_files),
    **dict.fromkeys([".jsonl", ".ndjson"], values.compare_json_lines),
    **dict.fromkeys(images.SUFFIXES, images.compare_images),
    **dict.fromkeys([".svg", ".html", ".htm", ".xmp"], text.compare_markup),
    **dict.fromkeys([".eps", ".ps"], text.compare_postscript),
    **dict.fromkeys([".zip", ".npz", ".xlsx", ".docx", ".pptx"], _compare_zips),
}
