"""Children on a TLS cluster behave as local ones do."""

import json
import os
import re

import pandas as pd
import pytest

import osorch
from tests.backends.scripted import call_tool, run_cell, submit_result
from tests.kernels.dask.children import build_sleep_code, get_state, list_entries, on_dask
from tests.projects import is_alive, wait_until

MIXED_OUTPUT_CODE = """
import os, pathlib, random
pathlib.Path("deep/er").mkdir(parents=True)
pathlib.Path("deep/er/noise.bin").write_bytes(random.randbytes(3_000_000))
pathlib.Path("empty").touch(0o755)
left_open = open("open.txt", "w"); left_open.write("flushed at the end")
os.symlink("/etc/passwd", "link"); os.symlink("/etc", "linked"); os.mkfifo("pipe")
open(b"\\xff", "w").close()
print("shown", sorted(os.listdir("folder")))
{"twice": frame * factor, "odd": float("inf"), "large": 2**70}
"""


@pytest.mark.parametrize("file_count", [1, 200])
def test_index_in_an_input_directory_returns_from_a_worker(session, tmp_path, file_count):
    for index in range(file_count):
        (tmp_path / f"{index}.bam").write_text("reads")
    code = "open('data/0.bam.bai', 'w').write(open('data/0.bam').read())"

    result = session.delegate(on_dask(code=code, inputs={"data": session.add(tmp_path)}))

    assert (list(result.artifacts), result.warnings) == (["data/0.bam.bai"], []), result.error


def test_remote_result_equals_local_result(session, tmp_path):
    (tmp_path / "folder").mkdir()
    (tmp_path / "folder" / "a.txt").write_text("a")
    artifacts = [
        session.add(pd.DataFrame({"x": [1.5, 2]}), name="frame"),
        session.add(tmp_path / "folder"),
    ]
    request = {
        "code": MIXED_OUTPUT_CODE,
        "artifact_ids": artifacts,
        "parameters": {"factor": 2},
        "seed": 3,
    }
    local, remote = session.delegate([request, on_dask(**request)])

    assert remote.status == "completed", remote.error
    assert remote.response == local.response == "shown ['a.txt']\n"
    assert remote.structured_output["large"] == 2**70
    assert remote.artifacts["open.txt"].load() == "flushed at the end"
    assert os.access(remote.artifacts["empty"].path, os.X_OK)
    hashes = [{name: a.sha256 for name, a in item.artifacts.items()} for item in (local, remote)]
    assert hashes[0] == hashes[1]
    assert sorted(remote.warnings) == sorted(local.warnings)
    assert len(remote.warnings) == 4
    [kernel] = list_entries(session, remote, "kernel")
    assert kernel["data"]["placement"] == "dask"
    assert (
        list_entries(session, remote, "cell")[0]["data"]["files"]
        == (list_entries(session, local, "cell")[0]["data"]["files"])
    )


def test_outputs_filter_files_and_failures_are_results(session):
    code = "import os; os.makedirs('kept/empty'); open('kept/a', 'w'); open('scratch', 'w')"
    code += ".truncate(2**42); open('result.json', 'w').write('7')"
    narrowed, too_large, raised, died = session.delegate(
        [
            on_dask(code, outputs=["kept"]),
            on_dask(code),
            on_dask("1 / 0"),
            on_dask("import os; os._exit(3)"),
        ]
    )
    assert narrowed.structured_output == 7, narrowed.error
    assert sorted(os.listdir(narrowed.artifacts["kept"].path)) == ["a", "empty"]
    assert "narrow `outputs`" in too_large.error
    assert sorted(too_large.artifacts) == ["kept/a", "result.json"]
    assert "ZeroDivisionError" in raised.error
    assert died.status == "failed"
    assert "3" in died.error


def test_worker_does_not_copy_a_shared_file(session, cluster):
    shared = session.add(list(range(16)), name="text")
    assert session.delegate(on_dask("len(text)", artifact_ids=[shared])).value == 16
    caches = list(cluster.directory.glob("*/*/worker-*/osorch-*/cache"))
    assert caches
    assert not [path for cache in caches for path in cache.iterdir()]


