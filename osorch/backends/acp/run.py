"""One child's session with an ACP agent."""

import asyncio
import json
import sqlite3
import sys
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

lazy from acp import RequestError
lazy from acp.connection import Connection

from osorch import __version__
from osorch.backends.acp import relay
from osorch.backends.acp.file_sync import FileSync
from osorch.backends.acp.process import AgentProcess
from osorch.backends.acp.turn import AcpTurn, get_nested
from osorch.backends.launch import ProgramRun
from osorch.backends.port import Capability
from osorch.backends.run import MCP_SERVER_NAME, JsonObject, get_tail
from osorch.concurrency import import_in_thread
from osorch.contracts.errors import BackendError

_PROTOCOL_VERSION = 1
_AUTH_REQUIRED_CODE = -32000
_EFFORT_OPTION = "thought_level"
_PYTHON, _RELAY = Path(sys.executable).resolve(), Path(relay.__file__).resolve()


class AcpRequestError(BackendError):
    """The agent answered a request with an error."""


class AcpRun(ProgramRun):
    _option_error: BackendError | None = None
    _process: AgentProcess | None = None
    _connection: Connection | None = None
    _is_turn_open = False
    """Updates are ignored outside a turn, so that a replayed history is not recorded again."""
    _is_cancelled = False

    async def open_thread(self, thread_id: str | None) -> None:
        self._file_sync = FileSync(self)
        self._turn = AcpTurn(self, self._file_sync)
        self._usage_lock = asyncio.Lock()
        relay_paths = [Path(sys.base_prefix), _PYTHON, _RELAY]
        await self.prepare_command(self.manifest.command, relay_paths)
        await asyncio.to_thread(self._file_sync.skip_existing_files)
        try:
            self._process = process = await AgentProcess.start_program(self)
        except OSError as error:
            raise self.build_error(f"its program cannot be started: {error}") from error
        await import_in_thread("acp")  # While the program starts.
        self._connection = Connection(self._handle_message, process.stdin, process.stdout)
        session = await self._open_session(await self._initialize_agent(), thread_id)
        self._options: list[JsonObject] = session.get("configOptions") or []
        await self._apply_route(session.get("models") or {})
        self._set_capability(Capability.MODEL, self.model)
        self._set_capability(Capability.EFFORT, self._find_option(_EFFORT_OPTION))

    async def prompt(self, text: str) -> str:
        self.response, self._is_cancelled = "", False
        self._turn = turn = AcpTurn(self, self._file_sync)
        self._is_turn_open = True
        reply: JsonObject = {}
        try:
            reply = await self._send_text("session/prompt", text)
        finally:
            self._is_turn_open = False
            turn.cancel_requests()
            turn.flush_chunks()
            await self._report_usage(reply.get("usage"))
        if self._option_error:
            raise self._option_error
        await self._file_sync.copy_changes()
        if turn.has_failed:
            raise self.build_error(self.response or "the turn failed")
        self.check_stop_reason(reason := reply.get("stopReason"))
        if reason == "end_turn" or self._is_cancelled:
            return self.response
        if turn.was_last_denied:  # Some agents end their turn at a denial.
            return await self.prompt("The user denied that action. Carry on without it.")
        raise self.build_error(f"it ended its turn with the stop reason {reason!r}")

    async def steer(self, text: str) -> bool:
        if Capability.STEER in self.capabilities and self._is_turn_open:
            meta = {"steering": {"idleBehavior": "promptRequired"}}
            with suppress(BackendError):
                reply = await self._send_text("_session/steering", text, _meta=meta)
                return reply.get("outcome") == "injected"
        return False

    async def cancel(self) -> None:
        self._is_cancelled = True
        if self._connection and self._is_turn_open:
            with suppress(ConnectionError):
                params = {"sessionId": self.native_thread_id}
                await self._connection.send_notification("session/cancel", params)
        self._turn.cancel_requests()

    async def stop_program(self) -> None:
        try:
            if self._connection:
                with suppress(ConnectionError):
                    await self._connection.close()
        finally:
            if self._process:
                await self._process.stop_program()

    async def _send_request(self, method: str, **params: Any) -> JsonObject:
        assert self._connection and self._process
        try:
            return await self._connection.send_request(method, params) or {}
        except ConnectionError:
            await self._process.stop_program()
            raise self.build_disconnect_error(self._process.describe_exit()) from None
        except RequestError as error:
            cause = f"{error} {json.dumps(error.data)}" if error.data else str(error)
            last_message = self._turn.flush_chunks()
            if last_message and last_message.strip() not in cause:
                cause += f". Its last message: {get_tail(last_message, 500)}"
            row = await self._query_database("status")
            # Some agents use the model's HTTP status as their error code.
            [status] = row or [error.code if error.code > 0 else None]
            detail = "unauthorized" if error.code == _AUTH_REQUIRED_CODE else ""
            backend_error = self.build_error(cause, status, detail)
            raise AcpRequestError(str(backend_error), backend_error.failure) from None

    async def _send_session_request(self, method: str, **params: Any) -> JsonObject:
        return await self._send_request(method, sessionId=self.native_thread_id, **params)

    async def _send_text(self, method: str, text: str, **params: Any) -> JsonObject:
        prompt = [{"type": "text", "text": text}]
        return await self._send_session_request(method, prompt=prompt, **params)

    async def _initialize_agent(self) -> JsonObject:
        """Return the features that the agent supports."""
        reply = await self._send_request(
            "initialize",
            protocolVersion=_PROTOCOL_VERSION,
            clientCapabilities={"session": {"notices": {}}},
            clientInfo={"name": "osorch", "version": __version__},
        )
        if (version := reply.get("protocolVersion")) != _PROTOCOL_VERSION:
            raise self.build_error(f"it implements ACP version {version}, not {_PROTOCOL_VERSION}")
        self._set_capability(Capability.STEER, get_nested(reply, "_meta.steering.supported"))
        return reply.get("agentCapabilities") or {}

    async def _open_session(self, features: JsonObject, thread_id: str | None) -> JsonObject:
        has_resume = get_nested(features, "sessionCapabilities.resume") is not None
        self._set_capability(Capability.RESUME, has_resume or features.get("loadSession"))
        server = {"name": MCP_SERVER_NAME, **self._build_mcp_transport(features)}
        params: JsonObject = {"cwd": str(self.working_directory), "mcpServers": [server]}
        if meta := self.manifest.acp.session_meta:
            params["_meta"] = self.fill_template(meta)
        if not thread_id:
            session = await self._send_request("session/new", **params)
            self.native_thread_id = session.get("sessionId")
            if self.manifest.acp.set_title:
                await self._send_session_request("session/set_title", title="osorch")
            return session
        if Capability.RESUME not in self.capabilities:
            raise self.build_thread_lost_error("it cannot load sessions.")
        self.native_thread_id = thread_id
        method = "session/resume" if has_resume else "session/load"
        try:
            return await self._send_session_request(method, **params)
        except AcpRequestError as error:
            raise self.build_thread_lost_error(error) from None

    def _build_mcp_transport(self, features: JsonObject) -> JsonObject:
        if get_nested(features, "mcpCapabilities.http"):
            value = self.fill_template(self.manifest.acp.authorization)
            headers = [{"name": "Authorization", "value": value}]
            return {"type": "http", "url": self.tools.url, "headers": headers}
        variables = {relay.URL_VARIABLE: self.tools.url, relay.KEY_VARIABLE: self.tools.key}
        environment = [{"name": name, "value": value} for name, value in variables.items()]
        return {"command": str(_PYTHON), "args": ["-I", "-S", str(_RELAY)], "env": environment}

    async def _apply_route(self, models: JsonObject) -> None:
        """Set the model first, because that can reset the effort. `models` is the session's."""
        route, acp = self.route, self.manifest.acp
        model = route.model and acp.model_prefix + route.model
        if self._find_option("model"):
            self._confirm_option("model", await self._set_option("model", model))
        else:
            self._confirm_option("model", await self._set_listed_model(models, model))
        for name, value in {_EFFORT_OPTION: route.reasoning_effort, **acp.options}.items():
            self._confirm_option(name, await self._set_option(name, value))

    def _confirm_options(self, options: list[JsonObject]) -> None:
        """Check `options` that the agent changed, as when it falls back to another model."""
        self._options = options
        for name in ("model", _EFFORT_OPTION, *self.manifest.acp.options):
            if option := self._find_option(name):
                self._confirm_option(name, option["currentValue"])

    def _find_option(self, name: str) -> JsonObject:
        """Return the option whose category or id is `name`, or an empty dict."""
        matches = (item for item in self._options if name in (item.get("category"), item.get("id")))
        return next(matches, {})

    def _confirm_option(self, name: str, value: Any) -> None:
        acp = self.manifest.acp
        if name == "model":
            self.confirm_model(value and value.removeprefix(acp.model_prefix))
        elif name == _EFFORT_OPTION:
            self.confirm_effort(value)
        elif value != (expected := acp.options[name]):
            raise self.build_error(f"its option {name!r} is {value!r}, and must be {expected!r}")

    async def _set_option(self, name: str, value: str | None) -> Any:
        """Return the option's value afterwards."""
        option = self._find_option(name)
        if option and value not in (None, option["currentValue"]):
            with suppress(AcpRequestError):
                reply = await self._send_session_request(
                    "session/set_config_option", configId=option["id"], value=value
                )
                self._options = reply.get("configOptions") or []
        return self._find_option(name).get("currentValue")

    async def _set_listed_model(self, models: JsonObject, model_id: str | None) -> str | None:
        """Set the model of an agent that lists `models` separately from its options."""
        available_ids = [model["modelId"] for model in models.get("availableModels", [])]
        if model_id != models.get("currentModelId") and model_id in available_ids:
            await self._send_session_request("session/set_model", modelId=model_id)
            return model_id
        return models.get("currentModelId")

    def _set_capability(self, capability: Capability, is_supported: object) -> None:
        others = frozenset(self.capabilities) - {capability}
        self.capabilities = others | {capability} if is_supported else others

    async def _handle_message(self, method: str, params: Any, is_notification: bool) -> Any:
        if method == "session/request_permission":
            return {"outcome": await self._turn.answer_request(params)}
        if not is_notification:
            raise RequestError.method_not_found(method)
        is_update = method == "session/update" and self._is_turn_open
        if is_update and params["sessionId"] == self.native_thread_id:
            await self._handle_update(params["update"])
        return None

    async def _handle_update(self, update: JsonObject) -> None:
        self._turn.add_update(update)
        if update.get("status") == "completed":
            await self._file_sync.copy_changes()
        elif update["sessionUpdate"] in ("usage_update", "tool_call"):
            # A database's counts grow during the turn, which lets a budget stop a long one.
            await self._report_usage()
        elif update["sessionUpdate"] == "config_option_update":
            try:
                self._confirm_options(update["configOptions"])
            except BackendError as error:
                self._option_error = error
                await self.cancel()

    async def _report_usage(self, usage: JsonObject | None = None) -> None:
        scope = self.manifest.acp.tokens
        amounts: dict[str, float] = {}
        async with self._usage_lock:  # Running totals must be read in order.
            totals = await self._query_database("tokens")
        if any(totals):
            amounts = self.compute_increments(input_tokens=totals[0], output_tokens=totals[1])
        elif scope != "unknown" and usage and (output := usage.get("outputTokens")) is not None:
            # Agents differ on whether `inputTokens` includes cached input; the total does.
            total = usage.get("totalTokens") or usage.get("inputTokens", 0) + output
            amounts = {"input_tokens": total - output, "output_tokens": output}
            amounts = amounts if scope == "turn" else self.compute_increments(**amounts)
        if self._turn.cost_usd:
            amounts |= self.compute_increments(cost_usd=self._turn.cost_usd)
        self.emit_usage(usage, **amounts)

    async def _query_database(self, query_name: str) -> tuple[Any, ...]:
        """Return the first row of the manifest's query `query_name`, or () if there is none."""
        database = self.manifest.acp.database
        if not database or not (sql := getattr(database, query_name)):
            return ()
        return await asyncio.to_thread(_fetch_row, self.home / database.file, sql)


def _fetch_row(path: Path, sql: str) -> tuple[Any, ...]:
    uri = f"{path.as_uri()}?mode=ro"
    with suppress(sqlite3.Error), closing(sqlite3.connect(uri, uri=True)) as connection:
        return tuple(connection.execute(sql).fetchone() or ())
    return ()
