"""A child's record beside its `Node`: what it was asked, and what came of it."""

from dataclasses import dataclass, field
from typing import Any, Literal

from osorch.contracts.base import RelativePath
from osorch.contracts.delegation import DelegateRequest, Policy
from osorch.contracts.results import (
    ArtifactInfo,
    KernelRecord,
    Node,
    ResultInfo,
    ResultOrigin,
    get_status,
)


@dataclass(kw_only=True)
class Binding:
    """Where an input appears in a child."""

    artifact_id: str
    filename: RelativePath
    variable: str | None = None
    extracted: bool = False
    """The request lists it in `extracted_inputs`."""


@dataclass(kw_only=True)
class PlanLink:
    """The part of a plan or worker team that a child carries out."""

    workflow: str
    version: int
    phase: str | None = None
    track: str | None = None
    steps: list[str] = field(default_factory=list)
    reviews: str | None = None
    """For a reviewer, the id of the session that it reviews."""


@dataclass(kw_only=True)
class Assignment:
    """What a plan or a rerun, and not the caller, adds to a request."""

    role: str | None = None
    leaf: bool = False
    """A leaf cannot delegate and is offered no delegation tools."""
    sections: dict[str, str] = field(default_factory=dict)
    """Additional sections of an agent's prompt, by heading."""
    plan: PlanLink | None = None
    connectors: list[str] = field(default_factory=list)
    """The MCP servers that it may call."""
    untrusted: bool = False
    """Its code is not the user's own, so it requires every confinement property."""
    replay: bool = False
    """Its program is a recorded one, which only the host that started it has in memory."""
    hash_seed: int | None = None


@dataclass(kw_only=True)
class Route:
    """The adapter and model that drive a child. They are fixed before it is created."""

    backend: str
    adapter: str
    agent: bool
    capabilities: list[str]
    model: str | None = None
    provider_id: str | None = None
    reasoning_effort: str | None = None
    agent_profile: str | None = None
    instructions: str | None = None
    decided_by: Literal["request", "profile", "subagent_default", "parent", "first_ready"]


@dataclass(kw_only=True)
class Spec:
    """A request as preflight resolved it. It never changes."""

    request: DelegateRequest
    route: Route
    assignment: Assignment
    inputs: list[Binding]
    """Includes the user's modules."""
    notebook_id: str | None = None
    kernel: str | None = None
    caller: str
    """The key of the `CallerEnvironment` in which it works."""
    environment: str
    """The digest of the `Environment` at preflight."""
    reuse_key: str


@dataclass(kw_only=True)
class Outcome:
    response: str | None = None
    structured_output: Any = None
    structured_output_satisfied: bool | None = None
    structured_output_origin: ResultOrigin | None = None
    unsupported_numbers: list[str] = field(default_factory=list)
    artifact_ids: list[str] = field(default_factory=list)
    """The files that it left at its end."""
    notebook_id: str | None = None
    """The artifact of its executed notebook, in the store."""
    error: str | None = None
    warnings: list[str] = field(default_factory=list)
    kernel: KernelRecord | None = None


@dataclass(kw_only=True)
class Batch:
    id: str
    parent_id: str
    key: str | None
    fingerprint: str
    """The digest of the call, which a repeated `key` must match."""
    policy: Policy
    quorum: int
    children: list[str]
    reused: list[str]
    created: float


def build_child_result(
    node: Node,
    outcome: Outcome,
    artifacts: list[ArtifactInfo],
    notebook: ArtifactInfo | None = None,
) -> ResultInfo:
    return ResultInfo(
        child_session_id=node.id,
        name=node.name,
        status=get_status(node.state),
        state=node.state,
        response=outcome.response,
        structured_output=outcome.structured_output,
        structured_output_satisfied=outcome.structured_output_satisfied,
        structured_output_origin=outcome.structured_output_origin,
        unsupported_numbers=outcome.unsupported_numbers,
        artifact_ids=outcome.artifact_ids,
        artifacts=artifacts,
        notebook=notebook,
        error=outcome.error,
        failure=node.failure,
        warnings=outcome.warnings,
        usage=node.usage,
        seed=node.seed,
        backend=node.backend,
        model=node.model,
        attempt=node.attempt,
    )