def test_dask_limits_concurrency_and_queued_time_is_not_charged(session, cluster):
    code, command = build_sleep_code()
    children = session.delegate([on_dask(code)] * 3, wait=False)
    wait_until(lambda: len(cluster.list_processes(*command)) == 3)
    queued = session.delegate(on_dask("1", budget={"seconds": 2}), wait=False)
    assert session.delegate({"code": "import time; time.sleep(2.1)"}).status == "completed"
    assert get_state(session, queued) == "dispatching"

    sleeping = cluster.list_processes(*command)
    for child in children:
        session.stop_child(child)
    assert session.collect(queued).value == 1
    assert {child.status for child in session.collect(children)} == {"cancelled"}
    assert not any(map(is_alive, sleeping))
    assert list_entries(session, children[0], "cell")[0]["data"]["status"] == "interrupted"


def test_resources_select_the_worker_or_are_rejected(session, cluster):
    code, command = build_sleep_code()
    beyond_this_machine = {"memory": "900GB", "cpus": 64, "gpus": 1}
    child = session.delegate(on_dask(code, resources=beyond_this_machine), wait=False)
    [process] = wait_until(lambda: cluster.list_processes(*command, on="large"))
    process.kill()
    assert session.collect(child).status == "completed"

    over_limit = on_dask(
        "x = b'1' * 2**29; import time; time.sleep(60)", resources={"memory": "200MB"}
    )
    assert "memory" in session.delegate(over_limit).error
    with pytest.raises(osorch.PreflightError, match='--resources "GPU=2"') as raised_error:
        session.delegate([on_dask("1"), on_dask("1", resources={"gpus": 2})])
    assert [(item.index, item.field) for item in raised_error.value.errors] == [(1, "resources")]


def test_parents_that_fill_the_cluster_do_not_starve_their_children(session):
    nested = """
import osorch, random
session = osorch.connect()
open("noise", "wb").write(random.randbytes(2_500_000))
given = session.add("noise")
request = {"code": "open('copy', 'wb').write(open('noise', 'rb').read())", "artifact_ids": [given]}
copies = [session.delegate(request | {"placement": p, "resources": r}) for p, r in steps]
[copy.artifacts["copy"].load() == open("noise", "rb").read() for copy in copies]
"""
    gpu = {"gpus": 1}
    parents = [on_dask(nested, resources=gpu, parameters={"steps": [["dask", gpu]] * 2})]
    parents += [on_dask(nested, parameters={"steps": [["dask", {}], ["local", {}]]})] * 3
    results = session.delegate(parents, timeout=100)
    assert [result.structured_output for result in results] == [[True, True]] * 4, results


def test_parents_that_fill_both_placements_do_not_deadlock(session, cluster, project_on_cluster):
    wait, command = build_sleep_code()
    code = f"{wait}; import osorch; osorch.connect().delegate(dict(code='1', placement=to)).value"
    local = {"code": code, "parameters": {"to": "dask"}}
    parents = session.delegate(
        [local, *[on_dask(code, parameters={"to": "local"})] * 3], wait=False
    )
    wait_until(
        lambda: (
            len(cluster.list_processes(*command)) == 3
            and project_on_cluster.find_processes(*command)
        )
    )
    for process in cluster.list_processes(*command) + project_on_cluster.find_processes(*command):
        process.kill()
    assert [result.value for result in session.collect(parents, timeout=100)] == [1] * 4


