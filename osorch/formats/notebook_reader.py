"""Reads a user's notebook or script, selects its cells to execute, and injects parameters."""

import json
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, Field, ValidationError
lazy import nbformat  # Importing it takes longer than running most notebooks.

from osorch.contracts import limits
from osorch.contracts.errors import FieldError
from osorch.contracts.steps import CellStep
from osorch.formats import text_notebooks
from osorch.formats.cells import find_assigned_names
from osorch.formats.files import FileSource
from osorch.formats.notebook_writer import (
    Notebook,
    NotebookCell,
    build_code_cell,
    build_markdown_cell,
)
from osorch.formats.validation import format_errors

INJECTED_TAG = "injected-parameters"


class _CellMetadata(BaseModel, extra="allow"):
    tags: list[str] = Field(default_factory=list)


class _SourceCell(BaseModel):
    cell_type: Literal["code", "markdown", "raw"]
    source: str | list[str]
    metadata: _CellMetadata = Field(default_factory=_CellMetadata)
    attachments: dict[str, Any] | None = None


class _NotebookMetadata(BaseModel, extra="allow"):
    kernelspec: dict[str, Any] | None = None
    language_info: dict[str, Any] | None = None


class _SourceNotebook(BaseModel):
    nbformat: int = Field(4, le=4)
    cells: list[_SourceCell]
    metadata: _NotebookMetadata = Field(default_factory=_NotebookMetadata)


def read_notebook(path: Path, name: str) -> Notebook:
    """Return a script, a text notebook or nbformat 2, 3 or 4 as version 4, without outputs."""
    is_text = text_notebooks.get_suffix(name) in text_notebooks.SUFFIXES
    try:
        content = FileSource(path).read_bytes(limits.NOTEBOOK_BYTES)
        data = text_notebooks.convert_text(content, name) if is_text else json.loads(content)
        if isinstance(data, dict) and "worksheets" in data:
            data = nbformat.reads(json.dumps(data), as_version=4)
        parsed = _SourceNotebook.model_validate(data)
        parsed.model_dump_json()  # Rejects half of a surrogate pair, which cannot be stored.
    except ValidationError as error:
        cause = format_errors(error, limit=1).removesuffix(".")
    except UnicodeDecodeError as error:
        cause = f"{error}. Save it as UTF-8"
    except Exception as error:  # nbformat and jupytext raise many types on damaged files.
        cause = str(error)[:300]
    else:
        metadata = parsed.metadata.model_dump(exclude_unset=True, exclude={"widgets", "papermill"})
        return {"cells": [_normalize_cell(cell) for cell in parsed.cells], "metadata": metadata}
    if is_text:
        raise FieldError("notebook", f"Cannot read {name} as a script or notebook: {cause}.")
    raise FieldError(
        "notebook",
        f"{name} is not a notebook ({cause}). Save it again from Jupyter as .ipynb, or pass a "
        ".py, .md or .qmd file.",
    )


def _normalize_cell(cell: _SourceCell) -> NotebookCell:
    source = "".join(cell.source)
    metadata = cell.metadata.model_dump(
        exclude_unset=True, exclude_none=True, exclude={"execution", "papermill", "ExecuteTime"}
    )
    if "tags" in metadata:
        metadata["tags"] = list(dict.fromkeys(metadata["tags"]))
    if cell.cell_type == "code":
        return build_code_cell(source) | {"metadata": metadata}
    fields = {"cell_type": cell.cell_type, "metadata": metadata}
    attachments = {"attachments": cell.attachments} if cell.attachments else {}
    return build_markdown_cell(source) | fields | attachments


def get_tags(cell: NotebookCell) -> list[str]:
    return list(cell["metadata"].get("tags", ()))


def get_script_filename(notebook: Notebook) -> str | None:
    """Return the name of the Python file that `notebook` was read from, if there is one."""
    filename = notebook["metadata"].get(text_notebooks.SCRIPT_KEY)
    return filename if isinstance(filename, str) else None


