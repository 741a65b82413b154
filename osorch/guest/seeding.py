"""Derives every random stream of a kernel and its workers from the child's seed.

Streams form a tree. A key is a path in it: empty for the kernel, and longer for each process that
the kernel starts and each task that it sends to a pool.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import importlib
import itertools
import os
import random
import sys
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any, NamedTuple

from .imports import call_on_import

Key = tuple[int, ...]

# These indexes lie beyond any count of forks and `default_rng` calls.
_IMPORT_INDEX = 2**32 - 1
_BRANCH_INDEXES = {
    "joblib": 2**32 - 2,
    "pool": 2**32 - 3,
    "executor": 2**32 - 4,
    "spawn": 2**32 - 5,
}


class _GlobalGenerator(NamedTuple):
    seed: Callable[[Any, int], object]
    """Takes the module and a non-negative integer of at most 128 bits."""
    mark: Callable[[Any], object] = lambda module: None
    """Called after `seed`, except for a task. It returns a token for `has_user_seed`."""
    has_user_seed: Callable[[Any, Any], bool] = lambda module, token: False
    """Whether other code has given it a seed since `mark` returned the token."""
    keeps_user_seed_in_fork: bool = False
    """A fork inherits its state, and `has_user_seed` is not misled by draws."""
    takes_child_seed: bool = False
    """The kernel process passes it the child's seed itself, and not a derived one."""


class _SeedNode:
    def __init__(self, seed: int, key: Key, *, is_task: bool) -> None:
        self.seed, self.key, self.is_task = seed, key, is_task
        self._counters: defaultdict[object, Iterator[int]] = defaultdict(itertools.count)

    def next_index(self, label: object) -> int:
        return next(self._counters[label])

    def create_child_key(self) -> Key:
        """Numbered as `numpy.random.SeedSequence.spawn` numbers its children."""
        return (*self.key, self.next_index("child"))

    def derive_seed(self, *labels: object) -> int:
        text = repr((self.seed, self.key, labels))
        return int.from_bytes(hashlib.sha256(text.encode()).digest()[:16], "big")


class _ForkState(threading.local):
    key: Key = ()
    is_fresh = False


_node: _SeedNode | None = None
"""None until the child's seed is set. Until then the hooks change nothing."""
_fork = _ForkState()
_tokens: dict[str, object] = {}
"""For each generator that this process has seeded, except for a task: what `mark` returned."""
_user_seeded: set[str] = set()
"""The generators that a worker does not reseed, because the code has chosen their seed."""
_observed = SimpleNamespace(last_entropy=0, random_seed_count=0)
"""The state that the patched seeding functions record."""


def _seed_numpy(module: Any, seed: int) -> None:
    # With only 32 bits, two of 100,000 tasks would probably draw the same numbers.
    words = [seed >> shift & 0xFFFFFFFF for shift in range(0, 128, 32)]
    module.seed(words if seed >> 32 else seed)


def _mark_numpy_seed(module: Any) -> None:
    """Give the global generator a seed sequence again, which any `numpy.random.seed` removes."""
    bit_generator = module.mtrand._rand._bit_generator
    state = bit_generator.state
    bit_generator.__init__(0)
    bit_generator.state = state


def _has_user_numpy_seed(module: Any, _: object) -> bool:
    bit_generator = module.mtrand._rand._bit_generator
    if bit_generator._seed_seq is not None:
        return False
    # `seed()` with no argument took its entropy from the child's seed. The first word is fixed.
    unseeded_key = module.SeedSequence(_observed.last_entropy).generate_state(4)[1:]
    return list(bit_generator.state["state"]["key"][1:4]) != list(unseeded_key)


def _get_numba_states(module: Any) -> tuple[int, int]:
    return module.rnd_get_np_state_ptr(), module.rnd_get_py_state_ptr()


def _read_numba_state(module: Any) -> object:
    return [*map(module.rnd_get_state, _get_numba_states(module))]


