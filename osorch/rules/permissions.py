"""Permission ceilings."""

from typing import get_args

from osorch.contracts.results import PermissionProfile

_get_rank = get_args(PermissionProfile).index


def resolve_profile(
    requested: PermissionProfile | None,
    agent_limit: PermissionProfile | None,
    ceiling: PermissionProfile,
) -> PermissionProfile:
    """Return a child's profile. Only an explicit `requested` one can exceed `ceiling`."""
    if requested:
        return min(requested, agent_limit or requested, key=_get_rank)
    return min(agent_limit or "workspace", ceiling, key=_get_rank)


def exceeds_ceiling(profile: PermissionProfile, ceiling: PermissionProfile) -> bool:
    return _get_rank(profile) > _get_rank(ceiling)
