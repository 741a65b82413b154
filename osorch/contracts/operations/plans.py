"""Operations on plans and worker teams."""

from typing import Any, Literal

from pydantic import Field

from osorch.contracts import limits
from osorch.contracts.base import Model
from osorch.contracts.execution import CallerEnvironment
from osorch.contracts.operations.delegation import Seconds, WaitOptions
from osorch.contracts.plan_state import PLAN_WORKFLOW_ID
from osorch.contracts.teams import SharedInputs


class SetPlanMode(Model):
    """Turn Plan Mode on or off. While it is on, nothing runs without an approved plan."""

    on: bool


class DraftPlan(Model):
    """Turn Plan Mode on, and start an agent that proposes a plan, or revises the current one."""

    request: dict[str, Any]
    """A request whose `task` is the question."""
    idempotency_key: str | None = Field(None, max_length=limits.NAME_CHARACTERS)
    environment: CallerEnvironment | None = None


class ProposePlan(Model):
    """Propose a plan or a revision. Nothing runs until the user approves it."""

    plan: dict[str, Any] | str
    """{task_summary, feasibility: {confidence: high|medium|low, rationale}, desired_outputs: [file
    names], phases: [{id, name, delegations: [{id, name, steps: [{id, title, description}], needs:
    [earlier ids], and any delegate field}]}]}, or the same as YAML."""
    shared: SharedInputs | None = None
    """Additional inputs for every track."""
    base_version: int | None = None
    """The version that you edited. The call is rejected if a newer one exists."""
    environment: CallerEnvironment | None = None


class RunPlan(WaitOptions):
    """Run the approved plan or continue it, and return its results so far."""

    retry: bool = False
    """Run the tracks that did not pass again."""
    environment: CallerEnvironment | None = None


class CollectPlan(Model):
    """Wait while the plan runs, and return its results so far. It starts nothing."""

    timeout: Seconds | None = None


class WatchWorkflow(Model):
    """Wait while a plan or a team runs, and count its tracks by status."""

    workflow: str = PLAN_WORKFLOW_ID
    timeout: Seconds | None = None


class AcceptPartial(Model):
    """Continue without the current phase's unfinished or failed tracks, and stop running ones."""


class StopPlan(Model):
    """Stop a plan or a team with its children. Finished tracks are kept."""

    workflow: str = PLAN_WORKFLOW_ID
    """The plan, or the run_id of a team."""


class UpdateStep(Model):
    """Report progress on one of your own steps, by its exact id."""

    step_id: str
    status: Literal["running", "completed", "failed", "skipped"] = "completed"
    note: str | None = Field(None, max_length=2000)


class GetPlanState(Model):
    """Return the whole state of the run's plan and worker teams."""


class RunWorkers(WaitOptions):
    """Run a worker team: workers in parallel, a barrier, a merge and an independent review."""

    worker_plan: dict[str, Any] | str
    """{workers: [{id, goal, and any delegate field}], barrier_rules: {min_success_ratio}, merge:
    {policy, output_artifacts}, final_review}, or the same as YAML."""
    overrides: dict[str, Any] = Field(default_factory=dict)
    """Top-level fields to replace, such as platform_adapter or max_workers."""
    shared: SharedInputs | None = None
    """Additional inputs for every worker."""
    idempotency_key: str | None = Field(None, max_length=limits.NAME_CHARACTERS)
    """An agent that repeats a call gets the same team back. A new key starts another."""
    environment: CallerEnvironment | None = None


class CollectWorkers(Model):
    """Wait for a worker team and return its result."""

    run_id: str
    timeout: Seconds | None = None


class UseConnector(Model):
    """Call a tool of one of your MCP servers. Its answer also becomes a variable in your kernel."""

    server: str
    tool: str
    arguments: dict[str, Any] = Field(default_factory=dict)
