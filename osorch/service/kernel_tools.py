"""The operations with which an agent computes in its own kernel."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass, replace

from osorch.contracts.errors import Conflict
from osorch.contracts.execution import CapturedValue, Cell
from osorch.contracts.operations.kernel_tools import PollCell, RunCell, SubmitResult, WriteFile
from osorch.contracts.operations.table import Caller
from osorch.contracts.results import PARKED, ArtifactInfo, Submission
from osorch.contracts.transcript import CellStatus, Entry, SubmittedResult
from osorch.formats.filenames import check_filename
from osorch.rules import prompts
from osorch.service.outcomes import Outcomes
from osorch.service.placements import Placements
from osorch.service.ports import WorkPolicy
from osorch.service.session_kernel import SessionKernel, ToolCell
from osorch.service.supervisor import AttemptSupervisor
from osorch.service.tree import SessionTree
from osorch.store.project import Store

# Leaves a call that had to queue some time of its own before an MCP client times out.
_QUEUE_TIMEOUT_SECONDS = 20


@dataclass
class KernelTools:
    store: Store
    tree: SessionTree
    placements: Placements
    policy: WorkPolicy
    attempts: AttemptSupervisor
    outcomes: Outcomes

    async def get_usable_kernel(self, caller: Caller) -> SessionKernel:
        """Raise if the caller may not compute now."""
        node = self.tree.get_caller_session(caller)
        self.policy.check_may_work(node)
        if node.state in PARKED:
            raise Conflict("You are waiting for the user. End your turn; the answer will follow.")
        if not node.parent_id:
            await self.placements.require_confinement("local")
        return self.attempts.get_kernel(node)

    async def _wait_until_idle(
        self, kernel: SessionKernel, timeout: float | None = None
    ) -> SessionKernel:
        """Agents send several calls at once, which are meant to execute in order."""
        with suppress(TimeoutError):
            async with asyncio.timeout(_QUEUE_TIMEOUT_SECONDS if timeout is None else timeout):
                while running := _find_running_cell(kernel):
                    await asyncio.wait([running.task])
        if _find_running_cell(kernel):
            raise Conflict(f"{prompts.CELL_RUNNING} This call did nothing.")
        return self.attempts.get_kernel(kernel.node)

    def _start_cell(self, kernel: SessionKernel, code: str, *, capture: bool = False) -> ToolCell:
        task = kernel.tasks.start_task(kernel.execute_cells([code], capture=capture))
        kernel.last_tool_cell = ToolCell(code, task)
        # A child learns from its prompt that its kernel is new.
        node, transcripts = kernel.node, self.store.transcripts
        is_new_coordinator_kernel = not (node.parent_id or kernel.record)
        if is_new_coordinator_kernel and transcripts.find_last_number(node.id, "cell") is not None:
            kernel.last_tool_cell.notice = prompts.KERNEL_LOST
        return kernel.last_tool_cell

    async def run_cell(self, caller: Caller, request: RunCell) -> CellStatus:
        kernel = await self.get_usable_kernel(caller)
        tool_cell, timeout = _find_running_cell(kernel), request.timeout
        # The same code again is a client's retry, and must not execute twice.
        if not (tool_cell and tool_cell.code == request.code):
            if tool_cell:
                timeout = timeout and timeout / 2
                kernel = await self._wait_until_idle(kernel, timeout)
            tool_cell = self._start_cell(kernel, request.code)
        return await _wait_for_cell(kernel, tool_cell, timeout)

    async def poll_cell(self, caller: Caller, request: PollCell) -> CellStatus:
        kernel = self.attempts.get_kernel(self.tree.get_caller_session(caller))
        if not (tool_cell := kernel.last_tool_cell):
            raise Conflict("No cell has run in this kernel. Start one with run_cell.")
        # An interrupt reaches only a cell that has begun, and the kernel may still be starting.
        while request.interrupt and not (tool_cell.task.done() or kernel.running_cell):
            await asyncio.wait([tool_cell.task], timeout=0.02)
        if request.interrupt and not tool_cell.task.done():
            await kernel.interrupt_cell()
        return await _wait_for_cell(kernel, tool_cell, request.timeout)

    async def write_file(self, caller: Caller, request: WriteFile) -> ArtifactInfo:
        kernel = await self.get_usable_kernel(caller)
        filename = check_filename(request.path.removeprefix("./"))
        content = self.store.redactor(request.content).encode()
        kernel = await self._wait_until_idle(kernel)
        return replace(await kernel.write_file(filename, content), path=None)

    async def submit_result(self, caller: Caller, request: SubmitResult) -> Submission:
        kernel = await self.get_usable_kernel(caller)
        running = _find_running_cell(kernel)
        submission = running.submission if running and running.code == request.expression else None
        if not submission:
            kernel = await self._wait_until_idle(kernel)
            entries = self.store.transcripts.list_entries(
                kernel.node.id, "cell", "authored", "input"
            )
            tool_cell = self._start_cell(kernel, request.expression, capture=True)
            # A task of its own, so that a slow expression counts although the client timed out.
            check = self._check_submission(kernel, tool_cell, entries)
            submission = tool_cell.submission = kernel.tasks.start_task(check)
        await asyncio.wait([submission])
        if submission.cancelled():
            raise Conflict("The session was stopped while its result was evaluated.")
        return submission.result()

    async def _check_submission(
        self, kernel: SessionKernel, tool_cell: ToolCell, earlier_entries: list[Entry]
    ) -> Submission:
        executed = await tool_cell.task
        if (cell := executed.cells[-1]).status != "ok":
            notices = [prompts.KERNEL_LOST] if cell.status == "died" else []
            return Submission(accepted=False, problems=[cell.error or cell.status, *notices])
        no_value = CapturedValue(problem="That has no value. Submit an expression.")
        captured, spec = executed.captured or no_value, self.store.sessions.get_spec(kernel.node.id)
        if errors := await self.outcomes.check_value(spec, captured):
            return Submission(accepted=False, problems=errors)
        value = captured.value
        origin = await self.outcomes.classify_origin(tool_cell.code, earlier_entries, value)
        result = SubmittedResult(origin=origin, cell=executed.last_entry_number, value=value)
        kernel.record_entry(result, tool_cell.code)
        return Submission(accepted=True, origin=origin, value=value)


def _find_running_cell(kernel: SessionKernel) -> ToolCell | None:
    tool_cell = kernel.last_tool_cell
    return tool_cell if tool_cell and not tool_cell.task.done() else None


async def _wait_for_cell(
    kernel: SessionKernel, tool_cell: ToolCell, timeout: float | None
) -> CellStatus:
    await asyncio.wait([tool_cell.task], timeout=timeout)
    if tool_cell.task.cancelled():
        raise Conflict("The session was stopped while this cell ran.")
    if finished := tool_cell.task.done():
        cell = tool_cell.task.result().cells[-1]
    else:
        cell = kernel.running_cell or Cell(source=tool_cell.code)
    notice = prompts.KERNEL_LOST if cell.status == "died" else tool_cell.notice
    error = "\n".join(filter(None, [cell.error, notice])) or None
    return CellStatus(finished=finished, cell=cell.model_copy(update={"error": error}))
