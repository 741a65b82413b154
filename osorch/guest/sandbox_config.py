"""The JSON from which a sandbox is created. `osorch.sandbox.policy` builds it."""

from __future__ import annotations

from typing import TypedDict


class SandboxConfig(TypedDict):
    mode: str
    landlock_abi: int
    network: bool
    memory_limit: int | None
    directory: str | None
    writable: list[str]
    sockets: list[str]
    read_only_inodes: list[int]
    rules: list[tuple[str, str]]
    """For Landlock: (access type, path)."""
    mounts: list[tuple[str, str, str]]
    """With namespaces: (mount type, source, target), with each parent before its descendants."""
    overlays: dict[str, str]
    seatbelt_profile: str
