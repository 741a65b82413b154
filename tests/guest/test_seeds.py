"""A child's seed reaches every generator, in the kernel and in its workers."""

import numpy as np
import pytest

from osorch.guest.seeding import GENERATORS

GENERATOR_DRAWS = """
import random, numba, numpy as np, polars as pl, sympy
@numba.njit
def draw_compiled(): return np.random.rand(), random.random()
[
    random.random(), random.Random().random(), random.Random().random(),
    np.random.rand(), np.random.default_rng().random(), np.random.default_rng().random(),
    np.random.RandomState().rand(), np.random.RandomState().rand(),
    *(np.random.Generator(kind()).random() for kind in (np.random.PCG64, np.random.Philox)),
    np.random.default_rng(np.random.SeedSequence()).random(),
    int(sympy.randprime(1, 10**15)), *draw_compiled(),
    pl.int_range(10**6, eager=True).shuffle().head(3).cast(str).str.join()[0],
    np.random.seed() or np.random.rand(), random.seed() or random.random(),
]"""
DEFINE_DRAW = """
import multiprocessing as mp, random, secrets, time, numpy as np
from concurrent.futures import ProcessPoolExecutor
from joblib import Parallel, delayed
def draw(_=None):
    time.sleep(secrets.randbelow(20) / 1000)  # Varies which worker takes the next task.
    created = random.Random(), np.random.default_rng(), np.random.RandomState()
    return [generator.random() for generator in (np.random, random, *created)]
"""
POOLS = {
    "default pool": "pool = mp.Pool(2); pool.map(draw, range(6), 1) + pool.map(draw, range(6))",
    "fork pool": "list(mp.get_context('fork').Pool(2).imap(draw, range(8)))",
    "spawn pool": "pool = mp.get_context('spawn').Pool(2); [pool.apply(draw) for _ in range(6)]",
    "executor": "list(ProcessPoolExecutor(2).map(draw, range(8)))",
    "joblib": "sum((Parallel(2)(delayed(draw)() for _ in range(6)) for _ in 'ab'), [])",
    "initializer that draws": "mp.Pool(2, draw).map(draw, range(8), 1)",
    "initializer that reseeds": "mp.Pool(2, np.random.seed).map(draw, range(8), 1)",
    "bound methods": """from numpy.random import normal
from random import gauss
def draw_bound(_=None): return [normal(), gauss(0, 1)]
rows = Parallel(2)(delayed(draw_bound)() for _ in range(4))
rows += mp.get_context('spawn').Pool(2).map(draw_bound, range(4), 1)
rows + [values.tolist() for values in mp.Pool(2).map(normal, [[0, 0]] * 4, 1)]""",
    "processes": """queue, rows = mp.Queue(), []
for _ in range(3): mp.Process(target=lambda: queue.put(draw())).start(); rows.append(queue.get())
rows + [draw()]""",
}


def test_generators_are_reproducible_and_independent(default_harness):
    first, repeated, other = (
        default_harness.run_cells(GENERATOR_DRAWS, seed=seed).value for seed in (7, 7, 8)
    )

    assert first == repeated
    assert len({*first, *other}) == 2 * len(first)


def test_kernel_draws_match_numpy_seeding(default_harness):
    source = "import numpy as np\n[np.random.rand(), np.random.default_rng().random()]"
    [sequence] = np.random.SeedSequence(7).spawn(1)
    expected = [np.random.RandomState(7).rand(), np.random.default_rng(sequence).random()]

    assert default_harness.run_cells(source, seed=7).value == expected


@pytest.mark.parametrize("pool", POOLS)
def test_worker_streams_are_reproducible_and_independent(get_harness, pool):
    first, repeated, other = (
        get_harness(mode).run_cells(DEFINE_DRAW, POOLS[pool], seed=seed).value
        for mode, seed in (("namespaces", 7), ("landlock", 7), ("namespaces", 8))
    )

    assert first == repeated
    assert len(np.unique([first, other])) == np.size([first, other])


def test_user_seed_is_preserved_in_workers(default_harness):
    source = """
def draw_global(_=None): return np.random.rand()
initialized = mp.Pool(2, np.random.seed, [5]).apply(draw_global)
np.random.seed(5)
[initialized, mp.get_context('fork').Pool(2).apply(draw_global)]"""

    assert (
        default_harness.run_cells(DEFINE_DRAW, source).value
        == [np.random.RandomState(5).rand()] * 2
    )


def test_default_workers_are_independent_after_the_code_seeds_the_kernel(default_harness):
    source = "np.random.seed(5); [row[0] for row in mp.Pool(2).map(draw, range(8), 1)]"

    assert len(set(default_harness.run_cells(DEFINE_DRAW, source).value)) == 8


def test_temporary_names_stay_unpredictable(default_harness):
    source = "import os, tempfile; os.path.basename(tempfile.mkdtemp())"

    assert (
        default_harness.run_cells(source, seed=7).value
        != default_harness.run_cells(source, seed=7).value
    )


def test_a_derived_numpy_seed_uses_more_than_32_bits():
    draws = []
    for seed in (2**64 + 1, 2**65 + 1):
        generator = np.random.RandomState()
        GENERATORS["numpy.random"].seed(generator, seed)
        draws.append(generator.rand())

    assert draws[0] != draws[1]
