"""Finds the directories that a child must read to run the same programs as its parent."""

import os
from collections.abc import Iterable, Iterator

from osorch.sandbox.policy import is_within

_PREFIX_ENTRIES = ("bin", "sbin", "lib", "lib64", "libexec", "include", "pyvenv.cfg")
_DATA_ENTRIES = ("share", "versions")
_SYSTEM_DIRECTORIES = ("/usr", "/bin", "/sbin", "/nix/store", "/gnu/store")


class ExecutablePaths:
    """Maps software to directories, never to the project, the home directory or their parents."""

    def __init__(self, hidden: Iterable[str], personal: Iterable[str]) -> None:
        self._hidden = [os.path.realpath(path) for path in hidden]
        self._personal = [os.path.realpath(path) for path in personal]

    def is_hidden(self, path: str) -> bool:
        return any(is_within(os.path.realpath(path), hidden) for hidden in self._hidden)

    def is_private(self, path: str) -> bool:
        real_path = os.path.realpath(path)
        contains_personal = any(is_within(personal, real_path) for personal in self._personal)
        return contains_personal or real_path in self._hidden

    def list_environment_paths(self, prefix: str) -> list[str]:
        """Return the paths of an environment, which is readable even inside the project."""
        return _join_paths(prefix, _PREFIX_ENTRIES) if self.is_private(prefix) else [prefix]

    def filter_library_paths(self, entries: Iterable[str]) -> list[str]:
        return [path for path in entries if os.path.isabs(path) and not self.is_private(path)]

    def resolve_search_path(self, entries: Iterable[str]) -> Iterator[str]:
        for directory in self.filter_library_paths(entries):
            real_path = os.path.realpath(directory)
            if any(is_within(real_path, system) for system in _SYSTEM_DIRECTORIES):
                yield directory
            elif os.access(directory, os.R_OK) and os.path.isdir(directory):
                yield from self._list_installation_paths(os.path.normpath(directory))
                links = [entry.path for entry in os.scandir(directory) if entry.is_symlink()]
                targets = {os.path.dirname(os.path.realpath(link)) for link in links}
                for target in targets - {real_path}:
                    if os.path.basename(target) == "bin":
                        yield from self._list_installation_paths(target)
                yield from (link for link in links if self._is_executable(link))

    def _is_executable(self, path: str) -> bool:
        return os.path.isfile(path) and os.access(path, os.X_OK) and not self.is_hidden(path)

    def _list_installation_paths(self, directory: str) -> list[str]:
        prefix, name = os.path.split(directory)
        if self.is_private(directory):
            return []
        if name not in ("bin", "sbin"):
            return [] if self.is_hidden(directory) else [directory]
        if self.is_private(prefix):
            return [directory]
        if any(os.path.exists(f"{prefix}/{marker}") for marker in ("conda-meta", "pyvenv.cfg")):
            return [prefix]
        if self.is_hidden(directory):
            return [directory]
        # ~/.local/share holds applications' private data, such as keyrings.
        data_entries = () if prefix.endswith("/.local") else _DATA_ENTRIES
        return _join_paths(prefix, _PREFIX_ENTRIES + data_entries)


def _join_paths(prefix: str, names: Iterable[str]) -> list[str]:
    return [os.path.join(prefix, name) for name in names]
