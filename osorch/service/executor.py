"""The one executor of programs: code children, notebooks, reruns and reviewers' replays."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass

from osorch.contracts.errors import BackendError, InvalidRequest
from osorch.contracts.execution import CapturedValue, Cell
from osorch.contracts.steps import CellStep, Step
from osorch.contracts.transcript import SubmittedResult
from osorch.formats import files, notebook_reader, programs
from osorch.formats.files import FileSource
from osorch.kernels.languages import get_language
from osorch.rules.lifecycle import ChildEvent
from osorch.service.artifact_service import ArtifactService, get_path
from osorch.service.budget_tracker import BudgetTracker
from osorch.service.lifecycle import Lifecycle
from osorch.service.outcomes import Outcomes, build_rejection
from osorch.service.placements import Placements
from osorch.service.ports import Replay
from osorch.service.session_kernel import Attempt, ExecutedCells
from osorch.store.artifacts import ArtifactMetadata
from osorch.store.project import Store

_INTERRUPT_MARGIN_SECONDS = 1


@dataclass
class Executor:
    store: Store
    artifacts: ArtifactService
    placements: Placements
    budgets: BudgetTracker
    lifecycle: Lifecycle
    outcomes: Outcomes

    async def execute_program(self, attempt: Attempt, replay: Replay | None) -> None:
        """Execute `replay`, or else the request's code or notebook. A failed step raises."""
        node, kernel = attempt.node, attempt.kernel
        if attempt.workspace.exists():  # An interrupted attempt left it.
            await asyncio.to_thread(files.remove_path, attempt.workspace)
        program = await self._load_program(attempt, replay)
        # Waiting for a template or a Dask worker is queue time, which is not charged.
        with self.budgets.pause_clock(node.id):
            await kernel.start_kernel(programs.list_sources(program))
        self.lifecycle.handle_event(node, ChildEvent.STARTED)
        # Code that reaches only its workspace can safely be executed again after a power loss.
        if kernel.launch.network or (kernel.record and kernel.record.confinement.gaps):
            await self.store.database.wait_until_synced()
        else:
            await self.store.database.wait_until_committed()

        execution = _Execution(attempt, replay)
        for step in program:
            if step.kind == "cell":
                await execution.queue_cell(step)
            elif replay and step.kind != "text":
                await execution.flush_cells()
                await self._execute_recorded_step(attempt, replay, step)
        await execution.flush_cells()
        attempt.response = "".join(execution.printed)
        if replay:
            await replay.children.wait_for_children()
            if replay.session.agent:
                await self._submit_agent_result(attempt, replay)

    async def _load_program(self, attempt: Attempt, replay: Replay | None) -> list[Step]:
        """Return the steps, with a cell in place of the `ParametersStep`."""
        spec, parameters = attempt.spec, attempt.spec.request.parameters
        if not (replay or spec.notebook_id):
            return programs.build_code_program(spec.request.code or "")
        language = get_language(self.placements.get_environment(spec.environment).language)
        source = language.build_parameters_source(parameters) if parameters else ""
        if replay:
            program = replay.session.steps
        else:
            artifact = self.artifacts.get_artifact(spec.notebook_id or "")
            await self.artifacts.verify_content(artifact)
            read = notebook_reader.read_notebook
            attempt.notebook = notebook = await asyncio.to_thread(
                read, get_path(artifact), artifact.name
            )
            program = programs.build_notebook_program(notebook, has_parameters=bool(parameters))
            if parameters:
                attempt.warnings += notebook_reader.list_override_warnings(notebook, parameters)
                attempt.notebook = notebook_reader.inject_parameters(notebook, source)
        return [
            CellStep(source=source) if step.kind == "parameters" else step
            for step in program
            if parameters or step.kind != "parameters"
        ]

    async def _execute_recorded_step(self, attempt: Attempt, replay: Replay, step: Step) -> None:
        """Repeat what an agent did through its tools."""
        node, kernel = attempt.node, attempt.kernel
        if step.kind == "authored" and step.artifact_id:
            await kernel.write_file(step.filename, step.source.encode())
        elif step.kind == "authored":
            files.remove_beneath(attempt.workspace, step.filename)
        elif step.kind == "input":
            kernel.record_entry(await replay.children.get_input(node, step))
        elif step.kind == "keep":
            metadata = ArtifactMetadata(step.filename, "computed")
            source = FileSource(step.filename, attempt.workspace)
            with suppress(InvalidRequest):  # A child that needs the file reports it as missing.
                artifact = await self.artifacts.store_path(node, metadata, source)
                replay.children.keep_artifact(step, artifact)
        elif step.kind == "delegate" and not step.from_kernel:
            replay.children.start_children(node, step)
        elif step.kind == "restart":
            await kernel.close()

    async def _submit_agent_result(self, attempt: Attempt, replay: Replay) -> None:
        attempt.response = replay.session.response
        if captured := attempt.captured:
            if errors := await self.outcomes.check_value(attempt.spec, captured):
                raise build_rejection(errors)
            origin = replay.session.structured_output_origin
            result = SubmittedResult(origin=origin, cell=None, value=captured.value)
            attempt.kernel.record_entry(result)


