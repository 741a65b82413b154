"""Converts an operation's result or error into a tool's reply of bounded size."""

import asyncio
import base64
import re
import struct
from typing import Any

import pydantic_core
from mcp.types import CallToolResult, ImageContent, TextContent

from osorch.contracts.operations.mcp import Excerpt
from osorch.contracts.results import ArtifactInfo, Results, Submission
from osorch.contracts.transcript import CellStatus
from osorch.formats.text import strip_escape_sequences
from osorch.host.mcp import bounds
from osorch.host.mcp.bounds import MAX_REPLY_CHARACTERS, dump_json, fit_json, truncate_text
from osorch.host.mcp.children import fit_nested_results, render_results

_ARTIFACT_FIELDS = ("id", "name", "filename", "kind", "format", "size", "origin", "description")
_MAX_FIGURES = 6
_MAX_PIXELS = 8000
# IPython's text for an object that has only a rich representation.
_PLACEHOLDER = re.compile(r"<[\w.]+ object>")


async def build_reply(tool: str, result: Any, fields: dict[str, Any]) -> CallToolResult:
    if isinstance(result, CellStatus):
        outputs = result.cell.outputs
        is_small = len(outputs) < 10 and all(len(str(output)) < 50_000 for output in outputs)
        return _render_cell(result) if is_small else await asyncio.to_thread(_render_cell, result)
    if isinstance(result, Excerpt):
        image = _decode_image(result.image) if result.image else ""
        if isinstance(image, ImageContent):
            return _build_result(result.text, image)
        return _build_result(f"{result.text} It is not shown: {image}." if image else result.text)
    data = await asyncio.to_thread(_fit_result, tool, result, fields)
    is_rejected = isinstance(result, Submission) and not result.accepted
    return _build_result(dump_json(data), structured_content=data, is_error=is_rejected)


def build_error_reply(message: str) -> CallToolResult:
    return _build_result(truncate_text(message), is_error=True)


def _build_result(text: str, *images: ImageContent, **fields: Any) -> CallToolResult:
    return CallToolResult(content=[TextContent(text=text), *images], **fields)


def _fit_result(tool: str, result: Any, fields: dict[str, Any]) -> dict[str, Any]:
    if isinstance(result, ArtifactInfo):
        result = _describe_artifact(result)
    elif isinstance(result, list) and all(isinstance(item, ArtifactInfo) for item in result):
        return _fit_artifact_page(result, fields.get("start", 0))
    # A round trip through text, since JSON must carry NaN as a string.
    data = pydantic_core.from_json(pydantic_core.to_json(result, inf_nan_mode="strings"))
    if isinstance(result, Results):
        return render_results(data, has_payloads=tool != "children")
    data = fit_nested_results(data)
    return data if isinstance(data, dict) else {"result": data}


def _describe_artifact(artifact: ArtifactInfo) -> dict[str, Any]:
    fields = {name: getattr(artifact, name) for name in (*_ARTIFACT_FIELDS, "sha256")}
    fields["in_kernel"] = artifact.path
    return {name: value for name, value in fields.items() if value is not None}


def _fit_artifact_page(artifacts: list[ArtifactInfo], start: int) -> dict[str, Any]:
    page: list[dict[str, Any]] = []
    remaining = MAX_REPLY_CHARACTERS - 100
    for artifact in artifacts:
        row = fit_json(_describe_artifact(artifact) | {"session_id": artifact.session_id}, 2000)
        if (remaining := remaining - len(dump_json(row)) - 1) < 0:
            return {"artifacts": page, "note": f"There are more from start={start + len(page)}."}
        page.append(row)
    return {"artifacts": page}


def _render_cell(status: CellStatus) -> CallToolResult:
    cell = status.cell
    figures: list[ImageContent] = []
    texts = [_render_output(output, figures) for output in cell.outputs]
    printed = "\n".join(text.removesuffix("\n") for text in texts if text)
    footer = [truncate_text(_emulate_terminal(cell.error or ""), MAX_REPLY_CHARACTERS // 3)]
    if cell.files:
        footer.append(f"[Files written: {truncate_text(', '.join(cell.files), 1000)}]")
    if not status.finished:
        footer.append("[The cell is still running. Wait for it or interrupt it with poll_cell.]")
    elif cell.status == "interrupted":
        footer.append("[The cell was interrupted. The kernel keeps its variables.]")
    max_length = MAX_REPLY_CHARACTERS - sum(map(len, footer)) - 100
    if len(printed) > max_length:
        footer.insert(0, "[The record keeps the rest. Print less, or save it to a file.]")
    parts = [truncate_text(printed, max_length), *footer]
    text = "\n".join(filter(None, parts)) or "[No output]"
    return _build_result(text, *figures, is_error=cell.status in ("error", "died"))


def _render_output(output: dict[str, Any], figures: list[ImageContent]) -> str:
    if output["output_type"] == "stream":
        return _emulate_terminal(output["text"])
    data = output.get("data", {})
    if mime_type := next((name for name in bounds.IMAGE_SIGNATURES if name in data), None):
        if len(figures) == _MAX_FIGURES:
            return f"[A figure is not shown: a cell shows {_MAX_FIGURES} at most.]"
        figure = _decode_image(data[mime_type])
        if isinstance(figure, str):
            return f"[A figure is not shown: {figure}.]"
        figures.append(figure)
        return f"[Figure {len(figures)}]"
    text = data.get("text/plain", "")
    if not text or _PLACEHOLDER.fullmatch(text):
        rich_types = ("text/markdown", "text/latex", "application/json", "text/html")
        text = next((data[mime_type] for mime_type in rich_types if mime_type in data), text)
    if data and not text:
        return f"[An output of type {', '.join(data)} is not shown. Draw figures as PNG.]"
    return _emulate_terminal(text if isinstance(text, str) else dump_json(text))


def _emulate_terminal(text: str) -> str:
    """Return `text` without escape sequences, and with only a progress bar's final state."""
    text = strip_escape_sequences(text)
    if "\r" not in text:
        return text
    return "\n".join(line.rstrip("\r").rpartition("\r")[2] for line in text.split("\n"))


def _decode_image(encoded: str) -> ImageContent | str:
    """Return the image, or why a provider would reject it, which would end the conversation."""
    try:
        content = base64.b64decode(encoded)
    except ValueError:
        content = b""
    if not (mime_type := bounds.detect_image_type(content)) or len(content) < 24:
        return "it is no PNG, JPEG or GIF"
    sides = struct.unpack(">II", content[16:24]) if mime_type == "image/png" else (0, 0)
    if len(content) > bounds.MAX_IMAGE_BYTES or max(sides) > _MAX_PIXELS:
        max_mib = bounds.MAX_IMAGE_BYTES >> 20
        return f"it is over {max_mib} MiB or {_MAX_PIXELS} pixels; draw it smaller"
    return ImageContent(data=base64.b64encode(content).decode(), mime_type=mime_type)
