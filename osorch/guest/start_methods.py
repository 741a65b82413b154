"""Chooses how `multiprocessing` starts workers, so that they can run what cells define.

A worker that is not forked has an empty `__main__`, so it receives those functions and classes by
value.
"""

import contextlib
import functools
import hashlib
import importlib
import io
import os
import pickle
import re
import sys
import threading
import types
import warnings
from typing import Any

from . import seeding
from .imports import call_on_import

# polars, Rust's runtimes, JAX and CUDA wait for these threads, which a fork does not have.
_FORK_UNSAFE_THREAD = re.compile(r"polars-\d|tokio|rayon|async-executor|tf_|cuda")
_NOT_FORKED_WARNING = (
    "The workers are new interpreters, because polars, JAX, CUDA or OpenMP has started threads "
    "that a fork would lack. They get the globals that a function names, but no changes that the "
    "code has made to modules. Make such changes in the pool's initializer."
)
_has_declined_fork = threading.Event()
_CACHED_FUNCTION = type(functools.cache(len))
_digests: dict[str, bytes] = {}
"""In a worker: the hash of the pickle that the kernel last sent for each global."""


def _is_fork_safe() -> bool:
    if "numba.np.ufunc.omppool" in sys.modules:  # It aborts in a fork, with any thread count.
        return False
    names = []
    python_thread_ids = {str(thread.native_id) for thread in threading.enumerate()}
    for thread_id in set(os.listdir("/proc/self/task")) - python_thread_ids:
        with contextlib.suppress(OSError), open(f"/proc/self/task/{thread_id}/comm") as file:
            names.append(file.read())
    if any(map(_FORK_UNSAFE_THREAD.match, names)):
        return False
    if os.environ.get("OMP_NUM_THREADS") == "1" or all(name.startswith("ZMQ") for name in names):
        return True
    with open("/proc/self/maps", "rb") as mappings:  # GNU OpenMP's threads have no name.
        return b"libgomp" not in mappings.read()


def _patch_default_context(module: Any) -> None:
    """Python 3.14 made `forkserver` the default, but notebooks are written for `fork`.

    The context keeps its name, so that its locks and queues work with either method.
    """

    class ForkProcessIfSafe(module.ForkServerProcess):  # type: ignore[misc]
        @staticmethod
        def _Popen(process: Any) -> Any:
            if not _is_fork_safe():
                _has_declined_fork.set()
                return module.ForkServerProcess._Popen(process)
            with seeding.forget_user_seeds_in_forks():
                return module.ForkProcess._Popen(process)

    class ForkContextIfSafe(module.ForkServerContext):  # type: ignore[misc]
        forks_where_safe = True
        Process = ForkProcessIfSafe

    # A worker that is not forked unpickles them by name.
    for new_class in (ForkProcessIfSafe, ForkContextIfSafe):
        new_class.__module__ = module.__name__
        new_class.__qualname__ = new_class.__name__
        setattr(module, new_class.__qualname__, new_class)
    module._default_context._default_context = ForkContextIfSafe()


def _get_main_namespace() -> dict[str, Any]:
    return vars(sys.modules["__main__"])


class CallOnLoad:
    """Unpickles as the result of `function(*arguments)`."""

    def __init__(self, function: Any, *arguments: Any) -> None:
        self._call = function, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self._call


def _cache_function(function: Any, parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def _import_cloudpickle(name: str) -> Any:
    for module_name in ("cloudpickle", "joblib.externals.cloudpickle"):
        with contextlib.suppress(ImportError):
            return importlib.import_module(module_name)
    raise pickle.PicklingError(
        f"{name!r} is defined in a cell, and these worker processes are not forked, so it can "
        "reach them only through cloudpickle. Install cloudpickle, or move it to a module."
    )


def _serialize_global(name: str) -> tuple[bytes, set[str]]:
    """Return a global's pickle, and the names of the globals that it includes."""
    namespace, included_names = _get_main_namespace(), {name}

    class DefinitionPickler(_import_cloudpickle(name).CloudPickler):  # type: ignore[misc]
        def reducer_override(self, value: Any) -> Any:
            if isinstance(value, _CACHED_FUNCTION) and value.__module__ == "__main__":
                return _cache_function, (value.__wrapped__, value.cache_parameters())
            reduced = seeding.reduce_global_generator(value) or super().reducer_override(value)
            if isinstance(value, types.FunctionType) and value.__globals__ is namespace:
                included_names.update(reduced[2][1]["__globals__"])
            return reduced

    payload = io.BytesIO()
    pickler = DefinitionPickler(payload)
    # A pool's initializer and its tasks must share the globals of the worker's `__main__`.
    pickler.globals_ref[id(namespace)] = CallOnLoad(_get_main_namespace)
    pickler.dump(namespace[name])
    return payload.getvalue(), included_names


def _reduce_definition(_: Any, value: Any) -> Any:
    """`Pickler.reducer_override` for the top-level definitions of cells."""
    is_definition = isinstance(value, (types.FunctionType, type, _CACHED_FUNCTION))
    if not is_definition or value.__module__ != "__main__":
        return NotImplemented
    namespace, name = _get_main_namespace(), value.__qualname__
    if namespace.get(name) is not value or "__file__" in namespace:  # A script is imported again.
        return NotImplemented
    payload, names = _serialize_global(name)
    payloads = {key: payload if key == name else _serialize_global(key)[0] for key in names}
    digests = {key: hashlib.sha256(content).digest() for key, content in payloads.items()}
    if _has_declined_fork.is_set():
        _has_declined_fork.clear()
        warnings.warn(_NOT_FORKED_WARNING, RuntimeWarning, stacklevel=1)
    return _load_definition, (name, payload, digests)


def _load_definition(name: str, payload: bytes, digests: dict[str, bytes]) -> Any:
    """Load a definition. A global keeps the worker's changes until the kernel's value changes."""
    namespace = _get_main_namespace()
    retained = {
        key: namespace[key]
        for key, digest in digests.items()
        if key in namespace and _digests.get(key, digest) == digest
    }
    if len(retained) < len(digests):
        namespace[name] = pickle.loads(payload)
        namespace.update(retained)
    _digests.update(digests)
    return namespace[name]


def _patch_popen(module: Any) -> None:
    launch = module.Popen._launch

    @functools.wraps(launch)
    def launch_with_definitions(self: Any, process: Any) -> None:
        module.reduction.ForkingPickler.reducer_override = _reduce_definition
        launch(self, process)

    module.Popen._launch = launch_with_definitions


def install_start_methods() -> None:
    if sys.platform == "linux" and sys.version_info >= (3, 14):
        call_on_import("multiprocessing.context", _patch_default_context)
    call_on_import("multiprocessing.popen_spawn_posix", _patch_popen)
    call_on_import("multiprocessing.popen_forkserver", _patch_popen)
