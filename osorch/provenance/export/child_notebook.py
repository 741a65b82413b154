"""Builds the notebook that reproduces and checks a child's results in plain Jupyter."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from osorch.contracts.errors import KernelError
from osorch.contracts.manifest import ArtifactRecord, Manifest, SessionRecord
from osorch.contracts.records import Binding
from osorch.contracts.steps import CellStep, InputStep
from osorch.formats import notebook_writer, programs
from osorch.formats.notebook_writer import (
    Notebook,
    NotebookCell,
    build_code_cell,
    build_markdown_cell,
    fence_text,
)
from osorch.kernels.languages import get_language
from osorch.kernels.port import KernelInput
from osorch.provenance.export.plan_notebook import escape_markdown

_USAGE = (
    "This notebook computes the child's results again in a temporary directory, and checks them "
    "against the recorded ones. Like any notebook it runs unconfined; `osorch rerun` confines it."
)
_R_PRELUDE = """\
.osorch <- local({
  export <- getwd()
  workspace <- tempfile("osorch-")
  function(...) {
    arguments <- shQuote(c("-m", "osorch.notebook", .export, .child, export, workspace, ...))
    output <- suppressWarnings(system2("python3", arguments, stdout = TRUE, stderr = TRUE))
    if (!is.null(attr(output, "status"))) stop(paste(output, collapse = "\\n"))
    writeLines(output)
    setwd(workspace)
  }
})
.osorch("start")"""


def build_child_notebook(
    manifest: Manifest, child: SessionRecord, artifacts: Mapping[str, ArtifactRecord]
) -> Notebook:
    environment = manifest.environments[child.environment or ""]
    builder = {"python": _PythonCellBuilder, "r": _RCellBuilder}.get(environment.language.lower())
    header = [f"# {escape_markdown(child.name)}", *([fence_text(child.task)] if child.task else [])]
    header += [_USAGE if builder else "Run it with `osorch rerun`, which supplies its inputs."]
    cells = [build_markdown_cell("\n\n".join([*header, *map(escape_markdown, child.caveats)]))]
    if builder:
        try:
            cells += list(builder(manifest.id, child, artifacts).build_cells())
        except KernelError as error:
            cells.append(build_markdown_cell(escape_markdown(str(error))))
    else:
        cells += map(build_code_cell, programs.list_sources(child.steps))
    return notebook_writer.build_notebook(cells, notebook_writer.build_metadata(environment))


@dataclass
class _PythonCellBuilder:
    """Translates a program's steps to cells that call `osorch.notebook.Child`."""

    export_id: str
    child: SessionRecord
    artifacts: Mapping[str, ArtifactRecord]
    language: ClassVar = get_language("python")
    restart_source: ClassVar = "_osorch.forget_variables()"

    def build_cells(self) -> Iterator[NotebookCell]:
        child, bindings = self.child, list[Binding | InputStep](self.child.inputs)
        parameters = {} if programs.has_parameters_step(child.steps) else child.parameters

        def build_setup() -> str:
            inputs = [*map(self._build_input, bindings)]
            return self.language.build_setup_source(child.seed, parameters, inputs)

        yield build_code_cell(self._build_prelude())
        yield build_code_cell(build_setup())
        for index, step in enumerate(child.steps):
            if step.kind == "cell" and step.may_fail and step.status in ("interrupted", "died"):
                source = fence_text(step.source)
                yield build_markdown_cell(f"Left out, as it never ended:\n\n{source}")
            elif step.kind == "cell":
                source, *capture_sources = self._build_sources(step, index)
                yield build_code_cell(source, osorch={"entry": step.number})
                yield from map(build_code_cell, capture_sources)
            elif step.kind == "text":
                yield build_markdown_cell(step.source)
            elif step.kind == "parameters" and child.parameters:
                yield build_code_cell(self.language.build_parameters_source(child.parameters))
            elif step.kind == "authored":
                filename = escape_markdown(step.filename)
                note = f"The agent wrote {filename}. It is copied, not computed."
                yield build_markdown_cell(f"{note}\n\n{fence_text(step.source)}")
                yield build_code_cell(self._build_call("receive", index))
            elif step.kind == "input":
                bindings.append(step)
                source = self.language.build_setup_source(None, {}, [self._build_input(step)])
                yield build_code_cell(f"{self._build_call('receive', index)}\n{source}".strip())
            elif step.kind == "restart":
                yield build_code_cell(f"{self.restart_source}\n{build_setup()}")
        yield build_markdown_cell("## Check")
        yield build_code_cell(self._build_call("check"))

    def _build_input(self, binding: Binding | InputStep) -> KernelInput:
        artifact = self.artifacts[binding.artifact_id]
        filename, variable = binding.filename, binding.variable
        return KernelInput(filename, Path(), artifact.sha256, variable, artifact.format)

    def _build_prelude(self) -> str:
        return (
            "from osorch.notebook import Child as _Child\n\n"
            f"_osorch = _Child({self.export_id!r}, {self.child.id!r})\n_osorch.start()"
        )

    def _build_call(self, method: str, *indexes: int) -> str:
        return f"_osorch.{method}({', '.join(map(str, indexes))})"

    def _build_sources(self, step: CellStep, index: int) -> list[str]:
        """Return the source of the step's cell, then that of any cell which captures its value."""
        if step.may_fail:
            return [f"%%osorch_may_fail\n{step.source}"]
        return [f"%%osorch_value {index}\n{step.source}" if step.capture else step.source]


class _RCellBuilder(_PythonCellBuilder):
    language = get_language("r")
    restart_source = "rm(list = ls(globalenv()), envir = globalenv())"

    def _build_assignments(self, values: Mapping[str, str]) -> str:
        return self.language.build_parameters_source(values).partition("\n")[2]

    def _build_prelude(self) -> str:
        ids = {".export": self.export_id, ".child": self.child.id}
        return self._build_assignments(ids) + _R_PRELUDE

    def _build_call(self, method: str, *indexes: int) -> str:
        return f".osorch({', '.join(map(repr, [method, *indexes]))})"

    def _build_sources(self, step: CellStep, index: int) -> list[str]:
        sources = [step.source]
        if step.may_fail:
            assignment = self._build_assignments({".source": step.source})
            sources = [f"{assignment}try(eval(parse(text = .source), globalenv()))"]
        if step.capture:
            capture = self.language.build_capture_source(step.source, Path(".osorch-value"))
            sources.append(f"{capture}\n{self._build_call('take', index)}")
        return sources
