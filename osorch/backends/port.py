"""The runtime port: all that the service knows of the backend that drives an agent.

A package adds backends with an entry point in the group `osorch.backends`, naming a function from
`Settings` to an iterable of `Backend`s. Keep that module quick to import.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import Any, Protocol

from osorch.contracts.delegation import DelegateRequest
from osorch.contracts.execution import CallerEnvironment
from osorch.contracts.records import Route
from osorch.contracts.results import Descriptor, PermissionProfile
from osorch.contracts.transcript import EventKind


class Capability(StrEnum):
    CANCEL = "cancel"
    STRUCTURED_OUTPUT = "structured_output"
    PROMPT = "prompt"
    """Takes further turns: messages, corrections and wake-ups."""
    STEER = "steer"
    """Takes a message in the middle of a turn."""
    RESUME = "resume"
    """Continues its native thread in a new process."""
    PERMISSIONS = "permissions"
    MCP = "mcp"
    MODEL = "model"
    EFFORT = "effort"
    TOKENS = "tokens"
    COST = "cost"


@dataclass(frozen=True)
class RuntimeEvent:
    """A unit of a backend's activity, which becomes one transcript entry."""

    kind: EventKind
    text: str | None = None
    """Whole messages, not chunks, so that a secret cannot be split past redaction."""
    data: Mapping[str, Any] = field(default_factory=dict)
    """For tools: `id`, `name`, and `input`, `output` or `status`. For usage: what was spent since
    the last such event, as those of `input_tokens`, `output_tokens` and `cost_usd` that are known.
    """
    native: Any = None
    """The backend's own payload, as JSON data."""


@dataclass(frozen=True)
class ToolAccess:
    """The host's MCP endpoint, with a key that is valid for one session."""

    url: str
    key: str


class ToolServer(Protocol):
    async def grant(self, session_id: str) -> ToolAccess: ...

    def revoke(self, session_id: str) -> None: ...


class RunContext(Protocol):
    """What the host offers to the backend of one child."""

    session_id: str
    request: DelegateRequest
    route: Route
    permission_profile: PermissionProfile
    caller: CallerEnvironment
    workspace: Path
    home: Path
    """A private directory that no kernel sees. It outlives the process, for resuming."""
    credentials: Mapping[str, str]

    def emit(self, event: RuntimeEvent) -> None: ...

    def cost_allowance(self) -> float | None:
        """The dollars that its budgets have left, for a program that can stop itself."""

    async def tools(self) -> ToolAccess: ...

    async def ask_permission(self, title: str, action: Mapping[str, Any]) -> bool:
        """Park the child until the user decides. Cancelling this withdraws the request."""

    async def confined(
        self, *, readable: Sequence[Path] = (), writable: Sequence[Path] = ()
    ) -> list[str]:
        """The argv prefix that runs an agent's program with the network, `home` and these paths."""


class Run(Protocol):
    """A backend's handle of one child. Failures are `BackendError`s."""

    native_thread_id: str | None
    model: str | None
    """The model as read back from the backend."""
    capabilities: Collection[Capability]
    """As negotiated at the start."""

    async def prompt(self, text: str) -> str:
        """Take one turn, and return the response."""

    async def steer(self, text: str) -> bool:
        """Put a message into the open turn. False means that it needs a turn of its own."""

    async def cancel(self) -> None:
        """Ask the open turn to end. `close` follows."""

    async def close(self) -> None:
        """End every process. Safe to call at any time."""


class Backend(Protocol):
    name: str
    adapter: str
    credential_variables: Sequence[str]

    def discover(self, caller: CallerEnvironment, credentials: Mapping[str, str]) -> Descriptor:
        """Return this adapter's capabilities here, without starting a process."""

    async def start(self, context: RunContext) -> Run:
        """Cancelling this leaves nothing running."""

    async def load(self, context: RunContext, native_thread_id: str) -> Run:
        """Continue a thread. Raises a `BackendError` of class `thread_lost` if it is gone."""
