"""A mixed run whose host is killed, and the guarantees that must hold afterwards."""

import json
import os
import shlex
import socketserver
import sys
import threading
import time
from collections import Counter
from contextlib import contextmanager, suppress
from pathlib import Path
from unittest import mock

import psutil

from osorch.contracts.discovery import HOST_PYTHON_VARIABLE
from osorch.contracts.errors import HostUnavailable
from tests.backends.scripted import ScriptedModel, build_backend_settings, run_cell
from tests.projects import Project, wait_until

TRANSITION_COUNT = 49
"""The number of events that a run without a kill persists."""
DOUBLING_CODE = "open('out.txt', 'w').write(open('data.txt').read() * 2); 2"
NESTED_CODE = "import osorch; osorch.connect().delegate({'name': 'inner', 'code': '3'}).value"
SIDE_EFFECT_CODE = """
import socket, time
socket.create_connection(("127.0.0.1", port)).recv(1)
time.sleep(0.05)
4
"""
PLAN = {
    "task_summary": "Two tracks.",
    "phases": [
        {"id": "only", "delegations": [{"id": "t5", "code": "5"}, {"id": "t6", "code": "6"}]}
    ],
}


@contextmanager
def record_connections():
    """Yield a loopback port, and a list that gains an element for each connection to it."""
    connections = []
    with socketserver.TCPServer(("127.0.0.1", 0), lambda *_: connections.append(1)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield server.server_address[1], connections
        finally:
            server.shutdown()


def retry_call(function):
    """Call `function` again if the host exits during the call."""
    for _ in range(5):
        with suppress(HostUnavailable):
            return function()
    return function()


def select_agent_step(request):
    """The step depends only on the conversation, which a restart may rewind."""
    if "computed 7" in request.text:
        return "It is done."
    return run_cell("print('computed', 3 + 4)")(request)


def list_processes(time_zone):
    """Return the live processes whose TZ variable is `time_zone`."""
    return [
        process
        for process in psutil.process_iter(["environ", "status"])
        if (process.info["environ"] or {}).get("TZ") == time_zone
        and process.info["status"] != psutil.STATUS_ZOMBIE
    ]


class MixedRun:
    def __init__(self, project, model, port):
        self.project, self.model, self.port = project, model, port
        self.acknowledged = {}
        self.approvals = []

    def execute_workload(self):
        Path(self.project.path, "data.txt").write_text("ab")
        self.session = session = retry_call(self.project.connect)
        self.input_artifact = retry_call(lambda: session.add(self.project.path / "data.txt"))
        requests = [
            {"name": "double", "code": DOUBLING_CODE, "artifact_ids": [self.input_artifact.id]},
            {"name": "nested", "code": NESTED_CODE},
            {
                "name": "effect",
                "code": SIDE_EFFECT_CODE,
                "parameters": {"port": self.port},
                "permission_profile": "network",
            },
            {
                "name": "agent",
                "task": self.model.script(*[select_agent_step] * 20).task,
                "backend": "model",
            },
        ]
        children = retry_call(lambda: session.delegate(requests, wait=False, idempotency_key="key"))
        while len(self.acknowledged) < len(children):
            self.approve_pending_items()
            for result in retry_call(lambda: session.collect(children, timeout=0.2)):
                if result.status != "running":
                    self.acknowledged.setdefault(result.name, result)
        retry_call(lambda: session.propose_plan(PLAN))
        self.approve_pending_items()
        self.plan_result = retry_call(session.run_plan)
        self.export_path = retry_call(lambda: session.export(self.project.path / "export"))

    def approve_pending_items(self):
        for item in retry_call(self.session.pending):
            self.approvals.append(retry_call(lambda item=item: self.session.approve(item)))

    def assert_guarantees(self, side_effect_count):
        session, acknowledged = self.session, self.acknowledged
        nodes = session.call("tree", root_id=session.id)["nodes"][1:]
        assert Counter((node["name"], node["state"]) for node in nodes) == Counter(
            (name, "completed")
            for name in ("double", "nested", "inner", "effect", "agent", "t5", "t6")
        ), [session.call("show", session=node["id"])["result"]["error"] for node in nodes]
        for expected in acknowledged.values():
            actual = session.collect(expected)
            assert actual.structured_output == expected.structured_output
            assert actual.artifact_ids == expected.artifact_ids
        results = [acknowledged[name] for name in ("double", "nested", "effect")]
        results += [self.plan_result.results[track] for track in ("t5", "t6")]
        assert [result.structured_output for result in results] == [2, 3, 4, 5, 6]
        assert self.input_artifact.load() == "ab"
        assert acknowledged["double"].artifacts["out.txt"].load() == "abab"
        for approval in self.approvals:
            items = session.call("show", session=approval.session_id)["items"]
            assert (approval.id, "approved") in [(item["id"], item["status"]) for item in items]
        assert 1 <= side_effect_count <= 1 + sum(item.kind == "recovery" for item in self.approvals)
        for node in nodes:
            kernels = [entry for entry in session.transcript(node["id"]) if entry.kind == "kernel"]
            assert len(kernels) <= 1 + node["restarts"]
        assert self.project.run_cli("verify", self.export_path).returncode == 0


def run_crash_scenario(directory, *, transition=None, after_commit=False, delays=()):
    """Kill the host at the commit of `transition` and after each delay. Return the kill count."""
    python = directory / "python"
    command = shlex.join([sys.executable, "-P", str(Path(__file__).with_name("crashing_host.py"))])
    python.write_text(f'#!/bin/sh\nexec {command} "$@"\n')
    python.chmod(0o755)
    if transition:
        (directory / "kill_schedule.json").write_text(json.dumps([transition, after_commit]))
    with (
        ScriptedModel() as model,
        record_connections() as (port, connections),
        Project(directory) as project,
    ):
        agents, variables = build_backend_settings("model", model)
        project.configure(agents=agents)
        # Children inherit the time zone, so its name identifies every process of this run.
        time_zone = f"<X{os.urandom(4).hex()}>0"
        variables |= {HOST_PYTHON_VARIABLE: str(python), "TZ": time_zone}
        run, is_finished, kill_times = MixedRun(project, model, port), threading.Event(), []

        def kill_after_delays():
            for delay in delays:
                wait_until(lambda: is_finished.is_set() or project.find_host())
                if is_finished.wait(delay):
                    return
                with suppress(psutil.NoSuchProcess, AttributeError):  # It may already have exited.
                    project.kill_host()
                    kill_times.append(time.time())

        kill_thread = threading.Thread(target=kill_after_delays)
        with mock.patch.dict(os.environ, variables | project.variables):
            kill_thread.start()
            try:
                run.execute_workload()
            finally:
                is_finished.set()
                kill_thread.join()
            run.assert_guarantees(len(connections))
            assert list_processes(time_zone), "the time zone must identify at least the host"
            project.kill_host()
        wait_until(lambda: not list_processes(time_zone))
    return len(kill_times) + (directory / "killed.json").exists()
