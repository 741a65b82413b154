"""A scheduler and two workers that share no network namespace and no files with the host."""

import json
import os
import random
import sys
from importlib.resources import files

import pytest

import osorch
from tests.kernels.dask.children import build_sleep_code, get_state, list_entries, on_dask
from tests.kernels.dask.clusters import Network
from tests.projects import Project, is_alive, wait_until

MIB = 1024**2


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    directory = tmp_path_factory.mktemp("site")
    with Network(directory) as network, Project(directory) as project:
        project.configure(dask_scheduler=str(network.file))
        network.start_host(project)
        network.add_workers("one", "two")
        yield network, project


@pytest.fixture
def network(site):
    return site[0]


@pytest.fixture
def session(site, monkeypatch):
    network, project = site
    assert not any(network.has_path(name, project.path) for name in network.workers)
    monkeypatch.chdir(project.path)
    with project.connect() as session:
        yield session


def test_nhefs_bootstrap_matches_local_results(session):
    from causaldata import nhefs_complete

    study = json.loads(files("osorch.client.demo").joinpath("nhefs.ipynb").read_bytes())
    cells = ["".join(cell["source"]) for cell in study["cells"]]
    with open("estimators.py", "w") as module:
        module.write(next(c for c in cells if c.startswith("%%writefile")).partition("\n")[2])
    bootstrap = next(c for c in cells if c.startswith("bootstrap =")).split('"""')[1]
    data = session.add(nhefs_complete.load_pandas().data, name="nhefs")
    requests = [
        {
            "code": bootstrap,
            "artifact_ids": [data],
            "parameters": {"batch": batch, "resamples": 10},
            "seed": batch,
        }
        for batch in range(4)
    ]
    results = session.delegate([*requests, *(on_dask(**request) for request in requests)])

    assert [result.error for result in results] == [None] * 8
    draws = [next(iter(result.artifacts.values())) for result in results]
    assert [item.sha256 for item in draws[:4]] == [item.sha256 for item in draws[4:]]
    assert len({item.sha256 for item in draws}) == 4
    assert 2.5 < sum(item.load().ipw.mean() for item in draws[4:]) / 4 < 4.5


def test_shared_input_is_sent_to_each_worker_once(session, network, tmp_path):
    size = 48 * MIB
    (tmp_path / "big.bin").write_bytes(random.randbytes(size))
    big = session.add(tmp_path / "big.bin")
    code = """
import hashlib, os
digest = hashlib.file_digest(open("big.bin", "rb"), "sha256").hexdigest()
[digest, os.access("big.bin", os.W_OK)]
"""
    before = {name: network.count_received_bytes(name) for name in ("one", "two", "scheduler")}
    results = session.delegate([on_dask(code, artifact_ids=[big])] * 20)
    transferred = {
        name: (network.count_received_bytes(name) - start) / size for name, start in before.items()
    }

    assert [result.value for result in results] == [[big.sha256, False]] * 20
    assert 1 < transferred["one"] < 1.1
    assert 1 < transferred["two"] < 1.1
    assert transferred["scheduler"] < 0.05


def test_directory_is_transferred_and_cache_is_hidden(session, network, tmp_path):
    (tmp_path / "tree" / "empty").mkdir(parents=True)
    (tmp_path / "tree" / "tool").write_text("#!/bin/sh\necho ran\n")
    (tmp_path / "tree" / "tool").chmod(0o755)
    for number in range(700):
        (tmp_path / "tree" / f"é {number}").write_text("x" * number)
    code = """
import glob, os, subprocess
sizes = sum(map(os.path.getsize, glob.glob("tree/é *")))
ran = subprocess.check_output("tree/tool", text=True)
[sizes, ran, os.listdir("tree/empty"), glob.glob(f"{site}/**/cache", recursive=True)]
"""
    tree = session.add(tmp_path / "tree")
    request = on_dask(code, artifact_ids=[tree], parameters={"site": str(network.directory)})
    assert session.delegate(request).value == [sum(range(700)), "ran\n", [], []]


