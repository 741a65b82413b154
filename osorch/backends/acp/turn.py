"""One turn of an ACP agent: assembles its updates into events, and answers its requests."""

import asyncio
import re
from typing import Any

from osorch.backends.acp.file_sync import FileSync
from osorch.backends.run import MCP_SERVER_NAME, AgentRun, JsonObject
from osorch.concurrency import BackgroundTasks
from osorch.contracts.transcript import EventKind

_CHUNK_KINDS: dict[str, EventKind] = {
    "agent_message_chunk": "message",
    "agent_thought_chunk": "reasoning",
}
# ACP has no field for a tool's server. Agents put it in the call's name, title or id.
_HOST_TOOL = re.compile(
    rf"(mcp[_.]+)?{MCP_SERVER_NAME}(_+|[./]|: )[\w-]+|\w+ \({MCP_SERVER_NAME} MCP Server\)"
)
_ACTION_FIELDS = ("title", "kind", "rawInput", "locations", "content")


class AcpTurn:
    def __init__(self, run: AgentRun, file_sync: FileSync) -> None:
        self._run, self._file_sync = run, file_sync
        self._pending_requests = BackgroundTasks()
        self._chunks: list[str] = []
        self._first_chunk: JsonObject = {}
        self._open_calls: dict[str, JsonObject] = {}
        """The merged fields of each open tool call, which a permission request may omit."""
        self.cost_usd: float | None = None
        self.has_failed = False
        self.was_last_denied = False

    def add_update(self, update: JsonObject) -> None:
        kind = update.get("sessionUpdate")
        markers = self._run.manifest.acp.failed_when.items()
        self.has_failed |= any(get_nested(update, path) == value for path, value in markers)
        if kind in _CHUNK_KINDS:
            keys = ("sessionUpdate", "messageId")
            if any(self._first_chunk.get(key) != update.get(key) for key in keys):
                self.flush_chunks()
                self._first_chunk = update
            self._chunks.append(get_nested(update, "content.text") or "")
        elif kind in ("tool_call", "tool_call_update"):
            self.flush_chunks()
            self._update_call(update)
        elif kind == "plan":
            self.flush_chunks()
            self._run.emit_event("plan", None, update, entries=update.get("entries"))
        elif kind == "notice":
            text = ": ".join(filter(None, [update.get("title"), update.get("description")]))
            is_error = update.get("severity") == "error"
            self._run.emit_event("error" if is_error else "warning", text, update)
        elif kind == "usage_update" and get_nested(update, "cost.currency") == "USD":
            # An agent that has no price for its model reports zero.
            self.cost_usd = update["cost"]["amount"] or None

    def flush_chunks(self) -> str:
        """Emit the buffered chunks as one event, and return their text."""
        first_chunk, text = self._first_chunk, "".join(self._chunks)
        self._first_chunk, self._chunks = {}, []
        if text:
            native = first_chunk | {"content": {"type": "text", "text": text}}
            self._run.emit_event(_CHUNK_KINDS[first_chunk["sessionUpdate"]], text, native)
        return text

    def _update_call(self, update: JsonObject) -> None:
        call_id, emit_event = update["toolCallId"], self._run.emit_event
        previous = self._open_calls.get(call_id)
        self._open_calls[call_id] = call = self._merge_call(update)
        call["name"] = call.get("name") or call.get("title")
        identity = {"id": call_id, "name": call["name"]}
        if previous is None:
            emit_event("tool_start", None, update, **identity, input=call.get("rawInput"))
        elif call.get("rawInput") != previous.get("rawInput"):
            emit_event("tool_update", None, update, **identity, input=call["rawInput"])
        if update.get("status") in ("completed", "failed"):
            del self._open_calls[call_id]
            texts = (get_nested(part, "content.text") for part in call.get("content", []))
            output = "\n".join(filter(None, texts)) or call.get("rawOutput")
            emit_event("tool_end", None, update, **identity, output=output, status=call["status"])

    def _merge_call(self, update: JsonObject) -> JsonObject:
        fields = {key: value for key, value in update.items() if value is not None}
        return self._open_calls.get(update["toolCallId"], {}) | fields

    async def answer_request(self, request: JsonObject) -> JsonObject:
        is_allowed = await self._decide_call(self._merge_call(request["toolCall"]))
        # Never "always": each action gets a separate decision.
        kind = {True: "allow_once", False: "reject_once", None: None}[is_allowed]
        for option in request["options"]:
            if option["kind"] == kind:
                return {"outcome": "selected", "optionId": option["optionId"]}
        return {"outcome": "cancelled"}

    def cancel_requests(self) -> None:
        for task in self._pending_requests:
            task.cancel()

    async def _decide_call(self, call: JsonObject) -> bool | None:
        """Return whether `call` is allowed, or None if the request was cancelled."""
        title, kind = str(call.get("title") or "Use a tool"), call.get("kind", "other")
        labels = (str(call.get(key)) for key in ("name", "title", "toolCallId"))
        if kind == "other" and any(map(_HOST_TOOL.fullmatch, labels)):
            return True
        locations = [*call.get("locations", []), *call.get("content", [])]
        paths = [location["path"] for location in locations if "path" in location]
        if kind == "edit" and paths and all(map(self._file_sync.is_synced_path, paths)):
            return self._run.context.permission_profile != "read_only"
        action = {key: call[key] for key in _ACTION_FIELDS if call.get(key)}
        task = self._pending_requests.start_task(self._run.ask_permission(title, action))
        try:
            await asyncio.wait([task])
        finally:
            task.cancel()
        is_allowed = None if task.cancelled() else task.result()
        self.was_last_denied = is_allowed is False
        return is_allowed


def get_nested(node: Any, dotted_path: str) -> Any:
    for key in dotted_path.split("."):
        node = node.get(key) if isinstance(node, dict) else None
    return node
