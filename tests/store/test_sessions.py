import math
import weakref

import pytest

from osorch.contracts.delegation import DelegateRequest
from osorch.contracts.errors import DamagedStore
from osorch.contracts.records import Binding, Outcome
from osorch.contracts.results import State
from osorch.contracts.transcript import PromptReason
from tests.store.builders import build_spec, insert_session, store_artifact


def test_node_is_one_object_and_its_latest_state_is_persisted(store, open_store):
    child = insert_session(store, "child", insert_session(store, "root"))
    for state in (State.WAITING_USER, State.COMPLETED):
        child.state = state
        store.sessions.save_node(child)

    assert store.sessions.list_children("root")[0] is child
    assert store.sessions.count_children("root") == {"completed": 1}
    assert open_store().sessions.find_by_id("child") == child


def test_spec_is_cached_only_while_its_node_is_in_memory(store):
    child = insert_session(store, "child", insert_session(store, "root"))
    spec_reference = weakref.ref(store.sessions.get_spec("child"))
    assert store.sessions.get_spec("child") is spec_reference()

    del child

    assert spec_reference() is None
    assert store.sessions.get_spec("child") == build_spec()


def test_non_finite_numbers_and_large_integers_round_trip(store, open_store):
    values = {"infinite": math.inf, "large": 2**70}
    spec = build_spec(request=DelegateRequest(code="1", parameters=values))
    insert_session(store, "child", insert_session(store, "root"), spec)
    store.sessions.set_outcome("child", Outcome(structured_output=values))

    sessions = open_store().sessions

    assert sessions.get_spec("child").request.parameters == values
    assert sessions.get_outcome("child").structured_output == values


def test_missing_spec_raises_damaged_store(store):
    with pytest.raises(DamagedStore, match="no Spec for absent"):
        store.sessions.get_spec("absent")


def test_find_by_name_returns_the_newest_match_including_adopted_children(store):
    first_root, second_root = insert_session(store, "first"), insert_session(store, "second")
    older = insert_session(store, "older", first_root, name="fit")
    newer = insert_session(store, "newer", first_root, name="fit")
    store.sessions.adopt_child(second_root.id, older.id)

    assert store.sessions.find_by_name("fit") is newer
    assert store.sessions.find_by_name("fit", second_root.id) is older
    assert store.sessions.list_adoptions(second_root.id) == [("second", "older")]


def test_dependent_runs_are_those_that_adopted_a_child_or_took_an_artifact(store):
    producer = insert_session(store, "producer", insert_session(store, "source"))
    artifact = store_artifact(store, producer, "data.csv")
    spec = build_spec(inputs=[Binding(artifact_id=artifact.id, filename="data.csv")])
    insert_session(store, "consumer", insert_session(store, "consuming"), spec)
    store.sessions.adopt_child(insert_session(store, "adopting").id, producer.id)
    insert_session(store, "unrelated")

    assert sorted(store.sessions.list_dependent_runs("source")) == ["adopting", "consuming"]


def test_remove_run_deletes_its_rows_and_no_others(store):
    def populate_run(root_id):
        child = insert_session(store, f"{root_id}_child", insert_session(store, root_id))
        store_artifact(store, child, "data.csv")
        store.sessions.set_outcome(child.id, Outcome())
        store.transcripts.append_entry(child.id, PromptReason(reason="task"))
        store.events.append_event("created", child, {})
        store.inbox.add_message(child.id, root_id, root_id, "steer", "text")
        store.documents.put_document(root_id, "kind", "key", 1)
        return child

    def dump_rows():
        fetch_rows = store.database.fetch_rows
        tables = fetch_rows(
            "SELECT name FROM sqlite_master WHERE type = 'table' AND name != 'clock'"
        )
        return {table: fetch_rows(f"SELECT * FROM {table}") for [table] in tables}

    populate_run("retained")
    expected = dump_rows()
    child = populate_run("removed")

    store.sessions.remove_run("removed")

    assert dump_rows() == expected
    assert store.sessions.find_by_id(child.id) is None