def test_full_worker_evicts_unused_copies_and_rejects_oversized_input(session, network, tmp_path):
    def read_input(name, size):
        (tmp_path / name).write_bytes(random.randbytes(size * MIB))
        inputs = {"data": session.add(tmp_path / name)}
        code = "len(open('data', 'rb').read()) >> 20"
        return session.delegate(on_dask(code, inputs=inputs, resources={"cpus": 2}))

    network.add_workers("small", resources="cpus=2")
    network.limit_disk("small", 10 * MIB)
    try:
        assert [read_input("first", 6).value, read_input("second", 6).value] == [6, 6]
        assert "--local-directory" in read_input("third", 12).error
    finally:
        network.kill_worker("small")


def test_untrusted_code_gets_no_network_without_tls(session):
    agent = on_dask(task="Look it up.", backend="model", permission_profile="network")
    with pytest.MonkeyPatch.context() as patch, pytest.raises(osorch.PreflightError, match="tls"):
        patch.setenv("ANTHROPIC_API_KEY", "sk-dummy")
        session.delegate(agent)


def test_killing_a_worker_loses_no_result_and_leaves_nothing_running(session, network):
    finished = session.delegate([on_dask(f"open('n', 'w').write('{n}'); {n}") for n in range(8)])
    wait, command = build_sleep_code()
    code = f"import os; open('mark', 'x'); {wait}; os.listdir()"
    profiles = ("workspace", "network")
    # The survivor is kept full, so that both of these are on the worker that is killed.
    fillers, filler = build_sleep_code()
    session.delegate([on_dask(fillers)] * 4, wait=False)
    wait_until(lambda: len(network.list_processes(*filler)) == 4)
    for process in network.list_processes(*filler, on="one"):
        process.kill()
    safe, unsafe = session.delegate(
        [on_dask(code, permission_profile=p) for p in profiles], wait=False
    )
    wait_until(lambda: len(network.list_processes(*command, on="one")) == 2)

    started = network.kill_worker("one")
    wait_until(lambda: not any(map(is_alive, started)))
    unsafe = session.collect(unsafe)
    assert unsafe.status == "failed"
    assert "worker was lost while it had the network" in unsafe.error
    wait_until(lambda: get_state(session, safe) == "dispatching")

    for process in network.list_processes(*filler):
        process.kill()
    wait_until(lambda: network.list_processes(*command))[0].kill()
    assert session.collect(safe).value == ["mark"]
    assert [len(list_entries(session, child, "kernel")) for child in (safe, unsafe)] == [2, 1]
    assert "worker was lost" in list_entries(session, safe, "warning")[0]["text"]
    assert "running" not in {child.status for child in session.collect(session.children())}
    assert not network.list_processes(*command)
    for n, result in enumerate(session.collect(finished)):
        assert (result.value, result.artifacts["n"].load()) == (n, str(n).encode())
        assert len(list_entries(session, result, "kernel")) == 1


def test_reuse_needs_the_same_environment_on_the_workers(session, network, tmp_path, monkeypatch):
    def add_worker(version):
        metadata = tmp_path / version / f"extra-{version}.dist-info" / "METADATA"
        metadata.parent.mkdir(parents=True)
        metadata.write_text(f"Metadata-Version: 2.1\nName: extra\nVersion: {version}\n")
        network.add_workers(f"v{version}", variables={"PYTHONPATH": str(tmp_path / version)})

    def delegate_with_reuse():
        code = "from importlib.metadata import version; version('extra')"
        return session.delegate(on_dask(code, seed=1), reuse=True)

    # The caller's interpreter is where no worker sees it, so each uses its own.
    os.symlink(sys.prefix, "environment")
    monkeypatch.setattr(sys, "executable", os.path.abspath("environment/bin/python"))
    for name in list(network.workers):
        network.kill_worker(name)
    add_worker("1")
    first = delegate_with_reuse()
    assert (first.value, delegate_with_reuse().id) == ("1", first.id)
    assert "software differs" in first.warnings[0]
    add_worker("2")
    assert delegate_with_reuse().id != first.id
    network.kill_worker("v1")
    assert delegate_with_reuse().value == "2"
