"""Builds a cell's valid nbformat outputs from a kernel's messages, in bounded memory."""

import copy
import re
from collections import defaultdict, deque
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any, NamedTuple

from osorch.contracts.execution import Cell
from osorch.formats.text import strip_escape_sequences
from osorch.kernels.terminal import TerminalBuffer

# Each limit applies to the head of a cell's outputs, and again to the tail.
MAX_TEXT_CHARACTERS = 512 << 10
_MAX_RICH_BYTES = 32 << 20
_MAX_RICH_OUTPUTS = 1000
_MAX_JSON_DEPTH = 60
_CHUNK_CHARACTERS = 1 << 14
_JSON_MIME_TYPE = re.compile(r"application/(.*\+)?json")


def _sanitize_json(value: Any, depth: int = 0) -> Any:
    """Replace lone surrogates and excessive nesting, which cannot be stored."""
    if isinstance(value, str):
        return value if value.isascii() else value.encode(errors="replace").decode()
    if depth > _MAX_JSON_DEPTH:
        return None
    if isinstance(value, dict):
        return {_sanitize_json(key): _sanitize_json(item, depth + 1) for key, item in value.items()}
    return [_sanitize_json(item, depth + 1) for item in value] if isinstance(value, list) else value


def _get_dict(content: dict[str, Any], key: str) -> dict[str, Any]:
    return value if isinstance(value := content.get(key), dict) else {}


def _build_bundle(content: dict[str, Any]) -> dict[str, Any]:
    data = {}
    for mime_type, value in _get_dict(content, "data").items():
        if isinstance(value, str) or _JSON_MIME_TYPE.fullmatch(mime_type):
            data[mime_type] = value
        elif isinstance(value, list):
            data[mime_type] = "".join(map(str, value))
    return {"data": data, "metadata": _get_dict(content, "metadata")}


def _build_stream_output(stream: str, text: str) -> dict[str, Any]:
    return {"output_type": "stream", "name": stream, "text": text}


class _OutputChunk(NamedTuple):
    output: dict[str, Any]
    text_length: int = 0
    rich_bytes: int = 0
    display_id: str | None = None


@dataclass
class _ChunkQueue:
    chunks: deque[_OutputChunk] = field(default_factory=deque)
    text_length: int = 0
    rich_bytes: int = 0
    rich_count: int = 0

    def update_totals(self, chunk: _OutputChunk, sign: int) -> None:
        self.text_length += sign * chunk.text_length
        self.rich_bytes += sign * chunk.rich_bytes
        self.rich_count += sign * bool(chunk.rich_bytes)

    def exceeds_limits(self) -> bool:
        has_excess_rich = self.rich_bytes > _MAX_RICH_BYTES or self.rich_count > _MAX_RICH_OUTPUTS
        return has_excess_rich or self.text_length > MAX_TEXT_CHARACTERS


