"""What an export contains, what it excludes, and how it is verified."""

import json
import os
import re
import sys
import zipfile
from pathlib import Path

import jsonschema
import nbformat
import pandas as pd
import pytest

import osorch
from osorch.client.cli import main
from osorch.provenance.export import writer
from tests.provenance.studies import (
    FORMAT_1_EXPORT,
    add_text_file,
    get_verdicts,
    read_files,
    read_manifest,
    rewrite_manifest,
    run_osorch,
    write_file,
    write_notebook,
)

DOUBLE = "n = 2 * int(open('n.txt').read())\nopen('double.txt', 'w').write(str(n))\nn"
SQUARE = "n = int(open('double.txt').read()) ** 2\nopen('square.txt', 'w').write(str(n))\nn"


def delegate_chain(session):
    double = session.delegate(
        {"name": "double", "code": DOUBLE, "artifact_ids": [add_text_file(session, "n.txt", "21")]}
    )
    square = session.delegate(
        {"name": "square", "code": SQUARE, "artifact_ids": double.artifact_ids, "seed": 5}
    )
    return double, square


def test_manifest_links_each_artifact_and_matches_its_schema(session):
    double, square = delegate_chain(session)
    directory = session.export("run")

    manifest = read_manifest(directory)
    jsonschema.validate(manifest, json.loads((directory / "manifest.schema.json").read_text()))
    [artifact] = (item for item in manifest["artifacts"] if item["name"] == "square.txt")
    child = manifest["sessions"][2]
    assert (artifact["session"], artifact["seed"], artifact["inputs"]) == (
        square.id,
        5,
        double.artifact_ids,
    )
    assert artifact["kernel"] == child["kernel"]["id"]
    assert [step["source"] for step in child["steps"] if step["number"] == artifact["cell"]] == [
        SQUARE
    ]
    assert (directory / artifact["path"]).read_text() == "1764"
    notebooks = list(directory.rglob("*.ipynb"))
    assert len(notebooks) == 5
    for path in notebooks:
        nbformat.validate(json.loads(path.read_text()))


def test_published_schema_equals_the_exported_schema():
    """After changing the manifest, copy `manifest.schema.json` from a new export to docs/."""
    published = Path(__file__).parents[3] / "docs" / "manifest.schema.json"

    assert json.loads(published.read_text()) == writer.build_manifest_schema()


def test_format_1_export_verifies_and_reruns_to_format_2(session):
    output = run_osorch("why", "total.txt", "--export", FORMAT_1_EXPORT)
    result = osorch.rerun(FORMAT_1_EXPORT, output="again")

    assert run_osorch("verify", FORMAT_1_EXPORT).returncode == 0
    assert "numbers.txt (version 1" in output.stdout
    assert get_verdicts(result) == {"add": "identical", "scale": "identical"}
    assert [child["structured_output"] for child in result["children"]] == [6, 60]
    assert read_manifest("again")["format_version"] == 2


def test_verify_names_any_file_with_one_flipped_bit(session, capsys):
    delegate_chain(session)
    directory = session.export("run")
    assert run_osorch("verify", directory).returncode == 0

    for path, content in read_files(directory).items():
        middle = len(content) // 2
        path.write_bytes(content[:middle] + bytes([content[middle] ^ 1]) + content[middle + 1 :])
        status = main(["verify", str(directory), "--json"])
        path.write_bytes(content)

        assert status == 1
        violations = json.loads(capsys.readouterr().out)["faults"]
        assert [violation["path"] for violation in violations] == [str(path.relative_to(directory))]


def test_verify_and_why_need_no_host_or_project(session, tmp_path):
    delegate_chain(session)
    session.export(tmp_path / "run")

    verified = run_osorch("verify", "run", cwd=tmp_path)
    output = run_osorch("why", "run/artifacts/square/square.txt", cwd=tmp_path).stdout

    assert verified.returncode == 0
    assert output.index("** 2") < output.index("2 * int") < output.rindex("n.txt (version 1")
    assert os.listdir(tmp_path) == ["run"]


