"""Runs one attempt of an agent: its task, then messages, wake-ups and corrections."""

import asyncio
import shutil
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from osorch.backends.port import Run, RuntimeEvent, ToolAccess, ToolServer
from osorch.contracts.errors import BackendError
from osorch.contracts.results import PARKED, ArtifactInfo, Node
from osorch.contracts.settings import Settings
from osorch.contracts.transcript import PromptReason
from osorch.rules import prompts
from osorch.rules.budgets import get_allowance
from osorch.rules.lifecycle import ChildEvent
from osorch.service.artifact_service import get_path
from osorch.service.budget_tracker import BudgetTracker
from osorch.service.decisions import Decisions
from osorch.service.lifecycle import Lifecycle
from osorch.service.mailbox import Mailbox
from osorch.service.outcomes import Outcomes
from osorch.service.output_files import select_outputs
from osorch.service.placements import Placements
from osorch.service.runs import Runs
from osorch.service.session_kernel import Attempt
from osorch.service.tree import SessionTree
from osorch.store.project import Store

_CANCEL_TIMEOUT_SECONDS = 3

type _Prompt = tuple[str, str]
"""The reason and the text."""


@dataclass
class AgentRunner:
    settings: Settings
    store: Store
    tree: SessionTree
    runs: Runs
    placements: Placements
    budgets: BudgetTracker
    lifecycle: Lifecycle
    decisions: Decisions
    mailbox: Mailbox
    outcomes: Outcomes
    tools: ToolServer
    attempt: Attempt

    _run: Run | None = None
    _in_turn: bool = False
    _correction_count: int = 0
    _announced_children: set[tuple[str, float | None]] = field(default_factory=set)
    _steering_lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    _wake_delay_seconds: float = 2

    @property
    def _node(self) -> Node:
        return self.attempt.node

    async def run_agent(self) -> None:
        attempt, store = self.attempt, self.store
        node, spec, kernel = attempt.node, attempt.spec, attempt.kernel
        await store.database.wait_until_synced()
        context = _AgentContext(self, attempt)
        context.home.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not attempt.workspace.exists():
            artifacts = store.artifacts.get_many(store.sessions.get_outcome(node.id).artifact_ids)
            await asyncio.to_thread(_restore_files, artifacts, attempt.workspace)
        backend = self.runs.backends.get_backend(spec.route.backend, spec.route.adapter)
        if spec.request.placement != "local":
            with self.budgets.pause_clock(node.id):
                await kernel.start_kernel()  # No agent's process waits in a cluster's queue.
        kernel_start = kernel.tasks.start_task(kernel.start_kernel())
        resumed = None
        if node.native_thread_id and "resume" in node.capabilities:
            try:
                resumed = await backend.load(context, node.native_thread_id)
            except BackendError as error:
                if error.failure != "thread_lost":
                    raise
                text = f"{error} The task is given again from the start."
                store.transcripts.append_event(node.id, "warning", text)
        self._run = run = resumed or await backend.start(context)
        node.native_thread_id, node.model = run.native_thread_id, run.model or node.model
        node.capabilities = node.capabilities or sorted(run.capabilities)
        await asyncio.shield(kernel_start)
        self.lifecycle.handle_event(node, ChildEvent.STARTED)
        await store.database.wait_until_synced()
        prompt: _Prompt | None = self._build_first_prompt(has_thread=resumed is not None)
        while prompt:
            await self._run_turn(run, *prompt)
            prompt = await self._wait_for_next_prompt()

    async def close(self, *, is_aborted: bool) -> None:
        """Revoke its key, then end its kernel and its program."""
        self.tools.revoke(self._node.id)
        try:
            await self.attempt.kernel.close()
        finally:
            if run := self._run:
                if is_aborted:
                    with suppress(Exception):  # `close` ends the process even if this fails.
                        await asyncio.wait_for(run.cancel(), _CANCEL_TIMEOUT_SECONDS)
                await run.close()

    async def _run_turn(self, run: Run, reason: str, text: str) -> None:
        node = self._node
        await self._wait_for_budget()
        with self.budgets.charge_turn(node):
            self.attempt.kernel.record_entry(PromptReason(reason=reason), text)
            await self.store.database.wait_until_synced()
            self._in_turn = True
            try:
                self.attempt.response = await run.prompt(text) or self.attempt.response
            finally:
                self._in_turn = False
                node.native_thread_id = run.native_thread_id
                node.model = run.model or node.model
                self.store.sessions.save_node(node)
        # A message that was on its way into this turn may still return to the mailbox.
        async with self._steering_lock:
            self.mailbox.mark_delivered(node)

    async def _wait_for_budget(self) -> None:
        """Wait while unfinished children hold reservations that the next turn needs."""
        node = self._node

        def is_decided() -> bool:
            if not (self.budgets.find_shortage(node) and self.tree.list_unfinished_children(node)):
                return True
            self._dismiss_questions()
            return False

        with self.budgets.pause_clock(node.id):
            await self.tree.wait_until(node.id, is_decided)

    def _build_first_prompt(self, *, has_thread: bool) -> _Prompt:
        """`has_thread` means that the agent's native thread was resumed."""
        node, spec = self._node, self.attempt.spec
        was_prompted = self.store.transcripts.find_last_number(node.id, "prompt") is not None
        parts = []
        if not (has_thread and was_prompted):
            artifacts = self.store.artifacts.get_many([item.artifact_id for item in spec.inputs])
            inputs = list(zip(spec.inputs, artifacts, strict=True))
            language = self.placements.get_environment(spec.environment).language
            may_delegate = not spec.assignment.leaf and node.depth < self.settings.max_depth
            build_prompt = prompts.build_initial_prompt
            parts.append(build_prompt(node, spec, inputs, language, may_delegate=may_delegate))
        if was_prompted:
            decisions = self.decisions.list_carried_decisions(node)
            parts.append(prompts.build_continuation_prompt(decisions))
        if messages := self.mailbox.take_for_new_process(node, has_thread=has_thread):
            parts.append(prompts.format_messages(messages))
        return "continuation" if was_prompted else "task", "\n\n".join(parts)

    async def _wait_for_next_prompt(self) -> _Prompt | None:
        node, tree, mailbox = self._node, self.tree, self.mailbox
        while True:
            await tree.wait_until(node.id, lambda: node.state not in PARKED)
            if messages := mailbox.take_messages(node):
                return "message", prompts.format_messages(messages)
            with self.budgets.pause_clock(node.id):
                if mailbox.find_question(node):
                    await tree.wait_until(node.id, lambda: mailbox.has_messages(node))
                    continue
                self._dismiss_questions()
                await self._wait_for_children()
            if mailbox.has_messages(node):
                continue
            if children := self._list_uncollected():
                self._announced_children.update((child.id, child.ended) for child in children)
                return "children", prompts.build_collect_prompt(children)
            if not tree.list_unfinished_children(node):
                correction = await self._build_correction()
                if correction or not (mailbox.has_messages(node) or node.state in PARKED):
                    return correction

    def _dismiss_questions(self) -> None:
        """Reply to the questions that the agent left unanswered, whose senders would block."""
        for child in self.tree.list_unfinished_children(self._node):
            if self.mailbox.find_question(child):
                self.mailbox.post_message(
                    self._node, child, "clarify", prompts.NO_ANSWER, sender_name=prompts.HOST
                )

    async def _wait_for_children(self) -> None:
        node, tree = self._node, self.tree

        def is_done() -> bool:
            return not tree.list_unfinished_children(node) or self.mailbox.has_messages(node)

        await tree.wait_until(node.id, lambda: is_done() or self._list_uncollected())
        # Each wake-up costs a turn, so the children of a long sweep are announced in groups.
        try:
            await asyncio.wait_for(tree.wait_until(node.id, is_done), self._wake_delay_seconds)
        except TimeoutError:
            self._wake_delay_seconds *= 2

    def _list_uncollected(self) -> list[Node]:
        return [
            child
            for child in self.store.sessions.list_children(self._node.id)
            if not child.collected
            and (child.id, child.ended) not in self._announced_children
            and child.id not in self.tree.unfinished
        ]

    async def _build_correction(self) -> _Prompt | None:
        attempt = self.attempt
        errors = (await self.outcomes.find_output(attempt)).errors
        if globs := attempt.spec.request.outputs:
            errors += (await asyncio.to_thread(select_outputs, attempt.workspace, globs)).errors
        if is_cell_running := attempt.kernel.running_cell is not None:
            errors.append(prompts.CELL_RUNNING)
        if not errors or self._correction_count >= self.settings.max_corrections:
            if is_cell_running:
                attempt.warnings.append("Its last cell was cut short, so files may be unfinished.")
            return None
        self._correction_count += 1
        self.tree.record_event(self._node, "orchestrator.child.correction_requested")
        return "correction", prompts.build_correction_prompt(errors)

    async def steer_turn(self) -> bool:
        """Put the waiting messages into the open turn. False leaves them for the next."""
        node = self._node
        async with self._steering_lock:
            can_steer = self._in_turn and "steer" in node.capabilities and node.state not in PARKED
            if not (self._run and can_steer):
                return False
            # They are taken first, or the agent could also get them from a tool's reply.
            messages, steered = self.mailbox.take_messages(node), False
            try:
                with suppress(BackendError):
                    text = prompts.format_messages(messages)
                    steered = not messages or await self._run.steer(text)
            finally:
                if not steered:
                    self.mailbox.restore_messages(node, messages)
            return steered


