"""The entry point: one backend for each adapter of each manifest."""

import asyncio
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from importlib.util import find_spec

from osorch.backends.agent_manifest import (
    CONDITIONS,
    AgentManifest,
    Layer,
    get_layers,
    load_shipped_manifests,
    resolve_manifest,
)
from osorch.backends.launch import build_search_path, find_executable
from osorch.backends.model_access import PROVIDERS, find_model_access
from osorch.backends.port import Backend, Capability, Run, RunContext
from osorch.backends.run import AgentRun
from osorch.concurrency import import_in_thread
from osorch.contracts.errors import BackendError, InvalidRequest
from osorch.contracts.execution import CallerEnvironment
from osorch.contracts.results import Descriptor
from osorch.contracts.settings import Settings

_START_TIMEOUT_SECONDS = 120
_BASE_CAPABILITIES = frozenset(
    map(Capability, ("cancel", "prompt", "mcp", "structured_output", "model"))
)


@dataclass(frozen=True)
class AgentAdapter:
    name: str
    run_class: str
    """Its `AgentRun`, as `module.Class` in this package, because SDKs are slow to import."""
    package: str
    requirement: str
    capabilities: frozenset[Capability] = _BASE_CAPABILITIES | {Capability.PERMISSIONS}


_ACP_ADAPTER = AgentAdapter("acp", "acp.run.AcpRun", "acp", "agent-client-protocol")
_SDK_ADAPTERS = {
    "claude": AgentAdapter("native", "claude.ClaudeRun", "claude_agent_sdk", "osorch[claude]"),
    "codex": AgentAdapter("native", "codex.CodexRun", "openai_codex", "osorch[codex]"),
    "any-llm": AgentAdapter(
        "loop", "model_loop.LoopRun", "any_llm", "osorch[model]", _BASE_CAPABILITIES
    ),
}


class AgentBackend:
    def __init__(self, name: str, layers: Sequence[Layer], adapter: AgentAdapter) -> None:
        self.name, self.adapter = name, adapter.name
        self._layers, self._adapter = layers, adapter
        self._providers = PROVIDERS if adapter.name == "loop" else {}
        manifest = resolve_manifest(layers)
        variables = [*manifest.keys, *manifest.passes, manifest.base_url_variable]
        variables += [provider.base_url_variable for provider in self._providers.values()]
        self.credential_variables: Sequence[str] = list(filter(None, variables))

    def discover(self, caller: CallerEnvironment, credentials: Mapping[str, str]) -> Descriptor:
        access = find_model_access(self._layers, caller, credentials)
        manifest = access.manifest
        errors = (self._describe_missing_software(manifest, caller), access.error)
        default_model = manifest.model or next(iter(manifest.models), None)
        return Descriptor(
            name=self.name,
            adapter=self.adapter,
            agent=True,
            capabilities=sorted(self._adapter.capabilities.union(manifest.capabilities)),
            problem=" ".join(filter(None, errors)) or None,
            priority=manifest.priority + (self.adapter == "acp"),
            models=manifest.models,
            families=manifest.families,
            default_model=default_model,
            needs_model=manifest.needs_model and not default_model,
            efforts=manifest.efforts,
            providers=[manifest.provider] if manifest.provider else list(self._providers),
        )

    async def start(self, context: RunContext) -> Run:
        return await self.load(context, None)

    async def load(self, context: RunContext, native_thread_id: str | None) -> Run:
        access = find_model_access(self._layers, context.caller, context.credentials)
        if access.error:
            raise BackendError(f"{self.name} cannot start. {access.error}", "auth")
        module, _, class_name = f"{__package__}.{self._adapter.run_class}".rpartition(".")
        run_class: type[AgentRun] = getattr(await import_in_thread(module), class_name)
        capabilities = self._adapter.capabilities.union(access.manifest.capabilities)
        run = run_class(context, access, await context.tools(), capabilities)
        try:
            async with asyncio.timeout(_START_TIMEOUT_SECONDS):
                await run.open_thread(native_thread_id)
        except BaseException as error:
            await asyncio.shield(run.close())
            if isinstance(error, TimeoutError):
                raise run.build_error(
                    f"it opened no session in {_START_TIMEOUT_SECONDS} s. Check its program in "
                    f"the setting Osorch.agents.{self.name}"
                ) from None
            raise
        run.is_open = True
        return run

    def _describe_missing_software(self, manifest: AgentManifest, caller: CallerEnvironment) -> str:
        if not find_spec(self._adapter.package):
            return f"Its library is not installed: pip install '{self._adapter.requirement}'."
        program = manifest.command[0] if self.adapter == "acp" else manifest.executable
        if not program or find_executable(program, build_search_path(manifest, caller)):
            return ""
        hints = manifest.install, f"give its absolute path in the setting Osorch.agents.{self.name}"
        return f"The program {program} is not on PATH: {', or '.join(filter(None, hints))}."


@dataclass
class MisconfiguredBackend:
    """Replaces an agent whose settings are invalid, so that the other backends still work."""

    name: str
    error: str
    adapter: str = "misconfigured"
    credential_variables: Sequence[str] = ()

    def discover(self, caller: CallerEnvironment, credentials: Mapping[str, str]) -> Descriptor:
        return Descriptor(
            name=self.name, adapter=self.adapter, agent=True, capabilities=[], problem=self.error
        )

    async def start(self, context: RunContext) -> Run:
        raise BackendError(self.error)

    async def load(self, context: RunContext, native_thread_id: str) -> Run:
        raise BackendError(self.error)


def agent_backends(settings: Settings) -> Iterator[Backend]:
    """Yield the shipped agents in order of priority, then those that `settings.agents` adds."""
    for name in {**load_shipped_manifests(), **settings.agents}:
        try:
            layers = get_layers(name, settings.agents)
            for adapter in _select_adapters(layers):
                yield AgentBackend(name, layers, adapter)
        except InvalidRequest as error:
            yield MisconfiguredBackend(name, f"Correct the setting Osorch.agents.{name}: {error}")


def _select_adapters(layers: Sequence[Layer]) -> list[AgentAdapter]:
    for condition in CONDITIONS:  # Validates each `when` table.
        resolve_manifest(layers, [condition])
    manifest = resolve_manifest(layers)
    available = [_SDK_ADAPTERS[manifest.sdk]] if manifest.sdk else []
    available += [_ACP_ADAPTER] if manifest.command else []
    if not available:
        bases = ", ".join(load_shipped_manifests())
        raise InvalidRequest(f"give the `command` of an ACP agent, or `extends`: {bases}.")
    selected = [adapter for adapter in available if manifest.adapter in (None, adapter.name)]
    if not selected:
        names = " or ".join(adapter.name for adapter in available)
        raise InvalidRequest(f"adapter: it has {names}, not {manifest.adapter}.")
    if selected[0].name == "loop" and manifest.provider not in (None, *PROVIDERS):
        names = ", ".join(PROVIDERS)
        raise InvalidRequest(f"provider: name one of {names}, not {manifest.provider!r}.")
    return selected