class OutputBuffer:
    def __init__(self, execution_count: int | None = None) -> None:
        self._execution_count = execution_count
        self._updates: dict[str, dict[str, Any]] = {}
        self._update_sizes: dict[str, int] = {}
        self._widgets: dict[str, Any] = {}
        self.traceback = ""
        self._clear_outputs()

    def _clear_outputs(self) -> None:
        self._head, self._tail = _ChunkQueue(), _ChunkQueue()
        self._is_head_full = self._is_clear_pending = False
        self._dropped_count = 0
        self._terminals: defaultdict[str, TerminalBuffer] = defaultdict(TerminalBuffer)

    def add_text(self, stream: str, text: str) -> None:
        if text and self._is_clear_pending:
            self._clear_outputs()
        self._add_final_text(stream, self._terminals[stream].write_text(text))

    def _add_final_text(self, stream: str, text: str) -> None:
        for start in range(0, len(text), _CHUNK_CHARACTERS):
            chunk = text[start : start + _CHUNK_CHARACTERS]
            self._add_chunk(_OutputChunk(_build_stream_output(stream, chunk), len(chunk)))

    def _flush_terminals(self) -> None:
        terminals, self._terminals = self._terminals, defaultdict(TerminalBuffer)
        for stream, terminal in terminals.items():
            self._add_final_text(stream, terminal.get_text())

    def _add_rich_output(self, output: dict[str, Any], size: int, display_id: str | None) -> None:
        if self._is_clear_pending:
            self._clear_outputs()
        self._flush_terminals()
        self._add_chunk(_OutputChunk(output, 0, size, display_id))

    def add_message(self, msg_type: str, content: dict[str, Any], size: int) -> None:
        content = _sanitize_json(content)
        if isinstance(content.get("dropped"), int):
            self._flush_terminals()
            self._dropped_count += abs(content["dropped"])
            self._is_head_full = True
        elif msg_type == "stream":
            stream = "stderr" if content.get("name") == "stderr" else "stdout"
            self.add_text(stream, str(content.get("text", "")))
        elif msg_type == "widget_models":
            self._widgets = _get_dict(content, "models")
        elif msg_type == "clear_output":
            self._is_clear_pending = True
            if not content.get("wait"):
                self._clear_outputs()
        elif msg_type == "error":
            name, value = str(content.get("ename", "Error")), str(content.get("evalue", ""))
            traceback = content.get("traceback")
            lines = list(map(str, traceback)) if isinstance(traceback, list) else []
            self.traceback = strip_escape_sequences("\n".join(lines)).strip() or f"{name}: {value}"
            output = {"output_type": msg_type, "ename": name, "evalue": value, "traceback": lines}
            self._add_rich_output(output, size, None)
        elif msg_type in ("display_data", "execute_result", "update_display_data"):
            bundle = _build_bundle(content)
            display_id = _get_dict(content, "transient").get("display_id")
            if display_id := display_id if isinstance(display_id, str) else None:
                self._update_display(display_id, bundle, size)
            if msg_type == "execute_result":
                bundle = {**bundle, "execution_count": self._execution_count}
            if msg_type != "update_display_data":
                self._add_rich_output({"output_type": msg_type, **bundle}, size, display_id)

    def _update_display(self, display_id: str, bundle: dict[str, Any], size: int) -> None:
        self._updates.pop(display_id, None)
        self._updates[display_id], self._update_sizes[display_id] = bundle, size
        while len(self._updates) > 2 * _MAX_RICH_OUTPUTS or (
            len(self._updates) > 1 and sum(self._update_sizes.values()) > 2 * _MAX_RICH_BYTES
        ):
            oldest_id = next(iter(self._updates))
            del self._updates[oldest_id], self._update_sizes[oldest_id]

    def _add_chunk(self, chunk: _OutputChunk) -> None:
        if not self._is_head_full:
            self._head.update_totals(chunk, 1)
            self._is_head_full = self._head.exceeds_limits()
            if not self._is_head_full:
                self._head.chunks.append(chunk)
                return
        self._tail.chunks.append(chunk)
        self._tail.update_totals(chunk, 1)
        while self._tail.exceeds_limits():
            oldest_chunk = self._tail.chunks.popleft()
            self._tail.update_totals(oldest_chunk, -1)
            self._dropped_count += oldest_chunk.text_length + oldest_chunk.rich_bytes

    def list_streams(self) -> list[tuple[str, str]]:
        """Return the stream name and the text of each stream output."""
        outputs = self.fill_cell(Cell(source="")).outputs
        return [(output["name"], output["text"]) for output in outputs if "text" in output]

    def fill_cell(self, cell: Cell) -> Cell:
        """Set the outputs of `cell` to those received so far, and return it."""
        snapshot = copy.copy(self)  # A running cell may still edit the text in the terminals.
        snapshot._head = replace(self._head, chunks=self._head.chunks.copy())
        snapshot._tail = replace(self._tail, chunks=self._tail.chunks.copy())
        snapshot._flush_terminals()
        chunks = list(snapshot._head.chunks)
        if dropped_count := snapshot._dropped_count:
            notice = f"\n[osorch truncated the output: {dropped_count:,} characters left out]\n"
            chunks.append(_OutputChunk(_build_stream_output("stderr", notice)))
        chunks += snapshot._tail.chunks
        outputs: list[dict[str, Any]] = []
        displays: dict[str, list[int]] = {}
        for is_text, group in groupby(chunks, lambda chunk: chunk.text_length > 0):
            if is_text:
                outputs += _merge_streams([chunk.output for chunk in group])
                continue
            for chunk in group:
                if chunk.display_id:
                    displays.setdefault(chunk.display_id, []).append(len(outputs))
                outputs.append(chunk.output | self._updates.get(chunk.display_id or "", {}))
        cell.outputs, cell.displays, cell.truncated = outputs, displays, bool(dropped_count)
        cell.display_updates, cell.widgets = dict(self._updates), self._widgets
        return cell


def _merge_streams(outputs: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The two streams race, so between rich outputs stdout always comes first."""
    return [
        _build_stream_output(stream, text)
        for stream in ("stdout", "stderr")
        if (text := "".join(output["text"] for output in outputs if output["name"] == stream))
    ]
