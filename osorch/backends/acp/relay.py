"""Serves the host's tools over standard streams, the one transport that every ACP agent has.

The agent runs this file inside its sandbox, where only the standard library is readable.
"""

import json
import os
import sys
import threading
from typing import Any
from urllib.error import HTTPError
from urllib.parse import quote
from urllib.request import ProxyHandler, Request, build_opener

URL_VARIABLE, KEY_VARIABLE = "OSORCH_TOOLS_URL", "OSORCH_TOOLS_KEY"
_VERSION_KEY = "io.modelcontextprotocol/protocolVersion"


class StdioRelay:
    def __init__(self, url: str, key: str) -> None:
        self._url, self._opener = url, build_opener(ProxyHandler({}))
        self._stdout_lock = threading.Lock()
        self._headers = {
            "Authorization": f"Bearer {key}",
            "Content-Type": "application/json",
            "Accept": "application/json, text/event-stream",
        }

    def forward_message(self, line: bytes) -> None:
        request = json.loads(line)
        try:
            body = self._post_message(line, _build_mcp_headers(request))
        except OSError as error:
            rpc_error = {"code": -32603, "message": f"The host cannot be reached: {error}"}
            body = json.dumps({"jsonrpc": "2.0", "error": rpc_error}).encode()
        if "id" in request and "method" in request:
            response = json.loads(body) | {"id": request["id"]}
            if request["method"] == "initialize" and "result" in response:
                self._headers["MCP-Protocol-Version"] = response["result"]["protocolVersion"]
            with self._stdout_lock:
                print(json.dumps(response), flush=True)

    def _post_message(self, body: bytes, headers: dict[str, str]) -> bytes:
        try:
            response = self._opener.open(Request(self._url, body, self._headers | headers))
        except HTTPError as error:  # Its body is a JSON-RPC error.
            response = error
        with response:
            return bytes(response.read())


def _build_mcp_headers(request: dict[str, Any]) -> dict[str, str]:
    """Return the headers in which MCP over HTTP repeats a message's version, method and tool."""
    params = request.get("params") or {}
    headers = {
        "MCP-Protocol-Version": (params.get("_meta") or {}).get(_VERSION_KEY),
        "Mcp-Method": request.get("method"),
        "Mcp-Name": params.get("name"),
    }
    return {name: quote(value) for name, value in headers.items() if value}


if __name__ == "__main__":
    relay = StdioRelay(os.environ[URL_VARIABLE], os.environ[KEY_VARIABLE])
    for line in filter(bytes.strip, sys.stdin.buffer):
        threading.Thread(target=relay.forward_message, args=(line,), daemon=True).start()
