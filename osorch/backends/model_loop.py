"""The `model` backend: a loop between a model and the host's tools.

The conversation is stored in the format of Anthropic's Messages API, which any-llm translates.
"""

import asyncio
import json
import uuid
from collections import defaultdict
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from functools import cache
from typing import Any, cast

from any_llm import AnyLLM
from any_llm.exceptions import AnyLLMError
from mcp import Client, MCPError
from mcp.types import ImageContent, TextContent

from osorch.backends.host_tools import connect_host_tools
from osorch.backends.model_access import PROVIDERS
from osorch.backends.run import AgentRun, JsonObject, count_tokens, join_text_blocks
from osorch.contracts.errors import BackendError

_MAX_REQUESTS_PER_TURN = 500
"""Stops an endless loop on a server that reports no token counts."""
_MAX_ATTEMPTS = 3
_SYSTEM_PROMPT = (
    "You are a careful analyst. Do the task with your tools, then report what you found."
)
_INTERRUPTED = "This call was interrupted, and may or may not have taken effect."


@dataclass
class ModelResponse:
    """One response, assembled from its stream of events."""

    model: str | None = None
    stop_reason: str | None = None
    usage: JsonObject = field(default_factory=dict)
    blocks: dict[int, JsonObject] = field(default_factory=dict)
    arguments: dict[str, str] = field(default_factory=lambda: defaultdict(str))

    def add_event(self, event: JsonObject) -> None:
        match event["type"]:
            case "message_start":
                self.model, self.usage = event["message"]["model"], event["message"]["usage"]
            case "content_block_start":
                self.blocks[event["index"]] = event["content_block"]
            case "content_block_delta":
                block, delta = self.blocks[event["index"]], event["delta"]
                for key in delta.keys() & {"text", "thinking", "signature"}:
                    block[key] = block.get(key, "") + delta[key]
                if chunk := delta.get("partial_json"):
                    self.arguments[block["id"]] += chunk
            case "message_delta":
                self.stop_reason = event["delta"].get("stop_reason")
                self.usage |= event["usage"]


@cache
def _get_client(provider: str, url: str, key: str | None) -> AnyLLM:
    """Cached, so that children reuse connections."""
    # Local servers need no key, but their clients require one.
    return AnyLLM.create(provider, key or "none", url, unified_exceptions=True)


