"""Builds nbformat data, and a session's executed notebook from its transcript."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

import pydantic_core

from osorch.contracts.execution import Environment
from osorch.contracts.results import Node
from osorch.contracts.transcript import Entry, list_cells

Notebook = dict[str, Any]
NotebookCell = dict[str, Any]

_HEADINGS = {
    "prompt": "Prompt",
    "message": "Agent",
    "reasoning": "Reasoning",
    "plan": "Plan",
    "tool_start": "Tool call",
    "tool_end": "Tool result",
    "permission": "Permission",
    "note": "Message",
    "authored": "Authored file",
    "input": "Input received",
    "delegated": "Delegated",
    "result": "Result submitted",
    "warning": "Warning",
    "error": "Error",
}


def select_current_entries(node: Node, entries: Sequence[Entry]) -> Sequence[Entry]:
    """Restarted code begins again, so the entries before its last kernel had no effect."""
    starts = [index for index, entry in enumerate(entries) if entry.kind == "kernel"]
    return entries if node.agent or not starts else entries[starts[-1] :]


def build_executed_notebook(
    node: Node, entries: Sequence[Entry], environment: Environment, source: Notebook | None = None
) -> Notebook:
    """Return `source` with its outputs, or without `source` a cell for every entry."""
    executed = _build_executed_cells(entries)
    if source:
        cells = list(source["cells"])
        for entry in entries:
            if entry.kind == "cell" and (index := entry.data.origin) is not None:
                cell = executed[entry.number]
                cells[index] = cell | {"metadata": cells[index]["metadata"] | cell["metadata"]}
    else:
        cells = [
            executed.get(entry.number) or _build_entry_cell(entry)
            for entry in entries
            if entry.number in executed or (node.agent and entry.kind in _HEADINGS)
        ]
    metadata = (source["metadata"] if source else {}) | build_metadata(environment)
    metadata["osorch"] = {"session_id": node.id, "name": node.name, "seed": node.seed}
    if models := {**cell.widgets for cell in list_cells(entries)}:
        state = {"state": models, "version_major": 2, "version_minor": 0}
        metadata["widgets"] = {"application/vnd.jupyter.widget-state+json": state}
    return build_notebook(cells, metadata)


def build_notebook(cells: Sequence[Mapping[str, Any]], metadata: Mapping[str, Any]) -> Notebook:
    numbered = [{**cell, "id": f"cell-{index}"} for index, cell in enumerate(cells)]
    return {"cells": numbered, "metadata": metadata, "nbformat": 4, "nbformat_minor": 5}


def build_metadata(environment: Environment) -> dict[str, Any]:
    name, language = environment.kernel or "python3", environment.language
    return {
        "kernelspec": {"name": name, "display_name": name, "language": language},
        "language_info": {"name": language, "version": environment.language_version},
    }


def build_code_cell(source: str, **metadata: Any) -> NotebookCell:
    return {
        "cell_type": "code",
        "source": source,
        "metadata": metadata,
        "execution_count": None,
        "outputs": [],
    }


def build_markdown_cell(source: str, **metadata: Any) -> NotebookCell:
    return {"cell_type": "markdown", "source": source, "metadata": metadata}


def fence_text(text: str) -> str:
    """Return Markdown that displays `text` literally."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}text\n{text}\n{fence}"


def _build_executed_cells(entries: Sequence[Entry]) -> dict[int, NotebookCell]:
    cells = {}
    displays: dict[str, list[dict[str, Any]]] = {}
    for entry in entries:
        if entry.kind != "cell":
            continue
        cell = entry.data
        for display_id, update in cell.display_updates.items():
            for output in displays.get(display_id, ()):
                output.update(update)
        outputs = [dict(output) for output in cell.outputs]
        for display_id, indexes in cell.displays.items():
            displays.setdefault(display_id, []).extend(outputs[index] for index in indexes)
        record = {"entry": entry.number, "status": cell.status, "files": cell.files}
        cells[entry.number] = build_code_cell(cell.source, osorch=record) | {
            "execution_count": cell.execution_count,
            "outputs": outputs,
        }
    return cells


def _build_entry_cell(entry: Entry) -> NotebookCell:
    data = pydantic_core.to_jsonable_python(entry.data)
    details = json.dumps(data, ensure_ascii=False) if data else None
    text = "\n".join(part for part in (entry.text, details) if part)
    return build_markdown_cell(
        f"**{_HEADINGS[entry.kind]}**\n\n{fence_text(text)}",
        osorch={"entry": entry.number, "kind": entry.kind},
    )
