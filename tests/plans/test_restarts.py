"""Claims, steps and canonical outputs under races, `kill -9` and a copied project."""

import asyncio
import random
import shutil
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import osorch
from osorch.plans.publisher import Publisher
from tests.plans.plans import (
    WAIT_FOR_MESSAGE_CODE,
    approve_and_run,
    build_plan,
    build_steps,
    build_track,
    build_verdict,
    build_writer,
    get_tracks,
    wait_for_state,
)
from tests.projects import Project, wait_until

ACCEPT_CODE = build_verdict("ACCEPT")


def retry_until_answered(call):
    """Repeat `call` while it fails because the host was killed."""
    while True:
        with suppress(osorch.HostUnavailable):
            return call()


def test_restarted_host_resumes_the_plan_with_its_step_states(project):
    session = project.connect()
    waiting = f"import osorch\nosorch.connect().update_step('load', note='Loaded.')\n{WAIT_FOR_MESSAGE_CODE}2"  # noqa: E501
    proposed = build_plan(
        [build_track("a")],
        [build_track("b", waiting, steps=build_steps("load", "fit"))],
        [build_track("c", "a_result + b_result", needs=["a", "b"])],
    )
    approve_and_run(session, proposed, wait=False)
    wait_until(lambda: get_tracks(session)["b"].steps[0].reported)
    before = get_tracks(session)

    project.kill_host()

    assert get_tracks(session) == before
    session.send_message(wait_for_state(session, "b"), "go")
    wait_until(lambda: session.plan().status == "completed")
    assert session.run_plan().results["c"].value == 3
    assert [child.name for child in session.children()] == ["a", "b", "c"]


def test_pause_for_approval_survives_a_host_restart(project):
    session = project.connect()
    waiting = build_track("a", WAIT_FOR_MESSAGE_CODE)
    approve_and_run(session, build_plan([waiting], [build_track("b", "1")]), wait=False)
    wait_for_state(session, "a")
    item = session.propose_plan(build_plan([waiting], [build_track("b", "2")]))

    project.kill_host()

    wait_for_state(session, "a", "waiting-user")
    session.approve(item)
    session.send_message(wait_for_state(session, "a"), "go")
    assert session.run_plan().results["b"].value == 2


def test_copied_project_resumes_only_on_run_plan(project, tmp_path_factory):
    session = project.connect()
    waiting = build_track("a", WAIT_FOR_MESSAGE_CODE, required=False)
    approve_and_run(session, build_plan([waiting], [build_track("b", "2")]), wait=False)
    wait_for_state(session, "a")
    project.kill_host()

    with Project(tmp_path_factory.mktemp("copy")) as copy:
        shutil.copytree(
            project.path,
            copy.path,
            dirs_exist_ok=True,
            ignore=shutil.ignore_patterns("host.json", "kernels"),
        )
        copied_session = copy.connect(session_id=session.id)
        assert (
            copied_session.plan().status,
            [child.status for child in copied_session.children()],
        ) == (
            "stopped",
            ["failed"],
        )
        copied_session.run_plan(wait=False)
        copied_session.send_message(wait_for_state(copied_session, "a"), "go")
        assert copied_session.run_plan().results["b"].value == 2


def test_stopping_the_run_stops_its_plan(session):
    waiting = build_track("a", WAIT_FOR_MESSAGE_CODE, required=False)
    approve_and_run(session, build_plan([waiting], [build_track("b")]), wait=False)
    wait_for_state(session, "a")

    session.stop_child([session.id])

    assert (session.plan().status, len(session.children())) == ("stopped", 1)


@pytest.mark.parametrize("seed", range(2))
def test_one_claim_per_track_and_one_writer_per_path_under_races_and_restarts(project, seed):
    """Four callers run one plan and three teams write one pair of files, as hosts are killed."""
    generator, session = random.Random(seed), project.connect()
    review = {"code": ACCEPT_CODE}
    phases = [[build_track(f"t{p}{t}") for t in range(generator.randint(2, 4))] for p in range(3)]
    session.approve(session.propose_plan(build_plan(*phases, review=review)))
    pair = ["out/a.txt", "out/b.txt"]
    for name in pair:
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text("start")

    def run_team(name):
        merge = {
            "code": "\n".join(build_writer(path, name) for path in pair),
            "output_artifacts": pair,
        }
        return session.run_workers(
            {"workers": [build_track("w")], "merge": merge, "final_review": review}
        )

    with ThreadPoolExecutor(7) as pool:
        runs = [pool.submit(retry_until_answered, session.run_plan) for _ in range(4)]
        teams = {name: pool.submit(run_team, name) for name in "xyz"}
        for _ in range(2):
            target_event_count = len(session.events()) + generator.randint(5, 60)
            wait_until(lambda: len(session.events()) >= target_event_count or runs[0].done())  # noqa: B023
            time.sleep(generator.random() / 100)
            project.kill_host()

    assert {future.result().status for future in runs} == {"completed"}
    claimed = Counter(
        (e.data["workflow"], e.data["track"])
        for e in session.events()
        if e.type.endswith("track_claimed")
    )
    names = Counter(child.name for child in session.children())
    for track in (track for phase in phases for track in phase):
        assert (
            claimed["plan", track["id"]]
            == names[track["id"]]
            == names[f"review: {track['id']}"]
            == 1
        )
    assert set(claimed.values()) == {1}

    # Each team replaced both files of exactly one other writer, and each of a different one.
    replaced = {
        name: {
            Path(session.artifact(output.replaced_id).path).read_text()
            for output in done.result().canonical
        }
        for name, done in teams.items()
    }
    [last] = {Path(name).read_text() for name in pair}
    assert sorted([last, *(text for texts in replaced.values() for text in texts)]) == [
        "start",
        *"xyz",
    ]


