"""Import hooks: patch a library when the code imports it, and find the host's osorch."""

from __future__ import annotations

import importlib.util
import os
import sys
from collections.abc import Callable
from typing import Any

_PACKAGE_DIRECTORY = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))

Callback = Callable[[Any], object]


class _AliasLoader:
    """Resolves `osorch.guest` to this package, so that the SDK in a kernel loads no second copy."""

    def create_module(self, spec: Any) -> None:
        return None

    def exec_module(self, module: Any) -> None:
        relative_name = "." + module.__name__.removeprefix("osorch.guest").lstrip(".")
        sys.modules[module.__name__] = importlib.import_module(relative_name, __package__)


class _GuestFinder:
    def __init__(self) -> None:
        self.before: dict[str, list[Callback]] = {}
        self.after: dict[str, list[Callback]] = {}
        self._searching: set[str] = set()

    def find_spec(self, name: str, *_: Any) -> Any:
        if name == "osorch":  # Only the package, and nothing that is installed beside it.
            path = os.path.join(_PACKAGE_DIRECTORY, "__init__.py")
            return importlib.util.spec_from_file_location(name, path)
        if f"{name}.".startswith("osorch.guest.") and __package__ != "osorch.guest":
            return importlib.util.spec_from_loader(name, _AliasLoader())  # type: ignore[arg-type]
        if name not in self.after or name in self._searching:
            return None
        self._searching.add(name)
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._searching.remove(name)
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def exec_module(module: Any) -> None:
                if module.__name__ != name:  # A zip file's modules share one loader.
                    execute(module)
                    return
                for callback in (*self.before.get(name, ()), execute, *self.after[name]):
                    callback(module)

            spec.loader.exec_module = exec_module
        return spec


_finder = _GuestFinder()


def install_finder() -> None:
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)


def call_on_import(name: str, after: Callback, before: Callback | None = None) -> None:
    """Call `after(module)` now if `name` is imported, or else after its import."""
    if module := sys.modules.get(name):
        if not before:
            after(module)
        return
    install_finder()
    _finder.after.setdefault(name, []).append(after)
    if before:
        _finder.before.setdefault(name, []).append(before)
