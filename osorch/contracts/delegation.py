"""A parent's request for a child."""

from typing import Annotated, Any, Literal

from pydantic import Field

from osorch.contracts import limits
from osorch.contracts.base import Model
from osorch.contracts.execution import Resources
from osorch.contracts.results import PermissionProfile

Name = Annotated[str, Field(min_length=1, max_length=limits.NAME_CHARACTERS)]
Glob = Annotated[str, Field(max_length=limits.GLOB_CHARACTERS)]
Policy = Literal["best_effort", "fail_fast", "quorum"]


class Budget(Model):
    """The maximum that a session and all its descendants may spend together."""

    turns: int | None = Field(None, ge=1)
    """Prompts sent to agents, corrections and wake-ups included."""
    seconds: float | None = Field(None, gt=0, allow_inf_nan=False)
    """Working time. Time spent queued, parked or waiting for children is free."""
    tokens: int | None = Field(None, ge=1)
    cost_usd: float | None = Field(None, gt=0, allow_inf_nan=False)
    children: int | None = Field(None, ge=0)

    def get_limits(self) -> dict[str, float]:
        return self.model_dump(exclude_none=True)


class DelegateRequest(Model):
    """One child. It receives what is named here and nothing else."""

    task: str | None = None
    """What an agent is to do. Optional with `code` or `notebook`."""
    name: Name | None = None
    context_summary: str | None = None
    """What the agent should know. It sees nothing of the parent's conversation."""
    code: str | None = None
    """Code to run as one cell, with no model."""
    notebook: str | None = None
    """A notebook or script (.ipynb, .py, .md, .qmd) to run with no model: a path or artifact id."""
    backend: str | None = None
    agent_profile: str | None = None
    """A profile from the `profiles` setting."""
    provider_id: str | None = None
    model: str | None = None
    reasoning_effort: str | None = None
    artifact_ids: list[str] = Field(default_factory=list)
    """Inputs, which appear read-only under their own names."""
    inputs: dict[str, str] = Field(default_factory=dict)
    """Inputs under other names: each name with its artifact id."""
    extracted_inputs: list[str] = Field(default_factory=list)
    """The names of .zip inputs that the code extracts. Members that it leaves are no outputs."""
    parameters: dict[str, Any] = Field(default_factory=dict)
    """JSON values, bound to variables."""
    seed: int | None = Field(None, ge=0, lt=2**31, strict=True)
    kernel: str | None = None
    """A kernelspec's name. The default is the parent's own environment."""
    output_schema: dict[str, Any] | bool | None = None
    """A JSON Schema that the structured output must satisfy."""
    outputs: list[Glob] | None = Field(None, max_length=limits.GLOBS)
    """Globs for the files to keep; each must match. The default keeps every file."""
    permission_profile: PermissionProfile | None = None
    budget: Budget | None = None
    resources: Resources = Field(default_factory=Resources)
    placement: Literal["local", "dask"] = "local"
