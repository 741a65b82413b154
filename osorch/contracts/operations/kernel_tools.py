"""Operations with which an agent computes in its own kernel."""

from osorch.contracts.base import Model
from osorch.contracts.operations.delegation import Seconds


class RunCell(Model):
    """Run code in your own Jupyter kernel. Variables persist between cells."""

    code: str
    timeout: Seconds | None = None
    """Seconds to wait. A cell that takes longer keeps running: follow it with poll_cell."""


class PollCell(Model):
    """Wait for the cell that is still running, or interrupt it."""

    interrupt: bool = False
    timeout: Seconds | None = None


class WriteFile(Model):
    """Write a text file in your working directory. It is recorded as authored, not computed."""

    path: str
    content: str


class SubmitResult(Model):
    """Evaluate an expression in your kernel and submit its value as your structured output."""

    expression: str
