"""Operations with which the user watches runs, decides pending items and maintains the host."""

from pydantic import Field

from osorch.contracts import limits
from osorch.contracts.base import Model
from osorch.contracts.execution import CallerEnvironment
from osorch.contracts.operations.delegation import Seconds


class ListRuns(Model):
    """List the project's runs that have children or decisions, newest first."""

    limit: int = Field(200, ge=1, le=10_000)


class GetTree(Model):
    """Return a run's sessions, or only those that changed after a revision."""

    root_id: str
    after: int = Field(0, ge=0)
    timeout: Seconds = 0
    """How long to wait for a change."""


class Show(Model):
    """Describe one session in full."""

    session: str
    """An id, or the name of a child; of several with that name, the newest."""


class ReadTranscript(Model):
    """Return a page of a session's transcript."""

    session: str
    start: int = Field(0, ge=0)
    limit: int = Field(200, ge=1, le=5000)
    native: bool = False
    """Include each backend's own payloads."""


class ReadEvents(Model):
    """Return the events after a cursor, waiting up to the timeout for one."""

    after: int | None = Field(0, ge=0)
    """None starts from now."""
    root_id: str | None = None
    limit: int = Field(1000, ge=1, le=10_000)
    timeout: Seconds = 0


class ListPending(Model):
    """List what waits for the user: in the calling session's run, or else in the project."""


class Decide(Model):
    """Approve or deny a pending item."""

    item_id: str
    approve: bool
    reason: str | None = Field(None, max_length=limits.MESSAGE_CHARACTERS)


class Answer(Model):
    """Answer a child's question."""

    item_id: str
    text: str = Field(min_length=1, max_length=limits.MESSAGE_CHARACTERS)


class GetStatus(Model):
    """Return the host's identity and load."""


class Doctor(Model):
    """Return this machine's capabilities: confinement, kernels, backends and capacity."""

    credentials: dict[str, str] = Field(default_factory=dict)
    environment: CallerEnvironment | None = None


class RemoveRun(Model):
    """Delete a run's records. `gc` then frees its files."""

    root_id: str
    along_with: list[str] = Field(default_factory=list)
    """Additional runs, which may depend on each other. All are deleted, or none."""


class CollectGarbage(Model):
    """Delete stored files that no run refers to."""


class Shutdown(Model):
    """End the host. It refuses while children run, unless forced, which stops them."""

    force: bool = False
