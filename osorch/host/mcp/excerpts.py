"""Reads a bounded excerpt of an artifact's content."""

import asyncio
import base64
import codecs
import sys
from pathlib import Path

from osorch.contracts.operations.mcp import Excerpt, ReadArtifact
from osorch.contracts.operations.table import Caller
from osorch.host.mcp import bounds
from osorch.host.mcp.bounds import MAX_REPLY_CHARACTERS, truncate_text
from osorch.service.artifact_service import ArtifactService, get_path

_MAX_CHARACTERS = MAX_REPLY_CHARACTERS - 1000
_PAGE_BYTES = 16_000
_PAGE_FILES = 100
_TABLE_TIMEOUT_SECONDS = 20
_TABLE_READER = Path(__file__).with_name("table_head.py")
_KERNEL_HINT = "Read it with run_cell, or pass it to a child."


async def read_excerpt(service: ArtifactService, caller: Caller, request: ReadArtifact) -> Excerpt:
    artifact = service.get_artifact(request.artifact_id, caller)
    await service.verify_content(artifact)
    path = get_path(artifact)
    start = request.start
    title = f"{artifact.filename}, {artifact.size:,} bytes."
    if artifact.kind == "folder":
        return Excerpt(text=f"{title}\n{await asyncio.to_thread(_list_directory, path, start)}")
    if artifact.filename.lower().endswith((".parquet", ".npy")):
        return Excerpt(text=f"{title}\n{await _read_table(path, artifact.filename, start)}")
    return await asyncio.to_thread(_read_file, path, title, start, artifact.size)


def _list_directory(directory: Path, start: int) -> str:
    paths = (parent / name for parent, _, filenames in directory.walk() for name in filenames)
    names = sorted(str(path.relative_to(directory)) for path in paths)
    page = names[start : start + _PAGE_FILES + 1]
    footer = [f"[There are more from start={start + _PAGE_FILES}.]"] * (len(page) > _PAGE_FILES)
    return truncate_text("\n".join(page[:_PAGE_FILES] + footer), _MAX_CHARACTERS)


def _read_file(path: Path, title: str, start: int, size: int) -> Excerpt:
    with path.open("rb") as file:
        header = file.read(_PAGE_BYTES)
        if bounds.detect_image_type(header):
            content = header + file.read(bounds.MAX_IMAGE_BYTES)
            return Excerpt(text=title, image=base64.b64encode(content).decode())
        if b"\0" in header:
            return Excerpt(text=f"{title} It is not UTF-8 text. {_KERNEL_HINT}")
        file.seek(min(start, size))
        page = file.read(_PAGE_BYTES)
    is_last = start + len(page) >= size
    text, byte_count = codecs.utf_8_decode(page, "backslashreplace", is_last)
    footer = "" if is_last else f"\n[There is more from start={start + byte_count}.]"
    return Excerpt(text=f"{title}\n{truncate_text(text, _MAX_CHARACTERS)}{footer}")


async def _read_table(path: Path, filename: str, start: int) -> str:
    """Read in a subprocess, since a damaged file can exhaust or crash its parser."""
    reader = await asyncio.create_subprocess_exec(
        *(sys.executable, "-P", _TABLE_READER, path, filename.lower(), str(start)),
        stdin=asyncio.subprocess.DEVNULL,
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.DEVNULL,
        env={"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "PYTHONUTF8": "1"},
    )
    try:
        output, _ = await asyncio.wait_for(reader.communicate(), _TABLE_TIMEOUT_SECONDS)
    except TimeoutError:
        output = b""
    finally:
        if reader.returncode is None:
            reader.kill()
    text = output.decode(errors="replace") or f"It cannot be shown here. {_KERNEL_HINT}"
    return truncate_text(text, _MAX_CHARACTERS)
