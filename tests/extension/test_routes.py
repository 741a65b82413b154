"""The host's interfaces behind Jupyter's login."""

import asyncio
import hashlib
import json
import os
import random
import re
import shutil
import subprocess
import sys
from pathlib import Path

import jsonschema
import psutil
import pytest
from tornado.httpclient import HTTPClientError, HTTPRequest
from tornado.websocket import websocket_connect

from osorch.client.hosts import find_host
from osorch.contracts.operations import OPERATIONS
from tests.extension.server import JupyterServer
from tests.projects import Project
from tests.tools import CONDA, require

OTHER_ORIGIN = "https://elsewhere.example"
MCP_HEADERS = {"Accept": "application/json, text/event-stream"}
LIST_TOOLS = {"jsonrpc": "2.0", "id": 1, "method": "tools/list"}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    authorizer = "--ServerApp.authorizer_class=tests.extension.authorizer.HeaderAuthorizer"
    variables = {"PYTHONPATH": str(Path(__file__).parents[2])}
    with (
        Project(tmp_path_factory.mktemp("routes")) as project,
        JupyterServer(project, authorizer, variables=variables) as jupyter_server,
    ):
        yield jupyter_server


@pytest.fixture
def run(server):
    return {"session": server.call("open_session")["session"]["id"]}


def upload_file(server, run, name, content):
    query = run | {"meta": json.dumps({"name": name})}
    return server.http.post("osorch/api/upload", params=query, content=content).json()


async def read_first_change(server, run, **headers):
    """Return the socket's first message that names a run, after a delegation in `run`."""
    url = server.url.replace("http", "ws", 1) + "osorch/api/changes"
    socket = await websocket_connect(HTTPRequest(url, headers=headers))
    server.call("delegate", run, requests=[{"code": "1"}])
    while not (change := json.loads(await socket.read_message()))["runs"]:
        pass
    socket.close()
    return change


def test_rest_responses_match_the_openapi_schema(server, run):
    response = server.call("delegate", run, requests=[{"code": "6 * 7"}])
    assert response["results"][0]["structured_output"] == 42

    document = server.http.get("osorch/api/openapi.json").json()
    user_paths = {f"/{name}" for name in OPERATIONS if "user" in OPERATIONS[name].callers}
    assert set(document["paths"]) == user_paths | {"/upload", "/content/{artifact_id}"}
    tree = server.call("tree", root_id=run["session"])
    for name, value in (("delegate", response), ("tree", tree)):
        content = document["paths"][f"/{name}"]["post"]["responses"]["200"]["content"]
        schema = content["application/json"]["schema"] | {"components": document["components"]}
        jsonschema.validate(value, schema)
        with pytest.raises(jsonschema.ValidationError):
            jsonschema.validate({}, schema)


def test_documented_example_runs(server):
    page = (Path(__file__).parents[2] / "docs/rest.md").read_text()
    require(shutil.which("curl"), "curl")
    path = os.pathsep.join([os.environ["PATH"], str(require(CONDA / "bin/jq", "jq").parent)])
    variables = {"PATH": path, "JUPYTER_URL": server.url, "JUPYTER_TOKEN": server.token}
    example = re.search(r"```sh\n(.*?)```", page, re.DOTALL)[1]
    output = subprocess.check_output(["bash", "-eo", "pipefail", "-c", example], env=variables)
    assert output == b"6\n1 2 3\n"


def test_host_errors_are_forwarded_unchanged(server, run):
    rejected = server.post("delegate", run, requests=[{"code": "1"}, {"cod": "1"}])
    assert rejected.status_code == 400
    assert rejected.json()["error"]["errors"][0]["index"] == 1
    assert server.post("no_such_thing").json()["error"]["type"] == "NotFound"


def test_every_route_needs_the_login(server, run):
    artifact = upload_file(server, run, "a.txt", b"private")
    read_only = ["projects", "changes", "openapi.json", "events", f"content/{artifact['id']}"]
    # Any client can forge a matching XSRF pair, so only the login rejects these requests.
    with server.client(Cookie="_xsrf=abcd", **{"X-XSRFToken": "abcd"}) as anonymous:
        for route in read_only:
            assert anonymous.get(f"osorch/api/{route}").status_code == 403, route
        for route in [*OPERATIONS, "upload"]:
            assert anonymous.post(f"osorch/api/{route}", json={}).status_code == 403, route
        assert "Log in" in anonymous.post("osorch/api/runs").json()["error"]["message"]


