"""Copies a running child's outputs into the notebook, through papermill's execution manager."""

import json
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import IO, Any

import nbformat
from nbclient.exceptions import CellTimeoutError
from papermill.iorw import write_ipynb
from papermill.log import logger

from osorch.client import liveness
from osorch.client.papermill.project import FILES_VARIABLE, ROOT_HINT
from osorch.client.results import ChildResult
from osorch.client.session import Session
from osorch.contracts.results import PAGER_METADATA

_POLL_INTERVAL_SECONDS = 0.25


@dataclass
class NotebookProgress:
    manager: Any
    sent_cells: list[dict[str, Any]]
    setup_cell_count: int
    streams: dict[str, IO[str] | None]
    output_path: str | None
    project_root: Path
    directory_changes: dict[str, list[str]] = field(default_factory=dict)
    _completed_count: int = 0
    _logged_texts: dict[int, str] = field(default_factory=dict)
    """The text that has been logged of each output of the running cell."""

    @liveness.apply_timeout(None)
    def follow_child(self, session: Session, child: ChildResult, timeout: float | None) -> None:
        page: dict[str, Any] = {"next": 0, "more": False}
        while True:
            child = session.collect(child, timeout=0 if page["more"] else _POLL_INTERVAL_SECONDS)
            page = session.call("transcript", session=child.id, start=page["next"], limit=1000)
            previous_count = self._completed_count
            for entry in page["entries"]:
                if entry["kind"] == "cell":
                    self._complete_cell(entry["data"])
                elif entry["kind"] == "directory_changes":
                    self.directory_changes = entry["data"]
            if child.status != "running" and not page["more"]:
                return
            if not page["more"] and (running_cell := page["running_cell"]):
                self._log_outputs(running_cell["outputs"])
                self._check_timeout(running_cell, timeout)
            if self.output_path and self._completed_count > previous_count:
                write_ipynb(self.manager.nb, self.output_path)

    def apply_result(self, child: ChildResult) -> None:
        """Copy the final outputs, since later cells may have updated earlier displays."""
        nb = self.manager.nb
        nb.metadata["osorch"] = {"session_id": child.id, "seed": child.seed}
        if child.notebook:
            executed = json.loads(child.notebook.path.read_bytes())
            executions = executed["cells"][self.setup_cell_count :]
            for cell, execution in zip(nb.cells, executions, strict=True):
                if execution.get("execution_count"):
                    self._set_outputs(cell, execution)
            nb.metadata.pop("widgets", None)
            for key in executed["metadata"].keys() & {"language_info", "widgets"}:
                nb.metadata[key] = executed["metadata"][key]

    def _check_timeout(self, running_cell: dict[str, Any], timeout: float | None) -> None:
        if timeout and 0 < timeout < time.time() - running_cell["started"]:
            source = running_cell["source"]
            for index in range(self._completed_count, len(self.sent_cells)):
                if self.sent_cells[index]["source"] == source:
                    origin = index + self.setup_cell_count
                    self._complete_cell(running_cell | {"origin": origin, "status": "interrupted"})
                    break
            raise CellTimeoutError(f"A cell ran for over {timeout} seconds:\n{source[:1000]}")

    def _complete_cell(self, execution: dict[str, Any]) -> None:
        index, manager = execution["origin"] - self.setup_cell_count, self.manager
        if index < 0:
            return
        for skipped_index in range(self._completed_count, index):
            manager.cell_start(manager.nb.cells[skipped_index], skipped_index)
            manager.cell_complete(manager.nb.cells[skipped_index], skipped_index)
        cell, self._completed_count = manager.nb.cells[index], index + 1
        manager.cell_start(cell, index)
        self._set_outputs(cell, execution)
        self._log_outputs(execution["outputs"])
        self._logged_texts.clear()
        may_raise = "raises-exception" in self.sent_cells[index]["metadata"]["tags"]
        if execution["status"] not in (("ok", "error") if may_raise else ("ok",)):
            manager.cell_exception(cell, index)
            if hint := _get_error_hint(execution, self.project_root):
                logger.warning(hint)
        manager.cell_complete(cell, index)
        started, duration = execution["started"], execution["seconds"]
        cell.metadata.papermill.update(
            start_time=datetime.fromtimestamp(started, UTC).isoformat(),
            end_time=datetime.fromtimestamp(started + duration, UTC).isoformat(),
            duration=duration,
        )

    def _set_outputs(self, cell: Any, execution: Mapping[str, Any]) -> None:
        count = execution["execution_count"]
        cell.execution_count = count and count - self.setup_cell_count
        outputs = nbformat.from_dict(execution["outputs"])
        cell.outputs = [output for output in outputs if output.get("metadata") != PAGER_METADATA]
        for output in cell.outputs:
            if output.output_type == "execute_result":
                output.execution_count = cell.execution_count

    def _log_outputs(self, outputs: list[dict[str, Any]]) -> None:
        for index, output in enumerate(outputs):
            text = output.get("text") or output.get("data", {}).get("text/plain", "")
            new_text = get_new_text(self._logged_texts.get(index, ""), text)
            self._logged_texts[index] = text
            if new_text and self.manager.log_output:
                (logger.warning if output.get("name") == "stderr" else logger.info)(new_text)
            if new_text and (stream := self.streams.get(output.get("name", ""))):
                print(new_text, end="", file=stream, flush=True)


def get_new_text(logged: str, current: str) -> str:
    """Return what `current` adds to `logged`, including lines that a progress bar rewrote."""
    if current.startswith(logged):
        return current[len(logged) :]
    line_start = 0
    for line in logged.split("\n")[:-1]:
        if not current.startswith(line + "\n", line_start):
            break
        line_start += len(line) + 1
    return ("\n" if "\n" in logged[line_start:] else "\r") + current[line_start:]


def _get_error_hint(execution: Mapping[str, Any], project_root: Path) -> str | None:
    """Return what the host appended to the traceback, which papermill would not show."""
    hint = str(execution["error"] or "").rpartition("\n\n")[2]
    errors = (output for output in execution["outputs"] if output["output_type"] == "error")
    if any(error["ename"] in hint or error["ename"] == "SystemExit" for error in errors):
        return None
    if "session.add" in hint or "read-only" in hint:
        return (
            f"The notebook is confined to the project {project_root}. It sees the paths that its "
            "code and parameters name, and its own directory, without hidden files. Files over "
            f"32 MiB are read-only. To choose its files, set {FILES_VARIABLE}='../data,*.csv'. "
            f"For a path outside the project: {ROOT_HINT[0].lower()}{ROOT_HINT[1:]}"
        )
    return hint