def test_next_host_finishes_an_interrupted_publication(project):
    merge_code = "from pathlib import Path\nPath('out').mkdir()\nfor n in range(300): Path(f'out/{n}').write_text('new')"  # noqa: E501
    Path("out").mkdir()
    Path("out/0").write_text("old")
    session = project.connect()
    team = {
        "workers": [build_track("w")],
        "merge": {"code": merge_code, "output_artifacts": ["out"]},
    }
    started = session.run_workers(team, wait=False)

    while len(list(Path("out").iterdir())) == 1:
        time.sleep(0.001)
    project.kill_host()

    result = session.collect_workers(started.run_id)
    assert Counter(path.read_text() for path in Path("out").iterdir()) == {"new": 300}
    [replaced] = [output.replaced_id for output in result.canonical if output.replaced_id]
    assert Path(session.artifact(replaced).path).read_text() == "old"


PATHS = st.sampled_from([Path(name) for name in ("a", "a/b", "a/c", "ab", "d")])


@given(
    st.lists(
        st.tuples(st.sets(PATHS, min_size=1, max_size=2), st.integers(0, 3), st.integers(0, 12)),
        max_size=7,
    )
)
def test_path_locks_never_overlap_under_cancellation(writers):
    publisher = Publisher(store=None, artifacts=None)
    active_scopes, finished_scopes = [], []

    async def yield_control(iteration_count):
        for _ in range(iteration_count):
            await asyncio.sleep(0)

    async def hold_lock(scope, iteration_count):
        await publisher.lock_paths(scope)
        waiting = [path for other in active_scopes for path in other]
        assert not any(a.is_relative_to(b) or b.is_relative_to(a) for a in scope for b in waiting)
        active_scopes.append(scope)
        try:
            await yield_control(iteration_count + 1)
        finally:
            active_scopes.remove(scope)
        finished_scopes.append(scope)

    async def run_writer(scope, iteration_count, cancel_after):
        task = asyncio.create_task(hold_lock(scope, iteration_count))
        if cancel_after < 4:
            await yield_control(cancel_after)
            task.cancel()
        with suppress(asyncio.CancelledError):
            await task

    async def run_writers():
        await asyncio.gather(*(run_writer(*arguments) for arguments in writers))

    asyncio.run(run_writers())
    assert len(finished_scopes) >= sum(cancel_after >= 4 for _, _, cancel_after in writers)


@pytest.mark.parametrize("seed", range(3))
def test_random_revisions_stops_and_retries_leave_no_outdated_result(session, seed):
    generator = random.Random(seed)
    values = dict.fromkeys("abcd", 0)

    def build_current_plan():
        code = {name: str(value) for name, value in values.items()}
        team = {"merge": {"code": "c_result + d_result"}, "final_review": {"code": ACCEPT_CODE}}
        team["max_workers"] = 1 if seed % 2 else None
        workers = [
            build_track("c", f"a_result + {code['c']}", needs=["a"]),
            build_track("d", code["d"]),
        ]
        return build_plan(
            [
                build_track("a", code["a"], review={"code": ACCEPT_CODE}),
                build_track("b", code["b"]),
            ],
            {"delegations": workers, "team": team | {"barrier_rules": {"min_success_ratio": 0.5}}},
            [build_track("sum", "b_result + p2_merge_result", needs=["b", "p2-merge"])],
        )

    def revise_plan():
        values[generator.choice("abcd")] += generator.randint(1, 1000)
        decide = generator.choice(
            [session.approve, session.approve, session.deny, lambda item: None]
        )
        decide(session.propose_plan(build_current_plan()))

    def resume_plan():
        session.run_plan(timeout=generator.random() ** 4, retry=generator.random() < 0.3)

    approve_and_run(session, build_current_plan(), wait=False)
    for _ in range(12):
        with suppress(osorch.Conflict):
            generator.choice(
                [revise_plan, resume_plan, resume_plan, session.stop_plan, session.accept_partial]
            )()
    result = approve_and_run(session, build_current_plan(), retry=True)

    assert result.status == "completed", session.plan()
    assert result.results["sum"].value == sum(values.values())
    owners = Counter()
    for event in session.events():
        change = {"track_claimed": 1, "track_released": -1}.get(event.type.rpartition(".")[2])
        if change:
            owners[event.data["track"]] += change
            assert owners[event.data["track"]] in (0, 1)
