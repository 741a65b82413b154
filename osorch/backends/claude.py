"""Claude Code, through Anthropic's Agent SDK."""

import asyncio
import json
import shlex
import uuid
from collections import Counter, deque
from collections.abc import AsyncIterator
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any, cast

import claude_agent_sdk as sdk

from osorch.backends.home import write_private_file
from osorch.backends.launch import ProgramRun
from osorch.backends.run import MCP_SERVER_NAME, JsonObject, count_tokens, join_text_blocks
from osorch.contracts import limits
from osorch.contracts.errors import BackendError

_INTERRUPT_TIMEOUT_SECONDS = 2
_COMPLETED_OVER_BUDGET = ("error_max_budget_usd", "end_turn")
_BUNDLED_EXECUTABLE = Path(sdk.__file__).parent / "_bundled" / "claude"


class ClaudeRun(ProgramRun):
    _client: sdk.ClaudeSDKClient | None = None
    _is_cancelled = _is_receiving = False

    async def open_thread(self, thread_id: str | None) -> None:
        self._stderr_lines: deque[str] = deque(maxlen=20)
        self._unanswered_ids: set[str] = set()
        self._tool_names: dict[str, str] = {}
        self._reported_efforts: list[str | None] = []
        self._emitted_tokens: Counter[str] = Counter()
        self._request_usage: JsonObject = {}
        default = str(_BUNDLED_EXECUTABLE) if _BUNDLED_EXECUTABLE.exists() else "claude"
        await self.prepare_command([self.manifest.executable or default])
        # The SDK accepts only an executable's path, so a script adds the confinement prefix.
        script_path = self.home / "osorch-claude"
        script = f'#!/bin/sh\nexec {shlex.join(self.build_isolated_argv())} "$@"\n'
        await asyncio.to_thread(write_private_file, script_path, script.encode(), 0o700)
        self.native_thread_id = thread_id or str(uuid.uuid4())
        self._client = sdk.ClaudeSDKClient(self._build_options(script_path, thread_id))
        try:
            await self._client.connect()
        except Exception as error:  # The SDK raises a bare Exception when the program exits early.
            cause = self._append_stderr(error)
            if thread_id and "No conversation found" in cause:
                raise self.build_thread_lost_error(cause) from error
            raise self.build_error(cause) from error
        self.model = self.route.model

    def _build_options(self, script_path: Path, thread_id: str | None) -> sdk.ClaudeAgentOptions:
        acp = self.manifest.acp
        acp_options = self.fill_template(acp.session_meta)["claudeCode"]["options"]
        headers = {"Authorization": self.fill_template(acp.authorization)}
        hooks = [sdk.HookMatcher(hooks=[self._record_effort])]
        return sdk.ClaudeAgentOptions(
            cli_path=script_path,
            cwd=self.working_directory,
            env=self.environment,
            session_id=None if thread_id else self.native_thread_id,
            resume=thread_id,
            model=self.route.model,
            effort=cast(Any, self.route.reasoning_effort),
            system_prompt={"type": "preset", "preset": "claude_code"},
            tools=acp_options["tools"],
            settings=json.dumps(acp_options["settings"]),
            setting_sources=[],
            max_budget_usd=acp_options.get("maxBudgetUsd"),
            mcp_servers={
                MCP_SERVER_NAME: {"type": "http", "url": self.tools.url, "headers": headers}
            },
            strict_mcp_config=True,
            verbatim_prompts=True,
            include_partial_messages=True,
            permission_mode="default",
            can_use_tool=self._authorize_tool,
            hooks={"PreToolUse": hooks, "Stop": hooks} if self.route.reasoning_effort else None,
            max_buffer_size=4 * limits.REQUEST_BYTES,
            stderr=self._stderr_lines.append,
            client_app="osorch",
        )

    async def prompt(self, text: str) -> str:
        assert self._client
        self.response, self._is_cancelled, self._is_receiving = "", False, True
        try:
            await self._client.query(self._stream_user_message(text))
            async for message in self._client.receive_messages():
                self._handle_message(message)
                # A message that arrived too late to steer the turn gets a separate result.
                if isinstance(message, sdk.ResultMessage) and not self._unanswered_ids:
                    return self.response
        except BackendError:
            raise
        except Exception as error:
            raise self.build_disconnect_error(self._append_stderr(error)) from error
        finally:
            self._is_receiving = False
        raise self.build_disconnect_error(self._append_stderr("its program exited"))

    async def steer(self, text: str) -> bool:
        if self._client and self._is_receiving and self._unanswered_ids:
            with suppress(sdk.CLIConnectionError):
                await self._client.query(self._stream_user_message(text))
                return True
        return False

    async def cancel(self) -> None:
        if self._client and self._unanswered_ids and not self._is_cancelled:
            self._is_cancelled = True
            with suppress(Exception):
                await asyncio.wait_for(self._client.interrupt(), _INTERRUPT_TIMEOUT_SECONDS)

    async def stop_program(self) -> None:
        await self.cancel()  # The SDK would wait for a turn that is still open.
        client, self._client = self._client, None
        if client:
            await client.disconnect()

    async def _stream_user_message(self, text: str) -> AsyncIterator[JsonObject]:
        self._unanswered_ids.add(message_id := str(uuid.uuid4()))
        message = {"role": "user", "content": text}
        yield {"type": "user", "message": message, "parent_tool_use_id": None, "uuid": message_id}

    def _append_stderr(self, error: object) -> str:
        return "\n".join([str(error), *self._stderr_lines])

    async def _authorize_tool(self, name: str, arguments: Any, _: object) -> sdk.PermissionResult:
        is_host_tool = name.startswith(f"mcp__{MCP_SERVER_NAME}__")
        action = {"tool": name, "input": arguments}
        if is_host_tool or await self.ask_permission(f"Use {name}", action):
            return sdk.PermissionResultAllow()
        return sdk.PermissionResultDeny(message="The user denied this.")

    async def _record_effort(self, event: Any, *_: object) -> sdk.HookJSONOutput:
        """Only hooks receive the effective effort, which can be lower than the requested one."""
        self._reported_efforts.append(event.get("effort", {}).get("level"))
        return {}

    def _handle_message(self, message: sdk.Message) -> None:
        while self._reported_efforts:
            self.confirm_effort(self._reported_efforts.pop())
        match message:
            case sdk.SystemMessage(subtype="init", data=data):
                self.confirm_model(data.get("model"))
                # The program would continue without tools, and could only invent its result.
                if any(server["status"] == "failed" for server in data["mcp_servers"]):
                    raise self.build_error(f"it cannot reach osorch's tools at {self.tools.url}")
            case sdk.SystemMessage(subtype="api_retry", data=data):
                self.emit_event(
                    "warning", f"Retrying after a model error: {data.get('error')}", data
                )
            case sdk.AssistantMessage(error=None):
                if message.model != "<synthetic>":
                    self.confirm_model(message.model)
                for block in message.content:
                    self._emit_block(block, asdict(message))
            case sdk.UserMessage(content=list(blocks)):
                for block in blocks:
                    if isinstance(block, sdk.ToolResultBlock):
                        self._emit_block(block, asdict(block))
            case sdk.StreamEvent(event={"type": "message_start", "message": started}):
                self._request_usage = started["usage"]
            case sdk.StreamEvent(event={"type": "message_delta", "usage": counts}):
                # Usage is emitted after each request, so that a budget can stop a long turn.
                usage = self._request_usage | {key: count for key, count in counts.items() if count}
                self._emitted_tokens.update(tokens := count_tokens(usage))
                self.emit_usage(usage, **tokens)
            case sdk.ResultMessage():
                self._handle_result(message)

    def _emit_block(self, block: sdk.ContentBlock, native: JsonObject) -> None:
        match block:
            case sdk.TextBlock():
                self.emit_event("message", block.text, native)
            case sdk.ThinkingBlock():
                self.emit_event("reasoning", block.thinking, native)
            case sdk.ToolUseBlock(id=call_id, name=name):
                self._tool_names[call_id] = name
                self.emit_event(
                    "tool_start", None, native, id=call_id, name=name, input=block.input
                )
            case sdk.ToolResultBlock(tool_use_id=call_id, content=output):
                output = join_text_blocks(output) if isinstance(output, list) else output
                call = {"id": call_id, "name": self._tool_names.pop(call_id, None)}
                status = "failed" if block.is_error else "completed"
                self.emit_event("tool_end", None, native, **call, output=output, status=status)

    def _handle_result(self, result: sdk.ResultMessage) -> None:
        if result.usage:
            remaining_tokens = Counter(count_tokens(result.usage)) - self._emitted_tokens
            tokens = {"input_tokens": 0, "output_tokens": 0, **remaining_tokens}
            total_cost = result.total_cost_usd
            cost = self.compute_increments(cost_usd=total_cost) if total_cost else {}
            self.emit_usage(asdict(result), **tokens, **cost)
        self._emitted_tokens.clear()
        self._unanswered_ids -= set(result.user_message_uuids or self._unanswered_ids)
        if self._is_cancelled:
            self._unanswered_ids.clear()
            return
        self.check_stop_reason(result.stop_reason)
        if result.is_error and (result.subtype, result.stop_reason) != _COMPLETED_OVER_BUDGET:
            cause = result.result or "; ".join(result.errors or [result.subtype])
            raise self.build_error(cause, result.api_error_status)
