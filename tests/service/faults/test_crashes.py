import random

import pytest

from tests.service.faults.crash_scenario import TRANSITION_COUNT, run_crash_scenario


@pytest.mark.parametrize(
    ("transition", "after_commit"), [(2, False), (14, True), (TRANSITION_COUNT, False)]
)
def test_run_recovers_from_a_host_kill_at_a_commit(tmp_path, transition, after_commit):
    assert run_crash_scenario(tmp_path, transition=transition, after_commit=after_commit) == 1


def test_run_recovers_from_host_kills_after_random_delays(tmp_path):
    generator = random.Random(1)

    assert run_crash_scenario(tmp_path, delays=[generator.uniform(0, 0.6) for _ in range(3)]) >= 2