def _seed_numba(module: Any, seed: int) -> None:
    for index, state in enumerate(_get_numba_states(module)):
        module.rnd_seed(state, seed.to_bytes(16, "little") + index.to_bytes(4, "little"))


def _seed_polars(module: Any, seed: int) -> None:
    if hasattr(module, "set_random_seed"):  # Older versions draw their seeds from `random`.
        module.set_random_seed(seed % 2**64)


GENERATORS = {
    "random": _GlobalGenerator(
        seed=lambda module, seed: module.seed(seed),
        mark=lambda module: _observed.random_seed_count,
        has_user_seed=lambda module, count: _observed.random_seed_count != count,
        takes_child_seed=True,
    ),
    "numpy.random": _GlobalGenerator(
        seed=_seed_numpy,
        mark=_mark_numpy_seed,
        has_user_seed=_has_user_numpy_seed,
        keeps_user_seed_in_fork=True,
        takes_child_seed=True,
    ),
    "torch": _GlobalGenerator(
        seed=lambda module, seed: module.manual_seed(seed % 2**64),
        mark=lambda module: module.initial_seed(),
        has_user_seed=lambda module, seed: module.initial_seed() != seed,
        keeps_user_seed_in_fork=True,
        takes_child_seed=True,
    ),
    "sympy.core.random": _GlobalGenerator(
        seed=lambda module, seed: module.seed(seed),
        mark=lambda module: module.rng.getstate(),
        has_user_seed=lambda module, state: module.rng.getstate() != state,
    ),
    "numba._helperlib": _GlobalGenerator(
        seed=_seed_numba,
        mark=_read_numba_state,
        has_user_seed=lambda module, state: _read_numba_state(module) != state,
    ),
    "polars": _GlobalGenerator(seed=_seed_polars),
}
"""By the name of the module that holds each generator."""


def seed_generators(seed: int) -> None:
    """Seed the generators of the imported libraries now, and the others when they are imported."""
    install_seeding()
    seed_process(seed, ())


def seed_process(seed: int, key: Key, *, is_task: bool = False) -> None:
    global _node
    _tokens.clear()
    _node = _SeedNode(seed, key, is_task=is_task)
    for name in GENERATORS:
        if module := sys.modules.get(name):
            _seed_module(name, module)


def seed_task(seed: int, key: Key) -> None:
    """Seed a worker for one task, so that the draws do not depend on which worker runs it."""
    _user_seeded.update(filter(_has_user_seed, _tokens))  # By the pool's initializer.
    seed_process(seed, key, is_task=True)


def _has_user_seed(name: str) -> bool:
    if name not in _tokens or name not in sys.modules:
        return name in _user_seeded
    return GENERATORS[name].has_user_seed(sys.modules[name], _tokens[name])


def _get_global_generator(name: str) -> Any:
    module = importlib.import_module(name)
    return module._inst if name == "random" else module.mtrand._rand


def reduce_global_generator(value: Any) -> tuple[Any, ...] | None:
    """Pickle a global generator as the worker's own, where a copy would repeat in every task.

    `from numpy.random import normal` and SciPy's distributions hold references to one.
    """
    name = {"Random": "random", "RandomState": "numpy.random"}.get(type(value).__name__)
    if _node and name in sys.modules and value is _get_global_generator(name):
        return None if _has_user_seed(name) else (_get_global_generator, (name,))
    return None


def create_branch(branch_type: str) -> tuple[int, Key] | None:
    """Return the seed and a new key, for a spawned process or for one call to a pool."""
    if not _node:
        return None
    return _node.seed, (*_node.key, _BRANCH_INDEXES[branch_type], _node.next_index(branch_type))


@contextlib.contextmanager
def forget_user_seeds_in_forks() -> Iterator[None]:
    """Make a fork behave as a new interpreter, which would inherit no generator."""
    _fork.is_fresh = True
    try:
        yield
    finally:
        _fork.is_fresh = False


