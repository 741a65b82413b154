"""A scripted model on loopback, to which the real agent programs send requests.

    with ScriptedModel() as model:
        agents, variables = build_backend_settings("model", model)
        project.configure(agents=agents)
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        script = model.script(run_cell("x = 6 * 7"), submit_result("{'x': x}"), "It is 42.")
        project.connect().delegate({"task": script.task, "backend": "model"})
        assert "x = 6 * 7" in script.requests[-1].text

Each request takes the next step of the script whose `task` comes first in it. A step is a
response's text, a `Call`, `Fail`, `Cut` or `Hold`, or a function that maps the request to a step.
"""

import json
import os
import re
import secrets
import threading
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.backends.model_apis import STREAM_BY_PATH, Call, format_stream
from tests.tools import CONDA, TOOLS, require

KEY = "sk-dummy-4f9a1c7e20b6d835"
PROGRAMS = TOOLS / "agents" / "node_modules" / ".bin"


@dataclass
class Fail:
    """Answer this and every later request with an HTTP error."""

    status: int
    message: str = "scripted failure"


@dataclass
class Cut:
    """Close the connection in the middle of a streamed response."""

    text: str = "Half an answer"


@dataclass
class Hold:
    """Keep the request open until `release`, then take the step `then`."""

    then: object = "done"
    reached: threading.Event = field(default_factory=threading.Event)
    released: threading.Event = field(default_factory=threading.Event)

    def wait(self):
        assert self.reached.wait(120), "the agent never reached the Hold step"

    def release(self):
        self.released.set()


def _list_tool_names(tools, prefix=""):
    for entry in tools:
        if "functionDeclarations" in entry:
            yield from _list_tool_names(entry["functionDeclarations"])
        elif entry.get("type") == "namespace":
            yield from _list_tool_names(entry["tools"], entry["name"] + ".")
        else:
            yield prefix + (entry.get("function", entry).get("name") or entry.get("type", ""))


def _list_strings(node):
    if isinstance(node, str):
        yield node
    elif isinstance(node, dict | list):
        for child in node.values() if isinstance(node, dict) else node:
            yield from _list_strings(child)


@dataclass
class ModelRequest:
    """A request that the model received."""

    path: str
    headers: dict
    body: dict

    @property
    def text(self):
        return "\n".join(_list_strings(self.body))

    @property
    def tools(self):
        containers = [self.body, *self.body.get("input", [])]
        return list(
            _list_tool_names(
                tool for container in containers for tool in container.get("tools") or []
            )
        )

    @property
    def model(self):
        return self.body.get("model") or self.path.rpartition("/")[2].partition(":")[0]

    @property
    def effort(self):
        container = self.body.get("output_config") or self.body.get("reasoning") or {}
        return container.get("effort") or self.body.get("reasoning_effort")


def call_tool(name, /, **arguments):
    """Call one of osorch's tools, under whichever name the agent offers it."""

    def build_call(request):
        offered = filter(re.compile(rf"(.*osorch[_.]+)?{name}").fullmatch, request.tools)
        return Call(next(offered, name), arguments)

    return build_call


def run_cell(code):
    return call_tool("run_cell", code=code)


def submit_result(expression):
    return call_tool("submit_result", expression=expression)


class Script:
    def __init__(self, steps, answers_as):
        self.task = f"Follow script-{secrets.token_hex(6)}."
        self.steps, self.answers_as, self.requests = list(steps), answers_as, []

    def take_step(self, request):
        self.requests.append(request)
        step = first_step = self.steps.pop(0) if self.steps else "done"
        while not isinstance(step, str | Call | Fail | Cut):
            if isinstance(step, Hold):
                step.reached.set()
                step.released.wait(240)
                step = step.then
            else:
                step = step(request)
        if isinstance(step, Fail):
            self.steps.insert(0, first_step)
        return step


