"""The plan records of an export: those of the store, extended with their links in the manifest."""

from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from pydantic import Field

from osorch.contracts import plan_state
from osorch.contracts.base import Time
from osorch.contracts.plan_state import PLAN_WORKFLOW_ID, PlanStatus, TrackStatus


@dataclass(kw_only=True)
class TeamRecord(plan_state.TeamState):
    stale: bool = False
    """A rerun changed the inputs or results of a worker or of the merge."""


@dataclass(kw_only=True)
class PlanVersionRecord(plan_state.BasePlanVersion):
    workflow: str = PLAN_WORKFLOW_ID
    """`plan` for the run's plan, or the id of a worker team."""
    number: Annotated[int, Field(alias="version")]
    item_id: Annotated[str | None, Field(alias="approval")]  # type: ignore[assignment]
    """The id of its approval. Null for a team that requires none."""
    created: Time
    title: str
    plan: dict[str, Any]
    outcome: PlanStatus | None = None
    """For the current version, the status of its execution."""
    missing_outputs: list[str] = field(default_factory=list)
    teams: dict[str, TeamRecord] = field(default_factory=dict)
    """By phase id."""


@dataclass(kw_only=True)
class PlanStepRecord(plan_state.StepState):
    workflow: str
    phase_id: Annotated[str, Field(alias="phase")]
    track_id: Annotated[str, Field(alias="track")]
    sessions: list[str] = field(default_factory=list)
    artifact_ids: list[str] = field(default_factory=list)


@dataclass(kw_only=True)
class ClaimRecord(plan_state.BaseClaim):
    """One session's ownership of one track."""

    workflow: str
    phase_id: Annotated[str, Field(alias="phase")]
    track_id: Annotated[str, Field(alias="track")]
    status: TrackStatus | Literal["superseded"]
    stale: bool = False
    """A rerun changed its session's inputs or results, so `status` refers to the earlier ones."""


@dataclass(kw_only=True)
class ReviewRecord(plan_state.Review):
    """One round of review: the host's findings, then a reviewer's."""

    reviewer_id: Annotated[str | None, Field(alias="session")] = None
    """None for the host's own checks."""
    claim: str
    reviewed: list[str]
    stale: bool = False
    """A rerun changed the reviewed results, so `verdict` and `findings` refer to earlier ones."""
