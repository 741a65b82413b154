"""Delegate work from a notebook to confined children, and rerun it without the model."""

from __future__ import annotations

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec, SourceFileLoader
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

if TYPE_CHECKING:
    from osorch.client.artifacts import Artifact as Artifact
    from osorch.client.connection import connect as connect
    from osorch.client.magics import load_ipython_extension as load_ipython_extension
    from osorch.client.reruns import rerun as rerun
    from osorch.client.results import ChildResult as ChildResult
    from osorch.client.session import Session as Session
    from osorch.contracts.errors import Conflict as Conflict
    from osorch.contracts.errors import Forbidden as Forbidden
    from osorch.contracts.errors import HostUnavailable as HostUnavailable
    from osorch.contracts.errors import InvalidRequest as InvalidRequest
    from osorch.contracts.errors import LimitExceeded as LimitExceeded
    from osorch.contracts.errors import NotFound as NotFound
    from osorch.contracts.errors import OsorchError as OsorchError
    from osorch.contracts.errors import PreflightError as PreflightError

# Each name is imported on first use, so that the host, kernels and the CLI load only their part.
_HOMES = {
    "connect": "client.connection",
    "rerun": "client.reruns",
    "Session": "client.session",
    "Artifact": "client.artifacts",
    "ChildResult": "client.results",
    "load_ipython_extension": "client.magics",
    "OsorchError": "contracts.errors",
    "InvalidRequest": "contracts.errors",
    "PreflightError": "contracts.errors",
    "NotFound": "contracts.errors",
    "Forbidden": "contracts.errors",
    "Conflict": "contracts.errors",
    "LimitExceeded": "contracts.errors",
    "HostUnavailable": "contracts.errors",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'osorch' has no attribute {name!r}")
    if sys.version_info < (3, 15) and _HOMES[name].startswith("client"):
        # Children's kernels may be older, and import this package too.
        raise ImportError(
            f"osorch.{name} needs Python 3.15 or later, and this is {sys.version.split()[0]}. "
            "Delegate from a newer kernel, and name this one in the request's `kernel`."
        )
    return getattr(import_module(f"osorch.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *_HOMES})


def _jupyter_server_extension_points() -> list[dict[str, Any]]:
    module = "osorch.extension.app"
    return [{"module": module, "app": import_module(module).OsorchExtension}]


class _Format1Finder:
    """Serves `osorch.notebook` under the module names that notebooks of export format 1 import."""

    _MODULE_NAMES = (
        "osorch.client.provenance",
        "osorch.client.provenance.plan",
        "osorch.contracts.values",
        "osorch.provenance.standalone",
    )

    def find_spec(self, name: str, *_: Any) -> Any:
        if name not in self._MODULE_NAMES:
            return None
        path = f"{__path__[0]}/notebook.py"
        is_package = name == "osorch.client.provenance"
        return ModuleSpec(name, SourceFileLoader(name, path), origin=path, is_package=is_package)


sys.meta_path.append(_Format1Finder())
