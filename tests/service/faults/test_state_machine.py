"""The service's invariants hold after any sequence of calls, exits, decisions and restarts."""

import asyncio
import shutil
import tempfile
import time
from contextlib import AsyncExitStack, suppress
from math import inf
from pathlib import Path

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule

from osorch.backends.port import RuntimeEvent
from osorch.contracts.errors import BackendError, InvalidRequest
from osorch.contracts.operations.delegation import Delegate, SendMessage, StopChild
from osorch.contracts.operations.supervision import Decide
from osorch.contracts.operations.table import Caller
from osorch.contracts.results import PARKED, TERMINAL
from osorch.rules.permissions import exceeds_ceiling
from tests.kernel_free import open_run, run_service

LIMITS = {"max_running": 2, "max_depth": 3, "max_children": 14, "max_fan_out": 3}
INDEXES = st.integers(0, 20)
REQUESTS = st.builds(
    lambda work, options: work | options,
    st.sampled_from([{"code": "1"}, {"task": "Work.", "backend": "fake"}]),
    st.sampled_from(
        [
            {},
            {},
            {"permission_profile": "network"},
            {"budget": {"turns": 2, "children": 2}},
            {"budget": {"tokens": 150}},
            {"resources": {"cpus": 3}},
        ]
    ),
)


