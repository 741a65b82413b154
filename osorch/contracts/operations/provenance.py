"""Operations that export a run, trace its artifacts and execute an export again."""

from dataclasses import dataclass
from typing import Any

from pydantic import Field

from osorch.contracts.base import Model
from osorch.contracts.execution import CallerEnvironment
from osorch.contracts.manifest import Manifest, Rerun, Tolerance
from osorch.contracts.transcript import AwaitedChildren


class Export(Model):
    """Write the session's run as a directory or .zip that can be rerun without a model."""

    path: str = Field(min_length=1)
    children: list[str] | None = None
    """Only these, with their dependencies. The default is the whole run."""
    withhold: list[str] = Field(default_factory=list)
    """Names or globs of artifacts of which only the hash is exported."""
    withhold_inputs: bool = False
    """Withhold all the data that the root passed to children."""


class RerunExport(Model):
    """Execute an export again, confined, and compare. With a change, only what depends on it."""

    path: str = Field(min_length=1)
    output: str = Field(min_length=1)
    """Where the result is written, as an export."""
    parameters: dict[str, Any] = Field(default_factory=dict)
    """By NAME for every child that has it, or by CHILD.NAME for one."""
    inputs: dict[str, str] = Field(default_factory=dict)
    """The path of the new content of each named input."""
    tolerance: Tolerance = Field(default_factory=Tolerance)
    allow_network: bool = False
    """Give the network to the children that had it."""
    fresh_env: bool = False
    """Build each recorded Python environment, and run there."""
    kernels: dict[str, str] = Field(default_factory=dict)
    """The kernelspec to use in place of each recorded one."""
    environment: CallerEnvironment | None = None


class TraceArtifact(Model):
    """Describe an artifact with its whole lineage."""

    artifact: str
    """An id, a SHA-256 hash, or a name; of several, the newest."""


class RecordRoot(Model):
    """Record the root's own code, and the files that it has read."""

    cells: dict[str, str] = Field(default_factory=dict)
    """Sources by stable keys, in execution order."""
    read: list[str] = Field(default_factory=list)
    """Paths."""
    made: str | None = None
    """The id of an artifact that the root has just computed and added."""
    awaited: AwaitedChildren | None = None
    """Kept in the root's transcript, where a restarted kernel finds it."""


@dataclass(kw_only=True)
class ExportSummary:
    path: str
    children: int
    artifacts: int
    withheld: list[str]
    warnings: list[str]


class RerunResult(Rerun):
    path: str
    """The export that it wrote."""
    warnings: list[str]


class Lineage(Model):
    artifact: str
    manifest: Manifest
