"""No old result passes as current, in any sequence of reruns."""

import subprocess
import sys
import unicodedata
from pathlib import Path

import pytest

import osorch
from osorch.formats import exports
from osorch.formats.manifest_graph import list_value_sources
from tests.provenance.studies import (
    add_text_file,
    get_executed_names,
    get_verdicts,
    index_children,
    read_manifest,
    rewrite_manifest,
    run_osorch,
    run_papermill,
    write_file,
)


def export_script(code):
    """Run `code` as a separate root, so that only its own reads are recorded."""
    preamble = "import osorch\nsession = osorch.connect()\n"
    subprocess.run([sys.executable, "-c", f"{preamble}{code}\nsession.export('run')"], check=True)


def test_supplied_value_is_stale_after_its_source_changes_again(session):
    fit = session.delegate({"name": "fit", "code": "{'best': k / 7}", "parameters": {"k": 1}})
    best = fit.structured_output["best"]
    table = session.add([best], name="table")
    session.delegate(
        [
            {"name": "use", "code": "alpha", "parameters": {"alpha": best}},
            {"name": "tabled", "code": "table[0]", "artifact_ids": [table]},
        ]
    )
    new = {"table": write_file("table.json", "[0.25]")}
    supplied = osorch.rerun(session.export("run"), {"k": 2, "alpha": 0.25}, new)
    assert set(get_verdicts(supplied).values()) == {"different"}
    assert set(get_verdicts(osorch.rerun(supplied["path"])).values()) == {"identical"}

    later = osorch.rerun(supplied["path"], {"k": 3})

    assert get_verdicts(later) == {"fit": "different", "use": "stale", "tabled": "stale"}
    assert "the result of fit" in index_children(osorch.rerun(later["path"]))["use"]["reason"]


def test_supplying_identical_content_clears_a_stale_input(session):
    write_file("raw.txt", "1 ")
    export_script(
        "open('the clean.txt', 'w').write(open('raw.txt').read().strip())\n"
        "session.delegate({'name': 'a', 'code': '1', 'artifact_ids': [session.add('the clean.txt')]})"  # noqa: E501
    )
    assert {
        source.reference for source in list_value_sources(exports.load_manifest(Path("run")))
    } == {f"{Path.cwd().name}/raw.txt"}
    raw, same = {"raw.txt": write_file("new.txt", " 1")}, {"the clean.txt": "the clean.txt"}
    stale = osorch.rerun("run", inputs=raw)
    assert "--input 'the clean.txt=FILE'" in index_children(stale)["a"]["reason"]

    assert get_verdicts(osorch.rerun(stale["path"], inputs=same)) == {"a": "identical"}
    assert get_verdicts(osorch.rerun("run", inputs=raw | same)) == {"a": "identical"}


@pytest.mark.parametrize(("name", "path"), [("data", "data"), ("other.txt", "data/raw.txt")])
def test_new_file_is_refused_while_an_input_contains_the_old_one(session, name, path):
    Path("data").mkdir()
    write_file("data/raw.txt", "1")
    export_script(
        f"added = session.add({path!r}, name={name!r})\n"
        "n = session.add(int(open('data/raw.txt').read()), name='n')\n"
        "session.delegate([{'code': '1', 'artifact_ids': [item]} for item in (added, n)])"
    )
    new = {"raw.txt": write_file("data/raw.txt", "2")}

    with pytest.raises(osorch.InvalidRequest, match=f"Give it too, with --input {name}=FILE"):
        osorch.rerun("run", inputs=new)
    assert [*get_verdicts(osorch.rerun("run", inputs=new | {name: path})).values()] == [
        "identical",
        "stale",
    ]


def test_supplied_withheld_input_does_not_excuse_a_difference(session):
    code = "import os\nos.urandom(8).hex()"
    session.delegate({"code": code, "artifact_ids": [add_text_file(session, "private.txt", "1")]})
    plan = session.export("run", withhold="private.txt") / "plan.ipynb"

    process, output = run_papermill(plan, "-p", "osorch_inputs", "private.txt=private.txt", cwd=".")

    assert (process.returncode, "did not reproduce" in output) == (1, True)
    assert "with nothing changed" in Path("run-rerun/report.html").read_text()


def test_reviews_claims_and_teams_of_changed_results_are_stale(session):
    one, two = session.delegate(
        [{"name": name, "code": "k", "parameters": {"k": 1}} for name in ("one", "two")]
    )
    directory = session.export("run")
    phases = {"p1": one.id, "p2": two.id}
    team = {"mode": "none", "adapter": "generic_prompt", "policy": "consensus_then_gaps"}
    plan = {
        "version": 1,
        "status": "approved",
        "approval": "",
        "created": 0,
        "title": "",
        "plan": {},
    }
    claim = {"workflow": "plan", "track": "t", "version": 1, "status": "passed"}
    review = {"round": 1, "entries": [0, 1], "verdict": "ACCEPT"}
    plan_records = {
        "reviews": [review | {"claim": key, "reviewed": [child]} for key, child in phases.items()],
        "claims": [
            claim | {"id": key, "phase": key, "session": child} for key, child in phases.items()
        ],
        "plans": [plan | {"teams": dict.fromkeys(phases, team)}],
    }
    rewrite_manifest(directory, lambda manifest: manifest.update(plan_records))

    def get_stale_flags(result):
        manifest = read_manifest(result["path"])
        kinds = (manifest["reviews"], manifest["claims"], manifest["plans"][0]["teams"].values())
        return {tuple(record["stale"] for record in kind) for kind in kinds}

    changed = osorch.rerun(directory, {"one.k": 2})

    assert get_stale_flags(osorch.rerun(directory)) == {(False, False)}
    assert (
        get_stale_flags(changed)
        == get_stale_flags(osorch.rerun(changed["path"]))
        == {(True, False)}
    )
    assert "Changed since it was reviewed" in Path(changed["path"], "report.html").read_text()


def test_names_match_in_any_unicode_normalization(session):
    data = add_text_file(session, "données.txt", "1")
    request = {"code": "k", "parameters": {"k": 1}, "artifact_ids": [data]}
    session.delegate(request | {"name": "modèle"})
    name, address = (unicodedata.normalize("NFD", text) for text in ("données.txt", "modèle.k"))
    directory = session.export("run", withhold=name)

    assert get_executed_names(osorch.rerun(directory, {address: 2}, {name: data.path})) == {
        "modèle"
    }
    assert "nothing was checked" in run_osorch("rerun", directory, "-p", "k", 1).stdout


def test_large_manifest_is_read_in_a_subprocess(session):
    session.delegate({"name": "one", "code": "k", "parameters": {"k": 1}})
    directory = session.export("run")
    rewrite_manifest(directory, lambda manifest: manifest.update(warnings=["large " * 400_000]))

    assert index_children(osorch.rerun(directory, {"k": 2}))["one"]["structured_output"] == 2
    with pytest.raises(osorch.InvalidRequest, match="no parameter 'kk'"):
        osorch.rerun(directory, {"kk": 2})
