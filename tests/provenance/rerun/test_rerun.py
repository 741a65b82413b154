"""Verdicts of a rerun, and which children a change executes."""

import json
import os
import signal
import socket
import subprocess
import sys
from functools import partial
from pathlib import Path

import pandas as pd
import pytest

import osorch
from osorch.formats import exports
from osorch.formats.manifest_graph import find_dependencies
from tests.projects import wait_until
from tests.provenance.studies import (
    add_text_file,
    delete_computed_artifacts,
    get_executed_names,
    get_verdicts,
    index_children,
    read_files,
    read_manifest,
    run_osorch,
    run_papermill,
    write_file,
    write_notebook,
)
from tests.tools import CONDA, require


def delegate_sum(session, name, *sources, formula="total"):
    code = f"""if True:
        import pathlib
        total = sum(int(path.read_text()) for path in pathlib.Path().glob("*.txt"))
        pathlib.Path("{name}.txt").write_text(str({formula}))
    """
    ids = [*getattr(source, "artifact_ids", [source]) for source in sources]
    return session.delegate({"name": name, "code": code, "artifact_ids": ids})


def test_changed_input_executes_dependants_until_a_result_is_unchanged(session):
    first, second = (
        add_text_file(session, "first.txt", "3"),
        add_text_file(session, "second.txt", "10"),
    )
    children = {"a0": delegate_sum(session, "a0", first), "b0": delegate_sum(session, "b0", second)}
    children["sign"] = delegate_sum(session, "sign", first, formula="int(total > 0)")
    children["s0"] = delegate_sum(session, "s0", children["sign"])
    for prefix in "abs":
        for step in range(1, 6):
            children[f"{prefix}{step}"] = delegate_sum(
                session, f"{prefix}{step}", children[f"{prefix}{step - 1}"]
            )
    children["join"] = delegate_sum(session, "join", children["a5"], children["b5"])
    assert len(children) == 20
    directory = session.export("run")
    before = read_files(directory)

    process = run_osorch(
        "rerun", directory, "--input", f"first.txt={write_file('new', '4')}", "--json"
    )

    result, changed = json.loads(process.stdout), {"join", *(f"a{step}" for step in range(6))}
    assert process.returncode == 1
    assert get_executed_names(result) == changed | {"sign"}
    assert get_verdicts(result) == {
        n: "different" if n in changed else "identical" for n in children
    }
    assert read_files(directory) == before
    assert Path(result["path"], "artifacts/join/join.txt").read_text() == "14"
    assert run_osorch("verify", result["path"]).returncode == 0
    repeated = osorch.rerun(result["path"])
    assert (len(get_executed_names(repeated)), set(get_verdicts(repeated).values())) == (
        20,
        {"identical"},
    )


def test_random_bytes_are_different_and_a_timestamp_is_equivalent(session):
    noise = "import os\nopen('noise.txt', 'w').write(os.urandom(8).hex())\nNone"
    packed = "import gzip, time\nopen('a.gz', 'wb').write(gzip.compress(b'a', mtime=time.time_ns() % 10**9))\nNone"  # noqa: E501
    session.delegate([{"name": "noise", "code": noise}, {"name": "packed", "code": packed}])

    process = run_osorch("rerun", session.export("run"), "--json")

    result = json.loads(process.stdout)
    assert (process.returncode, get_verdicts(result)) == (
        1,
        {"noise": "different", "packed": "equivalent"},
    )
    assert index_children(result)["noise"]["artifacts"][0]["differences"]
    assert index_children(result)["packed"]["artifacts"][0]["differences"][0].startswith(
        "Equal apart"
    )


