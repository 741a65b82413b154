"""A transcript: the entries of everything that a session did and received, numbered from 0."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from pydantic import Field

from osorch.contracts.execution import Cell
from osorch.contracts.records import Binding
from osorch.contracts.results import KernelRecord, ResultOrigin, TaggedEntry

EventKind = Literal[
    "message",
    "reasoning",
    "plan",
    "tool_start",
    "tool_update",
    "tool_end",
    "permission",
    "usage",
    "warning",
    "error",
    "completed",
]
"""The kinds of a backend's `RuntimeEvent`. `plan` is an agent's own to-do list."""


class ExecutedCell(Cell):
    origin: int | None = None
    """Its index in the notebook that the child executes."""
    formats: dict[str, str] | None = None
    """If its value was captured: the value format of each file that holds a part of it."""


@dataclass(kw_only=True)
class AuthoredFile:
    filename: str
    artifact_id: str | None
    """None for a removal."""


@dataclass(kw_only=True)
class AddedFile:
    """A file of the workspace that the session stored with its content at that time."""

    filename: str
    artifact_id: str


@dataclass(kw_only=True)
class ReceivedInput(Binding):
    """An input that arrived after the session had started."""

    child_id: str | None = None
    connector: str | None = None
    mirrors_project: bool = False
    """A coordinator added it from the project, and it has the same path in the workspace."""


@dataclass(kw_only=True)
class StartedChildren:
    children: list[str]
    from_kernel: bool


@dataclass(kw_only=True)
class AwaitedChildren:
    """The name of a `%delegate`, and the `-o` variables that wait for its children."""

    name: str | None
    children: list[str]
    variables: list[str]
    many: bool
    keyed: bool


@dataclass(kw_only=True)
class SubmittedResult:
    """The entry's text is the expression."""

    origin: ResultOrigin | None
    cell: int | None
    """The number of the entry that evaluated it."""
    value: Any


@dataclass(kw_only=True)
class DirectoryChanges:
    """The changes to extracted inputs that leave no artifact."""

    removed: list[str] = field(default_factory=list)
    created_directories: list[str] = field(default_factory=list)


@dataclass(kw_only=True)
class PromptReason:
    """The entry's text is what the host sent to an agent."""

    reason: str


@dataclass(kw_only=True)
class MessageNote:
    sender_id: str
    sender_name: str
    recipient_id: str
    kind: str


@dataclass(kw_only=True)
class DecisionNote:
    kind: Literal["decision"] = "decision"
    item_id: str
    answer: str | None


EntryData = (
    KernelRecord
    | ExecutedCell
    | AuthoredFile
    | AddedFile
    | ReceivedInput
    | StartedChildren
    | AwaitedChildren
    | SubmittedResult
    | DirectoryChanges
    | PromptReason
    | MessageNote
    | DecisionNote
)


CellEntry = TaggedEntry[Literal["cell"], ExecutedCell]
Entry = Annotated[
    TaggedEntry[Literal["kernel"], KernelRecord]
    | CellEntry
    | TaggedEntry[Literal["authored"], AuthoredFile]
    | TaggedEntry[Literal["added"], AddedFile]
    | TaggedEntry[Literal["input"], ReceivedInput]
    | TaggedEntry[Literal["delegated"], StartedChildren]
    | TaggedEntry[Literal["awaited"], AwaitedChildren]
    | TaggedEntry[Literal["result"], SubmittedResult]
    | TaggedEntry[Literal["directory_changes"], DirectoryChanges]
    | TaggedEntry[Literal["prompt"], PromptReason]
    | TaggedEntry[Literal["note"], MessageNote | DecisionNote]
    | TaggedEntry[EventKind, dict[str, Any]],
    Field(discriminator="kind"),
]
"""Comparing `kind` narrows the type of `data`."""


def list_cells(entries: Iterable[Entry]) -> list[ExecutedCell]:
    return [entry.data for entry in entries if entry.kind == "cell"]


@dataclass(kw_only=True)
class Transcript:
    entries: list[Entry]
    next: int
    """Pass this as `start` for the next page."""
    more: bool
    running_cell: Cell | None = None


@dataclass(kw_only=True)
class CellStatus:
    """A cell of the caller's own kernel, which may still be running."""

    finished: bool
    cell: Cell
