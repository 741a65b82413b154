"""Worker teams of plain code: the barrier, boundaries, the merge and canonical outputs."""

import json
import os
import re
from pathlib import Path

import pytest

import osorch
from tests.plans.plans import (
    WAIT_FOR_MESSAGE_CODE,
    approve_and_run,
    build_plan,
    build_track,
    build_verdict,
    build_writer,
    wait_for_state,
)

SECTIONS = [
    "Worker Status Table",
    "Accepted Worker Outputs",
    "Rejected or Blocked Worker Outputs",
    "Conflict Summary",
    "Gap Summary",
    "Controller Adjudication",
    "Canonical Output Update Plan",
    "Final Review Request",
]
LIST_WORKERS_CODE = """
from pathlib import Path
Path("merged.txt").write_text(" ".join(sorted(p.stem for p in Path("workers").glob("*.json"))))
"""


@pytest.fixture
def canonical(session):
    """A file in the project that a team may replace."""
    Path("merged.txt").write_text("before")
    return Path("merged.txt").absolute()


def build_team(session, workers, review="ACCEPT", **fields):
    target = str(Path("merged.txt").absolute().relative_to(session.project))
    merge = {"code": LIST_WORKERS_CODE, "output_artifacts": [target]} | fields.pop("merge", {})
    final = {"code": build_verdict(review)} if isinstance(review, str) else review
    return {"workers": workers, "merge": merge, "final_review": final} | fields


def build_five_workers(failures):
    return [build_track(f"w{n}", "1 / 0" if n < failures else "{'n': 1}") for n in range(5)]


@pytest.mark.parametrize(
    ("failures", "barrier", "expected_verdict", "content"),
    [
        (0, "ok", "ACCEPT", "w0 w1 w2 w3 w4"),
        (2, "degraded", "ACCEPT", "w2 w3 w4"),
        (3, "blocked", "BLOCK", "before"),
    ],
)
def test_barrier_decides_whether_the_merge_is_published(
    session, canonical, failures, barrier, expected_verdict, content
):
    rules = {"min_success_ratio": 0.6, "on_failure": "degrade"}

    result = session.run_workers(
        build_team(session, build_five_workers(failures), barrier_rules=rules)
    )

    assert (result.barrier, result.verdict, canonical.read_text()) == (
        barrier,
        expected_verdict,
        content,
    )
    assert [worker.status for worker in result.workers] == ["failed"] * failures + ["passed"] * (
        5 - failures
    )
    assert re.findall(r"^## (.*)", result.merge_report, re.MULTILINE) == SECTIONS
    assert ("The merge is degraded: 3 of 5" in result.merge_report) == (barrier == "degraded")
    assert (result.merge is None) == (result.canonical == []) == (barrier == "blocked")
    assert (result.status == "completed") == (barrier != "blocked")


def test_replaced_file_is_stored_as_an_artifact(session, canonical):
    canonical.chmod(0o640)
    [first] = session.run_workers(build_team(session, [build_track("a")])).canonical
    [second] = session.run_workers(build_team(session, [build_track("b")])).canonical

    replaced = [session.artifact(artifact.replaced_id) for artifact in (first, second)]
    assert [(artifact.version, Path(artifact.path).read_text()) for artifact in replaced] == [
        (1, "before"),
        (2, "a"),
    ]
    assert (canonical.read_text(), canonical.stat().st_mode & 0o777) == ("b", 0o640)
    assert [path.name for path in Path().iterdir()] == ["merged.txt"]