def test_parameter_applies_to_all_children_or_to_one(session):
    notebook = write_notebook(
        "n.ipynb", "open('result.json', 'w').write(str(k))", parameters="k = 5"
    )
    session.delegate(
        [
            {"name": "one", "code": "k", "parameters": {"k": 1}},
            {"name": "two.b", "code": "k", "parameters": {"k": 2}},
            {"name": "default", "notebook": notebook},
            {"name": "without", "code": "0"},
        ]
    )
    directory = session.export("run")

    result = osorch.rerun(directory, {"two.b.k": 9, "k": 7})

    outputs = {child["name"]: child["structured_output"] for child in result["children"]}
    assert outputs == {"one": 7, "two.b": 9, "default": 7, "without": 0}
    assert get_executed_names(result) == {"one", "two.b", "default"}
    assert get_executed_names(osorch.rerun(directory, {"k": 2})) == {"one", "default"}
    for arguments in (("-p", "kk", "1"), ("-p", "without.k", "1"), ("--input", "no=n.ipynb")):
        assert run_osorch("rerun", directory, *arguments).returncode == 2


def test_failure_propagates_to_dependants(session):
    code = "open('ratio.txt', 'w').write(str(6 // k))"
    ratio = session.delegate({"name": "ratio", "code": code, "parameters": {"k": 2}})
    delegate_sum(session, "after", ratio)
    session.delegate({"name": "always", "code": "raise KeyError('as recorded')"})
    directory = session.export("run")
    assert set(get_verdicts(osorch.rerun(directory)).values()) == {"identical"}

    result = osorch.rerun(directory, {"k": 0})

    assert get_verdicts(result) == {"ratio": "failed", "after": "failed", "always": "identical"}
    assert "ZeroDivisionError" in index_children(result)["ratio"]["reason"]
    assert not list(Path(result["path"]).rglob("after.txt"))
    assert get_verdicts(osorch.rerun(result["path"]))["ratio"] == "failed"
    fixed = osorch.rerun(result["path"], {"k": 3})
    assert Path(fixed["path"], "artifacts/after/after.txt").read_text() == "2"


ROOTS = {
    "a frame": "clean = session.add(pd.read_csv('raw.csv').dropna(), name='clean')",
    "a file": "pd.read_csv('raw.csv').dropna().to_csv('c.csv')\nclean = session.add('c.csv')",
    "a loaded artifact": "clean = session.add(session.add('raw.csv').load(), name='clean')",
    "read before connecting": "clean = session.add(early, name='clean')",
}


@pytest.mark.parametrize("variant", ROOTS)
def test_input_computed_by_the_root_is_stale_after_its_source_changes(session, variant):
    write_file("raw.csv", "x\n1\n2\n")
    write_file("other.txt", "5")
    cells = [
        "import osorch, pandas as pd\napi_key = 'hunter2-hunter2'",
        "name = 'raw' + '.csv'\nearly = pd.read_csv(name)" if "before" in variant else "",
        "session = osorch.connect()\nother = session.add('other.txt')",
        ROOTS[variant],
        "session.delegate({'name': 'mean', 'code': '1.5', 'artifact_ids': [clean]})",
        "session.delegate({'name': 'aside', 'code': '5', 'artifact_ids': [other]})",
        "session.export('run')",
    ]
    shell = "import sys, IPython\ns = IPython.InteractiveShell.instance()\n"
    shell += "for cell in sys.argv[1:]: s.run_cell(cell, store_history=True).raise_error()"
    subprocess.run([sys.executable, "-c", shell, *cells], check=True)

    result = osorch.rerun("run", inputs={"raw.csv": write_file("new.csv", "x\n8\n")})

    assert get_verdicts(result) == {"mean": "stale", "aside": "identical"}
    assert index_children(result)["mean"]["structured_output"] is None
    assert get_verdicts(osorch.rerun(result["path"]))["mean"] == "stale"
    unrelated = osorch.rerun("run", inputs={"other.txt": "new.csv"})
    assert (get_executed_names(unrelated), get_verdicts(unrelated)["mean"]) == (
        {"aside"},
        "identical",
    )
    plan = Path("run/plan.ipynb").read_text()
    assert "session.add(" in plan
    assert "hunter2" not in plan


