"""The `Osorch` settings. The docstring of each is its description in docs/settings.md."""

import os
from typing import Any, Literal

from pydantic import Field

from osorch.contracts.base import Model
from osorch.contracts.delegation import Budget
from osorch.contracts.results import PermissionProfile


class Profile(Model):
    """A named role, and how to choose an agent for it."""

    backend: str | list[str] = Field(default_factory=list)
    """One backend, or several in order of preference. None named means any."""
    requires: list[str] = Field(default_factory=list)
    """Capabilities that the backend must have."""
    provider_id: str | None = None
    model: str | None = None
    reasoning_effort: str | None = None
    instructions: str | None = None
    permission_profile: PermissionProfile | None = None
    """The maximum permission of a child with this profile."""
    budget: Budget | None = None
    subagent_profile: str | None = None
    """The profile of its children, where they choose none."""


def count_usable_cpus() -> int:
    return os.process_cpu_count() or 1


class Settings(Model):
    max_depth: int = Field(3, ge=1)
    """How deeply children nest. A root's own children are at depth 1."""
    max_fan_out: int = Field(10_000, ge=1)
    """The maximum number of requests in one batch."""
    max_children: int = Field(100_000, ge=1)
    """The maximum number of children that one run ever has."""
    max_running: int = Field(max(4, count_usable_cpus()), ge=1)
    """How many children work at once; the rest queue.
    The default is the number of cores, and at least 4."""
    max_corrections: int = Field(2, ge=0)
    """How often an agent is asked to correct a rejected result."""
    isolation: Literal["auto", "namespaces", "landlock", "off"] = "auto"
    """How children are confined. `auto` is the strongest mode that passes the self-test."""
    profiles: dict[str, Profile] = Field(default_factory=dict)
    """Named roles for agents, each with its backends, model and limits."""
    default_profile: str | None = None
    """The profile of agents whose request names none."""
    agent_budget: Budget = Budget(turns=100, seconds=14_400, tokens=20_000_000, children=1000)
    """The budget of an agent and its descendants, where the request states none."""
    agents: dict[str, dict[str, Any]] = Field(default_factory=dict)
    """For each backend's name, overrides of its manifest."""
    mcp_servers: dict[str, dict[str, Any]] = Field(default_factory=dict)
    """MCP servers that workers may require, by name."""
    dask_scheduler: str | None = None
    """The address of a Dask scheduler, or the path of its `.json` scheduler file."""
    max_on_dask: int = Field(1000, ge=1)
    """How many children are sent to Dask at once; the rest queue here."""
    idle_seconds: float = Field(900.0, gt=0)
    """How long an idle host stays before it exits, in seconds."""
