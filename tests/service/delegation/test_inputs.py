import os
from pathlib import Path

import pytest

import osorch

READ_CODE = "open('data.txt').read()"


def add_text(session, text, **options):
    Path("data.txt").write_text(text)
    return session.add("data.txt", **options)


def test_changed_file_creates_a_new_version_and_keeps_the_old_one(session):
    first, same, second = (add_text(session, text) for text in ("one", "one", "two"))

    assert (same.id, first.version, second.version) == (first.id, 1, 2)
    results = session.delegate(
        [{"code": READ_CODE, "artifact_ids": [artifact.id]} for artifact in (first, second)]
    )
    assert [result.structured_output for result in results] == ["one", "two"]
    with pytest.raises(osorch.PreflightError, match="Two inputs"):
        session.delegate({"code": READ_CODE, "artifact_ids": [first.id, second.id]})
    renamed = {"artifact_ids": [first.id], "inputs": {"new.txt": second.id}}
    assert (
        session.delegate({"code": f"{READ_CODE} + open('new.txt').read()"} | renamed).value
        == "onetwo"
    )


def test_directory_input_keeps_empty_directories_and_execute_bits(session):
    Path("scans/empty").mkdir(parents=True)
    Path("scans/a b.txt").write_text("a")
    Path("scans/run.sh").write_text("#!/bin/sh\necho ran")
    Path("scans/run.sh").chmod(0o755)
    code = (
        "import os, subprocess; [sorted(os.listdir('scans')), subprocess.getoutput('scans/run.sh')]"
    )

    result = session.delegate({"code": code, "artifact_ids": [session.add("scans").id]})

    assert result.structured_output == [["a b.txt", "empty", "run.sh"], "ran"]
    assert result.artifact_ids == []


def test_reference_is_not_copied_and_its_modification_is_detected(session):
    reference = add_text(session, "before", copy=False)
    request = {"code": READ_CODE, "artifact_ids": [reference.id]}
    assert Path(reference.path) == Path("data.txt").resolve()
    assert session.delegate(request).structured_output == "before"

    status = os.stat("data.txt")
    Path("data.txt").write_text("behind")
    os.utime("data.txt", ns=(status.st_atime_ns, status.st_mtime_ns))

    with pytest.raises(osorch.PreflightError, match="has changed since it was added"):
        session.delegate(request, reuse=True)


def test_corrupted_object_is_detected_and_repaired_by_adding_it_again(session):
    artifact = add_text(session, "sound content")
    Path(artifact.path).chmod(0o644)
    Path(artifact.path).write_text("wrong content")

    with pytest.raises(osorch.OsorchError, match="has changed"):
        artifact.load()
    assert session.add("data.txt").load() == "sound content"


def test_inputs_with_the_same_name_are_placed_in_their_producers_directories(session):
    parts = session.delegate(
        [{"name": name, "code": f"open('draws.txt', 'w').write({name!r})"} for name in "ab"]
    )
    ids = [artifact_id for part in parts for artifact_id in part.artifact_ids]

    result = session.delegate(
        {"code": "[open(f'{n}/draws.txt').read() for n in 'ab']", "artifact_ids": ids}
    )

    assert result.structured_output == ["a", "b"]


def test_files_directories_and_values_round_trip_through_a_grandchild(session):
    code = """
import osorch, os
session = osorch.connect()
os.mkdir('output'); open('output/x', 'w').write('directory ')
ids = [session.add('output').id, session.add([1, 2], name='numbers').id]
ids.append(session.inputs['data.txt'].id)
text = "open('output/x').read() + open('data.txt').read() + str(numbers)"
inner = f"import os; os.mkdir('o'); open('o/y', 'w').write({text})"
result = session.delegate({'code': inner, 'artifact_ids': ids, 'outputs': ['o']})
(result.artifacts['o'].load() / 'y').read_text()
"""
    result = session.delegate({"code": code, "artifact_ids": [add_text(session, "file ").id]})

    assert (result.error, result.structured_output) == (None, "directory file [1, 2]")


def test_artifact_of_another_project_is_rejected(session, project):
    foreign = add_text(project.connect(), "elsewhere")

    with pytest.raises(osorch.PreflightError, match="another project"):
        session.delegate({"code": READ_CODE, "artifact_ids": [foreign.id]})


def test_reuse_requires_the_same_code_inputs_parameters_seed_and_modules(
    shared_project, session, monkeypatch
):
    Path("helper.py").write_text("factor = 2")
    request = {
        "code": f"import helper; {READ_CODE} * helper.factor * k",
        "artifact_ids": [add_text(session, "a").id],
        "parameters": {"k": 1},
        "seed": 5,
    }
    first = session.delegate(request)

    later_run = shared_project.connect()
    repeated = later_run.delegate(
        request | {"artifact_ids": [later_run.add("data.txt").id]}, reuse=True
    )

    assert (repeated.child_session_id, repeated.reused, repeated.value) == (
        first.child_session_id,
        True,
        "aa",
    )
    assert [child.child_session_id for child in later_run.children()] == [first.child_session_id]
    changes = [
        {"code": request["code"] + " * 1"},
        {"artifact_ids": [add_text(session, "b").id]},
        {"parameters": {"k": 2}},
        {"parameters": {"k": True}},
        {"seed": 6},
    ]
    assert not any(
        result.reused
        for result in session.delegate([request | change for change in changes], reuse=True)
    )
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "Asia/Tokyo")
        assert not session.delegate(request, reuse=True).reused
    Path("helper.py").write_text("factor = 3")
    assert session.delegate(request, reuse=True).structured_output == "aaa"


def test_reuse_keeps_unseeded_draws_independent(session):
    requests = [{"code": f"import random; random.random()  # {session.id}"}] * 3

    first = [result.structured_output for result in session.delegate(requests, reuse=True)]
    second = session.delegate(requests * 2, reuse=True)

    assert [result.structured_output for result in second[:3]] == first
    assert len({result.structured_output for result in second}) == 6


def test_removing_a_run_frees_only_unshared_objects(project):
    retained_run, removed_run = project.connect(), project.connect()
    shared = add_text(retained_run, "shared")
    add_text(removed_run, "shared")
    result = removed_run.delegate(
        {"code": "open('private.txt', 'w').write('private')", "artifact_ids": [shared.id]}
    )

    with pytest.raises(osorch.OsorchError, match=removed_run.id):
        retained_run.call("remove_run", root_id=retained_run.id)
    retained_run.call("remove_run", root_id=removed_run.id)

    assert retained_run.call("gc")["objects"] == 2
    assert not Path(result.artifacts["private.txt"].path).exists()
    assert shared.load() == "shared"


@pytest.mark.parametrize("text", ["a;b\n1;2\n", "My results\na,b\n1,2\n", ""])
def test_table_with_an_unsupported_layout_raises_on_load(session, text):
    Path("table.csv").write_text(text)

    with pytest.raises(osorch.OsorchError, match="Read its `path`"):
        session.add("table.csv").load()
