"""A research plan: phases that run in order, each with tracks that run concurrently."""

from typing import Literal

from pydantic import Field

from osorch.contracts.base import Model
from osorch.contracts.teams import Id, Reviewer, SharedInputs, Team, Track


class Feasibility(Model):
    confidence: Literal["high", "medium", "low"]
    rationale: str


class Phase(Model):
    id: Id
    name: str | None = None
    synthesis: bool = False
    """Its tracks receive every earlier track's results, unless they list their `needs`."""
    team: Team | None = None
    delegations: list[Track] = Field(min_length=1)

    @property
    def merge_id(self) -> str:
        return f"{self.id}-merge"

    @property
    def result_ids(self) -> list[str]:
        """The ids that later phases may list in `needs`. A team exposes only its merge."""
        return [self.merge_id] if self.team else [track.id for track in self.delegations]


class ResearchPlan(SharedInputs):
    version: Literal[1] = 1
    """The version of this format. The host numbers a plan's revisions."""
    task_summary: str = Field(min_length=1)
    feasibility: Feasibility | None = None
    """Required in a plan that an agent proposes."""
    desired_outputs: list[str] = Field(default_factory=list)
    """File names or globs. Anything else needs a track that `delivers` it."""
    review: Reviewer | bool = False
    """The reviewer of each track that names none."""
    phases: list[Phase] = Field(min_length=1)
