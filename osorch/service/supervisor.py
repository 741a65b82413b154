"""Starts each child's attempt, reports how it ended, and restarts it if that is safe."""

import asyncio
import secrets
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Literal

from osorch.concurrency import BackgroundTasks
from osorch.contracts import limits
from osorch.contracts.errors import Conflict, KernelError
from osorch.contracts.records import Outcome
from osorch.contracts.results import PARKED, TERMINAL, Node, State
from osorch.formats import programs
from osorch.kernels.port import KernelLaunch, RemoteOptions
from osorch.rules.lifecycle import ChildEvent, ProcessPhase
from osorch.service.agent_runner import AgentRunner
from osorch.service.budget_tracker import BudgetTracker
from osorch.service.executor import Executor
from osorch.service.lifecycle import ChildFailure, Lifecycle, classify_error
from osorch.service.outcomes import Outcomes
from osorch.service.ports import WorkPolicy
from osorch.service.runs import Runs
from osorch.service.scheduler import Scheduler
from osorch.service.session_kernel import Attempt, SessionKernel
from osorch.service.tree import SessionTree, UnfinishedChild
from osorch.store.project import Store

_WORKER_LOST = ChildFailure("worker_lost", "Its Dask worker was lost while it ran.")
_HOST_LOST = ChildFailure("interrupted", "The host ended while this child ran.")
_REPLAY_LOST = ChildFailure("interrupted", "The host ended during a rerun. Start the rerun again.")
_PROJECT_MOVED = ChildFailure(
    "interrupted",
    "It had not finished when the project was moved or copied here, so it was not started again. "
    "Run it again with `retry`.",
)
_RESTART_LIMIT_HINTS = {
    "host": " See .osorch/host.log, then use `retry`.",
    "program": "",
    "worker": " See the workers' logs and memory, then use `retry`.",
}


