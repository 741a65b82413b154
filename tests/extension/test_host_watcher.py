"""When the server starts a host, and when it lets one exit."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

from tests.extension.server import JupyterServer
from tests.projects import is_alive, wait_until

SLEEP_REQUEST = {"code": "import time; time.sleep(600)"}


def test_loading_the_extension_imports_nothing_heavy():
    code = "import sys, osorch; osorch._jupyter_server_extension_points(); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "osorch.extension.handlers" in loaded
    assert not {"pydantic", "anywidget", "osorch.host", "mcp"} & set(loaded)


def test_listing_creates_nothing_and_an_idle_host_exits(project):
    project.configure(idle_seconds=2)
    for directory in ("a/b/study", ".hidden/study", "node_modules/x"):
        (project.path / directory / ".osorch").mkdir(parents=True)
    with JupyterServer(project) as server:
        summaries = server.http.get("osorch/api/projects").json()
        assert [(summary["folder"], summary["live"]) for summary in summaries] == [
            ("a/b/study", False)
        ]
        assert server.call("runs") == server.call("pending") == []
        assert server.post("status").status_code == 404
        assert not (project.path / ".osorch").exists()
        assert not any((project.path / "a/b/study/.osorch").iterdir())

        server.call("open_session")
        host = wait_until(project.find_host)
        wait_until(lambda: not is_alive(host))
        summaries = server.http.get("osorch/api/projects").json()
        assert {summary["folder"]: summary["live"] for summary in summaries} == {
            "": False,
            "a/b/study": False,
        }


def test_unfinished_work_restarts_the_host_and_counts_as_activity(project):
    def get_last_activity():
        return server.http.get("api/status").json()["last_activity"]

    def get_restart_count():
        return server.call("show", session=child.id)["node"]["restarts"]

    def wait_until_running():
        wait_until(lambda: server.call("show", session=child.id)["node"]["state"] == "running")

    with JupyterServer(project) as server, project.connect() as session:
        child = session.delegate(SLEEP_REQUEST, wait=False)
        previous_activity = get_last_activity()
        wait_until(lambda: get_last_activity() > previous_activity)
        wait_until_running()
        project.kill_host()
        wait_until(project.find_host)
        assert get_restart_count() == 1

        wait_until_running()
        server.stop()
        host = project.find_host()
        host.terminate()
        wait_until(lambda: not is_alive(host))
        server.start()
        host = wait_until(project.find_host)
        assert get_restart_count() == 2

        server.call("shutdown", force=True)
        wait_until(lambda: not is_alive(host))
        assert not (project.path / ".osorch" / "busy").exists()


def test_two_servers_share_one_host_and_either_works_alone(project):
    def get_node(server):
        return server.call("show", session="sleeper")["node"]

    with (
        JupyterServer(project) as first,
        JupyterServer(project) as second,
        ThreadPoolExecutor() as pool,
    ):
        runs = list(pool.map(lambda server: server.call("open_session"), (first, second)))
        assert (
            first.call("status")["pid"] == second.call("status")["pid"] == project.find_host().pid
        )
        run = {"session": runs[0]["session"]["id"]}
        first.call("delegate", run, requests=[SLEEP_REQUEST | {"name": "sleeper"}], wait=False)
        wait_until(lambda: get_node(second)["state"] == "running")

        project.kill_host()
        wait_until(project.find_host)
        assert get_node(first)["restarts"] == get_node(second)["restarts"] == 1

        first.stop()
        second.call("stop_child", children=["sleeper"])
        assert (get_node(second)["state"], get_node(second)["restarts"]) == ("cancelled", 1)