class _ModelHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
        path = self.path.partition("?")[0]
        request = ModelRequest(path, {key.lower(): self.headers[key] for key in self.headers}, body)
        self.server.requests.append(request)
        stream = next((STREAM_BY_PATH[key] for key in STREAM_BY_PATH if path.endswith(key)), None)
        if stream is None:
            return self._send_response(*self.server.pages.get(path, (404, "{}")))
        script = self.server.find_script(request)
        reply = script.take_step(request)
        if isinstance(reply, Fail):
            error = {"type": "api_error", "code": reply.status, "message": reply.message}
            return self._send_response(reply.status, json.dumps({"type": "error", "error": error}))
        full_reply = reply.text if isinstance(reply, Cut) else reply
        text = format_stream(
            stream, full_reply, script.answers_as or request.model, secrets.token_hex(8)
        )
        end = text.index("\n\n", text.index(full_reply)) + 2 if isinstance(reply, Cut) else None
        return self._send_response(200, text, "text/event-stream", end)

    do_GET = do_HEAD = do_POST

    def _send_response(self, status, text, content_type="application/json", end=None):
        with suppress(ConnectionError):  # a cancelled turn disconnects
            self.send_response(status)
            self.send_header("Content-Type", content_type)
            self.send_header("Content-Length", str(len(text.encode())))
            self.send_header("Retry-After-Ms", "1")
            self.end_headers()
            self.wfile.write(text[:end].encode())

    def log_message(self, *arguments):
        pass


class ScriptedModel(ThreadingHTTPServer):
    """Serves at `url` inside a `with` block. `requests` holds every request."""

    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _ModelHandler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.requests, self.scripts, self.pages = [], {}, {}
        self.otherwise = lambda request: "done"
        """The step for requests that name no script."""

    def script(self, *steps, answers_as=None):
        """Put the new script's `task` anywhere in an agent's prompt. It ends with "done"."""
        script = Script(steps, answers_as)
        self.scripts[script.task] = script
        return script

    def find_script(self, request):
        match = re.search(r"Follow script-[0-9a-f]{12}\.", request.text)
        return self.scripts[match[0]] if match else Script([self.otherwise], None)

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()


@pytest.fixture(scope="session")
def model():
    """Import this into a conftest.py."""
    with ScriptedModel() as server:
        yield server


BACKENDS = {
    "claude": ({"adapter": "native"}, "claude-sonnet-4-6", "claude-opus-4-6"),
    "claude-acp": ({"extends": "claude", "adapter": "acp"}, "claude-sonnet-4-6", "claude-opus-4-6"),
    "codex": ({"adapter": "native"}, "gpt-5.5", "gpt-5.6-luna"),
    "codex-acp": ({"extends": "codex", "adapter": "acp"}, "gpt-5.5", "gpt-5.6-luna"),
    "opencode": ({}, "one", "two"),
    "model": ({"provider": "openai"}, "one", "two"),
    "model-anthropic": (
        {"extends": "model", "provider": "anthropic"},
        "claude-sonnet-4-6",
        "claude-opus-4-6",
    ),
}
"""A backend name for each adapter, with its settings and two models."""


def get_program_path():
    """Return a PATH that has the agent programs and the Node that they need."""
    require(PROGRAMS, "The set of agent programs")
    return os.pathsep.join([str(PROGRAMS), str(CONDA / "bin"), os.defpath])


def build_backend_settings(names, model):
    """Return the `agents` setting and the variables that point `names` of `BACKENDS` at `model`.

    "model" starts no program, so it is the quickest.
    """
    agents = {}
    for name in [names] if isinstance(names, str) else names:
        settings, *models = BACKENDS[name]
        agents[name] = settings | {"base_url": model.url, "models": models}
        if name.endswith("acp") or name == "opencode":
            agents[name]["env"] = {"PATH": get_program_path()}
    return agents, {"ANTHROPIC_API_KEY": KEY, "OPENAI_API_KEY": KEY}