class _Execution:
    """Sends consecutive cells to the kernel together, which saves a round trip for each."""

    def __init__(self, attempt: Attempt, replay: Replay | None) -> None:
        self._attempt, self._replay = attempt, replay
        self._is_agent = bool(replay and replay.session.agent)
        self._queue: list[CellStep] = []
        self._has_exited = False
        notebook = attempt.notebook
        self._origins = list(notebook_reader.select_code_cells(notebook)) if notebook else []
        self.printed: list[str] = []

    async def queue_cell(self, step: CellStep) -> None:
        if timeout := _get_recorded_timeout(step):
            await self.flush_cells()
        self._queue.append(step)
        if timeout or step.capture:
            await self.flush_cells(timeout)

    async def flush_cells(self, timeout: float | None = None) -> None:
        while self._queue and not self._has_exited:
            executed = await self._execute_queue(timeout)
            for step, cell in zip(self._queue, executed.cells, strict=False):
                self._check_cell(step, cell)
                if step.result and self._is_agent:
                    no_value = CapturedValue(problem="Its expression has no value.")
                    self._attempt.captured = executed.captured or no_value
                elif step.result:
                    self._attempt.captured = executed.captured
            del self._queue[: len(executed.cells)], self._origins[: len(executed.cells)]

    async def _execute_queue(self, timeout: float | None) -> ExecutedCells:
        kernel, sources = self._attempt.kernel, [step.source for step in self._queue]
        capture = self._queue[-1].capture
        execution = kernel.execute_cells(sources, capture=capture, origins=self._origins)
        if timeout is None:
            return await execution
        task = kernel.tasks.start_task(execution)
        while not (await asyncio.wait([task], timeout=timeout))[0]:
            await kernel.interrupt_cell()
        return await task

    def _check_cell(self, step: CellStep, cell: Cell) -> None:
        # An agent continues after `sys.exit(0)`, and with a new kernel after a crash.
        self._has_exited = cell.exited and not self._is_agent
        self.printed += [
            output["text"] for output in cell.outputs if output.get("name") == "stdout"
        ]
        succeeded = cell.status == "ok"
        if not (succeeded or (step.may_fail and (cell.status == "error" or self._is_agent))):
            failure = "kernel_died" if cell.status == "died" else "error"
            raise BackendError(cell.error or f"The cell was {cell.status}.", failure)
        if self._replay and step.may_fail and step.status and succeeded != (step.status == "ok"):
            change = "succeeds" if succeeded else "fails"
            self._replay.differences.append(
                f"Cell {step.number} now {change}, unlike in the record."
            )


def _get_recorded_timeout(step: CellStep) -> float | None:
    """Return when to interrupt a cell that did not end by itself in the recorded run."""
    if step.may_fail and step.status in ("interrupted", "died"):
        return step.seconds * (2 if step.status == "died" else 1) + _INTERRUPT_MARGIN_SECONDS
    return None
