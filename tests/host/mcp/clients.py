"""A coordinator that speaks MCP over plain HTTP, as any client could."""

import json
import socket
from contextlib import closing
from dataclasses import dataclass
from http.client import HTTPConnection
from urllib.parse import urlsplit

from osorch.client import hosts
from osorch.client.environment import capture_environment
from osorch.client.session import Session
from osorch.client.transport import HostTransport

HEADERS = {"Content-Type": "application/json", "Accept": "application/json, text/event-stream"}


def connect_owner_socket(project):
    http = HTTPConnection("hub.example")
    http.sock = socket.socket(socket.AF_UNIX)
    http.sock.connect(hosts.find_host(project.path).socket)
    return http


@dataclass
class DecodedReply:
    text: str
    images: list
    failed: bool

    @property
    def data(self):
        assert not self.failed, self.text
        return json.loads(self.text)

    @property
    def results(self):
        return self.data["results"]


class Coordinator:
    """`user` is the same session, opened through the user's SDK."""

    def __init__(self, project, **options):
        with project.connect() as session:
            credentials = {
                name: value for name, value in project.variables.items() if name.endswith("_KEY")
            }
            options |= {"kind": "coordinator", "environment": capture_environment()}
            self.user = Session(HostTransport(session.project), options)
        self.user.call("lend_credentials", credentials=credentials)
        access = self.user.call("open_mcp")
        self.id, self.url, self.key = access["session_id"], access["url"], access["key"]

    def post(self, body, headers=(), connection=None, method="POST"):
        """Return the status and the body of the response."""
        headers = HEADERS | {"Authorization": f"Bearer {self.key}"} | dict(headers)
        with closing(connection or HTTPConnection(urlsplit(self.url).netloc)) as http:
            http.request(
                method, "/mcp", body, {name: value for name, value in headers.items() if value}
            )
            response = http.getresponse()
            return response.status, response.read()

    def request(self, method, **params):
        message = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
        return json.loads(self.post(json.dumps(message))[1])

    def tools(self):
        return {tool["name"]: tool for tool in self.request("tools/list")["result"]["tools"]}

    def call(self, tool, /, **arguments):
        result = self.request("tools/call", name=tool, arguments=arguments)["result"]
        text, *images = result["content"]
        return DecodedReply(text["text"], images, result["isError"])

    def cell(self, code, **options):
        return self.call("run_cell", code=code, **options)

    def delegate(self, *requests, **options):
        return self.call("delegate", requests=list(requests), **options).results
