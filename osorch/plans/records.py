"""The stored documents of a workflow, apart from its claims. Field names are stored keys."""

from functools import cached_property
from itertools import groupby
from operator import attrgetter
from typing import Any

from pydantic import Field

from osorch.contracts.base import Model
from osorch.contracts.plan_state import PlanStatus, PlanVersion, TeamState, TrackRole, TrackStatus
from osorch.contracts.plans import ResearchPlan
from osorch.contracts.teams import Team, Track
from osorch.rules.naming import to_variable_name
from osorch.store.codec import hash_json

# Stored files count by their content, because the same file can be stored under a new id.
_STORED_FIELDS = {"inputs", "notebook"}
# A new request field must not change stored digests. If it is set, `request` or `check` has it.
_NEW_FIELDS = {"extracted_inputs": True}
_DIGEST_EXCLUSIONS: Any = {
    "track": {"required": True, "review": _NEW_FIELDS, **_NEW_FIELDS},
    "request": _STORED_FIELDS,
    "check": {"request": _STORED_FIELDS},
}


class ReviewSettings(Model):
    request: dict[str, Any] | None = None
    """The reviewer's request. If it is None, only the host checks the result."""
    max_corrections: int | None = None
    replay: bool | None = None


class Job(Model):
    """A compiled track, worker or merge: its files, code and backend as the user approves them."""

    track: Track
    phase_id: str
    role: TrackRole = "track"
    request: dict[str, Any] = Field(default_factory=dict)
    """The fields of its `DelegateRequest` that are set."""
    check: ReviewSettings = Field(default_factory=ReviewSettings)
    sections: dict[str, str] = Field(default_factory=dict)
    leaf: bool = False
    barred: tuple[TrackStatus, str] | None = None
    """For a job that must not start, its status and the reason."""
    contents: dict[str, str] = Field(default_factory=dict)
    """The hash of each of its inputs, and of its reviewer's."""
    digest: str = ""

    @property
    def id(self) -> str:
        return self.track.id

    @property
    def name(self) -> str:
        return self.track.name or self.track.id

    def compute_digest(self, team: Team | None, state: TeamState | None) -> str:
        """Hash all that determines the result. For a merge, that includes its team's barrier."""
        identity = self.model_dump(mode="json", exclude=_DIGEST_EXCLUSIONS) | {"digest": ""}
        barrier = repr([team.barrier_rules, state]) if team and self.role == "merge" else ""
        return hash_json([identity, barrier])


class CompiledVersion(Model):
    record: PlanVersion
    data: dict[str, Any]
    """The plan as it was submitted."""
    text: str
    diff: str = ""
    plan: ResearchPlan
    jobs: list[Job]
    teams: dict[str, TeamState]
    """The initial state of each team, by phase id."""
    untrusted: bool
    caller: str
    """The key of the environment in which it was proposed."""
    mark: str
    """The install secret of the host that compiled it. No other host trusts `caller`'s paths."""

    @cached_property
    def jobs_by_id(self) -> dict[str, Job]:
        return {job.id: job for job in self.jobs}

    @cached_property
    def jobs_by_phase(self) -> dict[str, list[Job]]:
        return {key: list(jobs) for key, jobs in groupby(self.jobs, attrgetter("phase_id"))}

    @cached_property
    def coordinator_jobs(self) -> list[Job]:
        return [job for job in self.jobs if job.track.owner == "coordinator"]


class PhaseState(Model):
    digests: list[str]
    """The digests of its jobs."""
    summary: str | None = None
    shortfall: str | None = None
    """Why it blocks the later phases."""
    accepted: bool = False
    """The user has accepted partial completion."""
    team: TeamState | None = None

    @property
    def is_complete(self) -> bool:
        return self.summary is not None and (self.accepted or not self.shortfall)


class WorkflowHeader(Model):
    id: str
    version: int = 0
    status: PlanStatus = "approved"
    """The status of its execution, regardless of whether the current version is approved."""
    reason: str | None = None
    phases: dict[str, PhaseState] = Field(default_factory=dict)
    partial_item: str | None = None
    """The pending item that asks the user to accept partial completion."""
    fingerprint: str | None = None


def get_result_variable(track_id: str) -> str:
    return f"{to_variable_name(track_id)}_result"