def test_rejection_is_delivered_for_any_request_size(server, run):
    for size in (0, 100, 20_000_000):
        rejected = server.http.post("osorch/api/upload?project=absent", content=bytes(size))
        assert "not a directory of this server" in rejected.json()["error"]["message"]


def test_another_site_cannot_use_the_login_cookie(server, run):
    content = f"osorch/api/content/{upload_file(server, run, 'a.txt', b'private')['id']}"
    with server.client() as browser:
        browser.get("login")
        xsrf = {"X-XSRFToken": browser.cookies["_xsrf"]}
        browser.post("login", data={"password": server.token}, headers=xsrf)
        assert browser.post("osorch/api/status", headers=xsrf).status_code == 200
        assert browser.get(content, headers={"Referer": server.url}).content == b"private"
        cookie = "; ".join(map("=".join, browser.cookies.items()))
        asyncio.run(read_first_change(server, run, Cookie=cookie))

        assert browser.post("osorch/api/status").status_code == 403
        assert browser.get("osorch/api/shutdown").status_code == 405
        assert browser.get(content, headers={"Referer": OTHER_ORIGIN}).status_code == 403
        for method, route in (("POST", "status"), ("GET", "projects"), ("GET", "events")):
            headers = xsrf | {"Origin": OTHER_ORIGIN}
            rejected = browser.request(method, f"osorch/api/{route}", headers=headers)
            assert rejected.status_code == 404
            assert "Access-Control-Allow-Origin" not in rejected.headers
        rebound = xsrf | {"Host": "elsewhere.example", "Cookie": cookie}
        assert browser.post("osorch/api/status", headers=rebound).status_code == 403
        assert (
            browser.post("osorch/mcp", json=LIST_TOOLS, headers=xsrf | MCP_HEADERS).status_code
            == 401
        )
        with pytest.raises(HTTPClientError, match="403"):
            asyncio.run(read_first_change(server, run, Cookie=cookie, Origin=OTHER_ORIGIN))


def test_ids_and_keys_of_one_project_are_invalid_in_another(server, run):
    artifact = upload_file(server, run, "a.txt", b"private")["id"]
    plan = {"task_summary": "A", "phases": [{"id": "p", "delegations": [{"id": "t", "code": "1"}]}]}
    item = server.call("propose_plan", run, plan=plan)["id"]
    coordinator = {"session": server.call("open_session", kind="coordinator")["session"]["id"]}
    key = server.call("open_mcp", coordinator, over="jupyter")["key"]
    (server.project.path / "other/.osorch").mkdir(parents=True)
    other = {"project": "other"}
    other_run = other | {"session": server.call("open_session", other)["session"]["id"]}
    try:
        for response in (
            server.post("children", other | run),
            server.post("tree", other, root_id=run["session"]),
            server.post("transcript", other, **run),
            server.post("stop_child", other, children=[run["session"]]),
            server.post("remove_run", other, root_id=run["session"]),
            server.post("decide", other, item_id=item, approve=True),
            server.post("why", other, artifact=artifact),
            server.http.get(f"osorch/api/content/{artifact}", params=other),
        ):
            assert response.json()["error"]["type"] == "NotFound", response.url
        requests = [{"code": "1", "artifact_ids": [artifact]}]
        assert server.post("delegate", other_run, requests=requests).status_code == 400
        with server.client(Authorization=f"Bearer {key}", **MCP_HEADERS) as agent:
            existing, missing = (
                agent.post("osorch/mcp", params={"project": directory}, json=LIST_TOOLS)
                for directory in ("other", "absent")
            )
        assert (existing.status_code, existing.text) == (401, missing.text)
        assert [pending["id"] for pending in server.call("pending", run)] == [item]
    finally:
        server.call("shutdown", other)


