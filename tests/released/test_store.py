"""A store that a release wrote opens with every record intact, and remains usable."""

import json
import lzma
import shutil

import pytest

from tests.released.checks import assert_rerun_matches, find_differences, run_cli
from tests.released.snapshot import read_store


@pytest.fixture
def released_project(project, release_directory):
    shutil.unpack_archive(release_directory / "store.tar.xz", project.path)
    return project


@pytest.fixture(scope="module")
def snapshot(release_directory):
    return json.loads(lzma.decompress((release_directory / "snapshot.json.xz").read_bytes()))


@pytest.fixture(scope="module")
def run_ids(snapshot):
    return {run["root"]["name"]: run["root"]["id"] for run in snapshot["runs"]}


def test_every_record_matches_the_release_snapshot(released_project, snapshot):
    store = read_store(released_project.path, released_project.connect)

    assert list(find_differences(snapshot, store)) == []


def test_gc_retains_every_referenced_artifact(released_project, snapshot):
    run_cli(released_project, "gc")

    store = read_store(released_project.path, released_project.connect)
    for run_id, run in snapshot["contents"].items():
        artifacts = store["contents"][run_id]["artifacts"]
        assert list(find_differences(run["artifacts"], artifacts)) == []


def test_every_run_exports_and_verifies(released_project, run_ids):
    for run_id in run_ids.values():
        with released_project.connect(session_id=run_id) as session:
            export_path = session.export(released_project.path / run_id)
        assert run_cli(released_project, "verify", export_path)["faults"] == []


def test_new_export_of_the_store_reruns_with_the_released_values(
    released_project, new_project, run_ids, expected, tmp_path
):
    run_cli(released_project, "export", tmp_path / "study", "--run", run_ids["study"])

    rerun = run_cli(new_project, "rerun", tmp_path / "study")

    assert_rerun_matches(rerun, expected["reruns"]["study"])


def test_why_traces_stored_artifacts_as_the_release_did(released_project, expected):
    for artifact_id, lineage in expected["why_in_store"].items():
        actual = run_cli(released_project, "why", artifact_id)
        assert list(find_differences(lineage, actual)) == []


def test_pending_plan_can_be_approved_and_run(released_project, run_ids):
    with released_project.connect(session_id=run_ids["follow-up"]) as session:
        [item] = session.pending()
        session.approve(item)
        result = session.run_plan()

        assert (result.status, result.results["answer"].value) == ("completed", 42)
