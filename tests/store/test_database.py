import asyncio
import sqlite3
from contextlib import closing
from unittest import mock

import pytest

from osorch.contracts.errors import DamagedStore, InvalidRequest, StoreError
from osorch.formats import files
from tests.store.builders import insert_session, store_artifact


def test_concurrent_writers_share_one_sync(store, runner, monkeypatch):
    monkeypatch.setattr(files, "sync_descriptor", sync_descriptor := mock.Mock())

    async def write_document(key):
        store.documents.put_document("root", "kind", key, True)
        await store.database.wait_until_synced()

    async def write_concurrently():
        await asyncio.gather(*(write_document(str(index)) for index in range(50)))

    runner.run(write_concurrently())

    assert sync_descriptor.call_count == 1


def test_failed_sync_fails_every_later_call(store, runner, monkeypatch):
    monkeypatch.setattr(files, "sync_descriptor", mock.Mock(side_effect=OSError("I/O error")))
    store.documents.put_document("root", "kind", "key", True)

    with pytest.raises(StoreError, match="I/O error"):
        runner.run(store.database.wait_until_synced())
    with pytest.raises(StoreError, match="I/O error"):
        store.sessions.find_by_id("root")


def test_oversized_integer_is_rejected_without_failing_the_store(store):
    with pytest.raises(InvalidRequest, match="64 bits"):
        store.events.list_after(2**70, None, 1)

    assert store.events.list_after(0, None, 1) == []


def test_event_ids_keep_increasing_after_reopening(store, open_store):
    root = insert_session(store, "root")
    first_id = store.events.append_event("first", root, {})
    revision = store.events.allocate_revision()

    events = open_store().events

    assert events.append_event("second", root, {}) == revision + 1
    assert [event.type for event in events.list_after(first_id, "root", 10)] == ["second"]


def test_documents_keep_their_insertion_order_when_updated(store):
    for key, value in (("b", 1), ("a", 2), ("b", 3)):
        store.documents.put_document("root", "kind", key, value)

    assert list(store.documents.list_documents("root", "kind", int).items()) == [("b", 3), ("a", 2)]


def test_missing_database_is_not_recreated_beside_existing_objects(store, open_store):
    store_artifact(store, insert_session(store, "root"), "data.csv")
    for path in store.directory.glob("store.sqlite*"):
        path.unlink()

    with pytest.raises(DamagedStore, match="empty or missing"):
        open_store()


@pytest.mark.parametrize(
    ("sql", "message"),
    [("PRAGMA user_version = 3", "Upgrade osorch"), ("CREATE TABLE t (x)", "another program's")],
)
def test_newer_or_foreign_database_is_rejected_unchanged(open_store, tmp_path, sql, message):
    path = tmp_path / ".osorch/store.sqlite"
    path.parent.mkdir()
    with closing(sqlite3.connect(path)) as connection:
        connection.execute(sql)
    content = path.read_bytes()

    with pytest.raises(StoreError, match=message):
        open_store()
    assert path.read_bytes() == content