class ServiceMachine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.project = Path(tempfile.mkdtemp())
        self.runner, self.stack = asyncio.Runner(), AsyncExitStack()
        self.command_queues, self.violations = {}, []
        self.approved_ids, self.detached_ids, self.messaged_ids = set(), set(), []
        self.run_until_idle(self.start_service())
        self.user = self.run_until_idle(open_run(self.service, budget={"turns": 12}))

    async def start_service(self):
        await self.stack.aclose()
        self.service = await self.stack.enter_async_context(
            run_service(self.project, self.run_work, **LIMITS)
        )

    def run_until_idle(self, awaitable):
        """Return the result of `awaitable` once the service has stopped recording events."""

        async def await_result():
            result = None
            with suppress(InvalidRequest):
                result = await awaitable
            cursor = None
            while cursor != (cursor := self.service.store.events.cursor):
                await asyncio.sleep(0.003)
            return result

        return self.runner.run(await_result())

    async def run_work(self, session_id, context):
        """Execute one turn or cell, under the control of `send_command`."""
        node = self.service.tree.get_session(session_id)
        chain = self.service.tree.get_ancestor_chain(node)
        if node.agent and any(
            payer.spent.get("tokens", 0) >= payer.budget.get("tokens", inf) for payer in chain
        ):
            self.violations.append("a turn started with an exhausted token budget")
        is_above_ceiling = exceeds_ceiling(node.permission_profile, chain[1].permission_profile)
        if is_above_ceiling and node.id not in self.approved_ids:
            self.violations.append("a child exceeded its permission ceiling")
        self.command_queues[node.id] = commands = asyncio.Queue()
        try:
            while (command := await commands.get()) == "ask":
                if await context.ask_permission("Do more", {}) and node.id not in self.approved_ids:
                    self.violations.append("a permission was granted without the user's approval")
        finally:
            del self.command_queues[node.id]
        if command == "fail":
            raise BackendError("Injected failure.")
        if node.agent:
            context.emit(RuntimeEvent("usage", data={"input_tokens": 100}))

    def list_children(self):
        async def read_children():
            return self.service.store.sessions.list_for_run(self.user.session_id)[1:]

        return self.runner.run(read_children())

    def list_working_children(self):
        return [node for node in self.list_children() if node.id in self.command_queues]

    def select_caller(self, index):
        callers = [self.user, *(Caller("agent", node.id) for node in self.list_working_children())]
        return callers[index % len(callers)]

    @rule(
        index=INDEXES,
        requests=st.lists(REQUESTS, min_size=1, max_size=4),
        policy=st.sampled_from(["best_effort"] * 3 + ["fail_fast", "quorum"]),
    )
    def start_children(self, index, requests, policy):
        call = Delegate(requests=requests, policy=policy, wait=False)
        self.run_until_idle(self.service.delegation.start_children(self.select_caller(index), call))

    @rule(index=INDEXES, command=st.sampled_from(["end", "end", "fail", "ask"]))
    def send_command(self, index, command):
        child_id = self.select_caller(index).session_id
        if child_id in self.command_queues and (
            command != "ask" or self.service.tree.get_session(child_id).agent
        ):
            self.run_until_idle(self.command_queues[child_id].put(command))

    @rule(index=INDEXES, approve=st.booleans())
    def decide_item(self, index, approve):
        async def send_decision():
            if items := self.service.store.items.list_pending():
                item = items[index % len(items)]
                if approve:
                    self.approved_ids.add(item.session_id)
                decision = Decide(item_id=item.id, approve=approve)
                await self.service.decisions.decide_item(self.user, decision)

        self.run_until_idle(send_decision())

    @rule(index=INDEXES, target_index=INDEXES)
    def send_message(self, index, target_index):
        if children := self.list_children():
            target = children[target_index % len(children)]
            self.messaged_ids.append(target.id)
            call = SendMessage(target=target.id, message="Approved. Go ahead.")
            task = self.runner.get_loop().create_task(
                self.service.messaging.send_message(self.select_caller(index), call)
            )
            self.run_until_idle(asyncio.wait([task], timeout=0.2))
            if not task.cancel():
                assert isinstance(task.exception(), InvalidRequest | None)

    @rule(index=INDEXES, descendants=st.sampled_from(["stop", "finish", "keep"]))
    def stop_child(self, index, descendants):
        if children := self.list_children():
            child = children[index % len(children)]
            if descendants != "stop":
                self.detached_ids.add(child.id)
            call = StopChild(children=[child.id], descendants=descendants)
            self.run_until_idle(self.service.delegation.stop_children(self.user, call))

    @rule()
    def restart_service(self):
        before = {node.id: node.state for node in self.list_children()}
        self.run_until_idle(self.start_service())
        after = {node.id: node.state for node in self.list_children()}
        assert after.keys() == before.keys()
        assert all(after[child] == state for child, state in before.items() if state in TERMINAL)

    @invariant()
    def assert_invariants(self):
        tree, children = self.service.tree, self.list_children()
        assert not self.violations
        assert len(children) <= LIMITS["max_children"]
        assert all(node.depth <= LIMITS["max_depth"] for node in children)
        working = self.list_working_children()
        # An ancestor shares its slot with one descendant.
        ancestors = [*tree.get_ancestor_chain(node)[1:] for node in working]
        slot_holder_ids = {node.id for node in working} - {node.id for node in ancestors}
        assert len(slot_holder_ids) <= LIMITS["max_running"]
        for node in [tree.get_session(self.user.session_id), *children]:
            for name in ("turns", "children"):
                assert node.spent.get(name, 0) <= node.budget.get(name, inf)
        self.runner.run(self.assert_stored_records(children))

    async def assert_stored_records(self, children):
        events = self.service.store.events.list_after(0, None, 10_000)
        ended_ids = [
            event.session_id for event in events if event.type.rpartition(".")[2] in TERMINAL
        ]
        for node in children:
            assert ended_ids.count(node.id) <= 1 + self.messaged_ids.count(node.id)
            assert (node.state in PARKED) == bool(self.service.items.list_open_items(node))
            parent = self.service.tree.get_session(node.parent_id)
            if parent.state in TERMINAL and node.state not in TERMINAL:
                assert parent.id in self.detached_ids or node.id in self.messaged_ids, "orphaned"

    def teardown(self):
        """Every reachable state lets the run finish."""
        try:
            deadline = time.monotonic() + 60
            while self.service.tree.unfinished:
                assert time.monotonic() < deadline, self.service.tree.list_unfinished()
                self.decide_item(0, approve=True)
                for commands in list(self.command_queues.values()):
                    self.run_until_idle(commands.put("end"))
        finally:
            self.runner.run(self.stack.aclose())
            self.runner.close()
            shutil.rmtree(self.project)


TestService = ServiceMachine.TestCase
TestService.settings = settings(
    settings.get_profile("seeded"),
    max_examples=40,
    stateful_step_count=30,
    suppress_health_check=list(HealthCheck),
)
