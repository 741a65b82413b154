"""The base class of every adapter's `Run`: events, usage, checks of the model, and errors."""

import json
import re
from abc import abstractmethod
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from osorch.backends.home import write_private_file
from osorch.backends.model_access import ModelAccess
from osorch.backends.port import Capability, Run, RunContext, RuntimeEvent, ToolAccess
from osorch.contracts.errors import BackendError
from osorch.contracts.transcript import EventKind

MCP_SERVER_NAME = "osorch"

_SNAPSHOT_SUFFIX = re.compile(r"[-@]\d{4}-?\d\d-?\d\d$|:latest$|\[\w+\]$")
_MAX_CAUSE_LENGTH = 2000
_CLASS_BY_STATUS = {401: "auth", 403: "auth", 429: "rate_limit"}
_STATUS_PATTERN = re.compile(r"(?:status|code|error|http)\w*\W{1,4}([45]\d\d)\b", re.IGNORECASE)
_PATTERN_BY_CLASS = {
    "budget": r"reached maximum budget",
    "auth": r"unauthori[sz]ed|authenticat|api.?key.{0,20}(invalid|not valid|missing)"
    r"|(invalid|incorrect).{0,4}api.?key|not logged in",
    "rate_limit": r"rate.?limit|too many requests|usage.?limit|spend.?limit|quota",
    "server": r"server.?error|overloaded|high demand|service unavailable"
    r"|connection (error|failed|refused)|cannot connect",
    "bad_request": r"bad.?request|invalid.?request|context.?window|model.?not.?found",
}

type JsonObject = dict[str, Any]


@dataclass(eq=False, repr=False)
class AgentRun(Run):
    context: RunContext
    access: ModelAccess
    tools: ToolAccess
    capabilities: Collection[Capability]
    native_thread_id: str | None = None
    model: str | None = None
    response: str = ""
    is_open: bool = False

    def __post_init__(self) -> None:
        self.manifest, self.route = self.access.manifest, self.context.route

    @abstractmethod
    async def open_thread(self, thread_id: str | None) -> None:
        """Continue `thread_id`, or start a thread. `close` is called even if this raises."""

    def emit_event(
        self, kind: EventKind, text: str | None = None, native: Any = None, **data: Any
    ) -> None:
        if kind in ("message", "reasoning") and not (text and text.strip()):
            return
        if kind == "message" and text:
            self.response = text
        self.context.emit(RuntimeEvent(kind, text, data, native))

    def emit_usage(self, native: Any, **amounts: float) -> None:
        if not any(fnmatchcase(self.model or "", pattern) for pattern in self.manifest.priced):
            amounts.pop("cost_usd", None)
        if any(amounts.values()):
            self.emit_event("usage", None, native, **amounts)

    def compute_increments(self, **totals: float) -> dict[str, float]:
        """Store the thread's running `totals`, and return their growth since the last call."""
        path = self.context.home / "osorch-totals.json"
        previous: dict[str, float] = {}
        with suppress(OSError, ValueError, KeyError):
            previous = json.loads(path.read_bytes())[self.native_thread_id]
        write_private_file(path, json.dumps({self.native_thread_id: previous | totals}).encode())
        # A total that decreased was reset by a new process.
        return {
            name: total - previous.get(name, 0) if previous.get(name, 0) <= total else total
            for name, total in totals.items()
        }

    def confirm_model(self, reported: str | None) -> None:
        requested = self.route.model
        if requested and not (reported and self._is_same_model(requested, reported)):
            raise self._build_mismatch_error("model", requested, reported)
        self.model = reported

    def confirm_effort(self, reported: str | None) -> None:
        if (requested := self.route.reasoning_effort) and requested != reported:
            raise self._build_mismatch_error("reasoning effort", requested, reported)

    def _is_same_model(self, requested: str, reported: str) -> bool:
        base_name = requested.partition("[")[0]
        names = (reported, _SNAPSHOT_SUFFIX.sub("", reported))
        alias_pattern = self.manifest.aliases.get(base_name, "")
        return requested in names or base_name in names or fnmatchcase(reported, alias_pattern)

    def _build_mismatch_error(self, field: str, requested: str, actual: str | None) -> BackendError:
        return BackendError(
            f"The {field} {requested!r} was requested, but {self.route.backend} reports "
            f"{repr(actual) if actual else 'none'}. Request one that it supports, or see "
            "`aliases` in the setting Osorch.agents.",
            "model_mismatch",
        )

    def build_error(self, cause: str, status: int | None = None, detail: str = "") -> BackendError:
        """Return the error of a failed turn. `detail` is used only to classify it."""
        failure = classify_failure(f"{detail} {cause}", status)
        hint = {
            "auth": f" To give it a valid key or login, {self.access.hint}.",
            "rate_limit": " Retry later, or run fewer agents at once.",
            "server": " Retry later.",
        }.get(failure, "")
        code = f" (HTTP {status})" if status and str(status) not in cause else ""
        cause = get_tail(cause.strip(), _MAX_CAUSE_LENGTH).rstrip(".")
        return BackendError(f"{self.route.backend} failed{code}: {cause}.{hint}", failure)

    def build_disconnect_error(self, cause: str) -> BackendError:
        """Return the error for a program that exited. If it `is_open`, the host restarts it."""
        error = self.build_error(cause)
        return BackendError(str(error), "disconnected") if self.is_open else error

    def build_thread_lost_error(self, cause: object) -> BackendError:
        message = f"{self.route.backend} cannot continue its thread: {cause}"
        return BackendError(message, "thread_lost")

    def check_stop_reason(self, reason: str | None) -> None:
        """Raise if the model's stop `reason` means that its response is incomplete."""
        if reason == "refusal":
            raise BackendError(f"The model refused the task. {self.response}".strip(), "refusal")
        if reason in ("max_tokens", "max_turn_requests", "model_context_window_exceeded"):
            message = f"The model's response was truncated ({reason}). Give it a smaller task."
            raise BackendError(message, "truncated")

    async def ask_permission(self, title: str, action: Mapping[str, Any]) -> bool:
        is_allowed = await self.context.ask_permission(title, action)
        self.emit_event("permission", title, action=action, allowed=is_allowed)
        return is_allowed


def count_tokens(usage: Mapping[str, Any]) -> dict[str, int]:
    """Read `usage` in the format of Anthropic's API, which counts cached input separately."""
    names = ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")
    input_tokens = sum(usage.get(name) or 0 for name in names)
    return {"input_tokens": input_tokens, "output_tokens": usage.get("output_tokens") or 0}


def join_text_blocks(blocks: list[JsonObject]) -> str:
    return "\n".join(block["text"] for block in blocks if "text" in block)


def classify_failure(message: str, status: int | None = None) -> str:
    if status is None and (match := _STATUS_PATTERN.search(message)):
        status = int(match[1])
    if status is not None and status >= 400:
        return _CLASS_BY_STATUS.get(status, "server" if status >= 500 else "bad_request")
    for failure, pattern in _PATTERN_BY_CLASS.items():
        if re.search(pattern, message, re.IGNORECASE):
            return failure
    return "backend"


def get_tail(text: str, max_length: int) -> str:
    """Return the end of `text`, from a word boundary: part of a secret would escape redaction."""
    return text if len(text) <= max_length else re.sub(r"^\S*", "…", text[-max_length:])