class LoopRun(AgentRun):
    _turn: asyncio.Task[None] | None = None
    _is_steerable = False

    async def open_thread(self, thread_id: str | None) -> None:
        self._provider = self.route.provider_id or self.manifest.provider or self._infer_provider()
        provider = PROVIDERS[self._provider]
        base_url = self.access.base_url or self.context.credentials.get(provider.base_url_variable)
        excluded = {other.key_variable for other in PROVIDERS.values()} - {provider.key_variable}
        key = next((key for name, key in self.access.keys.items() if name not in excluded), None)
        if not key and not base_url:
            message = f"There is no key for {self._provider}: set {provider.key_variable}."
            raise BackendError(message, "auth")
        self._url = provider.normalize_url(base_url or provider.default_url)
        self._client = await asyncio.to_thread(_get_client, self._provider, self._url, key)
        self.model = self._requested_model = self.route.model or provider.default_model
        self.native_thread_id = thread_id or uuid.uuid4().hex
        self._thread_path = self.context.home / f"{self.native_thread_id}.jsonl"
        self._messages = await asyncio.to_thread(self._load_messages) if thread_id else []
        self._steering_texts: list[str] = []

    def _infer_provider(self) -> str:
        model, access = self.route.model, self.access
        has_anthropic_key = PROVIDERS["anthropic"].key_variable in access.keys
        if model and model.startswith("claude"):
            return "anthropic" if has_anthropic_key or not access.base_url else "openai"
        return "anthropic" if has_anthropic_key and not model else "openai"

    async def prompt(self, text: str) -> str:
        self.response = ""
        self._is_steerable = True
        self._turn = asyncio.create_task(self._run_turn(text))
        try:
            await asyncio.wait([self._turn])
        finally:
            self._is_steerable = False
            self._turn.cancel()
        if not self._turn.cancelled() and (error := self._turn.exception()):
            # The MCP client's task groups wrap every exception that passes through them.
            while isinstance(error, BaseExceptionGroup):
                error = error.exceptions[0]
            raise error
        return self.response

    async def steer(self, text: str) -> bool:
        if self._is_steerable:
            self._steering_texts.append(text)
        return self._is_steerable

    async def cancel(self) -> None:
        if self._turn:
            self._turn.cancel()

    async def close(self) -> None:
        if self._turn and self._turn.cancel():
            await asyncio.wait([self._turn])

    async def _run_turn(self, text: str) -> None:
        async with connect_host_tools(self.tools) as host:
            await self._run_tool_loop(host, text)

    async def _run_tool_loop(self, host: Client, text: str) -> None:
        tools = [
            {"name": tool.name, "description": tool.description, "input_schema": tool.input_schema}
            for tool in (await host.list_tools()).tools
        ]
        calls = _select_calls(self._messages[-1]["content"]) if self._messages else []
        content = [*(_build_error_result(call, _INTERRUPTED) for call in calls), _build_text(text)]
        for _ in range(_MAX_REQUESTS_PER_TURN):
            content += map(_build_text, self._steering_texts)
            self._steering_texts.clear()
            await self._append_message("user", content)
            response = await self._request_response(tools)
            blocks = [block for block in response.blocks.values() if block.get("text") != ""]
            calls = _select_calls(blocks)
            errors = {call["id"]: _decode_input(call, response) for call in calls}
            if blocks:
                await self._append_message("assistant", blocks)
            content = [await self._call_tool(host, call, errors[call["id"]]) for call in calls]
            if not content and not self._steering_texts:
                self._is_steerable = False
                return
        self.check_stop_reason("max_turn_requests")

    async def _request_response(self, tools: list[JsonObject]) -> ModelResponse:
        # The provider's client retries a rejected request, but not an interrupted stream.
        for attempt in range(_MAX_ATTEMPTS):
            await asyncio.sleep(attempt / 2)
            if (response := await self._stream_response(tools)).stop_reason:
                break
        else:
            message = f"{self._url} sent no complete response. Retry later."
            raise BackendError(message, "server")
        self.confirm_model(response.model)
        for block in response.blocks.values():
            self.emit_event("reasoning", block.get("thinking"), block)
            self.emit_event("message", block.get("text"), block)
        self.check_stop_reason(response.stop_reason)
        return response

    async def _stream_response(self, tools: list[JsonObject]) -> ModelResponse:
        options: JsonObject = {"system": _SYSTEM_PROMPT, "tools": tools, "stream": True}
        if self._provider == "anthropic":
            options["cache_control"] = {"type": "ephemeral"}
        if effort := self.route.reasoning_effort:
            options["output_format"] = {"effort": effort}
        response = ModelResponse()
        try:
            events = await self._client.amessages(
                self._requested_model, self._messages, self.manifest.max_tokens, **options
            )
            async for event in cast(AsyncIterator[Any], events):
                response.add_event(event.model_dump(mode="json", exclude_none=True))
        except AnyLLMError as error:
            cause = f"{error.message} ({self._url})"
            if not response.model:
                backend_error = self.build_error(cause, error.status_code)
                if backend_error.failure == "bad_request" and _remove_images(self._messages):
                    self.emit_event("warning", f"Retrying without figures after an error: {cause}")
                    return await self._stream_response(tools)
                raise backend_error from error
            self.emit_event("warning", f"The model's response was interrupted: {cause}")
            response.stop_reason = None
        self.emit_usage(response.usage, **count_tokens(response.usage))
        return response

    async def _call_tool(self, host: Client, call: JsonObject, input_error: str) -> JsonObject:
        identity = {"id": call["id"], "name": call["name"]}
        self.emit_event("tool_start", None, call, **identity, input=call["input"])
        result = _build_error_result(call, input_error)
        if not input_error:
            try:
                reply = await host.call_tool(call["name"], call["input"])
                result |= {"content": _convert_content(reply.content), "is_error": reply.is_error}
            except MCPError as error:
                result = _build_error_result(call, str(error))
        output = join_text_blocks(result["content"])
        status = "failed" if result["is_error"] else "completed"
        self.emit_event("tool_end", **identity, output=output, status=status)
        return result

    async def _append_message(self, role: str, content: list[JsonObject]) -> None:
        def write_message() -> None:
            with self._thread_path.open("a") as file:
                file.write(json.dumps(message) + "\n")

        self._messages.append(message := {"role": role, "content": content})
        await asyncio.to_thread(write_message)

    def _load_messages(self) -> list[JsonObject]:
        try:
            with self._thread_path.open("r+b") as file:
                # A host that was killed may have left an incomplete line.
                lines = [line for line in file if line.endswith(b"\n")]
                file.truncate(sum(map(len, lines)))
            return [json.loads(line) for line in lines]
        except (OSError, ValueError) as error:
            raise self.build_thread_lost_error(error) from error


def _select_calls(blocks: list[JsonObject]) -> list[JsonObject]:
    return [block for block in blocks if block["type"] == "tool_use"]


def _build_text(text: str) -> JsonObject:
    return {"type": "text", "text": text}


def _build_error_result(call: JsonObject, message: str) -> JsonObject:
    content = [_build_text(message)]
    return {"type": "tool_result", "tool_use_id": call["id"], "content": content, "is_error": True}


def _decode_input(call: JsonObject, response: ModelResponse) -> str:
    """Set the input of `call` from its streamed arguments. Return an error message, or ""."""
    try:
        decoded = json.loads(text) if (text := response.arguments[call["id"]]) else call["input"]
    except ValueError as error:
        return f"The arguments are not valid JSON: {error}"
    if not isinstance(decoded, dict):
        return "The arguments must be a JSON object."
    call["input"] = decoded
    return ""


def _convert_content(mcp_content: list[Any]) -> list[JsonObject]:
    blocks = []
    for part in mcp_content:
        if isinstance(part, ImageContent):
            source = {"type": "base64", "media_type": part.mime_type, "data": part.data}
            blocks.append({"type": "image", "source": source})
        elif isinstance(part, TextContent) and part.text:
            blocks.append(_build_text(part.text))
    return blocks or [_build_text("(no output)")]


def _remove_images(messages: list[JsonObject]) -> bool:
    """Many local models accept only text, and every server limits the images per request."""
    blocks = (*message["content"] for message in messages)
    parts = (*block["content"] for block in blocks if block["type"] == "tool_result")
    images = [part for part in parts if part["type"] == "image"]
    for image in images:
        image.clear()
        image |= _build_text("[You cannot be shown this figure. Print the numbers that you need.]")
    return bool(images)
