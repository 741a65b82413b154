"""The state of plans and worker teams, as the host stores and reports it.

These are plain dataclasses, so that a client starts without importing pydantic. A workflow is a
run's plan or one of its worker teams.
"""

from dataclasses import dataclass, field
from typing import Any, Literal

from osorch.contracts.results import Item, Message, ResultInfo

PLAN_WORKFLOW_ID = "plan"

OrchestrationMode = Literal["none", "delegated_workers", "review_swarm"]
PlatformAdapter = Literal["generic_prompt", "codex_subagent", "claude_cowork"]
MergePolicy = Literal[
    "synthesize_with_conflict_matrix", "consensus_then_gaps", "controller_adjudication"
]
BarrierStatus = Literal["ok", "degraded", "blocked"]
ReviewVerdict = Literal["ACCEPT", "REVISE", "BLOCK"]
TrackRole = Literal["track", "worker", "merge"]
TrackStatus = Literal["planned", "running", "passed", "failed", "blocked", "skipped"]
StepStatus = Literal["pending", "running", "completed", "failed", "skipped"]
PlanStatus = Literal[
    "awaiting_approval",
    "denied",
    "approved",
    "running",
    "awaiting_coordinator",
    "blocked",
    "stopped",
    "completed",
    "partial",
    "incomplete",
    "failed",
]


@dataclass(kw_only=True)
class StepState:
    id: str
    title: str
    description: str = ""
    status: StepStatus = "pending"
    note: str | None = None
    reported: bool = False
    """Its owner reported the status. Otherwise it is derived from how the track ended."""
    entry: int | None = None
    """The length of the owner's transcript when it reported the step's end."""


@dataclass(kw_only=True)
class Finding:
    track_id: str
    session_id: str
    """The session that produced the result."""
    round: int
    source: Literal["host", "reviewer"]
    kind: str
    severity: Literal["error", "warning"] = "error"
    message: str
    resolved: bool = False


@dataclass(kw_only=True)
class Review:
    """One round: the host's findings, then a reviewer's."""

    round: int
    entries: list[int]
    """The start and end of the reviewed range of the producer's transcript."""
    findings: list[Finding] = field(default_factory=list)
    reviewer_id: str | None = None
    verdict: ReviewVerdict | None = None
    corrected: bool = False
    """Its findings were sent to the producer for correction."""


@dataclass(kw_only=True)
class BaseClaim:
    """One session's ownership of one track."""

    id: str
    phase_id: str
    track_id: str
    version: int
    session_id: str
    issues: list[str] = field(default_factory=list)
    """Why it did not pass."""
    artifact_ids: list[str] = field(default_factory=list)


@dataclass(kw_only=True)
class Claim(BaseClaim):
    """A claim with its execution state. It is stored in the commit that creates the child."""

    created: float
    digest: str
    """The digest of the track as it was approved."""
    basis: dict[str, str | None] = field(default_factory=dict)
    """For each track in its `needs`, the id of the claim whose results it received."""
    first_entry: int = 0
    status: TrackStatus = "running"
    steps: list[StepState] = field(default_factory=list)
    reviews: list[Review] = field(default_factory=list)
    superseded: bool = False
    """A revision or a retry has released it."""


@dataclass(kw_only=True)
class MatrixRow:
    topic: str
    status: Literal["agreed", "conflict", "single"]
    positions: dict[str, Any]
    """The value that each worker reported, unchanged."""
    adjudication: str | None = None


@dataclass(kw_only=True)
class CanonicalOutput:
    path: str
    artifact_id: str
    replaced_id: str | None = None
    """The artifact with the previous content of `path`."""


@dataclass(kw_only=True)
class TeamState:
    mode: OrchestrationMode
    adapter: PlatformAdapter
    policy: MergePolicy
    notes: list[str] = field(default_factory=list)
    barrier: BarrierStatus | None = None
    verdict: ReviewVerdict | None = None
    conflict_matrix: list[MatrixRow] = field(default_factory=list)
    gaps: list[str] = field(default_factory=list)
    canonical: list[CanonicalOutput] = field(default_factory=list)
    publication: Literal["none", "writing", "written"] = "none"
    merge_report_id: str | None = None
    review_report_id: str | None = None