def _seed_module(name: str, module: Any) -> None:
    if not _node or name in _user_seeded:
        return
    generator = GENERATORS[name]
    is_derived = _node.key or not generator.takes_child_seed
    generator.seed(module, _node.derive_seed(name) if is_derived else _node.seed)
    if not _node.is_task:
        _tokens[name] = generator.mark(module)


def _prepare_fork() -> None:
    if _node:
        _fork.key = _node.create_child_key()


def _seed_fork() -> None:
    if not _node:
        return
    if _fork.is_fresh:
        _user_seeded.clear()
    else:
        inherited = (name for name in _tokens if GENERATORS[name].keeps_user_seed_in_fork)
        _user_seeded.update(filter(_has_user_seed, inherited))
    _fork.is_fresh = False
    seed_process(_node.seed, _fork.key)


def _find_importing_module() -> str | None:
    """Return the name of the module whose import is executing, if there is one."""
    frame: Any = sys._getframe()
    while frame.f_back and "importlib._boot" not in frame.f_back.f_code.co_filename:
        frame = frame.f_back
    return frame.f_back and str(frame.f_globals.get("__name__"))


def _draw_entropy() -> int | None:
    """Return the replacement for system entropy in a generator that is created without a seed."""
    frame: Any = sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__") in (__name__, "random"):
        frame = frame.f_back
    caller = frame.f_globals.get("__name__")
    if not _node or caller == "tempfile":
        return None
    # Each module has its own counter, and another during an import, so that neither a library's
    # generators nor preloading can shift the streams of the user's code.
    label = caller, _find_importing_module()
    entropy = _observed.last_entropy = _node.derive_seed(label, _node.next_index(label))
    return entropy


def _patch_random() -> None:
    original, global_generator = random.Random.seed, _get_global_generator("random")

    @functools.wraps(original)
    def seed_generator(self: random.Random, a: Any = None, version: int = 2) -> None:
        _observed.random_seed_count += self is global_generator and a is not None
        original(self, _draw_entropy() if a is None else a, version)

    random.Random.seed = seed_generator  # type: ignore[method-assign]
    random.seed = global_generator.seed


def _patch_numpy(module: Any) -> None:
    default_rng, randbits = module.default_rng, module.bit_generator.randbits

    @functools.wraps(default_rng)
    def create_default_rng(seed: Any = None) -> Any:
        if seed is not None or not _node:
            return default_rng(seed)
        if importing := _find_importing_module():  # SciPy draws while it is imported.
            entropy = (_node.seed, *_node.key, _IMPORT_INDEX, *importing.encode())
            return default_rng(module.SeedSequence(entropy, spawn_key=[_node.next_index(entropy)]))
        return default_rng(module.SeedSequence(_node.seed, spawn_key=_node.create_child_key()))

    module.default_rng = create_default_rng
    # Every `SeedSequence()`, and so every bit generator and `RandomState()`, calls this.
    module.bit_generator.randbits = lambda bit_count: _draw_entropy() or randbits(bit_count)


def _preserve_random_state(name: str) -> None:
    states: list[Any] = []

    def restore_state(_: Any) -> None:
        if not _has_user_seed("random"):
            random.setstate(states.pop())

    call_on_import(name, restore_state, before=lambda _: states.append(random.getstate()))


@functools.cache
def install_seeding() -> None:
    """Install the hooks. A template does so before libraries bind the functions that they patch."""
    _patch_random()
    call_on_import("numpy.random", _patch_numpy)
    for name in GENERATORS:
        call_on_import(name, functools.partial(_seed_module, name))
    # It imports rich, which draws. Otherwise the draws would depend on whether it was preloaded.
    _preserve_random_state("sklearn.callback")
    os.register_at_fork(before=_prepare_fork, after_in_child=_seed_fork)
