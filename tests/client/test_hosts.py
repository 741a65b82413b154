"""Finding, starting and losing the host."""

import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

import osorch
from osorch.client import hosts, transport
from osorch.contracts.discovery import MAX_PROJECT_PATH_BYTES
from tests.client.helpers import SLEEP_CODE
from tests.projects import Project, wait_until


def test_concurrent_clients_share_one_detached_host(project):
    code = "import osorch; print(osorch.connect().call('status')['pid'])"
    options = {"env": os.environ | project.variables, "stdout": subprocess.PIPE}
    clients = [subprocess.Popen([sys.executable, "-c", code], **options) for _ in range(3)]
    assert {int(client.communicate()[0]) for client in clients} == {project.find_host().pid}


def test_session_survives_a_host_crash_and_resends_credentials(project, monkeypatch):
    sent_credentials, call = [], transport.HostTransport.call

    def record_call(self, operation, fields, session=None):
        if operation == "lend_credentials":
            sent_credentials.append(fields["credentials"])
        return call(self, operation, fields, session)

    monkeypatch.setattr(transport.HostTransport, "call", record_call)
    session = project.connect()
    assert project.find_host() not in psutil.Process().children(recursive=True)
    assert os.getsid(project.find_host().pid) != os.getsid(0)
    monkeypatch.setenv("ANTHROPIC_API_KEY", "dummy")
    result = session.delegate({"code": "1 + 1"})
    with ThreadPoolExecutor() as pool:
        future = pool.submit(session.delegate, {"name": "slow", "code": SLEEP_CODE})
        wait_until(lambda: session.children()[-1].state == "running")
        project.kill_host()
        wait_until(project.find_host)
        session.stop_child("slow")
        assert future.result().status == "cancelled"
    assert session.collect(result).value == 2
    assert len(session.children()) == 2
    assert len(sent_credentials) >= 2
    assert sent_credentials[-1] == {"ANTHROPIC_API_KEY": "dummy"}


def test_a_copied_project_does_not_use_the_originals_host(session, shared_project, tmp_path):
    with Project(tmp_path) as copy:
        (copy.path / ".osorch").mkdir()
        shutil.copy(shared_project.path / ".osorch" / "host.json", copy.path / ".osorch")
        assert hosts.find_host(shared_project.path)
        assert hosts.find_host(copy.path) is None


def test_a_connection_file_that_others_can_write_is_not_trusted(session, shared_project, tmp_path):
    forged = tmp_path / "connection.json"
    forged.write_text(
        json.dumps(vars(hosts.find_host(shared_project.path)) | {"project": str(tmp_path)})
    )
    (tmp_path / ".osorch").mkdir()
    (tmp_path / ".osorch" / "host.json").write_text(json.dumps({"connection_file": str(forged)}))
    forged.chmod(0o600)
    assert hosts.find_host(tmp_path)
    forged.chmod(0o666)
    assert hosts.find_host(tmp_path) is None


def test_host_startup_failure_reports_its_cause(project):
    project.variables["OSORCH_HOST_PYTHON"] = str(project.path / "absent-python")
    with pytest.raises(osorch.HostUnavailable, match=r"(?s)absent-python.*FileNotFoundError"):
        project.connect()


def test_a_host_on_another_machine_is_named(project):
    notice = {"machine": "node-17", "pid": 1, "project": str(project.path), "connection_file": "/-"}
    (project.path / ".osorch").mkdir()
    (project.path / ".osorch" / "host.json").write_text(json.dumps(notice))
    with pytest.raises(osorch.HostUnavailable, match="node-17"):
        project.connect()


def test_session_restarts_a_host_that_exited_when_idle(project):
    project.configure(idle_seconds=0.5)
    session = project.connect()
    result = session.delegate({"code": "1 + 1"})
    wait_until(lambda: project.find_host() is None)
    assert session.collect(result).value == 2


def create_directory_with_path_length(parent, length):
    while (remaining := length - len(os.fsencode(parent))) > 0:
        parent /= "d" * (remaining - 1 if remaining < 200 else 100)
    parent.mkdir(parents=True)
    return parent


def test_project_at_the_path_length_limit_delegates_and_exports(tmp_path):
    parent = create_directory_with_path_length(tmp_path, MAX_PROJECT_PATH_BYTES - len("/project"))
    with Project(parent) as project:
        session = project.connect()
        assert session.delegate({"code": "open('a.txt', 'w').write('abc')"}).value == 3
        session.export(project.path / "run")
        assert project.run_cli("rerun", "run").returncode == 0


def test_project_over_the_path_length_limit_is_rejected_before_any_write(tmp_path):
    directory = create_directory_with_path_length(tmp_path, MAX_PROJECT_PATH_BYTES + 1)
    with pytest.raises(osorch.OsorchError, match="is too long: it has 484 bytes"):
        osorch.connect(directory)
    assert not list(directory.iterdir())
