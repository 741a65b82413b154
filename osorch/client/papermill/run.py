"""Executes one notebook for papermill as a child."""

import json
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, chdir
from pathlib import Path
from typing import IO, Any

from nbclient.exceptions import DeadKernelError
from papermill.engines import NotebookExecutionManager
from papermill.log import logger

from osorch.client.connection import connect
from osorch.client.papermill.inputs import (
    ARCHIVE_NAME,
    add_inputs,
    build_setup_source,
    select_files,
)
from osorch.client.papermill.progress import NotebookProgress
from osorch.client.papermill.project import check_parameters, find_project_root, relocate_paths
from osorch.client.papermill.write_back import WriteBack
from osorch.contracts import limits
from osorch.contracts.discovery import STORE_DIRECTORY, find_project
from osorch.contracts.errors import InvalidRequest, OsorchError

_MAX_WARNINGS = 10


def execute_notebook(
    nb: Any,
    kernel_name: str,
    *,
    input_path: Any = None,
    output_path: str | None = None,
    progress_bar: Any = True,
    log_output: bool = False,
    stdout_file: IO[str] | None = None,
    stderr_file: IO[str] | None = None,
    execution_timeout: float | None = None,
    start_timeout: float | None = None,
    autosave_cell_every: int = 30,
    files: Sequence[str] | None = None,
    request: Mapping[str, Any] | None = None,
    timeout: float | None = None,
    allow_errors: bool = False,
    skip_cells_with_tag: str = "skip-execution",
    **nbclient_options: Any,
) -> Any:
    """`files` are globs of the notebook's data, and `request` overrides the request's fields."""
    if any(cell.source == "osorch_plan.run()" for cell in nb.cells):
        raise InvalidRequest(
            "An export's plan starts confined kernels of its own. Leave out --engine osorch."
        )
    for option in nbclient_options:
        logger.warning(f"The option {option} has no effect with the osorch engine.")
    input_path = input_path if isinstance(input_path, str) else ""
    name = Path(input_path).stem[: limits.NAME_CHARACTERS // 4] or "notebook"
    fields = {"name": name, "permission_profile": "network", **(request or {})}
    language = _get_language(nb, kernel_name)
    cells = [_copy_cell(cell, allow_errors, skip_cells_with_tag) for cell in nb.cells]
    # In other languages, no setup cell can change the working directory.
    root = find_project_root(Path.cwd(), input_path) if language in ("python", "r") else Path.cwd()
    check_parameters(nb.metadata.papermill.get("parameters") or {}, root)
    selection = select_files(cells, language, root, input_path, files)
    for warning in list(dict.fromkeys(selection.warnings))[:_MAX_WARNINGS]:
        logger.warning(warning)
    _relocate_cells(cells, language, selection.root)
    project = find_project(Path.cwd())
    project = project if (project / STORE_DIRECTORY).is_dir() else root
    # With an output path, the manager would write the whole notebook twice per cell.
    manager = NotebookExecutionManager(nb, None, log_output, progress_bar, autosave_cell_every)
    manager.notebook_start()
    setup_source = build_setup_source(selection, language)
    setup_cells = [{"cell_type": "code", "source": setup_source}] if setup_source else []
    streams = {"stdout": stdout_file, "stderr": stderr_file}
    progress = NotebookProgress(manager, cells, len(setup_cells), streams, output_path, root)
    try:
        with ExitStack() as stack:
            # The host finds user modules relative to the directory that becomes the workspace.
            with chdir(selection.root), tempfile.TemporaryDirectory(prefix="osorch-") as staging:
                session = stack.enter_context(connect(project, name=f"papermill {name}"))
                write_back = WriteBack(session, selection.root)
                is_local = fields.get("placement", "local") == "local"
                inputs = add_inputs(selection, write_back, language, Path(staging), is_local)
                notebook_path = Path(staging, f"{fields['name']}.ipynb")
                _write_notebook(notebook_path, setup_cells + cells, kernel_name)
                defaults = {
                    "notebook": session.add(notebook_path).id,
                    "inputs": inputs,
                    "extracted_inputs": [ARCHIVE_NAME] if ARCHIVE_NAME in inputs else [],
                }
                child = session.delegate(defaults | fields, wait=False)
            try:
                progress.follow_child(session, child, execution_timeout or timeout)
            except BaseException:
                session.stop_child(child, "papermill was stopped")
                raise
            finally:
                child = session.collect(child)
                progress.apply_result(child)
                write_back.apply_changes(child.artifacts.values(), **progress.directory_changes)
    finally:
        manager.output_path = output_path
        manager.notebook_complete()
    if write_back.errors:
        raise OsorchError("\n".join(write_back.errors))
    for warning in child.warnings:
        logger.warning(warning)
    if child.failure == "kernel_died":
        raise DeadKernelError(child.error or "The kernel died.")
    # papermill itself raises for a cell that is marked as failed.
    has_failed_cell = child.failure == "error" and nb.metadata.papermill["exception"]
    if child.status != "completed" and not has_failed_cell:
        raise OsorchError(child.error or f"The notebook's child is {child.state}.")
    return nb


def _get_language(nb: Any, kernel_name: str) -> str:
    spec = nb.metadata.get("kernelspec", {})
    language = spec.get("language") or nb.metadata.get("language_info", {}).get("name", "python")
    if kernel_name != spec.get("name"):
        language = {"ir": "r", "python3": "python"}.get(kernel_name, language)
    return str(language).lower()


def _copy_cell(cell: Any, allow_errors: bool, skip_tag: str) -> dict[str, Any]:
    tags = cell.metadata.get("tags", [])
    effective_tags = [tag for tag in tags if tag != "skip-execution"]
    effective_tags += ["skip-execution"] * (skip_tag in tags) + ["raises-exception"] * allow_errors
    return {**cell, "metadata": {"tags": effective_tags}}


def _relocate_cells(cells: list[dict[str, Any]], language: str, root: Path) -> None:
    for number, cell in enumerate(cells, 1):
        source = relocate_paths(cell["source"], language, root, Path.cwd())
        if cell["cell_type"] == "code" and source != cell["source"]:
            cell["source"] = source
            logger.warning(f"In cell {number}, {root} is redirected to the kernel's copy of it.")


def _write_notebook(path: Path, cells: list[dict[str, Any]], kernel_name: str) -> None:
    kernelspec = {"name": kernel_name, "display_name": kernel_name}
    path.write_text(json.dumps({"cells": cells, "metadata": {"kernelspec": kernelspec}}))
