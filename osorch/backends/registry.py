"""The installed backends, which are found by entry point."""

import logging
from collections.abc import Mapping
from functools import cached_property
from importlib.metadata import entry_points

from osorch.backends.port import Backend
from osorch.contracts.errors import BackendError
from osorch.contracts.execution import CallerEnvironment
from osorch.contracts.results import Descriptor
from osorch.contracts.settings import Settings

log = logging.getLogger(__name__)


class BackendRegistry:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings

    @cached_property
    def by_adapter(self) -> dict[tuple[str, str], Backend]:
        backends: list[Backend] = []
        for entry_point in entry_points(group="osorch.backends"):
            try:
                backends += entry_point.load()(self._settings)
            except Exception:
                # One broken package must not disable every other backend.
                log.exception("The backends of %s cannot be loaded", entry_point.value)
        return {(backend.name, backend.adapter): backend for backend in backends}

    def get_backend(self, name: str, adapter: str) -> Backend:
        if backend := self.by_adapter.get((name, adapter)):
            return backend
        raise BackendError(f"The {adapter} adapter of {name} is gone. Install it again.")

    def discover_adapters(
        self, name: str | None, environment: CallerEnvironment, credentials: Mapping[str, str]
    ) -> list[Descriptor]:
        """Return the adapters of the backend `name`, or else of all backends."""
        return [
            backend.discover(environment, credentials)
            for backend in self.by_adapter.values()
            if name in (None, backend.name)
        ]

    def list_credential_variables(self) -> list[str]:
        return sorted({*backend.credential_variables for backend in self.by_adapter.values()})