def test_worker_that_violates_its_artifact_globs_is_blocked(session, canonical):
    artifact_globs = {
        "allowed_artifacts": ["RESEARCH/[topic]/runs/[run_id]/workers/[worker_id]/notes/**"],
        "forbidden_artifacts": ["RESEARCH/[topic]/results.csv"],
    }
    forbidden = build_writer("RESEARCH/ai-in-schools/results.csv")
    workers = [
        build_track("good", build_writer("notes/a.md"), **artifact_globs),
        build_track("forbidden", forbidden, **artifact_globs),
        build_track(
            "hiding",
            forbidden + "\n" + build_writer("notes/a.md"),
            outputs=["notes/*"],
            **artifact_globs,
        ),
        build_track("outside", build_writer("other.md"), **artifact_globs),
    ]
    rules = {"min_success_ratio": 0.25}

    result = session.run_workers(
        build_team(session, workers, topic="ai in schools", barrier_rules=rules)
    )

    assert [worker.status for worker in result.workers] == [
        "passed",
        "blocked",
        "blocked",
        "blocked",
    ]
    assert (
        "forbidden artifact RESEARCH/ai-in-schools/results.csv"
        in result.workers["hiding"].blocking_issues[0]
    )
    assert result.workers["good"].artifacts_written == ["notes/a.md"]
    assert canonical.read_text() == "good"
    assert not (session.project / "RESEARCH").exists()


@pytest.mark.parametrize(
    ("review", "expected_verdict"),
    [
        ({"code": build_verdict("BLOCK", "Unsound.")}, "BLOCK"),
        ({"code": build_verdict("REVISE", "Unsound.")}, "REVISE"),
        ({"code": "raise ValueError('Unsound.')"}, "BLOCK"),
    ],
)
def test_only_an_accepting_review_changes_the_project(session, canonical, review, expected_verdict):
    result = session.run_workers(
        build_team(session, [build_track("a", build_writer("a.txt"))], review)
    )

    assert (result.status, result.barrier, result.verdict) == ("failed", "ok", expected_verdict)
    assert (canonical.read_text(), result.canonical) == ("before", [])
    assert "Unsound." in result.review_report
    assert "merged.txt" in result.merge.artifacts
    assert "a.txt" in result.workers["a"].result.artifacts


def test_one_unwritable_output_leaves_every_file_unchanged(session, canonical):
    Path("taken").write_text("a file in place of a directory")
    relative_directory = Path.cwd().relative_to(session.project)
    outputs = [f"{relative_directory}/merged.txt", f"{relative_directory}/taken/second.txt"]
    merge = {"code": LIST_WORKERS_CODE + build_writer("second.txt"), "output_artifacts": outputs}

    result = session.run_workers(build_team(session, [build_track("a")], merge=merge))

    assert (result.status, result.canonical, canonical.read_text()) == ("failed", [], "before")
    assert "were not written" in result.reason
    assert sorted(path.name for path in Path().iterdir()) == ["merged.txt", "taken"]


@pytest.mark.parametrize(
    "path",
    [
        "../out.txt",
        "OUTSIDE/out.txt",
        ".osorch/x",
        "a/.git/config",
        "LINK/x",
        "LINK",
        "HIDDEN/x",
        "a/../../x",
        "~/x",
        "x" * 300,
    ],
    ids=lambda path: path[:20],
)
def test_canonical_outputs_stay_in_the_project(session, tmp_path, path):
    Path("link").symlink_to(tmp_path)
    Path("hidden").symlink_to(session.project / ".osorch")
    path = path.replace("HIDDEN", f"{Path.cwd().name}/hidden")
    path = path.replace("LINK", f"{Path.cwd().name}/link").replace("OUTSIDE", str(tmp_path))

    with pytest.raises(osorch.PreflightError, match=r"merge\.output_artifacts\[0\]"):
        session.run_workers(
            build_team(session, [build_track("a")], merge={"output_artifacts": [path]})
        )


