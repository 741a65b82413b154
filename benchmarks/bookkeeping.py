"""Durable bookkeeping for children that run no kernel, beside LangGraph's SQLite checkpointer."""

import asyncio
import operator
import statistics
import time
from functools import partial
from typing import Annotated, TypedDict

from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.graph import START, StateGraph
from langgraph.types import Send

from benchmarks.common import CONCURRENCY, build_row, open_scratch_project, time_call
from osorch.contracts.execution import CapturedValue
from osorch.contracts.operations.delegation import Delegate
from osorch.rules.lifecycle import ChildEvent
from tests.kernel_free import open_run, run_service

BATCH, BATCHES = 1000, 5
SQUARES = [n * n for n in range(BATCH)]


async def compute_square(service, attempt, replay):
    """Replaces the executor, so that no kernel, workspace or notebook is involved."""
    service.lifecycle.handle_event(attempt.node, ChildEvent.STARTED)
    await service.store.database.wait_until_committed()
    attempt.captured = CapturedValue(value=attempt.spec.request.parameters["n"] ** 2)


async def time_osorch(project):
    times = []
    async with run_service(project, max_running=CONCURRENCY) as service:
        service.attempts.executor.execute_program = partial(compute_square, service)
        caller = await open_run(service)
        for _ in range(BATCHES):
            start = time.perf_counter()
            request = Delegate(
                requests=[{"code": "n * n", "parameters": {"n": n}} for n in range(BATCH)]
            )
            response = await service.delegation.start_children(caller, request)
            await service.store.database.wait_until_synced()
            times.append(time.perf_counter() - start)
            assert [result.structured_output for result in response.results] == SQUARES
    return statistics.median(times)


class Sweep(TypedDict):
    squares: Annotated[list, operator.add]


def time_langgraph(project):
    graph = StateGraph(Sweep)
    graph.add_node("square", lambda task: {"squares": [task["n"] ** 2]})
    graph.add_conditional_edges(START, lambda _: [Send("square", {"n": n}) for n in range(BATCH)])
    times = []
    with SqliteSaver.from_conn_string(str(project / "checkpoints.sqlite")) as saver:
        sweep = graph.compile(checkpointer=saver)
        for batch in range(BATCHES):
            config = {"configurable": {"thread_id": str(batch)}, "max_concurrency": CONCURRENCY}
            seconds, state = time_call(lambda config=config: sweep.invoke({"squares": []}, config))
            times.append(seconds)
            assert state["squares"] == SQUARES
    return statistics.median(times)


def run_benchmark():
    with open_scratch_project() as project:
        osorch_seconds, peer_seconds = (
            asyncio.run(time_osorch(project.path)),
            time_langgraph(project.path),
        )
    work = f"durable bookkeeping a child, batches of {BATCH:,}, no kernel, in process"
    return [build_row(work, osorch_seconds / BATCH, "LangGraph with SQLite", peer_seconds / BATCH)]