def test_why_traces_an_artifact_and_its_saved_copy(session):
    artifact = delegate_chain(session)[1].artifacts["square.txt"]

    output = artifact.why()
    from_copy = json.loads(run_osorch("why", artifact.save("kept.txt"), "--json").stdout)

    assert [link["name"] for link in output.chain] == ["square.txt", "double.txt", "n.txt"]
    assert "with seed 5" in output
    assert from_copy["chain"][0]["source"] == SQUARE
    assert run_osorch("why", write_file("other.txt", "never stored")).returncode == 2


def test_selected_results_include_sources_of_another_run_without_its_ids(session, lab):
    double, _ = delegate_chain(session)
    with lab.connect() as later:
        request = {"name": "again", "code": SQUARE, "artifact_ids": double.artifact_ids}
        second, _ = later.delegate([request, {"name": "aside", "code": "0"}])
        directory = later.export("run", second)

    assert get_verdicts(osorch.rerun(directory)) == {"double": "identical", "again": "identical"}
    manifest = (directory / "manifest.json").read_text()
    ids = set(re.findall(r'"([a-z]_[0-9a-f]{14})"', manifest))
    assert ids == set(re.findall(r'"id": "([a-z]_[0-9a-f]{14})"', manifest))
    assert session.id not in manifest


def test_reused_child_is_exported_under_the_root(session, lab):
    request = {"name": "once", "code": "'reused in an export'", "seed": 1}
    session.delegate(request)
    with lab.connect() as later:
        assert later.delegate(request, reuse=True).reused
        [child] = read_manifest(later.export("run"))["sessions"][1:]

    assert (child["reused"], child["parent"]) == (True, later.id)


def test_export_contains_no_local_path_or_secret(session, lab):
    key = lab.variables["ANTHROPIC_API_KEY"]
    failing = "import json, os, sys\nprint(os.getcwd())\nprint(sys.prefix)\njson.loads('')"
    settings = add_text_file(session, "settings.txt", f"key = {key}")
    session.delegate(
        [
            {"name": "failing", "code": failing},
            {"name": "where", "code": "import os\nos.getcwd()", "task": f"Use {key}"},
            {
                "notebook": write_notebook("n.ipynb", "import pandas\npandas"),
                "inputs": {"s": settings},
            },
        ]
    )
    with pytest.warns(UserWarning, match="settings.txt.*secret"):
        directory = session.export("run")

    for path, content in read_files(directory).items():
        for private in (str(lab.path.parent), sys.prefix + "/", str(Path.home()), key):
            assert private.encode() not in content, (path, private)
    second = osorch.rerun(directory, inputs={"settings.txt": "settings.txt"})
    assert set(get_verdicts(second).values()) == {"identical"}


def test_secret_across_a_chunk_boundary_is_detected(session, lab):
    key = lab.variables["ANTHROPIC_API_KEY"]
    log = add_text_file(session, "big.log", " " * (20 * 2**20 - 5) + key)
    peptides = add_text_file(session, "peptides.txt", "AKIAELEDKVKELEEKLKEL\n")
    session.delegate({"code": "0", "artifact_ids": [log, peptides]})

    with pytest.warns(UserWarning, match="big.log.*secret"):
        directory = session.export("run")

    assert os.listdir(directory / "artifacts" / "inputs") == ["peptides.txt"]


def test_export_contains_no_user_name_or_home_directory(project, monkeypatch):
    for name in ("LOGNAME", "USER"):
        monkeypatch.setenv(name, "aquill")
    session = project.connect(name="/home/aquill/notes by aquill")
    code = "print('made by', 'aq' + 'uill')\nopen('/home/aquill/data.csv')"
    session.delegate({"code": code, "task": "For aquill, from /Users/aquill/x."})

    directory = session.export("run")

    assert (
        "made by <user>"
        in (directory / read_manifest(directory)["sessions"][1]["record"]).read_text()
    )
    assert [path for path, content in read_files(directory).items() if b"aquill" in content] == []


