"""A SQLite database reaches a child with its committed rows, and the original is not modified."""

import sqlite3
import threading
from contextlib import closing
from pathlib import Path

import pytest

import osorch
from osorch.formats import sqlite_files
from osorch.store import sqlite_inputs

COUNT_ROWS = "import sqlite3; sqlite3.connect({!r}).execute('select count(*) from t').fetchone()[0]"
CREATE_DATABASE = """
import os, sqlite3
os.mkdir("data")
database = sqlite3.connect("data/lab.db")
database.executescript("create table t (x); insert into t values (0); pragma journal_mode=wal")
with database:
    database.executemany("insert into t values (?)", [(n,) for n in range(99)])
"""


@pytest.fixture
def database(session):
    """An open connection to data/lab.db, with 99 of its 100 rows in the -wal file."""
    exec(CREATE_DATABASE, namespace := {})
    with closing(namespace["database"]) as connection:
        yield connection


def count_rows(session, artifact, filename, **request):
    code = COUNT_ROWS.format(filename)
    return session.delegate({"code": code, "artifact_ids": [artifact], **request}).value


def read_files():
    return {path.name: path.read_bytes() for path in Path("data").iterdir()}


@pytest.mark.parametrize(("path", "filename"), [("data/lab.db", "lab.db"), ("data", "data/lab.db")])
def test_rows_in_the_wal_file_reach_the_child(session, database, path, filename):
    original_files = read_files()
    assert count_rows(session, session.add(path), filename) == 100
    with pytest.warns(UserWarning, match="copied despite copy=False"):
        assert count_rows(session, session.add(path, copy=False), filename) == 100
    assert read_files() == original_files
    with database:
        database.execute("insert into t values (1)")
    assert count_rows(session, session.add(path), filename) == 101


def test_symbolic_link_finds_the_wal_file_of_its_target(session, database):
    Path("link.db").symlink_to("data/lab.db")
    artifact = session.add("link.db")
    assert count_rows(session, artifact, "link.db") == 100
    assert sqlite_inputs.measure_as_stored(Path("link.db")).sha256 == artifact.sha256


@pytest.mark.parametrize("copy", [True, False])
@pytest.mark.parametrize(("path", "filename"), [("data/lab.db", "lab.db"), ("data", "data/lab.db")])
def test_closed_wal_database_is_queryable_read_only(session, database, path, filename, copy):
    database.close()
    artifact = session.add(path, copy=copy)
    assert count_rows(session, artifact, filename, permission_profile="read_only") == 100
    assert list(read_files()) == ["lab.db"]


def test_reference_detects_rows_added_to_the_wal_file(session, database):
    database.execute("pragma wal_checkpoint(truncate)")
    artifact = session.add("data/lab.db", copy=False)
    with database:
        database.execute("insert into t values (1)")
    with pytest.raises(osorch.Conflict, match="has changed"):
        artifact.load()


def test_uncommitted_rows_are_rolled_back_with_the_journal(session, database):
    database.executescript("pragma journal_mode=delete; pragma cache_size=1")
    database.execute("delete from t")
    database.executemany("insert into t values (?)", [("x" * 1000,)] * 1000)
    assert Path("data/lab.db").stat().st_size > 500_000
    assert count_rows(session, session.add("data/lab.db"), "lab.db") == 100


def test_child_uploads_and_returns_its_open_database(session):
    code = f"""{CREATE_DATABASE}
import osorch
session = osorch.connect()
requests = [
    {{"code": {COUNT_ROWS!r}.format(filename), "artifact_ids": [session.add(path)]}}
    for path, filename in [("data/lab.db", "lab.db"), ("data", "data/lab.db")]
]
import ctypes; ctypes.pythonapi.Py_IncRef(ctypes.py_object(database))  # It is never closed.
[result.value for result in session.delegate(requests)]
"""
    result = session.delegate({"code": code})
    assert result.value == [100, 100]
    assert count_rows(session, result.artifacts["data/lab.db"], "data/lab.db") == 100
    request = {"code": COUNT_ROWS.format("data/lab.db"), "artifact_ids": result.artifact_ids}
    assert session.delegate(request | {"permission_profile": "read_only"}).value == 100


def test_snapshot_is_consistent_during_concurrent_commits(session, database, tmp_path):
    is_finished = threading.Event()

    def insert_pairs():
        with closing(sqlite3.connect("data/lab.db")) as writer:
            writer.execute("pragma wal_autocheckpoint=50")
            while not is_finished.wait(0.001):
                with writer:
                    writer.executemany("insert into t values (?)", [("x" * 500,)] * 2)

    thread = threading.Thread(target=insert_pairs)
    thread.start()
    try:
        for index in range(50):
            target = tmp_path / f"{index}.db"
            sqlite_files.write_snapshot(sqlite_files.create_opener("data/lab.db"), target, "lab.db")
            with closing(sqlite3.connect(target)) as snapshot:
                assert snapshot.execute("pragma integrity_check").fetchone() == ("ok",)
                assert snapshot.execute("select count(*) % 2 from t").fetchone() == (0,)
    finally:
        is_finished.set()
        thread.join()