def test_value_taken_from_a_result_is_stale_after_that_changes(session):
    fit = session.delegate({"name": "fit", "code": "{'best': k / 7}", "parameters": {"k": 1}})
    best = fit.structured_output["best"]
    table = session.add(pd.DataFrame({"best": [best]}), name="table")
    session.delegate(
        [
            {"name": "use", "code": "alpha", "parameters": {"alpha": best}},
            {"name": "tabled", "code": "len(table)", "artifact_ids": [table]},
            {"name": "typed", "code": "beta", "parameters": {"beta": 0.5}},
        ]
    )
    directory = session.export("run")

    stale = get_verdicts(osorch.rerun(directory, {"k": 2}))
    supplied = get_verdicts(osorch.rerun(directory, {"k": 2, "alpha": 0.25}, {"table": table.path}))

    assert stale == {"fit": "different", "use": "stale", "tabled": "stale", "typed": "identical"}
    assert supplied["use"] == "different"


def test_sweep_depends_on_an_earlier_sweep_through_one_edge(session):
    first = session.delegate(
        [
            {"name": f"a{k}", "code": "{'n': 5 * (k >= 0)}", "parameters": {"k": k}}
            for k in range(22)
        ]
    )
    parameters = {"n": first[0].structured_output["n"]}
    session.delegate([{"name": f"b{k}", "code": "n", "parameters": parameters} for k in range(2)])
    directory = session.export("run")
    manifest = exports.load_manifest(directory)

    assert find_dependencies(manifest)[manifest.children[-1].id] == {21}
    assert "Stage 2: 2 children in parallel" in (directory / "plan.ipynb").read_text()
    assert get_verdicts(osorch.rerun(directory, {"a3.k": -1}))["b1"] == "stale"
    assert get_verdicts(osorch.rerun(directory, {"a3.k": 99}))["b1"] == "identical"


def test_r_child_and_unseeded_bootstrap_rerun_identically(session, monkeypatch):
    require(CONDA / "bin" / "Rscript", "R")
    monkeypatch.setenv("JUPYTER_PATH", str(CONDA / "share" / "jupyter"))
    monkeypatch.setenv("PATH", f"{os.environ['PATH']}:{CONDA / 'bin'}")
    data = session.add(pd.DataFrame({"x": [1.0, 2.0, 4.0]}), name="data")
    r = "write.csv(rnorm(n), 'draws.csv')\nlist(m = mean(sample(data$x, n, TRUE)), d = data)"
    python = "import numpy as np, scipy.stats\nnp.random.default_rng().choice(data.x, 50)"
    results = session.delegate(
        [
            {
                "name": "r",
                "code": r,
                "kernel": "ir",
                "inputs": {"data": data},
                "parameters": {"n": 9},
            },
            {"name": "bootstrap", "code": python, "artifact_ids": [data]},
        ]
    )
    assert [result.error for result in results] == [None, None]
    directory = session.export("run")

    assert get_verdicts(osorch.rerun(directory)) == {"r": "identical", "bootstrap": "identical"}
    # A plain kernel has imported nothing beforehand, and must draw the same.
    for name in ("r", "bootstrap"):
        process, output = run_papermill(directory / f"notebooks/{name}.ipynb")
        monkeypatch.setenv("JUPYTER_PATH", "")  # R's directory has its own python3 kernel.
        assert process.returncode == 0, process.stderr[-2000:]
        assert "structured output: identical" in output


def test_rerun_has_the_network_only_when_allowed(session):
    with socket.create_server(("127.0.0.1", 0)) as server:
        code = f"import socket\nsocket.create_connection({server.getsockname()}).close()"
        session.delegate({"name": "fetch", "code": code, "permission_profile": "network"})
        directory = session.export("run")

        refused = index_children(osorch.rerun(directory))["fetch"]
        allowed = index_children(osorch.rerun(directory, allow_network=True))["fetch"]

    assert (refused["verdict"], allowed["verdict"]) == ("failed", "identical")
    assert "--allow-network" in refused["reason"]


