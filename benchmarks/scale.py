"""The latency of common queries on a run, at three sizes, through each interface."""

import asyncio
import contextlib
import io
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

from IPython.core.interactiveshell import InteractiveShell
from mcp import Client, StdioServerParameters

import osorch
from benchmarks.big_input import measure_max_latency
from benchmarks.common import build_row, measure_median_seconds, open_scratch_project, time_call
from tests.extension.server import JupyterServer

SIZES = (100, 1000, 10_000)
OSORCH = str(Path(sys.executable).with_name("osorch"))
CODE = "open('out.txt', 'w').write(str(k)); k"


def run_cli(*arguments):
    subprocess.run([OSORCH, *arguments], check=True, capture_output=True)


def run_magic(shell, line):
    with contextlib.redirect_stdout(io.StringIO()):
        shell.run_cell(line).raise_error()


async def time_mcp_calls(run_id, child_id):
    server = StdioServerParameters(
        command=OSORCH, args=["mcp", "--session", run_id], env=dict(os.environ)
    )
    calls = {"children": ("children", {}), "collect one": ("collect", {"children": [child_id]})}
    times = {}
    async with Client(server) as client:
        for work, call in calls.items():
            rounds = []
            for _ in range(3):
                start = time.perf_counter()
                assert not (await client.call_tool(*call)).is_error
                rounds.append(time.perf_counter() - start)
            times[work] = statistics.median(rounds)
    return times


def measure_size(project, server, size):
    session = osorch.connect(
        project.path,
        session_id=server.call("open_session", {}, kind="coordinator")["session"]["id"],
    )
    results = session.delegate([{"code": CODE, "parameters": {"k": k}} for k in range(size)])
    assert [result.structured_output for result in results] == list(range(size))
    sample_result, run = results[size // 2], {"session": session.id}
    child, artifact = sample_result.child_session_id, sample_result.artifacts["out.txt"]
    shell = InteractiveShell.instance()
    run_magic(shell, f"import osorch; osorch.connect(session_id={session.id!r})\n%load_ext osorch")
    calls = {
        "children": {
            "SDK": session.children,
            "magic": lambda: run_magic(shell, "%children"),
            "REST": lambda: server.call("children", run),
            "CLI": lambda: run_cli("tree", session.id),
        },
        "collect one": {
            "SDK": lambda: session.collect(sample_result),
            "magic": lambda: run_magic(shell, f"%collect {child}"),
            "REST": lambda: server.call("collect", run, children=[child]),
            "CLI": lambda: run_cli("collect", child),
        },
        "collect all": {"SDK": session.collect, "REST": lambda: server.call("collect", run)},
        "one transcript": {
            "SDK": lambda: session.transcript(sample_result),
            "REST": lambda: server.call("transcript", run, session=child),
            "CLI": lambda: run_cli("show", child),
        },
        "why": {"SDK": artifact.why, "CLI": lambda: run_cli("why", artifact.id)},
    }
    times = {
        (work, interface): measure_median_seconds(call, 3)
        for work, interfaces in calls.items()
        for interface, call in interfaces.items()
    }
    times |= {
        (work, "MCP"): seconds
        for work, seconds in asyncio.run(time_mcp_calls(session.id, child)).items()
    }
    (times["export", "SDK"], directory), times["slowest other call during export", "SDK"] = (
        measure_max_latency(project, lambda: time_call(lambda: session.export(f"run-{size}")))
    )
    times["verify", "CLI"], _ = time_call(lambda: run_cli("verify", str(directory)))
    return [
        build_row(f"{work}, {interface}, {size:,} children, warm", seconds)
        for (work, interface), seconds in sorted(times.items())
    ]


def run_benchmark():
    with open_scratch_project() as project, JupyterServer(project) as server:
        return [row for size in SIZES for row in measure_size(project, server, size)]
