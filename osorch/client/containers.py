"""Collections of records that can also be indexed by name."""

from collections.abc import Iterable, Mapping
from typing import Any, Self, SupportsIndex, overload

from osorch.contracts.results import ArtifactInfo


class NamedList[T](list[T]):
    """A list in which a string index selects the last element with that `name` or `id`."""

    @overload
    def __getitem__(self, key: SupportsIndex | str) -> T: ...
    @overload
    def __getitem__(self, key: slice) -> Self: ...
    def __getitem__(self, key: SupportsIndex | str | slice) -> T | Self:
        if isinstance(key, slice):
            return type(self)(super().__getitem__(key))
        if not isinstance(key, str):
            return super().__getitem__(key)
        for element in reversed(self):
            if key in (getattr(element, "name", None), getattr(element, "id", None)):
                return element
        raise KeyError(f"No result is named {key!r}.")


class ArtifactsByName[A: ArtifactInfo](dict[str, A]):
    """Artifacts by name. A value's filename is a valid key too."""

    def __init__(self, artifacts: Iterable[A] = ()) -> None:
        super().__init__()
        items: Iterable[Any] = artifacts.items() if isinstance(artifacts, Mapping) else artifacts
        for item in items:
            if isinstance(item, tuple):  # `dataclasses.asdict` also rebuilds a dict from pairs.
                self[item[0]] = item[1]
            else:
                self[item.filename if super().__contains__(item.name) else item.name] = item

    def find_by_filename(self, filename: object) -> A | None:
        return next((artifact for artifact in self.values() if artifact.filename == filename), None)

    def __missing__(self, key: str) -> A:
        if artifact := self.find_by_filename(key):
            return artifact
        raise KeyError(f"No artifact is named {key!r}. There are: {list(self)[:20]}")

    def __contains__(self, key: object) -> bool:
        return super().__contains__(key) or self.find_by_filename(key) is not None

    def get(self, key: str, default: A | None = None) -> A | None:  # type: ignore[override]
        return super().get(key) or self.find_by_filename(key) or default
