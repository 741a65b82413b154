"""Converts a Quarto document to a notebook with `quarto convert`.

Quarto runs confined, without the network, on a copy in an empty directory. The copy has none of
the document's YAML header, so no `_quarto.yml`, extension or filter is loaded.
"""

import asyncio
import json
import os
import re
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

lazy import yaml

from osorch.contracts import limits
from osorch.contracts.errors import InvalidRequest
from osorch.contracts.results import ArtifactInfo
from osorch.formats.files import FileSource
from osorch.formats.notebook_writer import Notebook
from osorch.kernels.local import LocalPlacement
from osorch.service.artifact_service import get_path

_TIMEOUT_SECONDS = 120
_HEADER = re.compile(r"\s*---[ \t]*\n(.*?\n)??(?:---|\.\.\.)[ \t]*(?:\n|$)", re.DOTALL)
_CHUNK_LANGUAGE = re.compile(r"^[ \t]*`{3,}[ \t]*\{([A-Za-z]\w*)[ ,}]", re.MULTILINE)
_DISPLAY_LANGUAGES = ("mermaid", "dot", "ojs")
_CELL_OPTION = re.compile(r"^# ?\| *(eval|error): *(true|false)\b", re.MULTILINE | re.IGNORECASE)
# conda's build finds its own parts only through the variables that this script sets.
_CONDA_ACTIVATION = "etc/conda/activate.d/quarto.sh"
_SHELL_COMMAND = 'if [ -f "$1" ]; then . "$1"; fi; exec "$2" convert document.qmd'


async def convert_document(
    placement: LocalPlacement, artifact: ArtifactInfo, search_path: str
) -> bytes:
    if not (executable := shutil.which("quarto", path=search_path)):
        raise InvalidRequest(
            f"{artifact.name} needs Quarto, and `quarto` is not on PATH. Install it from "
            "quarto.org, or convert the document to .ipynb elsewhere."
        )
    try:
        content = await asyncio.to_thread(
            FileSource(get_path(artifact)).read_bytes, limits.NOTEBOOK_BYTES
        )
        header, body = _split_header(content.decode("utf-8-sig").replace("\r\n", "\n"))
        kernelspec = _get_kernelspec(header, body)
        # A complete kernelspec keeps Quarto from starting Python to look one up.
        complete_kernelspec = kernelspec | {"name": "osorch", "display_name": "osorch"}
        text = f"---\njupyter: {json.dumps({'kernelspec': complete_kernelspec})}\n---\n\n{body}"
        notebook = await _run_quarto(placement, Path(executable).resolve(), text)
        _tag_cells(notebook, header)
    except (ValueError, OSError, yaml.YAMLError) as error:
        raise InvalidRequest(f"Cannot convert {artifact.name} to a notebook: {error}") from None
    return json.dumps(notebook | {"metadata": {"kernelspec": kernelspec}}).encode()


def _split_header(text: str) -> tuple[dict[str, Any], str]:
    if not (match := _HEADER.match(text)):
        return {}, text
    header = yaml.safe_load(match[1] or "") or {}
    if not isinstance(header, dict):
        raise ValueError("its YAML header is not a mapping. Correct the header.")
    return header, text[match.end() :]


def _get_kernelspec(header: dict[str, Any], body: str) -> dict[str, str]:
    if re.search(r"^\{\{< *include ", body, re.MULTILINE):
        raise ValueError("`quarto convert` does not expand `{{< include >}}`. Inline the file.")
    languages = {name.lower() for name in _CHUNK_LANGUAGE.findall(body)} - {*_DISPLAY_LANGUAGES}
    if len(languages) != 1:
        raise ValueError(
            f"it has code cells in {', '.join(sorted(languages)) or 'no language'}, and a kernel "
            "runs one language. Write all cells in one, as in ```{python}."
        )
    name = header.get("jupyter")
    if isinstance(name, dict):
        name = name.get("kernelspec", name.get("kernel"))
    if isinstance(name, dict):
        name = name.get("name")
    return {"language": languages.pop()} | ({"name": str(name)} if name else {})


def _tag_cells(notebook: Notebook, header: dict[str, Any]) -> None:
    """Translate Quarto's `eval` and `error` options to the tags that nbclient obeys."""
    defaults = header["execute"] if isinstance(header.get("execute"), dict) else {}
    for cell in notebook["cells"]:
        cell.pop("id", None)
        if cell["cell_type"] == "code":
            stated = _CELL_OPTION.findall("".join(cell["source"]))
            options = defaults | {name: value.lower() == "true" for name, value in stated}
            tags = cell["metadata"].setdefault("tags", [])
            tags += ["skip-execution"] if options.get("eval") is False else []
            tags += ["raises-exception"] if options.get("error") is True else []


async def _run_quarto(placement: LocalPlacement, executable: Path, text: str) -> Notebook:
    installation = executable.parent.parent
    with tempfile.TemporaryDirectory(prefix="osorch-quarto-") as directory:
        Path(directory, "document.qmd").write_text(text, "utf-8")
        prefix = await placement.build_command_prefix(
            readable=[installation], writable=[Path(directory)]
        )
        process = await asyncio.create_subprocess_exec(
            *prefix,
            *("/bin/sh", "-c", _SHELL_COMMAND, "sh", installation / _CONDA_ACTIVATION, executable),
            cwd=directory,
            env={"HOME": directory, "TMPDIR": directory, "PATH": os.defpath},
            stdin=asyncio.subprocess.DEVNULL,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.STDOUT,
        )
        try:
            output, _ = await asyncio.wait_for(process.communicate(), _TIMEOUT_SECONDS)
        except TimeoutError:
            raise ValueError(f"`quarto convert` ran for over {_TIMEOUT_SECONDS} s.") from None
        finally:
            with suppress(ProcessLookupError):
                process.kill()
        if process.returncode:
            raise ValueError(
                f"`quarto convert` exited with {process.returncode}. Check the document with "
                f"that command.\n{output.decode(errors='replace')[:2000]}"
            )
        notebook: Notebook = json.loads(
            FileSource("document.ipynb", Path(directory)).read_bytes(limits.NOTEBOOK_BYTES)
        )
    return notebook
