"""Migrates the frozen store of format 1."""

import json
import math
import signal
import sqlite3
import subprocess
import sys
import tarfile
from contextlib import closing
from pathlib import Path

import pytest

from osorch.contracts.errors import DamagedStore
from osorch.contracts.records import PlanLink
from osorch.store.database import FORMAT_VERSION, open_connection

ARCHIVE_PATH = Path(__file__).parents[1] / "released/ba82503/store.tar.xz"
AGENT_ID, TRACK_ID, REVIEWER_ID = "s_9cadc894264775", "s_0717564377d024", "s_6f6e006357cb88"
KILL_BEFORE_COMMIT = """
import os, pathlib, signal, sys
from osorch.store import database, migration

def migrate_and_die(connection):
    connection.execute("PRAGMA cache_size = 1")  # Spills uncommitted pages into the log.
    migration.migrate_store(connection)
    os.kill(os.getpid(), signal.SIGKILL)

database.migrate_store = migrate_and_die
database.open_connection(pathlib.Path(sys.argv[1]), was_used=True)
"""


@pytest.fixture(autouse=True)
def database_path(tmp_path):
    with tarfile.open(ARCHIVE_PATH) as archive:
        members = [member for member in archive if member.name.endswith("store.sqlite")]
        archive.extractall(tmp_path, members, filter="data")
    return tmp_path / ".osorch/store.sqlite"


def execute_sql(path, sql, *arguments):
    with closing(sqlite3.connect(path)) as connection, connection:
        return connection.execute(sql, arguments).fetchall()


def dump_database(path):
    with closing(sqlite3.connect(path)) as connection:
        return [*connection.iterdump(), *connection.execute("PRAGMA user_version")]


def edit_spec(path, session_id, edit):
    [[body]] = execute_sql(path, "SELECT body FROM specs WHERE session_id = ?", session_id)
    edit(spec := json.loads(body))
    execute_sql(
        path, "UPDATE specs SET body = ? WHERE session_id = ?", json.dumps(spec), session_id
    )


def test_migrated_schema_equals_a_new_one(database_path, tmp_path):
    def describe_schema(path):
        with closing(open_connection(path, was_used=False)) as connection:
            assert connection.execute("PRAGMA user_version").fetchone() == (FORMAT_VERSION,)
            rows = connection.execute("SELECT name, sql FROM sqlite_master")
            return {name: "".join((sql or "").split()) for name, sql in rows}

    assert describe_schema(database_path) == describe_schema(tmp_path / "new.sqlite")


def test_every_record_decodes(store):
    session_ids = store.database.fetch_column("SELECT session_id FROM specs")
    all_ids = store.database.fetch_column("SELECT id FROM sessions")

    assert all(store.sessions.get_spec(session_id).reuse_key for session_id in session_ids)
    assert all(store.sessions.get_outcome(session_id) for session_id in session_ids)
    assert sum(len(store.transcripts.list_entries(session_id)) for session_id in all_ids) == 173
    assert sum(len(store.artifacts.list_for_session(session_id)) for session_id in all_ids) == 85


def test_labels_become_a_plan_link(store):
    fields = {"workflow": "plan", "version": 1, "phase": "measure", "track": "count"}
    links = [
        store.sessions.get_spec(key).assignment.plan for key in (TRACK_ID, REVIEWER_ID, AGENT_ID)
    ]

    assert links == [PlanLink(**fields, steps=["read"]), PlanLink(**fields, reviews=TRACK_ID), None]


def test_connectors_replay_and_nan_parameters_are_preserved(database_path, open_store):
    def add_fields(spec):
        spec["assignment"]["labels"] |= {"connectors": ["pubmed"], "replay": "token"}
        spec["request"]["parameters"] = {"missing": math.nan}

    edit_spec(database_path, TRACK_ID, add_fields)

    spec = open_store().sessions.get_spec(TRACK_ID)

    assert (spec.assignment.connectors, spec.assignment.replay) == (["pubmed"], True)
    assert math.isnan(spec.request.parameters["missing"])


def test_only_the_papermill_archive_is_extracted(store):
    session_ids = store.database.fetch_column("SELECT session_id FROM specs")
    specs = map(store.sessions.get_spec, session_ids)

    [spec] = [spec for spec in specs if any(binding.extracted for binding in spec.inputs)]

    assert spec.request.extracted_inputs == [".papermill-folder.zip"]


def test_untrusted_flag_spreads_from_producers_to_consumers(database_path, open_store):
    edit_spec(database_path, TRACK_ID, lambda spec: spec["assignment"].update(untrusted=True))
    store = open_store()

    def collect_flags(session_id):
        return {artifact.untrusted for artifact in store.artifacts.list_for_session(session_id)}

    for session_id in (AGENT_ID, TRACK_ID, store.sessions.find_by_name("mean").id):
        assert collect_flags(session_id) == {True}
    for name in ("study", "scale", "sum"):
        assert collect_flags(store.sessions.find_by_name(name).id) == {False}


def test_killed_migration_leaves_format_1_and_is_repeated(database_path, open_store):
    expected = dump_database(database_path)

    process = subprocess.run([sys.executable, "-c", KILL_BEFORE_COMMIT, database_path])

    assert process.returncode == -signal.SIGKILL
    assert dump_database(database_path) == expected
    assert open_store().sessions.get_spec(TRACK_ID).assignment.plan.track == "count"


def test_invalid_record_rolls_the_migration_back(database_path, open_store):
    execute_sql(database_path, "UPDATE specs SET body = '[]' WHERE session_id = ?", TRACK_ID)
    expected = dump_database(database_path)

    with pytest.raises(DamagedStore, match="invalid record"):
        open_store()
    assert dump_database(database_path) == expected
