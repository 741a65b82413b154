"""Where a child's code runs, and the record of what it did there."""

from typing import Any, Literal

from pydantic import ByteSize, Field

from osorch.contracts.base import Model

ExitStatus = Literal["ok", "error", "interrupted", "died"]


class CallerEnvironment(Model):
    """The calling kernel, as much of it as a child needs to work the same way."""

    python: str
    """The interpreter's path."""
    directory: str
    """The working directory, where the caller's own modules and notebooks are found."""
    sys_path: list[str] = Field(default_factory=list)
    variables: dict[str, str] = Field(default_factory=dict)
    """The allow-listed environment variables."""


class Resources(Model):
    """What a child reserves while it runs."""

    cpus: int | None = Field(default=None, ge=1, strict=True)
    """Cores to reserve, and the thread count of numerical libraries (otherwise one)."""
    memory: ByteSize | None = Field(default=None, gt=0)
    """Bytes, or text such as "4GiB". A child that uses more fails."""
    gpus: int = Field(default=0, ge=0, strict=True)
    """GPUs to reserve. A child sees no others."""


class Package(Model):
    name: str
    version: str
    manager: Literal["pip", "conda", "r"]
    build: str | None = None
    editable: bool = False


class Environment(Model):
    """The software of a kernel. It holds no path or user name, so it can be exported."""

    digest: str
    """Equal for equal software and equal result-affecting variables."""
    kernel: str | None
    """The kernelspec's name, or None for the caller's own interpreter."""
    language: str
    language_version: str
    platform: str
    hash_seed: int | None = None
    variables: dict[str, str] = Field(default_factory=dict)
    """Variables that can change a result, such as TZ and LANG."""
    packages: list[Package] = Field(default_factory=list)


class Cell(Model):
    """One executed cell."""

    source: str
    status: ExitStatus = "ok"
    error: str | None = None
    """The plain-text traceback or cause of death, with a hint if confinement caused it."""
    outputs: list[dict[str, Any]] = Field(default_factory=list)
    """Valid nbformat 4 outputs."""
    execution_count: int | None = None
    # With `int`, the stored 0 of a cell that never ended is read back unchanged.
    started: int | float = 0
    seconds: int | float = 0
    files: list[str] = Field(default_factory=list)
    """The workspace files that it wrote."""
    failed_commands: list[str] = Field(default_factory=list)
    """Each `!command` that failed, with its exit status."""
    exited: bool = False
    """It called `sys.exit(0)`, which ends a program with success."""
    truncated: bool = False
    displays: dict[str, list[int]] = Field(default_factory=dict)
    """For each display id, the indexes in `outputs` that show it."""
    display_updates: dict[str, dict[str, Any]] = Field(default_factory=dict)
    """New `data` and `metadata` for displays of earlier cells."""
    widgets: dict[str, Any] = Field(default_factory=dict)
    """The ipywidgets models that it made or changed, by id."""


class CapturedValue(Model):
    """The value of an expression as JSON, with its frames and arrays written to the workspace."""

    value: Any = None
    """Each frame or array stands as `{"$artifact": FILENAME}`."""
    formats: dict[str, str] = Field(default_factory=dict)
    """The value format of each such file."""
    problem: str | None = None
    """Why the value has no JSON form, if it has none."""
