"""Clusters that are absent, unusable, mixed or changing."""

import signal
import socket

import pytest

import osorch
from tests.backends.scripted import Hold, build_backend_settings, run_cell, submit_result
from tests.kernels.dask.children import build_sleep_code, get_state, list_entries, on_dask
from tests.kernels.dask.clusters import DaskCluster
from tests.projects import is_alive, wait_until


@pytest.fixture
def empty_cluster(tmp_path, project):
    with DaskCluster(tmp_path) as cluster:
        project.configure(dask_scheduler=str(cluster.file))
        yield cluster


HIDE_OSORCH = """
import sys
class Finder:
    def find_spec(self, name, *_):
        if name == "osorch":
            raise ModuleNotFoundError("No module named 'osorch'", name=name)
sys.meta_path.insert(0, Finder())
"""


def write_sitecustomize(directory, code):
    """Return the variables with which a worker runs `code` at startup."""
    directory.mkdir()
    (directory / "sitecustomize.py").write_text(code)
    return {"PYTHONPATH": str(directory)}


def test_unreachable_scheduler_rejects_only_dask_batches(project):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{unused.getsockname()[1]}"
        project.configure(dask_scheduler=address)
        with pytest.raises(osorch.PreflightError, match=f"{address} cannot be reached") as raised:
            project.connect().delegate([on_dask("1")] * 50)
    assert {problem.field for problem in raised.value.errors} == {"placement"}
    assert project.connect().delegate({"code": "1"}).value == 1


def test_unusable_workers_are_reported_before_and_after_admission(empty_cluster, project, model):
    agents, variables = build_backend_settings("model", model)
    project.configure(dask_scheduler=empty_cluster.address, agents=agents)
    project.variables |= variables
    session = project.connect()
    child = session.delegate(on_dask("1"), wait=False)
    assert (
        "has no workers" in wait_until(lambda: list_entries(session, child, "warning"))[0]["text"]
    )
    assert get_state(session, child) == "dispatching"

    without_osorch = write_sitecustomize(empty_cluster.directory / "a", HIDE_OSORCH)
    empty_cluster.add_workers("bare", variables=without_osorch)
    assert "with its `dask` extra" in session.collect(child).error
    with pytest.raises(osorch.PreflightError, match=r"worker tcp://\S+ cannot load osorch"):
        session.delegate(on_dask("1"))

    empty_cluster.kill_worker("bare")
    script = model.script("Never asked.")
    agent = on_dask(task=script.task, backend="model")
    child = session.delegate(agent, wait=False)
    disable_modes = "from osorch.sandbox import self_test; self_test._AUTOMATIC_MODES.clear()"
    empty_cluster.add_workers(
        "open", variables=write_sitecustomize(empty_cluster.directory / "b", disable_modes)
    )
    assert "cannot confine" in session.collect(child).error
    with pytest.raises(osorch.PreflightError, match="A Dask worker cannot confine"):
        session.delegate(agent)
    assert not script.requests
    trusted_child = session.delegate(on_dask("1"))
    assert list_entries(session, trusted_child, "kernel")[0]["data"]["confinement"]["mode"] == "off"


def test_agent_resumes_with_its_files_after_its_worker_hangs(project, tmp_path, model):
    short_ttl = {"DASK_DISTRIBUTED__SCHEDULER__WORKER_TTL": "3s"}
    with DaskCluster(tmp_path, variables=short_ttl) as cluster:
        agents, variables = build_backend_settings("model", model)
        project.configure(dask_scheduler=cluster.address, agents=agents)
        project.variables |= variables
        cluster.add_workers("first")
        thinking = Hold()
        write, read = (
            run_cell("open('n', 'w').write('41')"),
            submit_result("int(open('n').read()) + 1"),
        )
        script = model.script(write, thinking, read, "Done.")
        session = project.connect()
        child = session.delegate(on_dask(task=script.task, backend="model"), wait=False)
        thinking.wait()
        cluster.workers["first"].send_signal(signal.SIGSTOP)
        cluster.add_workers("second")
        result = session.collect(child)
        thinking.release()
    assert result.value == 42, result.error
    assert len(list_entries(session, child, "kernel")) == 2


def test_children_fail_when_the_scheduler_dies_and_host_reconnects(empty_cluster, project):
    empty_cluster.add_workers("old", threads=1)
    session = project.connect()
    code, command = build_sleep_code()
    children = session.delegate([on_dask(code)] * 2, wait=False)
    [sleeping] = wait_until(lambda: empty_cluster.list_processes(*command))
    empty_cluster.scheduler.kill()
    for result in session.collect(children):
        assert result.status == "failed"
        assert "Dask scheduler" in result.error
    wait_until(lambda: not is_alive(sleeping))

    empty_cluster.start_scheduler()
    empty_cluster.add_workers("new")
    assert session.delegate(on_dask("1")).value == 1
