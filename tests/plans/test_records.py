"""The plan documents of a released store still decode, with the same digests."""

import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

from osorch.contracts.plans import ResearchPlan
from osorch.plans.records import CompiledVersion
from osorch.store.codec import decode_json

RELEASED_STORE = Path(__file__).parents[1] / "released/ba82503/store.tar.xz"


def test_job_digests_equal_the_released_ones(tmp_path):
    """With another digest, the next revision of a stored plan would run every track again."""
    shutil.unpack_archive(RELEASED_STORE, tmp_path)
    [database_path] = tmp_path.glob("**/.osorch/store.sqlite")
    with closing(sqlite3.connect(database_path)) as database:
        rows = database.execute("SELECT body FROM documents WHERE kind LIKE 'version:%'").fetchall()

    roles = set()
    for version in (decode_json(CompiledVersion, body) for (body,) in rows):
        # Decoding turns the default min_success_ratio from 1 into 1.0, which has another repr.
        plan = ResearchPlan(**version.plan.model_dump(exclude_defaults=True))
        teams = {phase.id: phase.team for phase in plan.phases}
        for job in version.jobs:
            state = version.teams.get(job.phase_id)
            assert job.compute_digest(teams[job.phase_id], state) == job.digest
            roles.add(job.role)

    assert roles == {"track", "worker", "merge"}