@pytest.mark.parametrize(
    "obstacle", ["link out", "link to its sibling", "loop", "pipe", "directory"]
)
def test_special_file_in_an_output_directory_redirects_no_write(session, tmp_path, obstacle):
    outside = tmp_path / "outside.txt"
    outside.write_text("before")
    Path("out").mkdir()
    Path("out/a").write_text("before")
    factories = {
        "link out": lambda path: path.symlink_to(outside),
        "link to its sibling": lambda path: path.symlink_to("a"),
        "loop": lambda path: path.symlink_to("b"),
        "pipe": os.mkfifo,
        "directory": Path.mkdir,
    }
    factories[obstacle](Path("out/b"))
    directory = f"{Path.cwd().name}/out"
    code = "\n".join(build_writer(f"{directory}/{name}", name) for name in "ab")

    result = session.run_workers(
        {"workers": [build_track("a")], "merge": {"code": code, "output_artifacts": [directory]}}
    )

    assert (result.status, result.canonical) == ("failed", [])
    assert "were not written" in result.reason
    assert outside.read_text() == Path("out/a").read_text() == "before"


def test_topic_cannot_traverse_directories(session):
    merge = {
        "code": build_writer("a.txt"),
        "output_artifacts": [f"{Path.cwd().name}/[topic]/a.txt"],
    }

    session.run_workers({"workers": [build_track("a")], "merge": merge}, topic="../../up here")

    assert Path("up-here/a.txt").read_text() == "text"
    with pytest.raises(osorch.PreflightError, match="a letter or digit"):
        session.run_workers({"workers": [build_track("a")], "merge": merge}, topic="..")


def build_disagreeing_workers():
    claims = [{"effect": 3.4, "n": 1566}, {"effect": 2.5, "n": 1566.0, "bias": "a|b <img>"}]
    return [
        build_track(name, repr({"claims": positions}))
        for name, positions in zip("ab", claims, strict=True)
    ]


def test_matrix_records_conflicts_and_an_averaged_value_is_rejected(session, canonical):
    mean = "{'claims': {'effect': sum(r['claims']['effect'] for r in (a_result, b_result)) / 2}}"

    result = session.run_workers(
        build_team(session, build_disagreeing_workers(), merge={"code": LIST_WORKERS_CODE + mean})
    )

    rows = {row.topic: row for row in result.conflict_matrix}
    assert {topic: row.status for topic, row in rows.items()} == {
        "effect": "conflict",
        "n": "agreed",
        "bias": "single",
    }
    assert rows["effect"].positions == {"a": 3.4, "b": 2.5}
    assert "| effect | conflict | 3.4 | 2.5 |" in result.merge_report
    assert r"a\|b \<img\>" in result.merge_report
    assert (result.verdict, canonical.read_text()) == ("REVISE", "before")
    assert [finding.kind for finding in result.unresolved] == ["blended_conflict"]


def test_consensus_policy_reports_other_topics_as_gaps(session):
    result = session.run_workers(
        build_team(session, build_disagreeing_workers(), merge={"policy": "consensus_then_gaps"})
    )

    assert re.findall(r"no consensus on (\w+)", result.merge_report) == ["effect", "bias"]
    assert result.verdict == "ACCEPT"


def test_adjudication_is_recorded_with_both_positions(session):
    decision = {"adjudications": {"effect": {"worker": "a", "reason": "It is adjusted."}}}
    merge = {"policy": "controller_adjudication", "code": LIST_WORKERS_CODE + repr(decision)}

    result = session.run_workers(build_team(session, build_disagreeing_workers(), merge=merge))

    assert result.conflict_matrix[0].positions == {"a": 3.4, "b": 2.5}
    assert "effect: for a: It is adjusted." in result.merge_report
    assert (result.verdict, result.unresolved) == ("ACCEPT", [])


def test_default_merge_copies_files_unless_they_differ(session):
    directory = Path.cwd().name
    merge = {"output_artifacts": [f"{directory}/parts", f"{directory}/worker-merge-report.md"]}
    parts = [
        build_track(name, build_writer(f"{directory}/parts/{name}.txt", name)) for name in "ab"
    ]

    result = session.run_workers({"workers": parts, "merge": merge})

    assert [path.read_text() for path in sorted(Path("parts").iterdir())] == ["a", "b"]
    assert Path("worker-merge-report.md").read_text() == result.merge_report
    clash = build_track("c", build_writer(f"{directory}/parts/a.txt", "other"))
    result = session.run_workers({"workers": [*parts, clash], "merge": merge})
    assert (result.verdict, Path("parts/a.txt").read_text()) == ("BLOCK", "a")
    assert "disagree" in result.reason


