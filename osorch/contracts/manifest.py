"""An export's `manifest.json`. These models are the source of its published JSON Schema.

Sessions and artifacts are the store's records, extended with their provenance. They refer to each
other by id. Paths are relative to the export's directory.
"""

from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, ConfigDict, Field

from osorch.contracts.base import Model, RelativePath, Sha256, Time
from osorch.contracts.execution import Environment, Resources
from osorch.contracts.plan_records import (
    ClaimRecord,
    PlanStepRecord,
    PlanVersionRecord,
    ReviewRecord,
)
from osorch.contracts.records import Binding, Outcome, PlanLink
from osorch.contracts.results import ArtifactInfo, Item, Node, ResultOrigin, Usage, ValueFormat
from osorch.contracts.steps import Step

FORMAT_VERSION = 2
MANIFEST_FILE = "manifest.json"
PLAN_NOTEBOOK_FILE = "plan.ipynb"
SCHEMA_FILE = "manifest.schema.json"

_JSON_KEYS = {
    "parent_id": "parent",
    "session_id": "session",
    "child_id": "child",
    "artifact_id": "artifact",
    "artifact_ids": "artifacts",
}
"""The published keys of these attributes, in every dataclass that a `Manifest` contains."""


def _check_usage(usage: Usage) -> Usage:
    if not all(abs(amount or 0) < 2**63 for amount in vars(usage).values()):
        raise ValueError("an amount is too large, or is not a number")
    return usage


RerunVerdict = Literal["identical", "equivalent", "different", "stale", "failed"]
ArtifactVerdict = Literal[
    "identical", "equivalent", "different", "stale", "copied", "missing", "new"
]


class Tolerance(Model):
    """Two numbers are equivalent if `|new - old| <= absolute + relative * |old|`."""

    relative: float = Field(default=1e-9, ge=0, allow_inf_nan=False)
    absolute: float = Field(default=0, ge=0, allow_inf_nan=False)


class ValueSource(Model):
    """A possible source of a value that the root computed."""

    kind: Literal["file", "artifact", "session", "sessions"]
    reference: str
    """A file's name or an id. `sessions` means the root's children up to and including that one."""
    sha256: Sha256 | None = None
    """A file's hash when the root read it. The file itself is not exported."""
    key: str | None = None
    """Narrows a session to the part of its structured output under this key."""
    changed: bool = False
    """A rerun detected a change to it."""


@dataclass(kw_only=True)
class PlanStepLink:
    """The step of a plan that produced an artifact."""

    workflow: str
    phase: str
    delegation: str
    step: str | None


@dataclass(kw_only=True)
class ArtifactRecord(ArtifactInfo):
    """One version of a file, directory or value."""

    filename: RelativePath
    format: ValueFormat | None = None
    sha256: Sha256
    size: Annotated[int, Field(ge=0, lt=2**63)]
    created: Time
    path: RelativePath | None = None
    """Its location in the export. None if it is withheld."""
    withheld: str | None = None
    """Why the export has only its hash."""
    holds_result: bool = False
    """It is its session's structured output, as another session received it."""
    kernel: str | None = None
    seed: int | None = None
    inputs: list[str] = field(default_factory=list)
    """The artifacts that its session had received when it wrote this one."""
    sources: list[ValueSource] = field(default_factory=list)
    """For a value that the root computed, its possible sources."""
    plan: PlanStepLink | None = None
    stale: bool = False
    """One of its sources has changed, and it could not be computed again."""