@dataclass(kw_only=True)
class PlanChange:
    """One difference between two versions of a plan."""

    kind: Literal["added", "removed", "changed"]
    place: str
    """Such as `desired_outputs`, `phase estimate` or `track ipw: code`."""
    before: Any = None
    after: Any = None


@dataclass(kw_only=True)
class BasePlanVersion:
    number: int
    item_id: str
    """The item that requests its approval. Empty for a team that requires none."""
    status: Literal["pending", "approved", "denied", "withdrawn"]
    created: float


@dataclass(kw_only=True)
class PlanVersion(BasePlanVersion):
    artifact_id: str
    proposed_by: str
    """`user`, or an agent's session id."""
    changes: list[PlanChange] = field(default_factory=list)
    """Relative to the latest approved version, or else to the previous one."""


@dataclass(kw_only=True)
class TrackView:
    id: str
    name: str
    role: TrackRole
    owner: Literal["child", "coordinator"]
    required: bool
    needs: list[str]
    status: TrackStatus
    session_id: str | None
    issues: list[str]
    steps: list[StepState]
    reviews: list[Review]


@dataclass(kw_only=True)
class PhaseView:
    id: str
    name: str
    status: Literal["planned", "running", "ended"]
    summary: str | None
    """Set once every track has ended."""
    tracks: list[TrackView]
    team: TeamState | None


@dataclass(kw_only=True)
class WorkflowView:
    id: str
    status: PlanStatus
    reason: str | None
    version: int
    plan: dict[str, Any]
    """The current version, in the format that `propose_plan` accepts."""
    text: str
    """`plan` as YAML."""
    versions: list[PlanVersion]
    diff: str
    """A unified diff of the YAML, against the same version as `changes`."""
    pending: Item | None
    """The approval, or the acceptance of partial completion, that it waits for."""
    phases: list[PhaseView]
    missing_outputs: list[str]
    unresolved: list[Finding]


@dataclass(kw_only=True)
class PlanState:
    plan_mode: bool
    plan: WorkflowView | None
    teams: list[WorkflowView]


@dataclass(kw_only=True)
class WorkflowProgress:
    goes_on: bool
    """It is running, or will resume once a revision is approved."""
    tracks: dict[TrackStatus, int]


@dataclass(kw_only=True)
class PlanResult:
    status: PlanStatus
    reason: str | None = None
    version: int
    results: dict[str, ResultInfo]
    """By delegation id."""
    tracks: dict[str, TrackStatus]
    missing_outputs: list[str]
    unresolved: list[Finding]
    summaries: dict[str, str]
    """By phase id."""
    your_steps: list[StepState] = field(default_factory=list)
    """The steps that the coordinator must do and report with `update_step`."""
    messages: list[Message] = field(default_factory=list)
    """For an agent: its new messages, whose arrival also ends its wait early."""


@dataclass(kw_only=True)
class WorkerPacket:
    run_id: str
    worker_id: str
    controller_runtime: str | None
    platform_adapter: PlatformAdapter
    task_id: str | None
    paper_type: str | None
    topic: str | None
    goal: str | None
    functional_role: str | None
    required_skills: list[str]
    required_mcp: list[str]
    allowed_artifacts: list[str]
    forbidden_artifacts: list[str]
    artifacts_read: list[str]
    artifacts_written: list[str]
    warnings: list[str]
    blocking_issues: list[str]
    status: TrackStatus
    confidence: str | None
    result: ResultInfo | None = None


@dataclass(kw_only=True)
class TeamResult:
    run_id: str
    status: PlanStatus
    reason: str | None
    barrier: BarrierStatus | None
    verdict: ReviewVerdict | None
    adapter: PlatformAdapter
    notes: list[str]
    workers: list[WorkerPacket]
    merge: ResultInfo | None = None
    merge_report: str | None = None
    review_report: str | None = None
    conflict_matrix: list[MatrixRow]
    unresolved: list[Finding]
    canonical: list[CanonicalOutput]
    """The files that were written into the project."""
    messages: list[Message] = field(default_factory=list)
