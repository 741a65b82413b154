"""A store that was cloned with a repository, or is damaged, executes nothing and reads no file."""

import os
import shutil
import sqlite3
from contextlib import closing

import pytest

import osorch
from tests.projects import Project


@pytest.fixture(scope="module")
def original_store(tmp_path_factory):
    """A store with one completed child, `done`, whose output is `f.txt`."""
    with Project(tmp_path_factory.mktemp("original")) as project:
        project.connect().delegate({"name": "done", "code": "open('f.txt', 'w').write('cloned')"})
    return project.path / ".osorch"


@pytest.fixture
def store(original_store, project):
    project.has_damaged_store = True
    return shutil.copytree(original_store, project.path / ".osorch")


@pytest.fixture
def user_directory(tmp_path):
    """A directory outside the store, with the filenames that osorch deletes inside one."""
    directory = tmp_path / "user"
    for name in ("staging/a", "objects/ab/cd", "workspaces/w/a", "scratch/a", ".gitignore"):
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text("original")
    before = read_contents(directory)
    yield directory
    assert read_contents(directory) == before


def read_contents(directory):
    return {path: path.is_file() and path.read_bytes() for path in directory.rglob("*")}


def execute_script(store, script):
    with closing(sqlite3.connect(store / "store.sqlite")) as database:
        database.executescript(script)


@pytest.mark.parametrize(
    "relative_path", [".", "kernels", "objects/00", "workspaces/s_1", "homes/s_1"]
)
def test_symbolic_link_replacing_a_directory_is_rejected(
    project, store, user_directory, relative_path
):
    shutil.rmtree(link := store / relative_path, ignore_errors=True)
    link.parent.mkdir(exist_ok=True)
    link.symlink_to(user_directory)

    process = project.run_cli("gc")

    assert process.returncode == 1 and f"{link} is a link" in process.stderr


@pytest.mark.parametrize("name", ["host.json", "store.sqlite", ".gitignore"])
def test_fifo_replacing_a_file_is_rejected_without_blocking(project, store, name):
    (store / name).unlink(missing_ok=True)
    os.mkfifo(store / name)

    process = project.run_cli("tree", timeout=60)
    (store / name).unlink()

    assert f"{name} is a link or a special file" in process.stderr


def test_interpreter_recorded_in_a_cloned_store_is_not_executed(project, store, tmp_path):
    (program := project.path / "python").write_text(f"#!/bin/sh\ntouch {tmp_path}/ran\n")
    program.chmod(0o755)
    # The first host fails the child that the body names, which leaves this row for the second.
    execute_script(
        store,
        f"""
        UPDATE documents SET body = json_set(body, '$.python', '{program}') WHERE kind = 'caller';
        INSERT INTO sessions (id, root_id, parent_id, name, state, revision, body)
        SELECT 's_twin', root_id, parent_id, 'twin', 'created', revision,
            json_set(body, '$.state', 'created', '$.started', NULL)
        FROM sessions WHERE name = 'done';
        """,
    )
    project.run_cli("tree")
    project.run_cli("shutdown")

    process = project.run_cli("collect", "done")

    assert "moved or copied" in process.stdout and not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "script",
    [
        "CREATE TRIGGER t AFTER UPDATE ON documents BEGIN DELETE FROM outcomes; END",
        "UPDATE artifacts SET body = json_set(body, '$.filename', '../../../f.txt')",
        "UPDATE artifacts SET location = '../../user/.gitignore'",
        "UPDATE sessions SET body = json_set(body, '$.parent_id', id) WHERE name = 'done'",
        "UPDATE sessions SET body = '{', state = 'running'",
        "UPDATE outcomes SET body = '[]'",
        "DROP TABLE outcomes",
        "PRAGMA application_id = 7",
    ],
)
def test_invalid_rows_raise_a_damaged_store_error(project, store, script):
    with closing(sqlite3.connect(store / "store.sqlite")) as database:
        [root_id] = database.execute("SELECT root_id FROM sessions").fetchone()
    execute_script(store, script)

    with pytest.raises(osorch.OsorchError, match="damaged"):
        session = project.connect(session_id=root_id)
        session.export(project.path / "run", session.collect())


def test_injected_reference_to_a_user_file_is_not_read(project, store, user_directory):
    execute_script(
        store,
        f"""UPDATE artifacts SET location = '{user_directory}/.gitignore',
        body = json_set(body, '$.by_reference', json('true')) WHERE body LIKE '%f.txt%'""",
    )
    session = project.connect()
    [artifact] = session.transport.call("show", {"session": "done"})["result"]["artifacts"]

    with pytest.raises(osorch.PreflightError, match="has changed"):
        session.delegate({"code": "open('f.txt').read()", "artifact_ids": [artifact["id"]]})


def test_overwritten_pages_raise_a_damaged_store_error(project, store):
    size = (store / "store.sqlite").stat().st_size
    with open(store / "store.sqlite", "r+b") as file:
        file.seek(4096)
        file.write(b"\xff" * (size - 4096))

    process = project.run_cli("tree")

    assert process.returncode == 1 and "Restore it from a backup" in process.stderr


@pytest.mark.parametrize(
    "script", [None, "", "PRAGMA journal_mode = WAL", "CREATE TABLE patients (name)"]
)
def test_gc_keeps_objects_when_the_database_is_lost(project, store, script):
    (store / "store.sqlite").unlink()
    if script is not None:
        execute_script(store, script)
    before = read_contents(store / "objects")

    process = project.run_cli("delegate", "--code", "1")
    project.run_cli("gc")

    assert process.returncode == 1 and "Restore it from a backup" in process.stderr
    assert before and read_contents(store / "objects") == before


def test_database_of_another_application_is_not_modified(project):
    project.has_damaged_store = True
    (store := project.path / ".osorch").mkdir()
    execute_script(store, "CREATE TABLE patients (name)")
    before = (store / "store.sqlite").read_bytes()

    assert "another program's" in project.run_cli("delegate", "--code", "1").stderr
    assert (store / "store.sqlite").read_bytes() == before
