"""Selects the images and tables that children produced, within a size budget for the page."""

import csv
import json
import re
from base64 import b64decode, b64encode
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

lazy import pyarrow.parquet as pq

from osorch.contracts.limits import MIB
from osorch.contracts.manifest import ArtifactRecord, SessionRecord
from osorch.formats.text import truncate_end
from osorch.provenance.compare.tables import guess_delimiter
from osorch.provenance.report.formatting import format_value

MAX_TOTAL_IMAGE_BYTES = 12 * MIB
"""In base64, the page still fits in an email attachment."""
_MAX_IMAGE_BYTES = 3 * MIB
_MAX_NOTEBOOK_BYTES = 64 * MIB
_MAX_IMAGES_PER_CHILD, _MAX_TABLES_PER_CHILD, _MAX_TABLES = 12, 4, 60
_MAX_ROWS = 25
"""A longer table is seldom a result, and often personal data, so none of it is displayed."""
_MAX_COLUMNS = 10
_LONG_FRACTION = re.compile(r"-?[0-9]{1,15}\.[0-9]{7,30}(e[-+]?[0-9]{1,3})?")
_IMAGE_TYPES = {
    ".png": "image/png",
    ".jpg": "image/jpeg",
    ".jpeg": "image/jpeg",
    ".gif": "image/gif",
    ".webp": "image/webp",
    ".svg": "image/svg+xml",
}


@dataclass
class Previews:
    images: list[tuple[str, str]] = field(default_factory=list)
    """Captions and data URLs. In an `img` element, an SVG's scripts and links are inert."""
    tables: list[tuple[str, list[list[str]]]] = field(default_factory=list)
    """Captions and rows, with the header first."""
    omitted_image_count: int = 0

    def add_image(self, caption: str, media_type: str, content: bytes) -> None:
        self.images.append((caption, f"data:{media_type};base64,{b64encode(content).decode()}"))


class PreviewBuilder:
    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._remaining_bytes, self._remaining_tables = MAX_TOTAL_IMAGE_BYTES, _MAX_TABLES

    def build_previews(self, child: SessionRecord, artifacts: list[ArtifactRecord]) -> Previews:
        previews, image_stems = Previews(), set[Path]()
        for artifact in artifacts:
            if not artifact.path or artifact.kind != "file":
                continue
            path = self._directory / artifact.path
            caption = artifact.filename + " (stale)" * artifact.stale
            caption += " (written by the agent, not computed)" * (artifact.origin == "authored")
            if media_type := _IMAGE_TYPES.get(path.suffix.lower()):
                stem = Path(artifact.filename).with_suffix("")  # It may exist in several formats.
                if stem not in image_stems and self._reserve_image(previews, artifact.size):
                    image_stems.add(stem)
                    previews.add_image(caption, media_type, path.read_bytes())
            elif self._remaining_tables and len(previews.tables) < _MAX_TABLES_PER_CHILD:
                with suppress(Exception):  # An unreadable file is still listed.
                    self._add_table(previews, caption, _read_first_rows(path))
        # A figure is often both saved and displayed, so cell outputs are only a fallback.
        if not (previews.images or previews.omitted_image_count):
            with suppress(ValueError, LookupError, TypeError):
                for caption, media_type, content in self._iter_displayed_images(child):
                    if self._reserve_image(previews, len(content)):
                        previews.add_image(caption, media_type, content)
        return previews

    def _reserve_image(self, previews: Previews, size: int) -> bool:
        is_small = size <= min(_MAX_IMAGE_BYTES, self._remaining_bytes)
        if is_small and len(previews.images) < _MAX_IMAGES_PER_CHILD:
            self._remaining_bytes -= size
            return True
        previews.omitted_image_count += 1
        return False

    def _iter_displayed_images(self, child: SessionRecord) -> Iterator[tuple[str, str, bytes]]:
        if not (record := child.replay_record or child.record):
            return
        path = self._directory / record
        raw = path.read_bytes() if path.stat().st_size <= _MAX_NOTEBOOK_BYTES else b""
        if b'"image/' not in raw:
            return
        stale = " (stale)" * bool(child.stale)
        for cell in json.loads(raw)["cells"]:
            for bundle in (output.get("data", {}) for output in cell.get("outputs", ())):
                if media_type := next(filter(bundle.__contains__, _IMAGE_TYPES.values()), None):
                    text = "".join(bundle[media_type])
                    content = text.encode() if media_type.endswith("xml") else b64decode(text)
                    yield f"Shown by cell [{cell['execution_count']}]{stale}", media_type, content

    def _add_table(self, previews: Previews, caption: str, rows: list[list[str]]) -> None:
        if 0 < len(rows) <= _MAX_ROWS + 1:
            self._remaining_tables -= 1
            cells = [[truncate_end(cell, 60) for cell in row[:_MAX_COLUMNS]] for row in rows]
            caption += ", the first columns" if len(rows[0]) > _MAX_COLUMNS else ""
            previews.tables.append((caption, cells))


def _format_field(text: str) -> str:
    return format_value(float(text)) if _LONG_FRACTION.fullmatch(text) else text


def _read_first_rows(path: Path) -> list[list[str]]:
    suffix = path.suffix.lower()
    if suffix in (".csv", ".tsv"):
        with path.open(encoding="utf-8-sig", errors="replace", newline="") as file:
            lines = file.read(MIB).splitlines(keepends=True)
        rows = filter(None, csv.reader(lines, delimiter=guess_delimiter(lines[0])))
        return [[*map(_format_field, row)] for row in islice(rows, _MAX_ROWS + 2)]
    if suffix != ".parquet":
        return []
    with pq.ParquetFile(path) as file:
        groups = map(file.metadata.row_group, range(file.num_row_groups))
        if file.metadata.num_rows > _MAX_ROWS or sum(item.total_byte_size for item in groups) > MIB:
            return []
        table = file.read(use_threads=False)
    # A frame's index is stored last, and displayed first.
    layout = json.loads((table.schema.metadata or {}).get(b"osorch", b"{}"))
    index = layout.get("index", {"range": []})
    order, split = list(range(table.num_columns)), 0 if "range" in index else -len(index["names"])
    table = table.select((order[split:] + order[:split])[: _MAX_COLUMNS + 1])
    columns = (map(format_value, column.to_pylist()) for column in table.columns)
    return [table.column_names, *map(list, zip(*columns, strict=True))]