def test_authorizer_distinguishes_read_from_execute(server, run):
    def get_status(operation, without):
        headers = {"Without": f"{without}:osorch"}
        return server.http.post(f"osorch/api/{operation}", headers=headers).status_code

    assert get_status("runs", "execute") == 200
    assert get_status("runs", "read") == 403
    assert [get_status(name, "execute") for name in ("decide", "delegate", "upload")] == [403] * 3


def test_only_directories_under_the_root_are_served(server, run, tmp_path):
    (server.project.path / "link").symlink_to(tmp_path)
    (server.project.path / "inner").mkdir()
    for outside in ("..", str(tmp_path), "link", "inner/../.."):
        assert server.post("open_session", {"project": outside}).status_code == 403
    for missing in ("absent", "nul\0"):
        assert server.post("open_session", {"project": missing}).status_code == 404
    assert not (tmp_path / ".osorch").exists()
    assert server.call("status", {"project": "inner"})["project"] == str(server.project.path)


def test_large_file_survives_upload_and_download(server, run):
    content = random.Random(1).randbytes(20_000_000)
    artifact = upload_file(server, run, "big.bin", iter([content[:999], content[999:]]))
    assert artifact["sha256"] == hashlib.sha256(content).hexdigest()
    assert server.http.get(f"osorch/api/content/{artifact['id']}").content == content


def test_content_is_served_as_a_sandboxed_attachment(server, run):
    artifact = upload_file(server, run, "a.html", b"<script>alert(1)</script>")
    query = {"download": 'é "\r\n.html'}
    headers = server.http.get(f"osorch/api/content/{artifact['id']}", params=query).headers
    assert headers["Content-Type"] == "application/octet-stream"
    assert headers["X-Content-Type-Options"] == "nosniff"
    assert headers["Content-Security-Policy"].endswith("default-src 'none'; sandbox")
    assert headers["Content-Disposition"] == "attachment; filename*=utf-8''%C3%A9%20%22%0D%0A.html"


def test_the_event_stream_is_live_and_resumes(server, run):
    def read_until_completed(response):
        events = []
        for line in response.iter_lines():
            events += [json.loads(line[5:])] if line.startswith("data:") else []
            if events and events[-1]["type"] == "orchestrator.child.completed":
                return events
        return None

    route = f"osorch/api/events?root_id={run['session']}"
    with server.http.stream("GET", route) as response:
        assert response.headers["Content-Type"] == "text/event-stream"
        server.call("delegate", run, requests=[{"code": "1"}], wait=False)
        events = read_until_completed(response)
    with server.http.stream(
        "GET", route, headers={"Last-Event-ID": str(events[0]["id"])}
    ) as resumed:
        assert read_until_completed(resumed) == events[1:]


def test_changes_socket_names_the_runs_that_change(server, run):
    login = {"Authorization": f"token {server.token}"}
    change = asyncio.run(read_first_change(server, run, **login))
    assert change == {"project": str(server.project.path), "runs": [run["session"]]}
    with pytest.raises(HTTPClientError, match="403"):
        asyncio.run(read_first_change(server, run, Without="read:osorch", **login))


def test_mcp_accepts_only_a_session_key(server):
    session = server.call("open_session", kind="coordinator")["session"]["id"]
    key = server.call("open_mcp", {"session": session}, over="jupyter")["key"]

    def list_tools(authorization):
        with server.client(Authorization=authorization, **MCP_HEADERS) as agent:
            return agent.post("osorch/mcp", json=LIST_TOOLS)

    assert "delegate" in [
        tool["name"] for tool in list_tools(f"Bearer {key}").json()["result"]["tools"]
    ]
    owner_key = find_host(server.project.path).key
    for other in (f"token {server.token}", f"Bearer {server.token}", f"Bearer {owner_key}"):
        assert list_tools(other).status_code == 401
    with server.client(Authorization=f"Bearer {key}") as agent:
        assert agent.post("osorch/api/pending").status_code == 403


def test_kernels_inherit_the_host_python_variable(server):
    kernel = server.http.post("api/kernels").json()
    [process] = [
        process
        for process in psutil.Process(server.process.pid).children()
        if kernel["id"] in str(process.cmdline())
    ]
    assert process.environ()["OSORCH_HOST_PYTHON"] == sys.executable
    server.http.delete(f"api/kernels/{kernel['id']}")
