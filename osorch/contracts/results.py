"""The results of operations.

These are plain dataclasses, so that a client starts without importing pydantic and works in a
kernel that has nothing but ipykernel.
"""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, Literal

PermissionProfile = Literal["read_only", "workspace", "network"]
Status = Literal["completed", "failed", "cancelled", "running"]
RootKind = Literal["notebook", "script", "coordinator"]
ItemKind = Literal["permission", "question", "recovery", "plan"]
ResultOrigin = Literal["computed", "typed"]
ValueFormat = Literal["frame", "series", "array", "json"]
Origin = Literal["added", "frozen", "module", "computed", "authored", "record"]
"""Where an artifact came from: an added file, a value that the caller computed, the caller's
own source code, a child's cell, an agent's direct write, or the host's record of a session."""
CONFINEMENT_PROPERTIES = ("files", "network", "sockets", "signals")
PAGER_METADATA = {"osorch": {"pager": True}}
"""The metadata of an output that Jupyter would show in its pager, and so not save."""


class State(StrEnum):
    CREATED = "created"
    DISPATCHING = "dispatching"
    RUNNING = "running"
    WAITING_PERMISSION = "waiting-permission"
    WAITING_USER = "waiting-user"
    COMPLETED = "completed"
    FAILED = "failed"
    CANCELLED = "cancelled"


TERMINAL = frozenset({State.COMPLETED, State.FAILED, State.CANCELLED})
PARKED = frozenset({State.WAITING_PERMISSION, State.WAITING_USER})
_STATUSES: dict[State, Status] = {
    State.COMPLETED: "completed",
    State.FAILED: "failed",
    State.CANCELLED: "cancelled",
}


def get_status(state: State) -> Status:
    return _STATUSES.get(state, "running")


@dataclass(kw_only=True)
class Usage:
    """What was spent. None means that a backend did not report it."""

    turns: int = 0
    seconds: float = 0
    input_tokens: int | None = 0
    output_tokens: int | None = 0
    cost_usd: float | None = 0
    children: int = 0


@dataclass(kw_only=True)
class Confinement:
    """What a self-test saw the operating system enforce."""

    mode: str
    files: bool
    network: bool
    sockets: bool
    signals: bool

    @property
    def gaps(self) -> list[str]:
        return [name for name in CONFINEMENT_PROPERTIES if not getattr(self, name)]


@dataclass(kw_only=True)
class KernelRecord:
    """The kernel that ran a child's cells."""

    id: str
    environment: str
    """The digest of its `Environment`."""
    confinement: Confinement
    placement: str
    threads: int


@dataclass(kw_only=True)
class ArtifactInfo:
    """One immutable version of a file, directory or value."""

    id: str
    name: str
    filename: str
    """Its path in a workspace: the name, plus the format's suffix for a value."""
    version: int
    kind: Literal["file", "folder"]
    format: str | None = None
    """For a value, how to load it: `frame`, `series`, `array` or `json`."""
    sha256: str
    size: int
    origin: Origin
    session_id: str
    cell: int | None = None
    """The number of the transcript entry that wrote it."""
    created: float
    by_reference: bool = False
    untrusted: bool = False
    """An agent, an MCP caller, an export or a descendant of one produced it."""
    description: str | None = None
    """A value's type, shape and columns."""
    path: str | None = None
    """Where it can be read. Only the user receives this."""


@dataclass(kw_only=True)
class Node:
    """A session as the tree shows it. It never holds payloads."""

    id: str
    root_id: str
    parent_id: str | None = None
    depth: int = 0
    kind: RootKind | Literal["child"] = "child"
    name: str
    state: State
    role: str | None = None
    backend: str | None = None
    adapter: str | None = None
    model: str | None = None
    agent: bool = False
    agent_profile: str | None = None
    permission_profile: PermissionProfile
    task_preview: str | None = None
    seed: int | None = None
    batch_id: str | None = None
    attempt: int = 1
    retry_of: str | None = None
    restarts: int = 0
    """How often it was started again after its host died."""
    native_thread_id: str | None = None
    capabilities: list[str] = field(default_factory=list)
    """As negotiated when an agent first started."""
    created: float
    started: float | None = None
    ended: float | None = None
    usage: Usage = field(default_factory=Usage)
    spent: dict[str, int | float] = field(default_factory=dict)
    """The known spending of its whole subtree, under the names that `budget` uses."""
    unreported: list[str] = field(default_factory=list)
    """The names in `spent` that are only lower bounds, because a backend did not report them."""
    budget: dict[str, float] = field(default_factory=dict)
    artifact_count: int = 0
    failure: str | None = None
    """The class of its failure, such as `error`, `kernel_died`, `budget` or `auth`."""
    collected: bool = False
    reused: bool = False
    """It belongs to another run, from which this one reused it."""
    revision: int = 0
    """Increases with each change, on the same counter as the ids of events."""