def test_stop_conditions_appear_in_worker_packets(session):
    stop_fields = {"stop_conditions": ["evidence_provenance_missing", "required_mcp_unavailable"]}
    sourced = {"claims": {"x": 1}, "evidence": {"x": "Table 2"}, "confidence": "low"}
    workers = [
        build_track("sourced", repr(sourced), **stop_fields),
        build_track("bare", repr({"claims": {"x": 2}}), **stop_fields),
        build_track("stopped", repr({"status": "blocked", "blocking_issues": ["No access."]})),
        build_track("offline", required_mcp=["broken"], **stop_fields),
    ]

    result = session.run_workers(
        build_team(session, workers), barrier_rules={"min_success_ratio": 0.25}
    )

    assert [worker.status for worker in result.workers] == ["passed", *["blocked"] * 3]
    causes = [worker.blocking_issues[0].partition(":")[0] for worker in result.workers[1:4]]
    assert causes == ["evidence_provenance_missing", "No access.", "required_mcp_unavailable"]
    assert (result.barrier, result.workers[0].confidence) == ("degraded", "low")
    assert result.workers["offline"].result is None


def test_skills_are_inputs_and_missing_requirements_are_rejected(session):
    Path("skills/screening").mkdir(parents=True)
    Path("skills/screening/SKILL.md").write_text("Read twice.")
    reader = build_track(
        "a", "open('skills/screening/SKILL.md').read()", required_skills=["screening"]
    )
    invalid = build_track("b", required_skills=["absent"], required_mcp=["unknown", "broken"])

    with pytest.raises(osorch.PreflightError) as raised:
        session.run_workers({"workers": [reader, invalid]})

    assert [error.field for error in raised.value.errors] == [
        "workers[1].required_skills[0]",
        "workers[1].required_mcp[0]",
        "workers[1].required_mcp[1]",
    ]
    assert session.children() == []
    assert session.run_workers({"workers": [reader]}).workers[0].result.value == "Read twice."


@pytest.mark.parametrize(
    "fields",
    [
        {"workers": build_five_workers(0), "merge": {}},
        {"workers": [build_track("a", goal="Count.")]},
    ],
)
def test_mode_none_is_rejected_with_code_workers_or_merge(session, canonical, fields):
    with pytest.raises(osorch.PreflightError, match=r"orchestration_mode: .*neither can be code"):
        session.run_workers(build_team(session, [], orchestration_mode="none") | fields)

    assert (session.children(), canonical.read_text()) == ([], "before")


def test_max_workers_limits_concurrency_across_a_restart(project):
    session = project.connect()
    workers = [build_track(name, f"{WAIT_FOR_MESSAGE_CODE}{name!r}") for name in "abcd"]
    started = session.run_workers({"workers": workers}, max_workers=2, wait=False)
    wait_for_state(session, "b")

    project.kill_host()

    for name, started_names in (("b", "ab"), ("c", "abc"), ("d", "abcd"), ("a", "abcd")):
        running = wait_for_state(session, name)
        assert sorted(child.name for child in session.children()) == list(started_names)
        session.send_message(running, "go")
    result = session.collect_workers(started.run_id)
    assert (result.barrier, [worker.result.value for worker in result.workers]) == (
        "ok",
        list("abcd"),
    )


def test_default_merge_finds_a_file_by_basename(session):
    merge = {"output_artifacts": [f"{Path.cwd().name}/results/rate.txt"]}
    workers = [build_track("a", build_writer("rate.txt", "0.4")), build_track("b")]

    assert session.run_workers({"workers": workers, "merge": merge}).verdict == "ACCEPT"
    assert Path("results/rate.txt").read_text() == "0.4"