def test_withheld_input_keeps_its_hash_and_can_be_supplied(session):
    patients = add_text_file(session, "patients.csv", "name\nAda Quill\n")
    cleaned = session.add(pd.read_csv("patients.csv"), name="cleaned")
    code = "len(open('patients.csv').readlines()) + len(cleaned)"
    session.delegate({"name": "count", "code": code, "artifact_ids": [patients, cleaned]})
    directory = session.export("run", withhold="patients.csv")

    assert not list((directory / "artifacts").rglob("*.*"))
    assert json.loads(run_osorch("verify", directory, "--json").stdout)["ok"]
    with pytest.raises(osorch.InvalidRequest, match=r"--input patients.csv=FILE"):
        osorch.rerun(directory)
    second = osorch.rerun(
        directory, inputs={"patients.csv": "patients.csv", "cleaned": cleaned.path}
    )
    assert [(c["executed"], c["verdict"]) for c in second["children"]] == [(True, "identical")]
    assert not list(Path(second["path"], "artifacts").rglob("*.*"))
    other_patients = write_file("others.csv", "name\nBo Reed\n")
    changed = osorch.rerun(
        directory, inputs={"patients.csv": other_patients, "cleaned": cleaned.path}
    )
    assert not list(Path(changed["path"], "artifacts").rglob("*.*"))
    with pytest.raises(osorch.InvalidRequest, match="Nothing to withhold"):
        session.export("other", withhold="patient.csv")


def test_zip_with_colliding_names_and_directories_verifies_and_reruns(session):
    Path("data/é a").mkdir(parents=True)
    Path("data/empty").mkdir()
    write_file("data/é a/x#1.txt", "7")
    code = "import shutil\nshutil.copytree('data', 'out', copy_function=shutil.copyfile)"
    request = {"code": code, "artifact_ids": [session.add("data")], "outputs": ["out"]}
    session.delegate([request | {"name": name} for name in ("../a", "Fit", "fit", "inputs")])

    assert run_osorch("export", "run.zip", "--run", session.id).returncode == 0
    assert run_osorch("verify", "run.zip").returncode == 0
    assert list(get_verdicts(osorch.rerun("run.zip")).values()) == ["identical"] * 4
    names = zipfile.ZipFile("run.zip").namelist()
    assert len({name.casefold() for name in names}) == len(names)


def test_export_replaces_only_an_export_and_preserves_added_files(session):
    delegate_chain(session)
    Path("thesis").mkdir()
    write_file("thesis/manifest.json", "{}")
    for existing in ("thesis", "n.txt"):
        with pytest.raises(osorch.Conflict, match="left as it is"):
            session.export(existing)
    first = read_manifest(session.export("run"))
    write_file("run/notes.txt", "mine")

    directory = session.export("run", "double")

    assert read_manifest(directory)["id"] != first["id"]
    assert (directory / "notes.txt").read_text() == "mine"
    assert not (directory / "artifacts" / "square").exists()
    assert sorted(os.listdir()) == ["n.txt", "run", "thesis"]


def test_failed_export_leaves_the_earlier_one_intact(session):
    reference = session.add(write_file("big.txt", "one"), copy=False)
    session.delegate({"code": "open('big.txt').read()", "artifact_ids": [reference]})
    before = read_files(session.export("run"))
    write_file("big.txt", "two")

    with pytest.raises(osorch.Conflict, match=r"big.txt.* has changed"):
        session.export("run")

    assert read_files(Path("run").resolve()) == before
    assert sorted(os.listdir()) == ["big.txt", "run"]


