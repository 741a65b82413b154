"""Operations that start, monitor and stop children."""

from typing import Annotated, Any, Literal

from pydantic import Field, WithJsonSchema

from osorch.contracts import limits
from osorch.contracts.base import Model
from osorch.contracts.delegation import Budget, Policy
from osorch.contracts.execution import CallerEnvironment
from osorch.contracts.results import RootKind

Seconds = Annotated[float, Field(ge=0, allow_inf_nan=False)]
DescendantPolicy = Literal["stop", "finish", "keep"]


class OpenSession(Model):
    """Open the named session, else the notebook's run, else a new run."""

    session_id: str | None = None
    kind: RootKind = "script"
    name: str | None = Field(None, max_length=1000)
    notebook: str | None = None
    """The notebook's path, by which it finds its run again."""
    fresh: bool = False
    """Start a new run even though the notebook has one."""
    environment: CallerEnvironment | None = None
    budget: Budget | None = None


class LendCredentials(Model):
    """Give the host model keys for this run's agents. It keeps them in memory only."""

    credentials: dict[str, str]


class WaitOptions(Model):
    wait: bool = True
    timeout: Seconds | None = None
    """Return after this many seconds; unfinished children are returned as running."""


class Delegate(WaitOptions):
    """Start children in parallel. If any request is invalid, none starts."""

    # Checked one by one at preflight, so that every error has an index.
    requests: list[Annotated[Any, WithJsonSchema({"type": "object", "title": "DelegateRequest"})]]
    policy: Policy = "best_effort"
    """fail_fast stops the rest after one failure; quorum, once enough have succeeded."""
    quorum: int | None = Field(None, ge=1)
    """How many must succeed. The default is more than half."""
    idempotency_key: str | None = Field(None, max_length=limits.NAME_CHARACTERS)
    """Repeating a call with the same key returns the same children."""
    reuse: bool = False
    """Return an earlier child with the same code, inputs, parameters, seed and environment."""
    environment: CallerEnvironment | None = None
    """The caller's environment now. It is ignored unless the caller is the user."""


class Retry(WaitOptions):
    """Run the failed ones among these children again, as new attempts."""

    children: list[str]
    environment: CallerEnvironment | None = None


class Collect(Model):
    """Wait for children and return their results."""

    children: list[str] | None = None
    """Ids or names. The default is every direct child."""
    timeout: Seconds | None = None


class WatchProgress(Model):
    """Count children by state, once all have ended or the timeout has passed."""

    children: list[str]
    timeout: Seconds = 0


class Children(Model):
    """List the direct children, without their payloads."""


class StopChild(Model):
    """Stop children and end their processes. One that has ended is left as it is."""

    children: list[str]
    reason: str | None = Field(None, max_length=limits.MESSAGE_CHARACTERS)
    descendants: DescendantPolicy = "stop"
    """Stop them too; let them finish and notify the run; or just keep them collectable."""


class SendMessage(Model):
    """Send a message to a direct child or to "parent". A message never approves anything."""

    target: str
    message: str = Field(min_length=1, max_length=limits.MESSAGE_CHARACTERS)
    kind: Literal["steer", "clarify", "resume", "report", "question", "coordinate"] | None = None
    """To a child: steer, clarify or resume. To the parent: report, question or coordinate."""


class ReadMessages(Model):
    """Take the messages that have arrived, waiting up to the timeout for one."""

    timeout: Seconds | None = 0


class DelegationStats(Model):
    """Count the children, and show the limits and what is left of the budget."""