def test_failure_reason_names_the_barrier_rule_or_missing_result(session):
    fields = {
        "workers": [build_track("a"), build_track("b", "1 / 0")],
        "merge": {"code": "b_result"},
    }

    blocked = session.run_workers(fields)
    degraded = session.run_workers(fields, barrier_rules={"min_success_ratio": 0.5})

    assert blocked.reason.endswith("1 of 2, and min_success_ratio is 1.")
    assert degraded.reason.endswith("not defined. These dependencies did not pass: b.")


def test_frames_and_arrays_keep_their_type_in_tracks_merges_and_reviewers(session):
    frame = "import pandas as pd\npd.DataFrame({'n': [1, dose]})"
    review = {"code": "{'verdict': 'ACCEPT' if result.n.sum() == 4 else 'BLOCK'}"}
    workers = [
        build_track("w", "first_result + 0", needs=["first"], review=review),
        build_track("v", "import numpy as np\nnp.arange(3)"),
    ]
    merge = {"code": "import json\njson.load(open('workers/w.json'))\nw_result.n + v_result.sum()"}
    proposed = build_plan(
        [build_track("first", frame, parameters={"dose": 3})],
        {"delegations": workers, "team": {"merge": merge}},
        [build_track("last", "p2_merge_result.tolist()", needs=["p2-merge"])],
    )

    assert approve_and_run(session, proposed).results["last"].value == [4, 6]
    second = osorch.rerun(session.export("run"), {"first.dose": 5})
    assert {c["name"]: c["structured_output"] for c in second["children"]}["last"] == [4, 8]


def test_team_runs_as_a_phase_of_a_plan(session, canonical):
    rules = build_team(session, [build_track("a", "seed_result", needs=["seed"]), build_track("b")])
    phase = {"id": "survey", "delegations": rules.pop("workers"), "team": rules}
    last = build_track("last", "open('merged.txt').read()", needs=["survey-merge"])

    result = approve_and_run(session, build_plan([build_track("seed")], phase, [last]))

    assert result.results["last"].value == canonical.read_text() == "a b"
    assert "barrier ok, verdict ACCEPT" in repr(session.plan())


def test_rerun_propagates_a_change_without_publishing(session, plan_project, canonical):
    merge = {"code": "open('merged.txt', 'w').write(str(w_result))"}
    rules = build_team(
        session, [build_track("w", "first_result + 1", needs=["first"])], merge=merge
    )
    phase = {"delegations": rules.pop("workers"), "team": rules}
    approve_and_run(
        session, build_plan([build_track("first", "x * 3", parameters={"x": 2})], phase)
    )
    export = session.export("run")

    process = plan_project.run_cli("rerun", export, "-p", "x", "50")

    second = export.with_name("run-rerun")
    assert [path.read_text() for path in second.glob("artifacts/**/merged.txt")] == ["151"], process
    assert canonical.read_text() == "7"
    notice = "are those of the original run"
    assert [
        notice in (directory / "report.html").read_text() for directory in (export, second)
    ] == [
        False,
        True,
    ]


def test_manifest_has_a_null_approval_for_a_team_that_required_none(session):
    session.run_workers({"workers": [build_track("w", "1")]})

    manifest = json.loads((session.export("run") / "manifest.json").read_text())

    assert [version["approval"] for version in manifest["plans"]] == [None]


def test_retry_reevaluates_the_barrier_after_workers_that_never_started(session):
    Path("data.txt").write_text("12")
    inputs = [session.add("data.txt", copy=False)]
    phase = {"delegations": [build_track("w", artifact_ids=inputs)], "team": {}}
    session.approve(session.propose_plan(build_plan(phase)))
    Path("data.txt").rename("away.txt")
    assert session.run_plan().status == "stopped"
    session.accept_partial()
    assert session.run_plan().status == "partial"

    Path("away.txt").rename("data.txt")
    result = session.run_plan(retry=True)

    assert (result.status, result.tracks) == ("completed", {"w": "passed", "p1-merge": "passed"})
