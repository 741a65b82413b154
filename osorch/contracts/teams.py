"""Tracks, and the worker teams that consist of them."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from osorch.contracts.base import Model
from osorch.contracts.delegation import DelegateRequest, Name
from osorch.contracts.plan_state import MergePolicy, OrchestrationMode, PlatformAdapter

Id = Annotated[str, Field(max_length=100, pattern=r"^\w[\w.-]*$")]
_Underscored = BeforeValidator(lambda v: v.replace("-", "_") if isinstance(v, str) else v)


class TrackStep(Model):
    id: Id
    title: str
    description: str = ""
    outputs: list[str] = Field(default_factory=list)
    """Globs for the files that this step must write."""


class PlanRequest(DelegateRequest):
    """A request inside a plan."""

    files: list[str] = Field(default_factory=list)
    """Input paths. They are stored when the plan is proposed."""

    @property
    def is_code(self) -> bool:
        return self.code is not None or self.notebook is not None


class Reviewer(PlanRequest):
    """Its structured output is `verdict` and `findings`. A `task` extends an agent's prompt."""

    max_corrections: int | None = Field(None, ge=0, le=10)
    """The default is the setting of that name."""
    replay: bool | None = None
    """Run the producer's cells again and compare. The default does so for an agent."""


class Track(PlanRequest):
    """One delegation of a plan, or one worker of a team."""

    id: Id
    steps: list[TrackStep] = Field(default_factory=list)
    needs: list[str] = Field(default_factory=list)
    """Tracks of earlier phases, whose artifacts and structured outputs it receives."""
    delivers: list[str] = Field(default_factory=list)
    """The plan's desired outputs that it is responsible for."""
    required: bool = True
    """False lets the plan continue when this track fails."""
    owner: Literal["child", "coordinator"] = "child"
    review: Reviewer | bool | None = None
    """True selects the default agent. The default is the plan's `review`."""

    goal: str | None = None
    functional_role: str | None = None
    required_skills: list[str] = Field(default_factory=list)
    required_mcp: list[str] = Field(default_factory=list)
    allowed_artifacts: list[str] = Field(default_factory=list)
    """Globs for the files that it may output. An empty list allows any."""
    forbidden_artifacts: list[str] = Field(default_factory=list)
    review_required: bool = True
    """The team's final reviewer also receives this worker's cells and transcript."""
    stop_conditions: list[str] = Field(default_factory=list)


class BarrierRules(Model):
    min_success_ratio: float = Field(1, ge=0, le=1)
    on_failure: Literal["degrade", "block"] = "degrade"


class Merge(PlanRequest):
    agent: Name = "controller"
    """The team's controller runtime, or another backend."""
    policy: MergePolicy = "synthesize_with_conflict_matrix"
    output_artifacts: list[str] = Field(default_factory=list)
    """The canonical outputs: paths in the project, which the merge writes in its workspace."""


class FinalReview(Reviewer):
    reviewer: Name = "independent_runtime_or_worker"
    """Any fresh child, or a backend."""
    gate: Literal["accept_revise_block"] = "accept_revise_block"


class Team(Model):
    """What makes a phase a worker team: a barrier, a merge and a review."""

    orchestration_mode: Annotated[OrchestrationMode, _Underscored] = "delegated_workers"
    controller_runtime: str | None = None
    platform_adapter: Annotated[PlatformAdapter | Literal["auto"], _Underscored] = "generic_prompt"
    strict_adapter: bool = False
    """Fail when `platform_adapter` is unavailable, instead of degrading to generic_prompt."""
    task_id: str | None = None
    paper_type: str | None = None
    topic: str | None = None
    max_workers: int | None = Field(None, ge=1)
    """The maximum number of concurrent workers. The others are queued."""
    barrier_rules: BarrierRules = Field(default_factory=BarrierRules)
    merge: Merge = Field(default_factory=Merge)
    final_review: FinalReview = Field(default_factory=FinalReview)


class SharedInputs(Model):
    """Inputs that every track receives."""

    files: list[str] = Field(default_factory=list)
    artifact_ids: list[str] = Field(default_factory=list)
    inputs: dict[str, str] = Field(default_factory=dict)
    parameters: dict[str, Any] = Field(default_factory=dict)


class WorkerPlan(Team, SharedInputs):
    contract_version: Literal[1] = 1
    task_summary: str | None = None
    workers: list[Track] = Field(min_length=1)


VERDICT_SCHEMA: dict[str, Any] = {
    "type": "object",
    "required": ["verdict"],
    "properties": {
        "verdict": {"enum": ["ACCEPT", "REVISE", "BLOCK"]},
        "findings": {"type": "array", "items": {"type": ["string", "object"]}},
    },
}

_STRING_ARRAY = {"type": "array", "items": {"type": "string"}}
WORKER_SCHEMA: dict[str, Any] = {
    "type": "object",
    "properties": {
        "status": {"enum": ["passed", "failed", "blocked"]},
        "confidence": {"enum": ["high", "medium", "low"]},
        "claims": {"type": "object"},
        "evidence": {"type": "object"},
        "warnings": _STRING_ARRAY,
        "blocking_issues": _STRING_ARRAY,
    },
}
