"""Compares text, and documents that are text apart from their dates and random identifiers."""

import io
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from itertools import zip_longest
from pathlib import Path

from osorch.contracts.limits import MIB
from osorch.provenance.compare.diff import (
    MAX_IN_MEMORY_BYTES,
    Diff,
    IncomparableError,
    find_first_difference,
    read_bounded,
)

_MAX_LINE_LENGTH = 64 * MIB
_UUID = r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}"
_RANDOM_ID = rf"{_UUID}|(?:[a-z]|image|Im_image|htmlwidget-)[0-9a-f]{{10,32}}"
_ID_DEFINITION = re.compile(rf'\sid="({_RANDOM_ID})"')
_ID_USE = re.compile(rf'(\sid="|url\(#|href="#|data-for="|(?:ById|Plot)\(\s*")({_RANDOM_ID})')
_STYLER_ID = re.compile(r'(#|\sid=")(T_[0-9a-f]{5})(?=[_" ])')
_DATE_ELEMENT = re.compile(
    r"<(dc:date|dcterms:(?:created|modified)|xmp:\w+Date|xmpMM:\w+ID)\b[^<>]{0,200}>[^<]{0,200}</\1>"
)
_POSTSCRIPT_DATE = re.compile(r"(?m)^%%CreationDate:.*")
_PDF_VOLATILE_FIELDS = re.compile(
    r"/(?:CreationDate|ModDate)\s*\([^()]{0,80}\)|/ID\s*\[[^\[\]]{0,200}\]|/Length \d+"
    r"|\d{10} \d{5} [nf]|startxref\s+\d+"
)


def iter_lines(path: Path) -> Iterator[str]:
    with path.open(encoding="utf-8-sig", errors="surrogateescape", newline="") as file:
        while line := file.readline(_MAX_LINE_LENGTH):
            if len(line) == _MAX_LINE_LENGTH:
                raise IncomparableError(f"a line is over {_MAX_LINE_LENGTH // MIB} MiB")
            yield line


def _compare_lines(old_lines: Iterable[str], new_lines: Iterable[str], diff: Diff) -> None:
    for number, (old, new) in enumerate(zip_longest(old_lines, new_lines), 1):
        if old is None or new is None:
            change = "added" if new else "removed"
            diff.add_difference(f"line {number} and any after it were {change}: {new or old!s:.80}")
            return
        diff.check_equal(f"line {number}", old, new)


def compare_texts(old: str, new: str, normalize: Callable[[str], str], diff: Diff) -> None:
    old_lines, new_lines = (io.StringIO(normalize(text), newline="") for text in (old, new))
    _compare_lines(old_lines, new_lines, diff)


def compare_unknown(old: Path, new: Path, diff: Diff) -> None:
    """Locate the difference between two files of unknown format whose bytes differ."""
    difference_count, offset = len(diff.differences), 0
    with old.open("rb") as old_file, new.open("rb") as new_file:
        old_block, new_block = old_file.read(MIB), new_file.read(MIB)
        if b"\0" not in old_block + new_block:
            _compare_lines(iter_lines(old), iter_lines(new), diff)
        if len(diff.differences) > difference_count:
            return
        while old_block and old_block == new_block:
            offset += MIB
            old_block, new_block = old_file.read(MIB), new_file.read(MIB)
    offset += find_first_difference(old_block, new_block)
    diff.add_difference(f"the bytes differ from offset {offset}")
    diff.check_equal("size", old.stat().st_size, new.stat().st_size)


def normalize_markup(text: str) -> str:
    """Replace generated element ids with their index in order of appearance."""
    ids = {name: index for index, name in enumerate(dict.fromkeys(_ID_DEFINITION.findall(text)))}
    text = _ID_USE.sub(lambda use: f"{use[1]}<{ids[use[2]]}>" if use[2] in ids else use[0], text)
    tables: dict[str, int] = {}
    return _STYLER_ID.sub(lambda use: f"{use[1]}T<{tables.setdefault(use[2], len(tables))}>", text)


def _read_text(path: Path) -> str:
    return read_bounded(path).decode(errors="surrogateescape")


def compare_markup(old: Path, new: Path, diff: Diff) -> None:
    texts = _read_text(old), _read_text(new)
    compare_texts(*texts, lambda text: _DATE_ELEMENT.sub("", normalize_markup(text)), diff)
    diff.ignore_aspect("embedded dates and generated ids")


def compare_postscript(old: Path, new: Path, diff: Diff) -> None:
    texts = _read_text(old), _read_text(new)
    compare_texts(*texts, lambda text: _POSTSCRIPT_DATE.sub("", text), diff)
    diff.ignore_aspect("embedded dates")


def compare_pdfs(old: Path, new: Path, diff: Diff) -> None:
    pairs = zip_longest(_iter_pdf_parts(old), _iter_pdf_parts(new), fillvalue=("the end", ""))
    for old_part, new_part in pairs:
        if old_part != new_part:
            return diff.add_change(old_part[0], old_part[1], new_part[1])
    return diff.ignore_aspect("embedded dates and generated ids")


def _iter_pdf_parts(path: Path) -> Iterator[tuple[str, str]]:
    """Yield each object's dictionary and stream. Dates count only in streams that draw pages."""
    for part in read_bounded(path).decode("latin-1").split("endobj"):
        header, _, stream = part.partition("stream")
        number = re.search(r"(\d{1,10}) \d{1,5} obj", header[:1000])
        location = f"PDF object {number[1]}" if number else "PDF trailer"
        object_type = re.search(r"/Type\s*/(\w+)", header)
        if object_type and object_type[1] == "XRef":
            continue
        yield location, _PDF_VOLATILE_FIELDS.sub("", header)
        if stream and "/FlateDecode" in header:
            inflater, deflated = zlib.decompressobj(), stream.lstrip("\r\n").encode("latin-1")
            inflated = inflater.decompress(deflated, MAX_IN_MEMORY_BYTES)
            stream = inflated.decode("latin-1") if inflater.eof else stream
        if object_type and object_type[1] in ("ObjStm", "Metadata"):
            stream = _DATE_ELEMENT.sub("", _PDF_VOLATILE_FIELDS.sub("", stream))
        yield f"{location}, content", stream
