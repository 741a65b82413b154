"""Timing helpers and the temporary project that all benchmarks use."""

import contextlib
import importlib
import os
import statistics
import tempfile
import time
from pathlib import Path
from unittest import mock

from tests.projects import Project

CONCURRENCY = 4


def run_named_benchmark(name):
    return importlib.import_module(f"benchmarks.{name}").run_benchmark()


@contextlib.contextmanager
def open_scratch_project(**settings):
    """Yield a temporary `Project` as the working directory, with private Jupyter directories."""
    with tempfile.TemporaryDirectory() as name, Project(Path(name).resolve()) as project:
        project.configure(**{"max_running": CONCURRENCY} | settings)
        variables = {
            f"JUPYTER_{kind}_DIR": f"{name}/{kind.lower()}" for kind in ("DATA", "RUNTIME")
        }
        with (
            mock.patch.dict(os.environ, variables | project.variables),
            contextlib.chdir(project.path),
        ):
            yield project


def time_call(work):
    """Return the duration of `work()` in seconds, and its result."""
    start = time.perf_counter()
    value = work()
    return time.perf_counter() - start, value


def measure_median_seconds(work, repeats=5):
    return statistics.median(time_call(work)[0] for _ in range(repeats))


def compare_timings(run_osorch, run_peer, repeats):
    """Alternate both functions, check that their results are equal, and return median seconds."""
    rounds = [(time_call(run_osorch), time_call(run_peer)) for _ in range(repeats)]
    for (_, osorch_value), (_, peer_value) in rounds:
        assert osorch_value == peer_value, (osorch_value, peer_value)
    return [statistics.median(seconds for seconds, _ in side) for side in zip(*rounds, strict=True)]


def build_row(work, osorch_value, peer=None, peer_value=None, unit="s"):
    return {
        "work": work,
        "peer": peer,
        "osorch": osorch_value,
        "peer_value": peer_value,
        "unit": unit,
    }
