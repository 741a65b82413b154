"""Worker processes run what cells define, have their output recorded, and never hang."""

import pytest

DEFINITIONS = """
import dataclasses, functools, multiprocessing as mp, os
from concurrent.futures import ProcessPoolExecutor
from joblib import Parallel, delayed
OFFSET, scale = 2, None
@dataclasses.dataclass
class Estimate: value: int
def set_scale(value):
    global scale
    scale = value
@functools.lru_cache
def add_offset(number): return number + OFFSET
def estimate(number):
    print('worker')
    return Estimate(add_offset(number) * scale)
"""
PROGRAMS = {
    **{
        f"pool {method}": f"with mp.get_context({method!r}).Pool(2, set_scale, [10]) as pool: "
        "results = pool.map(estimate, [0, 1])"
        for method in (None, "fork", "spawn", "forkserver")
    },
    "recycled": "with mp.Pool(1, set_scale, [10], 1) as pool: "
    "results = pool.map(estimate, [0, 1], 1)",
    "executor": "with ProcessPoolExecutor(2, None, set_scale, [10]) as pool: "
    "results = list(pool.map(estimate, [0, 1]))",
    "joblib": "scale, add_offset = 10, add_offset.__wrapped__\n"
    "results = Parallel(2)(delayed(estimate)(n) for n in [0, 1])",
}


@pytest.mark.parametrize("mode", ["namespaces", "landlock"])
@pytest.mark.parametrize("program", PROGRAMS)
def test_workers_run_definitions_from_cells(get_harness, program, mode):
    check = "results == [Estimate(20), Estimate(30)]"

    result = get_harness(mode).run_cells(DEFINITIONS, PROGRAMS[program], check)

    assert result.value is True
    assert result.cells[1].outputs[0]["text"].count("worker") == 2


def test_default_workers_use_polars_after_the_kernel_has_used_it(default_harness):
    source = """
import multiprocessing as mp, polars as pl
def count_groups(size): return len(pl.DataFrame({'a': range(size)}).group_by('a').len())
count_groups(9)
mp.Pool(2).map(count_groups, [3, 4])"""

    result = default_harness.run_cells(source)

    assert result.value == [3, 4]
    assert "new interpreters" in result.cells[0].outputs[0]["text"]


def test_default_workers_run_a_parallel_numba_function_that_the_kernel_has_run(default_harness):
    source = """
import multiprocessing as mp, numba
@numba.njit(parallel=True)
def add_up(count):
    total = 0
    for number in numba.prange(count): total += number
    return total
add_up(2)
mp.Pool(2).map(add_up, [4])"""

    assert default_harness.run_cells(source).value == [6]


def test_spawned_workers_follow_the_kernels_globals_and_keep_their_initializers_state(
    default_harness,
):
    source = """
import multiprocessing as mp, time
FACTOR, state = 1, {}
def set_offset(offset): state['offset'] = offset
def compute(number): time.sleep(0.05); return number * FACTOR + state['offset']
pool = mp.get_context('spawn').Pool(2, set_offset, [5])
results = [pool.apply(compute, [1])]
for FACTOR in (100, 1): results += set(pool.map(compute, [1] * 6, 1))
results"""

    assert default_harness.run_cells(source).value == [6, 105, 6]


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("pool = mp.Pool(2)\ndef late(n): return n\npool.map(late, range(9))", "defined before"),
        ("list(mp.Pool(2).imap(os._exit, [3]))", "exited with code 3"),
        ("import sys; mp.Pool(2).map(sys.exit, [0])", "exited with code 0"),
        ("mp.Pool(2, int, ['x']).apply(abs, [1])", "exited with code 1"),
        (
            "class FitError(Exception):\n    def __init__(self, a, b): super().__init__(a)\n"
            "def fail(n): raise FitError(n, n)\nmp.Pool(2).map(fail, [1])",
            "cannot be unpickled",
        ),
    ],
)
def test_a_lost_task_fails_the_cell(default_harness, source, expected):
    assert expected in default_harness.run_cells(DEFINITIONS, source).error
