"""What the service requires of the packages above it, which implement these protocols."""

from dataclasses import dataclass, field
from typing import Protocol

from osorch.contracts.manifest import SessionRecord
from osorch.contracts.operations.delegation import Delegate
from osorch.contracts.results import ArtifactInfo, Node
from osorch.contracts.steps import DelegateStep, InputStep, KeepStep
from osorch.contracts.transcript import ReceivedInput


class WorkPolicy(Protocol):
    """Plan Mode's restrictions on work."""

    def must_wait(self, node: Node) -> bool:
        """Whether this child must be parked until the user approves a plan."""

    def check_may_work(self, node: Node) -> None:
        """Raise `Conflict` if this session may neither delegate nor compute now."""


class RecordedChildren(Protocol):
    """Supplies the children and later inputs of the replayed session `parent`."""

    def start_children(self, parent: Node, step: DelegateStep) -> None: ...

    async def resolve_call(self, parent: Node, call: Delegate, *, is_retry: bool) -> list[Node]:
        """Return the children for a call that the session's own kernel makes."""

    async def get_input(self, parent: Node, step: InputStep) -> ReceivedInput: ...

    def keep_artifact(self, step: KeepStep, artifact: ArtifactInfo) -> None: ...

    async def wait_for_children(self) -> None: ...


@dataclass
class Replay:
    """A recorded program to execute in place of a request's code."""

    session: SessionRecord
    children: RecordedChildren
    differences: list[str] = field(default_factory=list)
    """The executor adds each departure from the recorded control flow."""
