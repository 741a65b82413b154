import random
from pathlib import Path

import pytest

from osorch.contracts.errors import DamagedStore, InvalidRequest
from osorch.contracts.records import Assignment
from tests.store.builders import build_spec, insert_session, store_artifact


@pytest.fixture
def root(store):
    return insert_session(store, "root")


@pytest.mark.parametrize("seed", range(5))
def test_version_increments_exactly_when_the_content_changes(store, root, seed):
    generator, latest, history = random.Random(seed), {}, {}
    for _ in range(30):
        name, content = generator.choice(["a.txt", "b.txt"]), generator.choice([b"1", b"2", b"3"])
        version, previous_content = latest.get(name, (0, None))
        latest[name] = (version + (content != previous_content), content)

        artifact = store_artifact(store, root, name, content)

        history[artifact.id] = content
        assert artifact.version == latest[name][0]
        assert store.artifacts.list_newest_by_name(name) == [artifact]
    artifacts = store.artifacts.get_many(list(history))
    assert [Path(artifact.path).read_bytes() for artifact in artifacts] == list(history.values())


def test_only_a_value_is_found_without_its_suffix(store, root):
    value = store_artifact(store, root, "settings", format="json")
    store_artifact(store, root, "notes.json")

    assert store.artifacts.list_newest_by_name("settings") == [value]
    assert store.artifacts.list_newest_by_name("notes") == []


def test_artifacts_of_agents_and_coordinators_are_untrusted(store, root):
    untrusted_spec = build_spec(assignment=Assignment(untrusted=True))
    owners = [
        root,
        insert_session(store, "code", root),
        insert_session(store, "agent", root, untrusted_spec),
        insert_session(store, "coordinator", kind="coordinator"),
    ]

    artifact_ids = [store_artifact(store, owner, "data.csv").id for owner in owners]

    flags = [artifact.untrusted for artifact in store.artifacts.get_many(artifact_ids)]
    assert flags == [False, False, True, True]


def test_record_contains_no_project_path(store, root):
    store_artifact(store, root, "data.csv")

    assert str(store.project) not in str(store.database.fetch_rows("SELECT * FROM artifacts"))


@pytest.mark.parametrize(
    "assignment", ["location = '../outside'", "body = json_set(body, '$.filename', '../outside')"]
)
def test_record_that_points_outside_the_store_is_rejected(store, root, assignment):
    artifact = store_artifact(store, root, "data.csv")
    store.database.execute_write(f"UPDATE artifacts SET {assignment}")

    with pytest.raises(DamagedStore, match="outside"):
        store.artifacts.find_by_id(artifact.id)


def test_damaged_object_changes_its_signature_and_is_replaced(store, root):
    artifact = store_artifact(store, root, "data.csv", b"intact")
    path = Path(artifact.path)
    path.chmod(0o600)
    path.write_bytes(b"broken")
    signature = store.objects.compute_stat_signature(path, by_reference=False)
    assert signature != store.artifacts.get_stat_signature(artifact.id)

    assert store_artifact(store, root, "data.csv", b"intact") == artifact
    assert path.read_bytes() == b"intact"


def test_remove_unreferenced_deletes_only_unreferenced_candidates(store, root):
    store_artifact(store, root, "referenced.txt", b"1")
    candidate = store.objects.write_bytes(b"22", "candidate.txt")
    store.objects.write_bytes(b"333", "other.txt")
    referenced = store.artifacts.list_locations()

    assert store.artifacts.list_locations("root") == referenced != set()
    assert store.artifacts.list_locations("other") == set()
    assert (
        store.objects.remove_unreferenced(referenced, {candidate.location, *referenced}).bytes == 2
    )
    assert store.objects.remove_unreferenced(referenced).bytes == 3


def test_reference_that_contains_the_store_is_rejected(store):
    with pytest.raises(InvalidRequest, match="expose the store"):
        store.objects.create_reference(store.project)