def test_child_cannot_access_the_cluster_or_its_keys(
    session, cluster, project_on_cluster, libraries
):
    session.delegate(on_dask("1"))
    logs = "".join(path.read_text() for path in cluster.directory.glob("*.log"))
    ports = sorted({int(port) for port in re.findall(r"tls://127.0.0.1:(\d+)", logs)})
    assert len(ports) >= 3
    paths = [
        libraries / "authority.pem",
        libraries / "key.pem",
        project_on_cluster.path / ".osorch" / "lock",
    ]
    paths += [libraries / "certificate.pem", cluster.file]
    code = """
import socket
def works(attempt, *arguments):
    try:
        attempt(*arguments)
    except OSError:
        return False
    return True
read = [works(open, path) for path in paths]
[read, any(works(socket.create_connection, ("127.0.0.1", port), 2) for port in ports)]
"""
    request = {"code": code, "parameters": {"paths": list(map(str, paths)), "ports": ports}}
    online = request | {"permission_profile": "network"}
    results = session.delegate([on_dask(**request), on_dask(**online), online])
    only_the_authority = [True, False, False, False, False]
    assert [result.value for result in results] == [
        [only_the_authority, reached] for reached in (False, True, True)
    ]


def test_agent_runs_on_a_worker(session, model):
    script = model.script(
        call_tool("write_file", path="helper.py", content="ANSWER = 42"),
        run_cell("from helper import ANSWER; open('draft.txt', 'w').write('x')"),
        call_tool("delegate", requests=[on_dask("{'n': 8}", name="part")]),
        submit_result("{'total': str(ANSWER)}"),
        submit_result("{'total': ANSWER + part_result['n']}"),
        "Done.",
        run_cell("import os; os.rename('draft.txt', 'final.txt')"),
        "Done now.",
        run_cell("print('found', open('final.txt').read())"),
        "It is there.",
    )
    schema = {"properties": {"total": {"type": "integer"}}}
    result = session.delegate(
        on_dask(task=script.task, backend="model", output_schema=schema, outputs=["*.py", "f*"])
    )
    assert result.structured_output == {"total": 50}, result.error
    assert sorted(result.artifacts) == ["final.txt", "helper.py"]
    assert "No file matches" in script.requests[-1].text

    session.send_message(result, "Is the file still there?")
    assert session.collect(result).response == "It is there."
    assert "found x" in script.requests[-1].text


def test_export_records_the_worker_environment_and_reruns(
    session, project_on_cluster, cluster, tmp_path
):
    child = session.delegate(on_dask("6 * 7"))
    [kernel] = list_entries(session, child, "kernel")
    manifest = json.loads((session.export(tmp_path / "run") / "manifest.json").read_text())
    packages = manifest["environments"][kernel["data"]["environment"]]["packages"]
    assert "distributed" in {package["name"] for package in packages}
    assert cluster.address not in json.dumps(manifest)
    rerun = project_on_cluster.run_cli("rerun", tmp_path / "run", "--json")
    assert [item["verdict"] for item in json.loads(rerun.stdout)["children"]] == ["identical"]


def test_cli_accepts_dask_placement(session, project_on_cluster):
    process = project_on_cluster.run_cli("delegate", "--code", "1", "--placement", "dask", "--json")
    assert process.returncode == 0, process.stderr
    [child_id] = set(re.findall(r'"child_session_id": "(\w+)"', process.stdout))
    assert '"placement": "dask"' in project_on_cluster.run_cli("show", child_id, "--json").stdout


def test_host_without_the_tls_key_reports_the_setting(project, cluster, tmp_path):
    project.configure(dask_scheduler=cluster.address)
    with pytest.raises(osorch.PreflightError, match=r"cannot be reached.*comm\.tls"):
        project.connect().delegate(on_dask("1"))


def test_killed_host_leaves_nothing_on_workers(session, project_on_cluster, cluster):
    code, command = build_sleep_code()
    children = session.delegate([on_dask(f"{code}; 5")] * 4, wait=False)
    wait_until(lambda: len(cluster.list_processes(*command)) == 3)
    project_on_cluster.kill_host()
    wait_until(lambda: not cluster.list_processes())
    wait_until(lambda: not list(cluster.directory.glob("*/*/worker-*/osorch-*/host-*")))

    def all_have_ended():
        for process in cluster.list_processes(*command):
            process.kill()
        return all(child.status != "running" for child in session.collect(children, timeout=0.1))

    with project_on_cluster.connect(session_id=session.id) as session:
        wait_until(all_have_ended)
        assert [child.value for child in session.collect(children)] == [5] * 4