@dataclass(kw_only=True)
class SessionRecord(Node, Outcome):
    """The root or a child: its request, its program and its outcome."""

    seed: Annotated[int, Field(ge=0, lt=2**31)] | None = None
    usage: Annotated[Usage, AfterValidator(_check_usage)] = field(default_factory=Usage)
    """Excludes its descendants. None means unknown."""
    created: Time
    started: Time | None = None
    ended: Time | None = None
    plan: PlanLink | None = None

    task: str | None = None
    context_summary: str | None = None
    parameters: dict[str, Any] = field(default_factory=dict)
    declared_parameters: list[str] = field(default_factory=list)
    """The names to which its notebook gives defaults."""
    frozen_parameters: dict[str, list[ValueSource]] = field(default_factory=dict)
    """The parameters that the root computed, with the possible sources of each."""
    inputs: list[Binding] = field(default_factory=list)
    """The initial inputs. Later ones are steps."""
    output_schema: dict[str, Any] | bool | None = None
    outputs: list[str] | None = None
    resources: Resources = field(default_factory=Resources)
    environment: str | None = None
    """A key of the manifest's `environments`."""

    steps: list[Step] = field(default_factory=list)
    """Its program. The root's cells are displayed and never replayed."""
    not_replayed: str | None = None
    """Why a rerun takes it as recorded, for example because it was stopped."""
    caveats: list[str] = field(default_factory=list)
    """Ways in which a replay cannot be faithful."""
    stale: str | None = None
    """Why its results do not belong to the current inputs."""
    response_stale: bool = False
    """An agent wrote the response about other inputs than the current ones."""
    failed_in_rerun: bool = False
    """The failure is a rerun's, so it is not expected to recur."""

    notebook: RelativePath | None = None
    """The runnable notebook."""
    notebook_code: Sha256 | None = None
    """The hash of that notebook's code, which executing and saving it do not change."""
    record: RelativePath | None = None
    """The faithful notebook: every cell, error, message and tool call. Never a replay's."""
    replay_record: RelativePath | None = None
    """In the result of a rerun, an agent's cells as they executed without the agent."""

    def list_input_ids(self) -> list[str]:
        """Return the ids of its initial inputs and then of its later ones."""
        later_ids = [step.artifact_id for step in self.steps if step.kind == "input"]
        return [binding.artifact_id for binding in self.inputs] + later_ids


@dataclass(kw_only=True)
class Approval(Item):
    created: Time
    decided: Time | None = None


class ArtifactComparison(Model):
    artifact: str | None = None
    """Its id in the rerun's own manifest. None if it is missing."""
    filename: str
    verdict: ArtifactVerdict
    differences: list[str] = Field(default_factory=list)


class ChildComparison(Model):
    session: str
    name: str
    executed: bool
    """False if none of its dependencies changed, or if it is stale."""
    verdict: RerunVerdict
    reason: str | None = None
    """Why it was executed, is stale, or failed."""
    differences: list[str] = Field(default_factory=list)
    """Where its structured output or its control flow differs."""
    artifacts: list[ArtifactComparison] = Field(default_factory=list)
    structured_output: Any = None
    structured_output_origin: ResultOrigin | None = None
    response_stale: bool = False
    unsupported_numbers: list[str] = Field(default_factory=list)


class Rerun(Model):
    """How this export compares with the one that was executed to produce it."""

    of: str
    """That export's id."""
    parameters: dict[str, Any] = Field(default_factory=dict)
    inputs: dict[str, Sha256] = Field(default_factory=dict)
    """The changed inputs, with their new hashes."""
    tolerance: Tolerance = Field(default_factory=Tolerance)
    children: list[ChildComparison] = Field(default_factory=list)
    skipped: dict[str, str] = Field(default_factory=dict)
    """The children that have no verdict, by name, with the reason."""
    environment_differences: list[str] = Field(default_factory=list)


class Manifest(Model):
    """A run of osorch, with all that is required to verify it and execute it again."""

    model_config = ConfigDict(
        alias_generator=lambda name: _JSON_KEYS.get(name, name), serialize_by_alias=True
    )

    format: Literal["osorch-export"] = "osorch-export"
    format_version: int = FORMAT_VERSION
    digest: Sha256 = "0" * 64
    """The hash of this file's bytes, with zeros as this value."""
    id: str
    name: str
    question: str | None = None
    osorch_version: str
    created: Time
    """Seconds since 1970, like every time here."""
    sessions: list[SessionRecord] = Field(min_length=1)
    """The root first, and parents before their children."""
    artifacts: list[ArtifactRecord] = Field(default_factory=list)
    environments: dict[str, Environment] = Field(default_factory=dict)
    approvals: list[Approval] = Field(default_factory=list)
    plans: list[PlanVersionRecord] = Field(default_factory=list)
    steps: list[PlanStepRecord] = Field(default_factory=list)
    claims: list[ClaimRecord] = Field(default_factory=list)
    reviews: list[ReviewRecord] = Field(default_factory=list)
    rerun: Rerun | None = None
    warnings: list[str] = Field(default_factory=list)
    files: dict[RelativePath, Sha256] = Field(default_factory=dict)
    """The hash of every file except this one and the artifacts."""

    @property
    def root(self) -> SessionRecord:
        return self.sessions[0]

    @property
    def children(self) -> list[SessionRecord]:
        """Every descendant of the root."""
        return self.sessions[1:]
