"""Codex, through OpenAI's SDK for its app server."""

import asyncio
import json
import re
import sqlite3
from collections.abc import Callable
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from codex_cli_bin import bundled_codex_path  # type: ignore[import-untyped]
from openai_codex.client import CodexClient, CodexConfig
from openai_codex.errors import CodexError, TransportClosedError
from openai_codex.models import UnknownNotification

from osorch.backends.home import write_private_file
from osorch.backends.launch import ProgramRun
from osorch.backends.run import JsonObject, join_text_blocks

_APPROVAL_TITLES = {
    "item/commandExecution/requestApproval": "Run a command",
    "item/fileChange/requestApproval": "Change files",
}
_ACTION_FIELDS = ("command", "cwd", "changes", "reason", "grantRoot", "additionalPermissions")
_NON_TOOL_TYPES = ("userMessage", "agentMessage", "reasoning", "plan", "contextCompaction")

_blank_databases: dict[tuple[Path, int], dict[str, bytes]] = {}
"""Each program's new SQLite files. Their migrations take longer than the rest of its start."""


class CodexRun(ProgramRun):
    _executor: ThreadPoolExecutor | None = None
    _turn_id: str | None = None
    _pending_approval: Future[bool] | None = None

    async def open_thread(self, thread_id: str | None) -> None:
        self._loop = asyncio.get_running_loop()
        self._open_items: dict[str, JsonObject] = {}
        executable = self.manifest.executable or str(bundled_codex_path())
        await self.prepare_command([executable, "app-server", "--listen", "stdio://"])
        directory = self.home / ".codex"
        is_new_home = not any(directory.glob("*.sqlite*"))
        version = self.executable, self.executable.stat().st_mtime_ns
        if is_new_home:
            for name, content in _blank_databases.get(version, {}).items():
                await asyncio.to_thread(write_private_file, directory / name, content)
        config = CodexConfig(
            launch_args_override=tuple(self.build_isolated_argv()),
            cwd=str(self.working_directory),
            env=self.environment,
            client_name="osorch",
        )
        self._client = client = CodexClient(config, self._handle_approval_request)
        # The SDK blocks a thread for the duration of a turn, which would starve a shared pool.
        self._executor = ThreadPoolExecutor(4, "codex")
        self._client_started = self._executor.submit(client.start)
        await self._call_sdk(self._client_started.result)
        await self._call_sdk(client.initialize)
        if is_new_home and version not in _blank_databases:
            with suppress(sqlite3.Error):  # No thread is open yet, so they hold no child's data.
                _blank_databases[version] = await asyncio.to_thread(_serialize_databases, directory)
        options: JsonObject = {
            "cwd": config.cwd,
            "model": self.route.model,
            "approvalPolicy": "on-request",
            "approvalsReviewer": "user",
            "sandbox": "read-only",
        }
        response: Any
        if thread_id:
            try:
                response = await self._run_in_thread(client.thread_resume, thread_id, options)
            except CodexError as error:
                raise self.build_thread_lost_error(error) from error
        else:
            response = await self._call_sdk(client.thread_start, options)
        self.native_thread_id = response.thread.id
        self.confirm_model(response.model)
        self.confirm_effort(response.reasoning_effort and response.reasoning_effort.value)

    async def prompt(self, text: str) -> str:
        self.response = ""
        started = await self._call_sdk(self._client.turn_start, self.native_thread_id, text)
        self._turn_id = turn_id = started.turn.id
        try:
            method = None
            while method != "turn/completed":
                method, params = await self._call_sdk(self._read_notification, turn_id)
                self._handle_notification(method, params)
        finally:
            self._turn_id = None
            self._client.unregister_turn_notifications(turn_id)
        return self.response

    async def steer(self, text: str) -> bool:
        return await self._control_turn(self._client.turn_steer, text)

    async def cancel(self) -> None:
        if self._pending_approval:
            self._pending_approval.cancel()
        await self._control_turn(self._client.turn_interrupt)

    async def stop_program(self) -> None:
        executor, self._executor = self._executor, None
        if self._pending_approval:
            self._pending_approval.cancel()
        if executor:
            await asyncio.to_thread(self._close_client)
            executor.shutdown(wait=False)

    def _close_client(self) -> None:
        with suppress(OSError):
            self._client_started.result()
            self._client.close()

    async def _control_turn(self, method: Callable[..., object], *arguments: str) -> bool:
        """Call `method` on the open turn, and return whether that succeeded."""
        if self._turn_id:
            with suppress(CodexError, OSError):  # The turn or the program has just ended.
                await self._run_in_thread(method, self.native_thread_id, self._turn_id, *arguments)
                return True
        return False

    async def _run_in_thread[T](self, function: Callable[..., T], *arguments: Any) -> T:
        return await self._loop.run_in_executor(self._executor, function, *arguments)

    async def _call_sdk[T](self, function: Callable[..., T], *arguments: Any) -> T:
        try:
            return await self._run_in_thread(function, *arguments)
        except (TransportClosedError, OSError) as error:
            raise self.build_disconnect_error(str(error)) from error
        except CodexError as error:
            raise self.build_error(str(error)) from error

    def _read_notification(self, turn_id: str) -> tuple[str, JsonObject]:
        """Return the method and parameters of the next notification that is not a delta."""
        while (message := self._client.next_turn_notification(turn_id)).method.endswith("elta"):
            pass
        payload: Any = message.payload
        if isinstance(payload, UnknownNotification):
            return message.method, payload.params
        return message.method, payload.model_dump(mode="json", by_alias=True, exclude_none=True)

    def _handle_approval_request(self, method: str, request: JsonObject | None) -> JsonObject:
        """Runs on the SDK's reader thread. Without this handler, the SDK accepts every request."""
        if method not in _APPROVAL_TITLES or not request:
            return {"action": "decline", "answers": {}, "permissions": {}}

        async def ask_user() -> bool:
            fields = self._open_items.get(request.get("itemId", ""), {}) | request
            action = {key: fields[key] for key in _ACTION_FIELDS if fields.get(key)}
            return await self.ask_permission(_APPROVAL_TITLES[method], action)

        self._pending_approval = asyncio.run_coroutine_threadsafe(ask_user(), self._loop)
        try:
            return {"decision": "accept" if self._pending_approval.result() else "decline"}
        except CancelledError:
            return {"decision": "cancel"}

    def _handle_notification(self, method: str, params: JsonObject) -> None:
        item = params.get("item", {})
        call = {"id": item.get("id"), "name": item.get("tool") or item.get("type")}
        match method, item.get("type"):
            case "item/completed", "agentMessage":
                self.emit_event("message", item["text"], params)
            case "item/completed", "reasoning":
                self.emit_event("reasoning", "\n".join(item.get("summary", [])), params)
            case "item/started", item_type if item_type not in _NON_TOOL_TYPES:
                self._open_items[item["id"]] = item
                self.emit_event(
                    "tool_start", None, params, **call, input=item.get("arguments", item)
                )
            case "item/completed", item_type if item_type not in _NON_TOOL_TYPES:
                self._open_items.pop(item["id"], None)
                output = join_text_blocks(item.get("result", {}).get("content", []))
                call["output"] = output or item.get("error", {}).get("message")
                self.emit_event("tool_end", None, params, **call, status=item.get("status"))
            case "turn/plan/updated", _:
                self.emit_event("plan", params.get("explanation"), params, entries=params["plan"])
            case "thread/tokenUsage/updated", _:
                total = params["tokenUsage"]["total"]
                tokens = self.compute_increments(
                    input_tokens=total["inputTokens"], output_tokens=total["outputTokens"]
                )
                self.emit_usage(params, **tokens)
            case "model/rerouted", _:
                self.confirm_model(params["toModel"])
            case "error", _ if params.get("willRetry"):
                self.emit_event("warning", params["error"]["message"], params)
            case "turn/completed", _ if params["turn"]["status"] == "failed":
                error = params["turn"].get("error") or {"message": "the turn failed"}
                detail = json.dumps(error.get("codexErrorInfo"))
                status = re.search(r"\b[45]\d\d\b", detail)
                raise self.build_error(error["message"], int(status[0]) if status else None, detail)


def _serialize_databases(directory: Path) -> dict[str, bytes]:
    contents = {}
    for path in directory.glob("*.sqlite"):
        with closing(sqlite3.connect(f"{path.as_uri()}?mode=ro", uri=True)) as database:
            contents[path.name] = database.serialize()
    return contents
