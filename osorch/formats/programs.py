"""Builds programs from code, notebooks and transcripts, and defines a program's result."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

from osorch.contracts.results import ArtifactInfo
from osorch.contracts.steps import (
    ArtifactStep,
    AuthoredStep,
    CellStep,
    DelegateStep,
    InputStep,
    KeepStep,
    ParametersStep,
    RestartStep,
    Step,
    TextStep,
)
lazy from osorch.contracts.transcript import CellEntry, Entry
lazy from osorch.formats import notebook_reader
lazy from osorch.formats.notebook_writer import Notebook

RESULT_FILE = "result.json"
STEP_ENTRY_KINDS = ("kernel", "cell", "authored", "input", "added", "delegated", "result")


def select_result_source(
    *, is_agent: bool, has_value: bool, has_result_file: bool
) -> Literal["value", "file"] | None:
    """An agent's submitted value precedes `RESULT_FILE`, which precedes code's last expression."""
    if has_result_file and not (is_agent and has_value):
        return "file"
    return "value" if has_value else None


def list_sources(program: Sequence[Step]) -> list[str]:
    return [step.source for step in program if step.kind == "cell"]


def list_artifact_ids(program: Sequence[Step]) -> list[str]:
    steps = (step for step in program if isinstance(step, ArtifactStep))
    return [step.artifact_id for step in steps if step.artifact_id]


def has_parameters_step(program: Sequence[Step]) -> bool:
    return any(step.kind == "parameters" for step in program)


def build_code_program(code: str) -> list[Step]:
    return [CellStep(source=code, capture=True, result=True)]


def build_notebook_program(notebook: Notebook, *, has_parameters: bool) -> list[Step]:
    code_cells = notebook_reader.select_code_cells(notebook, has_parameters=has_parameters)
    injection_index = notebook_reader.find_injection_index(notebook)
    program: list[Step] = []
    for index, cell in enumerate([*notebook["cells"], None]):
        if index == injection_index:
            program.append(ParametersStep())
        if index in code_cells:
            program.append(code_cells[index])
        elif cell and cell["cell_type"] == "markdown":
            program.append(TextStep(source=cell["source"]))
    return program


def build_agent_program(entries: Sequence[Entry]) -> list[Step]:
    """Failed cells are steps too, because later cells may use their side effects."""
    result_numbers = [entry.data.cell for entry in entries if entry.kind == "result"][-1:]
    first_kernel = next((entry for entry in entries if entry.kind == "kernel"), None)
    program: list[Step] = []
    for entry in entries:
        step: Step
        if entry.kind == "cell":
            step = CellStep(
                source=entry.data.source,
                may_fail=entry.data.status != "ok",
                capture=entry.data.formats is not None,
                result=entry.number in result_numbers,
            )
            step = _add_execution(step, entry)
        elif entry.kind == "kernel" and entry is not first_kernel:
            step = RestartStep()
        elif entry.kind == "delegated":
            step = DelegateStep(children=entry.data.children, from_kernel=entry.data.from_kernel)
        elif entry.kind == "authored":
            step = AuthoredStep(artifact_id=entry.data.artifact_id, filename=entry.data.filename)
        elif entry.kind == "added":
            step = KeepStep(artifact_id=entry.data.artifact_id, filename=entry.data.filename)
        elif entry.kind == "input":
            step = InputStep(
                artifact_id=entry.data.artifact_id,
                filename=entry.data.filename,
                variable=entry.data.variable,
                child_id=entry.data.child_id,
            )
        else:
            continue
        step.number = entry.number
        program.append(step)
    return program


def annotate_program(
    program: Sequence[Step], entries: Sequence[Entry], *, has_parameters: bool
) -> list[Step]:
    """Return a code or notebook program with each cell's status, and its kernel's delegations."""
    cells = (entry for entry in entries if entry.kind == "cell")
    annotated: list[Step] = []
    for step in program:
        if step.kind == "cell" or (step.kind == "parameters" and has_parameters):
            annotated.append(_add_execution(step, next(cells, None)))
        elif step.kind != "delegate":
            annotated.append(step)
    delegations = [entry for entry in entries if entry.kind == "delegated"]
    return annotated + build_agent_program(delegations)


def _add_execution(step: CellStep | ParametersStep, entry: CellEntry | None) -> Step:
    if entry is None:
        return replace(step, number=None, status=None, seconds=0)
    seconds = round(entry.data.seconds, 4)
    return replace(step, number=entry.number, status=entry.data.status, seconds=seconds)


def move_parameters(program: Sequence[Step], entries: Sequence[Entry]) -> list[Step]:
    """Put the parameters where the child executed them. Stored runs chose that by other rules."""
    sources = [entry.data.source for entry in entries if entry.kind == "cell"]
    others: list[Step] = [step for step in program if step.kind != "parameters"]
    cell_indexes = [index for index, step in enumerate(others) if step.kind == "cell"]
    pairs = enumerate(zip(sources, [*list_sources(others), None], strict=False))
    count = next((count for count, (source, expected) in pairs if source != expected), 0)
    target = next(index for index, step in enumerate(program) if step.kind == "parameters")
    if count > sum(index < target for index in cell_indexes):
        target = cell_indexes[count - 1] + 1
    return [*others[:target], ParametersStep(), *others[target:]]


def insert_keep_step(program: list[Step], artifact: ArtifactInfo) -> None:
    """Store the earlier version of a file that a resumed agent changed, after its cell."""
    if artifact.id not in list_artifact_ids(program):
        indexes = (index for index, step in enumerate(program, 1) if step.number == artifact.cell)
        step = KeepStep(artifact_id=artifact.id, filename=artifact.filename)
        program.insert(next(indexes, len(program)), step)


def list_caveats(program: Sequence[Step]) -> list[str]:
    causes = {"interrupted": "was interrupted", "died": "ended its kernel"}
    return [
        f"Cell {step.number} {causes[step.status]} after {step.seconds:.1f} s. A replay stops it "
        "after about as long, so what it leaves behind may differ."
        for step in program
        if step.kind == "cell" and step.may_fail and step.status in causes
    ]