class _AgentContext:
    """Implements `RunContext`."""

    def __init__(self, runner: AgentRunner, attempt: Attempt) -> None:
        self._runner, self._node, self._kernel = runner, attempt.node, attempt.kernel
        self.session_id, self.permission_profile = attempt.node.id, attempt.node.permission_profile
        self.request, self.route = attempt.spec.request, attempt.spec.route
        self.caller, self.workspace = attempt.kernel.launch.caller, attempt.workspace
        self.home = runner.store.get_agent_home(attempt.node.id)
        self.credentials = runner.runs.get_credentials(attempt.node.root_id)

    def emit(self, event: RuntimeEvent) -> None:
        self._kernel.active_at = time.time()
        self._runner.store.transcripts.append_event(
            self.session_id, event.kind, event.text, dict(event.data), event.native
        )
        if event.kind == "usage":
            self._runner.budgets.report_usage(self._node, event.data)
        elif event.kind == "tool_start":
            self._runner.budgets.stop_if_overspent(self._node)

    def cost_allowance(self) -> float | None:
        return get_allowance(self._runner.tree.get_ancestor_chain(self._node), "cost_usd")

    async def tools(self) -> ToolAccess:
        return await self._runner.tools.grant(self.session_id)

    async def ask_permission(self, title: str, action: Mapping[str, Any]) -> bool:
        return await self._runner.decisions.ask_permission(self._node, title, action)

    async def confined(
        self, *, readable: Sequence[Path] = (), writable: Sequence[Path] = ()
    ) -> list[str]:
        return await self._runner.placements.local.build_command_prefix(
            readable=readable, writable=[self.home, *writable], network=True
        )


def _restore_files(artifacts: Sequence[ArtifactInfo], workspace: Path) -> None:
    """Give a resumed agent its earlier outputs as writable files."""
    workspace.mkdir(parents=True)
    for artifact in artifacts:
        target = workspace / artifact.filename
        target.parent.mkdir(parents=True, exist_ok=True)
        if artifact.kind == "folder":
            shutil.copytree(get_path(artifact), target, copy_function=shutil.copyfile)
        else:
            shutil.copyfile(get_path(artifact), target)
