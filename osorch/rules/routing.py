"""Selects a child's backend, adapter and model before it exists. Nothing is substituted."""

from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase
from operator import attrgetter
from typing import Any

from osorch.contracts.delegation import DelegateRequest
from osorch.contracts.errors import FieldError
from osorch.contracts.records import Route
from osorch.contracts.results import Descriptor
from osorch.contracts.settings import Profile, Settings

Discover = Callable[[str | None], Sequence[Descriptor]]
"""Returns the adapters of the named agent backend, or of every backend for None."""
_Default = tuple[str | None, Profile, Any]
"""A profile's name, the profile, and the `Route.decided_by` that it results in."""

CODE_BACKENDS = {
    name: Descriptor(
        name=name, adapter="kernel", agent=False, capabilities=["cancel", "structured_output"]
    )
    for name in ("code", "notebook")
}
"""The backend names of children that the executor runs without an agent."""
_PINNED_FIELDS = ("provider_id", "model", "reasoning_effort")
_get_priority = attrgetter("priority")


def select_route(
    request: DelegateRequest, parent: Route | None, settings: Settings, discover: Discover
) -> Route:
    if request.code is not None or request.notebook is not None:
        return _select_code_route(request)
    if not (request.task and request.task.strip()):
        raise FieldError("task", "Give a `task` for an agent, or `code` or a `notebook` to run.")

    defaults = _list_defaults(request, parent, settings)
    profile_name, profile, _ = defaults[0]
    # A profile that only describes a role leaves the choice of agent to the later defaults.
    _, selector, decided_by = next(filter(_selects_agent, defaults), defaults[-1])
    preferred = [selector.backend] if isinstance(selector.backend, str) else selector.backend
    names = [request.backend] if request.backend else preferred
    candidates = [adapter for name in names for adapter in _list_adapters(name, discover)]
    model = request.model or (None if preferred else selector.model)
    if not request.backend and not (preferred and decided_by == "profile"):
        agents = sorted((adapter for adapter in discover(None) if adapter.agent), key=_get_priority)
        others = [adapter for adapter in agents if adapter.name not in names]
        if names and not (profile.requires and selector is not profile):
            # Another backend replaces the inherited one only if it lists the model or provider.
            others = [
                other
                for other in others
                if model in other.models or request.provider_id in other.providers
            ]
        candidates += others
    if model:
        candidates.sort(key=lambda adapter: _rank_adapter(adapter, model))
    mismatches = []
    for candidate in candidates:
        # A model's name means nothing to another backend or provider.
        is_same = not preferred or candidate.name in preferred
        is_same &= not selector.provider_id or request.provider_id in (None, selector.provider_id)
        sources = [request, *[profile] * (profile is not selector), *[selector] * is_same]
        pins = {
            pin: next(filter(None, (getattr(source, pin) for source in sources)), None)
            for pin in _PINNED_FIELDS
        }
        if mismatch := _find_mismatch(candidate, pins, profile.requires):
            field, reason = mismatch
            mismatches.append((field, f"{candidate.name} ({candidate.adapter}) {reason}"))
            continue
        return Route(
            backend=candidate.name,
            adapter=candidate.adapter,
            agent=True,
            capabilities=candidate.capabilities,
            agent_profile=profile_name,
            instructions=profile.instructions,
            decided_by="request" if request.backend or request.model else decided_by,
            **pins | {"model": pins["model"] or candidate.default_model},
        )
    field = next((field for field, _ in mismatches if field != "backend"), "backend")
    reasons = "".join(f"\n    {reason}" for _, reason in mismatches)
    raise FieldError(field, f"No agent can take this; `osorch doctor` lists them.{reasons}")


def _select_code_route(request: DelegateRequest) -> Route:
    if request.code is not None and request.notebook is not None:
        raise FieldError("notebook", "Give `code` or `notebook`, not both.")
    name = "code" if request.code is not None else "notebook"
    if request.backend not in (None, name):
        raise FieldError(
            "backend", f"`{name}` runs with no agent. Drop `backend`, or give a `task`."
        )
    for field in (*_PINNED_FIELDS, "agent_profile"):
        if getattr(request, field):
            raise FieldError(field, f"`{name}` runs with no model. Drop `{field}`.")
    adapter = CODE_BACKENDS[name]
    return Route(
        backend=name,
        adapter=adapter.adapter,
        agent=False,
        capabilities=adapter.capabilities,
        decided_by="request",
    )


def _list_defaults(
    request: DelegateRequest, parent: Route | None, settings: Settings
) -> list[_Default]:
    """Return the defaults by priority: the request's profile, the subagent default, the parent."""
    defaults: list[_Default] = []
    if request.agent_profile:
        defaults.append(
            (request.agent_profile, _get_profile(request.agent_profile, settings), "profile")
        )
    parent_profile = settings.profiles.get(parent.agent_profile or "") if parent else None
    if name := (parent_profile and parent_profile.subagent_profile) or settings.default_profile:
        defaults.append((name, _get_profile(name, settings), "subagent_default"))
    if parent and parent.agent:
        pins = {pin: getattr(parent, pin) for pin in _PINNED_FIELDS}
        defaults.append((None, Profile(backend=parent.backend, **pins), "parent"))
    return [*defaults, (None, Profile(), "first_ready")]


def _selects_agent(default: _Default) -> bool:
    _, profile, _ = default
    return bool(profile.backend or profile.model or profile.provider_id)


def _get_profile(name: str, settings: Settings) -> Profile:
    if name not in settings.profiles:
        available = ", ".join(settings.profiles) or "none"
        raise FieldError("agent_profile", f"No profile {name!r}. Osorch.profiles has: {available}.")
    return settings.profiles[name]


def _list_adapters(name: str, discover: Discover) -> list[Descriptor]:
    if name in CODE_BACKENDS:
        raise FieldError(name, f"The {name} backend needs `{name}`.")
    if not (adapters := sorted(discover(name), key=_get_priority)):
        names = {*CODE_BACKENDS, *(adapter.name for adapter in discover(None))}
        available = ", ".join(sorted(names))
        raise FieldError("backend", f"No backend {name!r}. There are: {available}.")
    return adapters


def _rank_adapter(adapter: Descriptor, model: str) -> tuple[bool, bool]:
    """Return a sort key: `model` in `adapter.models` first, then a `families` glob match."""
    return model not in adapter.models, not any(
        fnmatchcase(model, glob) for glob in adapter.families
    )


def _find_mismatch(
    adapter: Descriptor, pins: dict[str, Any], required: Sequence[str]
) -> tuple[str, str] | None:
    """Return the invalid field and the reason, if this adapter cannot run the child."""
    if adapter.problem:
        return "backend", f"is not ready: {adapter.problem}"
    if missing := [name for name in required if name not in adapter.capabilities]:
        return "agent_profile", f"lacks {', '.join(missing)}."
    if adapter.needs_model and not pins["model"]:
        location = f"in the request or in the setting Osorch.agents.{adapter.name}"
        return "model", f"has no default model: name the `model` {location}."
    checks = (
        ("provider_id", bool(adapter.providers), adapter.providers),
        ("model", "model" in adapter.capabilities, adapter.models),
        ("reasoning_effort", "effort" in adapter.capabilities, adapter.efforts),
    )
    for field, can_choose, choices in checks:
        if pins[field] and not can_choose:
            return field, f"offers no choice of {field}."
        if pins[field] and choices and pins[field] not in choices:
            return field, f"has no {field} {pins[field]!r}; it has {', '.join(choices)}."
    return None