@dataclass
class AttemptSupervisor:
    """It also owns the kernels of coordinators, which have no attempts."""

    store: Store
    tree: SessionTree
    runs: Runs
    scheduler: Scheduler
    lifecycle: Lifecycle
    policy: WorkPolicy
    budgets: BudgetTracker
    create_kernel: Callable[[Node, KernelLaunch, str], SessionKernel]
    executor: Executor
    create_agent_runner: Callable[[Attempt], AgentRunner]
    outcomes: Outcomes
    current: dict[str, Attempt] = field(default_factory=dict)
    agent_runners: dict[str, AgentRunner] = field(default_factory=dict)
    _coordinator_kernels: dict[str, SessionKernel] = field(default_factory=dict)
    _tasks: BackgroundTasks = field(default_factory=BackgroundTasks)

    def __post_init__(self) -> None:
        self._admission = asyncio.create_task(self._admit_children())

    async def _admit_children(self) -> None:
        while True:
            child, devices = await self.scheduler.admit_next()
            try:
                self._start_child(child, devices)
            except Exception as error:
                self.lifecycle.fail_child(child.node, classify_error(error))

    def _start_child(self, child: UnfinishedChild, devices: Sequence[str]) -> None:
        if self.policy.must_wait(child.node):
            self.lifecycle.handle_event(child.node, ChildEvent.USER_ASKED)
            return
        attempt = self._create_attempt(child, devices)
        self.lifecycle.handle_event(child.node, ChildEvent.ADMITTED)
        child.work = asyncio.create_task(self._do_work(child, attempt))
        self._tasks.start_task(self._supervise_attempt(child, attempt, child.work))

    def _create_attempt(self, child: UnfinishedChild, devices: Sequence[str]) -> Attempt:
        node, spec, request = child.node, child.spec, child.spec.request
        attempt = Attempt(node, spec, self.store.get_workspace(node.id))

        def handle_worker_loss() -> None:
            attempt.lost_worker = True
            if self.current.get(node.id) is attempt:  # A late report must not abort the next one.
                self.lifecycle.handle_event(node, ChildEvent.INTERRUPTED)

        recorded_steps = child.replay.session.steps if child.replay else []
        has_parameters_step = spec.notebook_id or programs.has_parameters_step(recorded_steps)
        assert node.seed is not None
        launch = KernelLaunch(
            caller=self.runs.get_environment(node, spec.caller),
            workspace=attempt.workspace,
            seed=node.seed,
            kernel=spec.kernel,
            parameters={} if has_parameters_step else request.parameters,
            writable=node.permission_profile != "read_only",
            network=node.permission_profile == "network",
            resources=request.resources,
            devices=devices,
            hash_seed=spec.assignment.hash_seed,
            remote_options=RemoteOptions(
                session_id=node.id,
                ancestors=[ancestor.id for ancestor in self.tree.get_ancestor_chain(node)[1:-1]],
                untrusted=spec.assignment.untrusted,
                sync_every_cell=node.agent,
                outputs=request.outputs,
                required_files=[programs.RESULT_FILE],
                on_notice=partial(self.store.transcripts.append_event, node.id, "warning"),
                on_warning=attempt.warnings.append,
                on_lost=handle_worker_loss,
            ),
        )
        attempt.kernel = self.create_kernel(node, launch, request.placement)
        self.current[node.id] = attempt
        return attempt

    async def _do_work(self, child: UnfinishedChild, attempt: Attempt) -> None:
        try:
            if child.node.agent:
                self.agent_runners[child.node.id] = runner = self.create_agent_runner(attempt)
                await runner.run_agent()
            else:
                await self.executor.execute_program(attempt, child.replay)
        finally:
            self.lifecycle.handle_event(child.node, ChildEvent.WORK_ENDED)

    async def _supervise_attempt(
        self, child: UnfinishedChild, attempt: Attempt, work: asyncio.Task[None]
    ) -> None:
        node, tree, outcome = child.node, self.tree, Outcome()

        def is_interrupted() -> bool:
            return tree.is_suspended or node.state in TERMINAL

        try:
            failure = await self._wait_for_processes(child, attempt, work)
            if not is_interrupted():
                if attempt.lost_worker:
                    if not (failure := self._restart_child(node, "worker", _WORKER_LOST)):
                        return
                elif failure and failure.kind == "disconnected":
                    if not (failure := self._restart_child(node, "program", failure)):
                        return
                elif not failure:  # A parent ends only after its children, so none is orphaned.
                    await tree.wait_until(
                        node.id, lambda: is_interrupted() or not tree.list_unfinished_children(node)
                    )
            if tree.is_suspended and node.state not in TERMINAL:
                return
            outcome, failure = await self.outcomes.build_outcome(
                attempt, failure, is_aborted=child.is_aborted
            )
        except Exception as error:
            failure = classify_error(error)
        finally:
            del self.current[node.id]
        self._store_outcome(node, outcome, failure)

    async def _wait_for_processes(
        self, child: UnfinishedChild, attempt: Attempt, work: asyncio.Task[None]
    ) -> ChildFailure | None:
        """Wait until the work ends or is aborted, and then end every process."""
        node = child.node
        with self.budgets.measure_time(
            node, lambda reason: self.lifecycle.fail_child(node, ChildFailure("budget", reason))
        ):
            await asyncio.wait([work])
        error = None if work.cancelled() else work.exception()
        try:
            if child.is_aborted:
                await self.store.database.wait_until_synced()
        finally:
            try:
                if runner := self.agent_runners.pop(node.id, None):
                    await runner.close(is_aborted=child.is_aborted)
                else:
                    await attempt.kernel.close()
            except KernelError as closing_error:  # Some files did not come back from a worker.
                attempt.lost_files = True
                error = None if work.cancelled() else error or closing_error
        return classify_error(error) if isinstance(error, Exception) else None

    def _store_outcome(self, node: Node, outcome: Outcome, failure: ChildFailure | None) -> None:
        node.artifact_count = len(outcome.artifact_ids)
        if node.state in TERMINAL:
            outcome.error = self.store.sessions.get_outcome(node.id).error
        self.store.sessions.set_outcome(node.id, outcome)
        if failure:
            self.lifecycle.fail_child(node, failure)
        self.lifecycle.handle_event(node, ChildEvent.OUTCOME_STORED)

    def recover_children(self, *, is_own_store: bool) -> None:
        """`is_own_store` means that this user's own host wrote the store, in this directory."""
        sessions, nodes = self.store.sessions, self.store.sessions.list_unfinished()
        for node in nodes:
            self.lifecycle.track_child(node, sessions.get_spec(node.id))
        for node in nodes:
            # It may have been cancelled with an ancestor.
            if node.state not in TERMINAL and (failure := self._recover_child(node, is_own_store)):
                self.lifecycle.fail_child(node, failure)
        for batch_id in {node.batch_id for node in nodes if node.batch_id}:
            self.lifecycle.track_batch(sessions.get_batch(batch_id))

    def _recover_child(self, node: Node, is_own_store: bool) -> ChildFailure | None:
        if not is_own_store:
            return _PROJECT_MOVED
        if self.store.sessions.get_spec(node.id).assignment.replay:
            return _REPLAY_LOST
        if node.state is State.CREATED:
            self.lifecycle.handle_event(node, ChildEvent.QUEUED)
            return None
        never_started = node.started is None and node.state in PARKED
        open_items = self.lifecycle.items.list_open_items(node)
        if never_started or any(item.kind == "recovery" for item in open_items):
            return None
        return self._restart_child(node, "host", _HOST_LOST)

    def _restart_child(
        self, node: Node, lost_process: Literal["host", "program", "worker"], cause: ChildFailure
    ) -> ChildFailure | None:
        """Queue or park `node` for another attempt, or else return why it must fail."""
        effect = self._find_outside_effect(node)
        if effect and lost_process == "worker":
            return cause._replace(
                message=f"Its Dask worker was lost while it {effect}, so it was not started again. "
                "If its effects may repeat, use `retry`."
            )
        outlived_host = lost_process == "host" and node.state in PARKED
        if node.restarts >= limits.RESTARTS and not outlived_host:
            hint = _RESTART_LIMIT_HINTS[lost_process]
            return cause._replace(message=f"After {node.restarts} restarts: {cause.message}{hint}")
        node.restarts += 1
        self.store.transcripts.append_event(node.id, "warning", cause.message)
        self.tree.record_event(node, "orchestrator.child.interrupted", restarts=node.restarts)
        if effect:
            self.lifecycle.ask_user(
                node,
                "recovery",
                f"Start {node.name!r} again? Its {lost_process} ended while it {effect}, "
                "so an effect may repeat",
                self.store.sessions.get_spec(node.id).request.model_dump(exclude_defaults=True),
            )
        self.lifecycle.handle_event(node, ChildEvent.RESTARTED)
        return None

    def _find_outside_effect(self, node: Node) -> str | None:
        """Return how the child could have changed something outside its workspace."""
        kernel = self.store.transcripts.find_last_kernel(node.id)
        if node.started is None or not kernel:
            return None
        if node.permission_profile == "network":
            return "had the network"
        if self.store.sessions.get_spec(node.id).assignment.connectors:
            return "had an MCP server"
        if not (kernel.confinement.files and kernel.confinement.network):
            return "was not confined"
        prompts = self.store.transcripts.list_entries(node.id, "prompt")
        for item in self.store.items.list_for_session(node.id) if prompts else ():
            is_approved = item.kind == "permission" and item.status == "approved"
            if is_approved and item.created > prompts[-1].time:
                return "carried out an approved action"
        return None

    def get_kernel(self, node: Node) -> SessionKernel:
        """Return the kernel of a coordinator or of a working child."""
        if node.kind != "coordinator":
            if self.tree.get_phase(node) is not ProcessPhase.WORKING:
                raise Conflict(f"{node.name!r} has ended, and its kernel with it.")
            return self.current[node.id].kernel
        if node.id not in self._coordinator_kernels:
            node.seed = secrets.randbelow(2**31) if node.seed is None else node.seed
            self.store.sessions.save_node(node)
            workspace = self.store.get_workspace(node.id)
            launch = KernelLaunch(self.runs.get_environment(node), workspace, node.seed)
            self._coordinator_kernels[node.id] = self.create_kernel(node, launch, "local")
        return self._coordinator_kernels[node.id]

    async def close_coordinator_kernels(self, root_ids: set[str] | None = None) -> None:
        """Close the kernels of `root_ids`, or of all coordinators if it is None."""
        for root_id in root_ids or list(self._coordinator_kernels):
            if kernel := self._coordinator_kernels.pop(root_id, None):
                await kernel.close()

    async def suspend_children(self) -> None:
        """End every process and change no stored state, so that the next host continues."""
        self.tree.is_suspended = True
        self._admission.cancel()
        for attempt in self.current.values():
            self.lifecycle.handle_event(attempt.node, ChildEvent.INTERRUPTED)
            self.tree.notify_session(attempt.node.id)
        await self._tasks.join_tasks()