def get_kernel_name(notebook: Notebook) -> str | None:
    """Return its kernelspec's name. None, for Python's default, means the parent's environment."""
    spec, info = (notebook["metadata"].get(key) or {} for key in ("kernelspec", "language_info"))
    language = str(spec.get("language") or info.get("name") or "python")
    if not spec.get("name") and not language.lower().startswith(("python", "ipython")):
        raise FieldError(
            "kernel", f"The notebook is in {language} and names no kernelspec. Give `kernel`."
        )
    name = str(spec.get("name") or "python3")
    return None if name.lower() in ("python", "python3") else name


def select_code_cells(notebook: Notebook, *, has_parameters: bool = False) -> dict[int, CellStep]:
    """Return the cells to execute, by index. Parameters replace the previously injected ones."""
    skipped_tags = {"skip-execution", INJECTED_TAG} if has_parameters else {"skip-execution"}
    steps = {
        index: CellStep(source=cell["source"], may_fail="raises-exception" in get_tags(cell))
        for index, cell in enumerate(notebook["cells"])
        if cell["cell_type"] == "code" and cell["source"].strip()
        if skipped_tags.isdisjoint(get_tags(cell))
    }
    # A script's last expression is its structured output.
    if steps and get_script_filename(notebook) and not (last := steps[max(steps)]).may_fail:
        last.capture = last.result = True
    return steps


def find_injection_index(notebook: Notebook) -> int:
    """As in papermill: at the first injected cell, else after the first `parameters` cell."""
    for tag in (INJECTED_TAG, "parameters"):
        for next_index, cell in enumerate(notebook["cells"], 1):
            if tag in get_tags(cell):
                return next_index
    return 0


def inject_parameters(notebook: Notebook, source: str) -> Notebook:
    cells, index = notebook["cells"], find_injection_index(notebook)
    before, after = (
        [cell for cell in part if INJECTED_TAG not in get_tags(cell)]
        for part in (cells[:index], cells[index:])
    )
    return notebook | {"cells": [*before, build_code_cell(source, tags=[INJECTED_TAG]), *after]}


def find_declared_parameters(notebook: Notebook) -> set[str]:
    cells = (cell for cell in notebook["cells"] if "parameters" in get_tags(cell))
    return {*find_assigned_names(cell["source"]) for cell in cells}


def check_parameters(notebook: Notebook, names: Collection[str]) -> None:
    """Raise for a parameter that the notebook neither declares nor mentions."""
    declared = find_declared_parameters(notebook)
    if get_script_filename(notebook) and not declared:
        return  # As for `code`, an unused parameter may only number the replicates.
    code = "\n".join(step.source for step in select_code_cells(notebook).values())
    for name in names:
        if name not in declared and not re.search(rf"(?<![\w.]){re.escape(name)}(?!\w)", code):
            raise FieldError(
                "parameters",
                f"The notebook has no parameter {name!r}. "
                f"Its cell tagged `parameters` sets: {', '.join(sorted(declared)) or 'nothing'}.",
            )


def list_override_warnings(notebook: Notebook, names: Collection[str]) -> list[str]:
    """Return a warning for each parameter that a later cell assigns again."""
    start = find_injection_index(notebook)
    steps = select_code_cells(notebook, has_parameters=True)
    later_sources = {index: step.source for index, step in steps.items() if index >= start}
    if filename := get_script_filename(notebook):
        sources = list(later_sources.values())
        # `alpha = args.alpha` reads the parameter back from `sys.argv`.
        options = {} if start else text_notebooks.find_options(sources)
        assigned = {*find_assigned_names(source) for source in sources} - options.keys()
        script_steps = list(select_code_cells(notebook).values())[1:]
        words = set(re.findall(r"\w+", "\n".join(step.source for step in script_steps)))
        return [
            f"{filename} has no variable and no `add_argument` call for the parameter {name!r}, so "
            "its value had no effect. Read it as a variable, or check its spelling."
            for name in names
            if name not in words and name not in options
        ] + [
            f"The parameter {name!r} is assigned again in {filename}, so the value given may have "
            'had no effect. Put the defaults between a `# %% tags=["parameters"]` line and a '
            "`# %%` line."
            for name in sorted(assigned.intersection(names))
        ]
    return [
        f"The parameter {name!r} is assigned again in cell {index + 1}, so the value "
        "given may have had no effect. Set defaults in one cell tagged `parameters`."
        for index, source in later_sources.items()
        for name in sorted(find_assigned_names(source).intersection(names))
    ]
