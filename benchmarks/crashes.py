"""500 kills of the host in mixed runs: before and after every transition, and at random moments."""

import multiprocessing
import random
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks.common import build_row, open_scratch_project
from osorch.contracts.limits import RESTARTS
from tests.service.faults.crash_scenario import TRANSITION_COUNT, run_crash_scenario

KILL_COUNT = 500


def count_survived_kills(kill_options):
    with open_scratch_project(), tempfile.TemporaryDirectory() as directory:
        try:
            return run_crash_scenario(Path(directory), **kill_options)
        except Exception as error:
            error.add_note(f"Killed with {kill_options}")
            raise


def run_benchmark():
    generator = random.Random(0)
    schedules = [
        {"transition": transition, "after_commit": after_commit}
        for transition in range(1, TRANSITION_COUNT + 1)
        for after_commit in (False, True)
    ]
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        planned_count, random_count = sum(pool.map(count_survived_kills, schedules)), 0
        assert planned_count == len(schedules)
        while planned_count + random_count < KILL_COUNT:
            schedules = [
                {"delays": [generator.uniform(0, 1.5) for _ in range(RESTARTS)]} for _ in range(10)
            ]
            random_count += sum(pool.map(count_survived_kills, schedules))
    return [
        build_row("host kills survived, at a transition's commit", planned_count, unit="kills"),
        build_row("host kills survived, at random moments", random_count, unit="kills"),
    ]
