import json
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

import osorch
from osorch.client.environment import capture_environment
from osorch.client.hosts import find_host
from tests.host.mcp.clients import connect_owner_socket
from tests.projects import wait_until


def test_concurrent_clients_share_one_host(project):
    script = "import osorch; print(osorch.connect().call('status')['pid'])"
    clients = [
        subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) for _ in range(4)
    ]

    assert {int(client.communicate()[0]) for client in clients} == {project.find_host().pid}


def test_idle_host_exits_and_the_next_call_starts_another(project):
    project.configure(idle_seconds=0.5)
    session = project.connect()
    result = session.delegate({"code": "import time; time.sleep(1.5); 3"}, wait=False)

    wait_until(lambda: not project.find_host())

    assert session.collect(result).structured_output == 3
    assert session.call("show", session=result.child_session_id)["node"]["restarts"] == 0


def test_host_on_another_machine_is_reported(project):
    (project.path / ".osorch").mkdir()
    notice = {
        "machine": "node-17",
        "pid": 4,
        "project": str(project.path),
        "connection_file": "/absent",
    }
    (project.path / ".osorch/host.json").write_text(json.dumps(notice))

    with pytest.raises(osorch.OsorchError, match="runs on node-17"):
        project.connect()


def test_newer_or_damaged_store_is_rejected_unchanged(project):
    store = project.path / ".osorch/store.sqlite"
    store.parent.mkdir()
    with closing(sqlite3.connect(store)) as database:
        database.execute("PRAGMA user_version = 999")

    for content, hint in ((store.read_bytes(), "Upgrade osorch"), (b"damaged" * 999, "backup")):
        store.write_bytes(content)
        with pytest.raises(osorch.OsorchError, match=hint):
            project.connect()
        assert store.read_bytes() == content
    store.unlink()  # The fixture checks the invariants of any store that remains.


def test_symlink_in_a_cloned_store_is_not_followed(project, tmp_path):
    (target := tmp_path / "precious").write_text("mine")
    (project.path / ".osorch").mkdir()
    for name in (".gitignore", "host.log", "store.sqlite"):
        (project.path / ".osorch" / name).symlink_to(target)

    with pytest.raises(osorch.OsorchError, match="link"):
        project.connect()
    assert target.read_text() == "mine"
    target.unlink()  # The fixture checks the invariants of any store that remains.


def test_store_uses_no_shared_memory_file(shared_project, session):
    assert {path.name for path in shared_project.path.glob(".osorch/store.*")} == {
        "store.sqlite",
        "store.sqlite-wal",
    }


@pytest.mark.parametrize(
    ("settings", "setting_name"),
    [({"max_runing": 2}, "max_runing"), ({"max_depth": 0}, "max_depth")],
)
def test_invalid_setting_is_named(project, settings, setting_name):
    project.configure(**settings)

    with pytest.raises(osorch.OsorchError, match=setting_name):
        project.connect()


@pytest.mark.parametrize(
    ("method", "path"),
    [
        ("POST", "/api/status"),
        ("GET", "/api/events"),
        ("POST", "/api/upload"),
        ("GET", "/api/content/a_1"),
    ],
)
def test_every_route_requires_the_key(shared_project, session, method, path):
    connection = connect_owner_socket(shared_project)

    with closing(connection):
        connection.request(method, path, headers={"Authorization": "Bearer wrong"})
        assert connection.getresponse().status == 401


def test_rejection_reaches_a_client_that_is_still_sending(shared_project, session):
    connection = connect_owner_socket(shared_project)

    with closing(connection):
        connection.request("POST", "/api/shutdown", " " * 2**23, {"Authorization": "Bearer wrong"})
        assert connection.getresponse().status == 401


def test_event_stream_resumes_after_last_event_id(shared_project, session):
    session.delegate({"code": "1"})
    earlier_events = session.call("events", root_id=session.id)["events"]
    connection = connect_owner_socket(shared_project)
    headers = {"Authorization": f"Bearer {find_host(shared_project.path).key}"}

    with closing(connection):
        connection.request(
            "GET",
            f"/api/events?root_id={session.id}",
            headers=headers | {"Last-Event-ID": earlier_events[-2]["id"]},
        )
        events = (
            json.loads(line[6:]) for line in connection.getresponse() if line.startswith(b"data:")
        )
        assert next(events) == earlier_events[-1]
        session.delegate({"code": "2"})
        assert next(events)["type"] == "orchestrator.child.created"


def test_notebook_template_boots_before_the_first_child(project):
    session = project.connect()
    assert not project.find_host().children()

    session.call("open_session", kind="notebook", environment=capture_environment([]))

    wait_until(
        lambda: any("template" in process.cmdline() for process in project.find_host().children())
    )
