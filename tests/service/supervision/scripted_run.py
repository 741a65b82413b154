"""A run whose agents follow scripts."""

import json

from tests.backends.scripted import Hold, call_tool
from tests.projects import wait_until

PROFILES = {
    "auditor": {
        "backend": "other",
        "model": "four",
        "instructions": "Doubt every estimate.",
        "permission_profile": "read_only",
        "budget": {"turns": 3},
    },
    "lead": {"backend": "model", "model": "two", "subagent_profile": "auditor"},
    "sceptic": {"instructions": "Look for confounding."},
}


def call_delegate(*requests, **options):
    return call_tool("delegate", requests=list(requests), **options)


def send_message(target, message, kind=None):
    return call_tool("send_message", target=target, message=message, kind=kind)


class ScriptedAgent:
    """A script, and the request for a child that follows it."""

    def __init__(self, script, fields):
        self.script = script
        request = {"task": script.task, "backend": "model"} | fields
        self.request = {name: value for name, value in request.items() if value is not None}

    @property
    def last_request_text(self):
        return self.script.requests[-1].text

    @property
    def tool_results(self):
        messages = self.script.requests[-1].body["messages"]
        return [message["content"] for message in messages if message["role"] == "tool"]

    def parse_tool_result(self, index):
        return json.loads(self.tool_results[index])


class ScriptedRun:
    def __init__(self, project, model):
        self.project, self.model, self.holds = project, model, []
        self.user = project.connect()

    def create_agent(self, *steps, **fields):
        return ScriptedAgent(self.model.script(*steps), fields)

    def create_hold(self, next_step="done"):
        self.holds.append(Hold(next_step))
        return self.holds[-1]

    def execute_agent(self, agent):
        return self.user.delegate(agent.request, timeout=60)

    def start_agent(self, agent):
        return self.user.delegate(agent.request, wait=False)

    def collect_result(self, child):
        return self.user.collect(child, timeout=60)

    def get_node(self, child):
        """Return the node for a result, an id or a name at any depth, or else an empty dict."""
        reference = getattr(child, "child_session_id", child)
        nodes = self.user.call("tree", root_id=self.user.id)["nodes"]
        return next((node for node in nodes if reference in (node["id"], node["name"])), {})

    def wait_for_state(self, child, state):
        wait_until(lambda: self.get_node(child).get("state") == state)

    def wait_for_item(self):
        [item] = wait_until(self.user.pending)
        return item

    def wait_until_idle(self, child, turn_count=1):
        """Wait until the agent has sent its final message in `turn_count` turns."""
        wait_until(lambda: len(self.list_entries(child, "message")) >= turn_count)

    def list_entries(self, child, kind):
        return [entry for entry in self.user.transcript(child) if entry.kind == kind]