def test_large_export_is_scrubbed_and_written_in_a_subprocess(session, lab):
    code = "for n in range(600): open(f'{n}.txt', 'w').write(str(n))"
    task = f"Use {lab.variables['ANTHROPIC_API_KEY']}"
    session.delegate(
        {"code": code, "task": task, "artifact_ids": [add_text_file(session, "n.txt", "x")]}
    )
    with pytest.raises(osorch.Conflict, match="left as it is"):
        session.export("n.txt")

    summary = session.call("export", path=os.path.abspath("run"), withhold=["n.txt"])

    assert (summary["artifacts"], summary["withheld"]) == (601, ["n.txt"])
    assert read_manifest("run")["sessions"][1]["task"] == "Use [redacted]"
    assert main(["verify", "run"]) == 0


def test_running_child_is_refused_and_stopped_child_is_skipped(session):
    session.delegate({"name": "quick", "code": "1"})
    slow = session.delegate({"name": "slow", "code": "import time\ntime.sleep(600)"}, wait=False)
    with pytest.raises(osorch.Conflict, match="'slow' has not ended"):
        session.export("run")
    session.stop_child(slow)

    result = osorch.rerun(session.export("run"))

    assert (get_verdicts(result), list(result["skipped"])) == ({"quick": "identical"}, ["slow"])


def test_rerun_refuses_links_and_paths_outside_the_export(session):
    delegate_chain(session)
    directory = session.export("run")
    (directory / "artifacts/inputs/n.txt").unlink()
    (directory / "artifacts/inputs/n.txt").symlink_to(Path("n.txt").resolve())
    with pytest.raises(osorch.InvalidRequest, match="is a link"):
        osorch.rerun(directory)

    rewrite_manifest(directory, lambda manifest: manifest["artifacts"][0].update(path="../n.txt"))
    with pytest.raises(osorch.InvalidRequest, match="relative path"):
        osorch.rerun(directory)
    assert sorted(os.listdir()) == ["n.txt", "run"]


def test_dependency_cycle_or_dangling_id_fails_verify(session):
    _, square = delegate_chain(session)
    directory = session.export("run")
    for artifact, message in ((square.artifact_ids[0], "circle"), ("a_gone", "unknown artifact")):
        change = {"artifact": artifact}
        rewrite_manifest(
            directory, lambda data, new=change: data["sessions"][1]["inputs"][0].update(new)
        )

        process = run_osorch("verify", directory)

        assert (process.returncode, message in process.stdout) == (1, True)


def test_withholding_a_member_withholds_its_directory(session):
    Path("sites/north").mkdir(parents=True)
    write_file("sites/north/patients 2.csv", "Bo Reed")
    inputs = [session.add("sites"), add_text_file(session, "patients.csv", "Ada Quill")]
    session.delegate({"code": "1", "artifact_ids": inputs})

    for pattern, expected in (("patients*", []), ("sites/north/*", ["patients.csv"])):
        directory = session.export("run", withhold=pattern)
        assert [path.name for path in directory.rglob("*.csv")] == expected
    with pytest.raises(osorch.InvalidRequest, match=r"a directory or a \.zip"):
        session.export("run.tar.gz")
    assert "is a whole export" in run_osorch("why", directory).stderr


def test_why_resolves_the_newest_name_and_qualifies_duplicate_filenames(session):
    code = "open('part.txt', 'w').write(str(k))"
    parts = [
        session.delegate({"name": f"p{k}", "code": code, "parameters": {"k": k}}) for k in "12"
    ]
    inputs = [part.artifacts["part.txt"] for part in parts]
    session.delegate({"code": "open('whole.txt', 'w').close()", "artifact_ids": inputs})
    value = session.add([1], name="doses")
    session.add(write_file("other", "[2]"), name="doses.npy")

    for name, artifact in (("part.txt", inputs[1]), ("doses", value), ("doses.json", value)):
        assert session.call("why", artifact=name)["artifact"] == artifact.id
    assert "from: part.txt of p1, part.txt of p2" in run_osorch("why", "whole.txt").stdout
    assert "p1/part.txt, p2/part.txt" in (session.export("run") / "report.html").read_text()
