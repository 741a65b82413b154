"""The official MCP conformance suite, on the features that osorch serves.

The suite sends no key, and calls tools that only its own example server has. So a relay adds the
key, and turns each of those calls into the `run_cell` call that does the same.
"""

import json
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.tools import CONDA, TOOLS, require

SUITE = TOOLS / "mcp" / "node_modules" / ".bin" / "conformance"
PIXEL = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mP8z8BQDwAEhQGAhKmMIQAAAABJRU5ErkJggg=="  # noqa: E501
CELLS = {
    "test_simple_text": "print('This is a simple text response for testing.')",
    "test_image_content": f"display({{'image/png': '{PIXEL}'}}, raw=True)",
    "test_error_handling": "raise ValueError('This tool fails on purpose.')",
}
SCENARIOS = [
    "server-initialize",
    "ping",
    "tools-list",
    "tools-call-simple-text",
    "tools-call-image",
    "tools-call-error",
    "dns-rebinding-protection",
]


class Relay(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        message = json.loads(body or "{}")
        if code := CELLS.get(message.get("params", {}).get("name")):
            message["params"] |= {"name": "run_cell", "arguments": {"code": code}}
            body = json.dumps(message)
        forwarded = ("Host", "Origin", "Accept", "Content-Type", "Mcp-Protocol-Version")
        headers = {name: self.headers.get(name) for name in forwarded}
        status, response_body = self.server.coordinator.post(body, headers, method=self.command)
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(response_body)

    do_GET = do_DELETE = do_POST

    def log_message(self, *arguments):
        pass


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_official_conformance_scenario_passes(coordinator, scenario, tmp_path):
    command = [require(CONDA / "bin" / "node", "Node"), require(SUITE, "The MCP conformance suite")]
    with ThreadingHTTPServer(("127.0.0.1", 0), Relay) as relay:
        relay.coordinator = coordinator
        threading.Thread(target=relay.serve_forever, args=(0.02,), daemon=True).start()
        url = f"http://127.0.0.1:{relay.server_port}/mcp"
        command += ["server", "--url", url, "--scenario", scenario, "--output-dir", tmp_path]
        process = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, env={})
        relay.shutdown()
    assert process.returncode == 0, process.stdout + process.stderr
    [checks] = tmp_path.glob("*/checks.json")
    assert {check["status"] for check in json.loads(checks.read_text())} == {"SUCCESS"}