def test_recorded_time_zone_and_hash_seed_are_repeated(session, monkeypatch):
    monkeypatch.setenv("TZ", "Asia/Tokyo")
    monkeypatch.setenv("PYTHONHASHSEED", "77")
    session.delegate({"name": "local", "code": "import time\n[time.timezone, hash('a')]"})
    directory = session.export("run")
    monkeypatch.delenv("TZ")
    monkeypatch.delenv("PYTHONHASHSEED")

    result = osorch.rerun(directory)

    assert (get_verdicts(result), result["environment_differences"]) == ({"local": "identical"}, [])


def test_interrupted_rerun_stops_its_children_and_removes_its_runs(session, lab):
    code = "import subprocess\nsubprocess.run(['sleep', str(seconds)]).returncode"
    session.delegate({"code": code, "parameters": {"seconds": 0}})
    command = [sys.executable, "-m", "osorch", "rerun", session.export("run")]
    # A suite that a shell started in the background would inherit an ignored SIGINT.
    restore_sigint = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen([*command, "-p", "seconds", "617"], preexec_fn=restore_sigint) as client:
        wait_until(lambda: lab.find_processes("sleep", "617"))
        client.send_signal(signal.SIGINT)

    wait_until(lambda: not lab.find_processes("sleep", "617"))
    wait_until(lambda: not any("rerun of" in run["root"]["name"] for run in session.call("runs")))
    assert os.listdir() == ["run"]


def test_papermill_runs_a_moved_plan_without_its_results(session, lab):
    code = "open('scaled.txt', 'w').write(str(6 // k))\n6 // k"
    delegate_sum(
        session, "last", session.delegate({"name": "fit", "code": code, "parameters": {"k": 2}})
    )
    directory = session.export("run").rename("it's moved").resolve()
    delete_computed_artifacts(directory)
    before = read_files(directory)

    process, output = run_papermill(directory / "plan.ipynb", cwd=lab.path)
    assert (process.returncode, "2 of 2 executed: 2 identical" in output) == (0, True), (
        process.stderr
    )
    process, output = run_papermill("plan.ipynb", "-p", "fit.k", 1, cwd=directory)
    assert (process.returncode, "fit: different" in output) == (0, True), process.stderr
    assert Path("it's moved-rerun-2/artifacts/last/last.txt").read_text() == "6"
    for name, value, cause in (("kk", 1, "no parameter 'kk'"), ("k", 0, "ZeroDivisionError")):
        process, output = run_papermill(directory / "plan.ipynb", "-p", name, value, cwd=lab.path)
        assert (process.returncode, cause in output) == (1, True)
    assert read_files(directory) == before


def test_edited_code_or_input_is_refused(session):
    delegate_sum(session, "sum", add_text_file(session, "n.txt", "1"))
    directory = session.export("run")
    notebook = directory / read_manifest(directory)["sessions"][1]["notebook"]
    notebook.write_text(notebook.read_text().replace("str(total)", "str(-total)"))
    with pytest.raises(osorch.InvalidRequest, match="was edited"):
        osorch.rerun(directory)

    write_file(directory / "artifacts/inputs/n.txt", "2")
    with pytest.raises(osorch.InvalidRequest, match=r"n.txt: has changed.*--input"):
        osorch.rerun(directory)


def test_rerun_frees_only_the_objects_that_it_stored(project):
    session = project.connect()
    session.delegate({"code": "import os\nopen('noise', 'wb').write(os.urandom(8))"})
    directory = session.export(project.path / "run")
    objects = project.path / ".osorch" / "objects"
    (objects / "00").mkdir(exist_ok=True)
    (objects / "00" / ("0" * 64)).write_text("unreferenced")
    before = set(objects.glob("*/*"))

    result = session.call("rerun", path=str(directory), output="again")

    assert set(get_verdicts(result).values()) == {"different"}
    wait_until(lambda: set(objects.glob("*/*")) == before)
