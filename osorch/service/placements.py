"""The placements on which kernels run, and the environments that were recorded there."""

from dataclasses import dataclass, field

from osorch.contracts.errors import FieldError
from osorch.contracts.execution import Environment
from osorch.contracts.settings import Settings
from osorch.kernels.dask.placement import DaskPlacement
from osorch.kernels.local import LocalPlacement
from osorch.kernels.port import Placement
from osorch.store.project import Store
from osorch.store.records import PROJECT_SCOPE


@dataclass
class Placements:
    store: Store
    settings: Settings
    local: LocalPlacement
    dask: DaskPlacement | None = None
    _environments: dict[str, Environment] = field(default_factory=dict)

    def get_placement(self, name: str) -> Placement:
        if placement := self.local if name == "local" else self.dask:
            return placement
        raise FieldError("placement", "Set Osorch.dask_scheduler to place children on Dask.")

    async def require_confinement(self, name: str) -> None:
        """Code that is not the user's own runs fully confined, or not at all."""
        gaps = (await self.get_placement(name).get_confinement()).gaps
        machine = "This machine" if name == "local" else "A Dask worker"
        if gaps and self.settings.isolation != "off":
            raise FieldError(
                "placement",
                f"{machine} cannot confine a child's {', '.join(gaps)}, which code from an "
                'agent or an export needs. See `osorch doctor`, or set Osorch.isolation = "off".',
            )

    def save_environment(self, environment: Environment) -> None:
        if (digest := environment.digest) not in self._environments:
            self._environments[digest] = environment
            self.store.documents.put_document(PROJECT_SCOPE, "environment", digest, environment)

    def get_environment(self, digest: str) -> Environment:
        if digest not in self._environments:
            documents = self.store.documents
            environment = documents.find_document(PROJECT_SCOPE, "environment", digest, Environment)
            assert environment, "an environment is stored before anything refers to it"
            self._environments[digest] = environment
        return self._environments[digest]

    async def close(self) -> None:
        await self.local.close()
        if self.dask:
            await self.dask.close()