@dataclass(kw_only=True)
class ResultInfo:
    """A child's outcome so far. A failure is a result, not an exception."""

    child_session_id: str
    name: str
    status: Status
    state: State
    response: str | None = None
    """An agent's last message, or what code printed."""
    structured_output: Any = None
    structured_output_satisfied: bool | None = None
    """None when no schema was given."""
    structured_output_origin: ResultOrigin | None = None
    unsupported_numbers: list[str] = field(default_factory=list)
    """Figures in an agent's prose that match nothing that its kernel computed."""
    artifact_ids: list[str] = field(default_factory=list)
    artifacts: list[ArtifactInfo] = field(default_factory=list)
    notebook: ArtifactInfo | None = None
    error: str | None = None
    failure: str | None = None
    warnings: list[str] = field(default_factory=list)
    usage: Usage
    seed: int | None = None
    backend: str | None = None
    model: str | None = None
    attempt: int = 1
    reused: bool = False
    in_kernel: dict[str, str] | None = None
    """For an agent that collected it: the `variable` and `folder` that it has in its kernel."""


@dataclass(kw_only=True)
class Message:
    id: int
    sender_id: str
    sender_name: str
    kind: str
    text: str


@dataclass(kw_only=True)
class Results:
    """Results in the requested order."""

    results: list[ResultInfo]
    messages: list[Message] = field(default_factory=list)
    """For an agent: its new messages, which also end its wait early."""


@dataclass(kw_only=True)
class OpenedSession:
    session: Node
    project: str
    credential_variables: list[str]
    """The variables from which backends read their keys; the client sends those that it has."""
    inputs: list[ArtifactInfo] = field(default_factory=list)


@dataclass(kw_only=True)
class Progress:
    """How many of some children are in each state."""

    states: dict[str, int]
    revision: int


@dataclass(kw_only=True)
class Stats:
    states: dict[str, int]
    """The caller's direct children by state."""
    total: int
    running: int
    queued: int
    depth: int
    limits: dict[str, int]
    remaining_children: int
    spent: dict[str, int | float]
    unreported: list[str]
    budget: dict[str, float]


@dataclass(kw_only=True)
class Item:
    """Something that only the user can decide."""

    id: str
    kind: ItemKind
    root_id: str
    session_id: str
    session_name: str
    title: str
    action: dict[str, Any]
    """Exactly what would be allowed."""
    status: Literal["pending", "approved", "denied", "answered", "withdrawn"] = "pending"
    answer: str | None = None
    created: float
    decided: float | None = None
    decided_through: str | None = None


@dataclass(kw_only=True)
class Delivery:
    outcome: Literal["steered", "queued", "resumed", "asked_user"]
    note: str


@dataclass(kw_only=True)
class TaggedEntry[Kind = str, Data = dict[str, Any]]:
    """One entry of a transcript. In the SDK, `data` stays JSON, since its models need pydantic."""

    number: int
    kind: Kind
    time: float
    text: str | None = None
    data: Data
    native: Any = None


@dataclass(kw_only=True)
class Event:
    """A change of state. It holds no task text, prompt or content."""

    id: int
    type: str
    time: float
    root_id: str
    session_id: str
    data: dict[str, Any]


@dataclass(kw_only=True)
class Events:
    events: list[Event]
    cursor: int


@dataclass(kw_only=True)
class Tree:
    nodes: list[Node]
    """Parents come before their children."""
    pending: list[Item]
    revision: int
    """Pass this as `after` to get only what has changed."""


@dataclass(kw_only=True)
class RunSummary:
    root: Node
    states: dict[str, int]
    """Its descendants by state."""


@dataclass(kw_only=True)
class SessionDetail:
    node: Node
    result: ResultInfo | None
    request: dict[str, Any] | None
    inputs: list[ArtifactInfo]
    capabilities: list[str]
    kernel: KernelRecord | None
    items: list[Item]
    idle_seconds: float | None
    """For a running child, the time since it last did anything."""


@dataclass(kw_only=True)
class Submission:
    accepted: bool
    origin: ResultOrigin | None = None
    value: Any = None
    problems: list[str] = field(default_factory=list)


@dataclass(kw_only=True)
class Descriptor:
    """What one adapter of a backend can do on this machine."""

    name: str
    adapter: str
    agent: bool
    capabilities: list[str]
    problem: str | None = None
    """Why it is not ready, with a hint. None means ready."""
    priority: int = 0
    """Among ready adapters the lowest is chosen."""
    models: list[str] = field(default_factory=list)
    """Empty if the backend itself validates a model's name."""
    families: list[str] = field(default_factory=list)
    """Globs of the models for which it is preferred."""
    default_model: str | None = None
    needs_model: bool = False
    """Whether a request must name a model, as there is no default."""
    efforts: list[str] = field(default_factory=list)
    providers: list[str] = field(default_factory=list)


@dataclass(kw_only=True)
class HostStatus:
    version: str
    project: str
    pid: int
    active: int
    """Children that have not ended."""
    pending: int


@dataclass(kw_only=True)
class Diagnosis:
    host: HostStatus
    confinement: Confinement
    backends: list[Descriptor]
    kernels: list[str]
    capacity: dict[str, Any]
    limits: dict[str, int]


@dataclass(kw_only=True)
class FreedCounts:
    sessions: int = 0
    objects: int = 0
    bytes: int = 0
