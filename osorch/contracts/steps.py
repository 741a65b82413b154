"""A program: the typed steps that a session executes, in order."""

from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import Field

from osorch.contracts.base import RelativePath, Time
from osorch.contracts.execution import ExitStatus


@dataclass(kw_only=True)
class BaseStep:
    number: int | None = None
    """Its entry in the session's transcript. None if it has none, or was never reached."""


@dataclass(kw_only=True)
class ExecutedStep(BaseStep):
    status: ExitStatus | None = None
    """How it ended in the recorded run."""
    seconds: Time = 0


@dataclass(kw_only=True)
class CellStep(ExecutedStep):
    """Execute `source`."""

    kind: Literal["cell"] = "cell"
    source: str
    may_fail: bool = False
    """The program continues if this cell fails."""
    capture: bool = False
    """Its value is captured, with frames and arrays written to files."""
    result: bool = False
    """That value is the structured output."""


@dataclass(kw_only=True)
class ParametersStep(ExecutedStep):
    """Assign the session's parameters here, as papermill would, and not before the first step."""

    kind: Literal["parameters"] = "parameters"


@dataclass(kw_only=True)
class TextStep(BaseStep):
    """A notebook's Markdown cell."""

    kind: Literal["text"] = "text"
    source: str


@dataclass(kw_only=True)
class AuthoredStep(BaseStep):
    """Write `source` to `filename`. Without an artifact, remove that file."""

    kind: Literal["authored"] = "authored"
    artifact_id: str | None
    filename: RelativePath
    source: str = ""


@dataclass(kw_only=True)
class InputStep(BaseStep):
    """Receive an artifact as `filename` and `variable`."""

    kind: Literal["input"] = "input"
    artifact_id: str
    filename: RelativePath
    variable: str | None = None
    child_id: str | None = None
    """The collected child that produced it."""


@dataclass(kw_only=True)
class KeepStep(BaseStep):
    """Store the current content of `filename` as the artifact."""

    kind: Literal["keep"] = "keep"
    artifact_id: str
    filename: RelativePath


@dataclass(kw_only=True)
class DelegateStep(BaseStep):
    """Start `children`. With `from_kernel`, a cell makes that call itself."""

    kind: Literal["delegate"] = "delegate"
    children: list[str]
    from_kernel: bool = False


@dataclass(kw_only=True)
class RestartStep(BaseStep):
    """Delete every variable, retain the files, and seed again."""

    kind: Literal["restart"] = "restart"


ArtifactStep = AuthoredStep | InputStep | KeepStep
Step = Annotated[
    CellStep | ParametersStep | TextStep | ArtifactStep | DelegateStep | RestartStep,
    Field(discriminator="kind"),
]
