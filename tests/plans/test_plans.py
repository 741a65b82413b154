"""Plans of plain code on a real host: approval, tracks, revisions and partial completion."""

import json
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

import osorch
from tests.plans.plans import (
    WAIT_FOR_MESSAGE_CODE,
    approve_and_run,
    build_plan,
    build_steps,
    build_track,
    build_writer,
    find_child,
    get_tracks,
    wait_for_state,
)
from tests.projects import wait_until


def test_nothing_runs_or_delegates_until_the_current_version_is_approved(session):
    first = session.propose_plan(build_plan([build_track("a", "6 * 7")]))
    team = {"workers": [build_track("w")]}
    for attempt in (
        session.run_plan,
        lambda: session.delegate({"code": "1"}),
        lambda: session.run_workers(team),
    ):
        with pytest.raises(osorch.Conflict, match="approved"):
            attempt()

    second = session.propose_plan(build_plan([build_track("a", "6 * 8")]))
    with pytest.raises(osorch.Conflict, match="withdrawn"):
        session.approve(first)
    session.deny(second, "Too costly.")
    with pytest.raises(osorch.Conflict, match="denied"):
        session.run_plan()
    assert session.children() == []

    result = approve_and_run(session, build_plan([build_track("a", "6 * 9")]))
    assert (result.status, result.version, result.results["a"].value) == ("completed", 3, 54)
    assert session.delegate({"code": "2"}).value == 2


def test_plan_mode_can_be_enabled_without_a_plan_and_disabled(session):
    session.plan_mode()
    with pytest.raises(osorch.Conflict, match="Plan Mode"):
        session.delegate({"code": "1"})
    session.propose_plan(build_plan([build_track("a")]))

    session.plan_mode(False)

    assert session.pending() == []
    assert session.delegate({"code": "1"}).value == 1
    with pytest.raises(osorch.Conflict):
        session.run_plan()


def test_phase_runs_tracks_concurrently_before_the_next_phase(session):
    names = ["a", "b", "c"]
    waiting = [build_track(name, WAIT_FOR_MESSAGE_CODE + "1") for name in names]
    synthesis = {
        "synthesis": True,
        "delegations": [build_track("sum", "a_result + b_result + c_result")],
    }
    approve_and_run(session, build_plan(waiting, synthesis), wait=False)

    for name in names:
        wait_for_state(session, name)
    for name in names[:2]:
        session.send_message(name, "go")
        wait_for_state(session, name, "completed")
    assert session.run_plan(timeout=0.1).tracks["sum"] == "planned"
    session.send_message("c", "go")
    result = session.run_plan()

    assert result.results["sum"].value == 3
    assert [child.name for child in session.children()] == [*names, "sum"]
    assert result.summaries["p1"].startswith("p1: 3 passed")
    kinds = [event.type.removeprefix("orchestrator.") for event in session.events()]
    assert kinds.index("plan.track_claimed") < kinds.index("child.dispatched")
    assert kinds.count("plan.track_claimed") == 4


def test_needs_passes_only_the_listed_tracks_files_and_values(session):
    frame = pd.DataFrame({"x": [1, 2]})
    first = [
        build_track(
            "a", build_writer("out.txt", "A", "int(frame.x.sum())"), parameters={"frame": frame}
        ),
        build_track("b", build_writer("out.txt", "B") + "\nopen('b.txt', 'w').close()"),
        build_track("c", build_writer("secret.txt")),
    ]
    inspection_code = (
        "from pathlib import Path\n[a_result, sorted(map(str, Path().rglob('*.txt')))]"
    )

    result = approve_and_run(
        session, build_plan(first, [build_track("d", inspection_code, needs=["a", "b"])])
    )

    assert result.results["d"].value == [3, ["a/out.txt", "b.txt", "b/out.txt"]]


def test_shared_parameters_reach_every_track_and_a_frame_is_stored_once(session):
    fields = {"frame": pd.DataFrame({"x": [1, 2]})}
    code = "int(frame.x.sum()) * times"
    both = [
        build_track("a", code, parameters=fields),
        build_track("b", code, parameters=fields | {"times": 100}),
    ]

    result = approve_and_run(session, build_plan(both, parameters={"times": 10}))

    assert [child.value for child in result.results.values()] == [30, 300]
    assert [artifact.name for artifact in session.artifacts()].count("frame") == 1


def test_root_computed_parameter_is_exported_with_its_source(session):
    Path("doses.txt").write_text("22")
    Path("study.py").write_text(
        "import osorch\nsession = osorch.connect()\n"
        f"plan = {build_plan([build_track('a', 'dose')])}\n"
        "plan['parameters'] = {'dose': int(open('doses.txt').read()) / 7}\n"
        "session.approve(session.propose_plan(plan))\nsession.run_plan()\nsession.export('run')"
    )

    subprocess.run([sys.executable, "study.py"], check=True)

    [_, record] = json.loads(Path("run/manifest.json").read_text())["sessions"]
    assert f"{Path.cwd().name}/doses.txt" in [
        s["reference"] for s in record["frozen_parameters"]["dose"]
    ]


def test_update_step_requires_the_exact_id_of_an_owned_step(session):
    code = f"""
import osorch
me = osorch.connect()
me.update_step("load", note="1,566 rows")
me.update_step("fit", "running")
refused = []
for other in ("Load", "theirs"):
    try:
        me.update_step(other)
    except osorch.NotFound as error:
        refused.append(str(error))
{WAIT_FOR_MESSAGE_CODE}refused"""
    proposed = build_plan(
        [
            build_track("a", code, steps=build_steps("load", "fit", "save")),
            build_track("b", steps=build_steps("theirs")),
        ]
    )
    approve_and_run(session, proposed, wait=False)

    wait_until(lambda: get_tracks(session)["a"].steps[1].status == "running")
    live = get_tracks(session)["a"].steps
    assert [(step.status, step.note) for step in live] == [
        ("completed", "1,566 rows"),
        ("running", None),
        ("pending", None),
    ]
    session.send_message("a", "go")
    rejections = session.run_plan().results["a"].value

    assert len(rejections) == 2
    assert "load, fit, save" in rejections[0]
    assert {step.status for step in get_tracks(session)["a"].steps} == {"completed"}


def test_revision_has_a_diff_and_reruns_only_affected_tracks(session):
    def build_version(b):
        later = [
            build_track("from_a", "a_result", needs=["a"]),
            build_track("from_b", "b_result", needs=["b"]),
        ]
        return build_plan([build_track("a", "1"), build_track("b", b)], later)

    before = approve_and_run(session, build_version("2"))
    item = session.propose_plan(build_version("3"))

    view = session.plan()
    assert (view.status, view.pending.id) == ("awaiting_approval", item.id)
    [change] = view.versions[-1].changes
    assert (change.place, change.before, change.after) == ("track b: code", "2", "3")
    assert '+    code: "3"' in view.diff
    assert [track.status for track in get_tracks(session).values()] == ["passed", "planned"] * 2
    stored = [session.artifact(version.artifact_id) for version in view.versions]
    assert [(artifact.name, artifact.version) for artifact in stored] == [
        ("plan.yaml", 1),
        ("plan.yaml", 2),
    ]

    session.approve(item)
    after = session.run_plan()
    reused_names = [
        name for name in after.results if after.results[name].id == before.results[name].id
    ]
    assert reused_names == ["a", "from_a"]
    assert after.results["from_b"].value == 3
    assert session.propose_plan(build_version("3")).id == item.id


def test_revision_pauses_a_running_plan_and_its_queue(session):
    first = [build_track(f"t{number}", WAIT_FOR_MESSAGE_CODE + "1") for number in range(5)]
    approve_and_run(session, build_plan(first, [build_track("last", "'old'")]), wait=False)
    for number in range(4):
        wait_for_state(session, f"t{number}")

    item = session.propose_plan(build_plan(first, [build_track("last", "'new'")]))
    for number in range(5):
        session.send_message(f"t{number}", "go")
    for number in range(4):
        wait_for_state(session, f"t{number}", "completed")

    wait_for_state(session, "t4", "waiting-user")
    assert find_child(session, "last") is None
    session.approve(item)
    wait_until(lambda: session.plan().status == "completed")
    assert session.run_plan().results["last"].value == "new"
    assert len(session.children()) == 6


def test_revision_stops_the_running_track_that_it_replaces(session):
    approve_and_run(session, build_plan([build_track("a", WAIT_FOR_MESSAGE_CODE)]), wait=False)
    old = wait_for_state(session, "a")

    result = approve_and_run(session, build_plan([build_track("a", "2")]))

    assert result.results["a"].value == 2
    assert session.collect(old).status == "cancelled"


def test_files_are_fixed_at_proposal_and_a_change_is_a_revision(session):
    Path("data.txt").write_text("one")
    Path("own_reader.py").write_text("def read(): return open('data.txt').read()")
    proposed = build_plan(
        [
            build_track("a", "import own_reader\nown_reader.read()", files=["data.txt"]),
            build_track("b"),
        ]
    )
    item = session.propose_plan(proposed)
    Path("data.txt").write_text("two")
    Path("own_reader.py").write_text("def read(): return open('data.txt').read().upper()")
    session.approve(item)
    first = session.run_plan()
    assert first.results["a"].value == "one"

    item = session.propose_plan(proposed)
    assert [change.place for change in session.plan().versions[-1].changes] == [
        "track a: content of data.txt",
        "track a: content of own_reader.py",
    ]
    session.approve(item)
    second = session.run_plan()
    assert second.results["a"].value == "TWO"
    assert second.results["b"].id == first.results["b"].id


def test_outdated_base_version_is_rejected(session):
    session.propose_plan(build_plan([build_track("a", "1")]))
    text = session.plan().text
    session.call("propose_plan", plan=text.replace('"1"', '"2"'), base_version=1)

    with pytest.raises(osorch.Conflict, match="version 1"):
        session.call("propose_plan", plan=text, base_version=1)


def test_failed_track_blocks_the_synthesis_until_partial_acceptance(session):
    seen = "[name for name in dir() if name.endswith('_result')]"
    first = [
        build_track("good"),
        build_track("bad", "1 / 0"),
        build_track("extra", "1 / 0", required=False),
    ]
    synthesis = {"synthesis": True, "delegations": [build_track("sum", seen)]}

    waiting = approve_and_run(session, build_plan(first, synthesis))

    assert (waiting.status, waiting.tracks["sum"]) == ("blocked", "planned")
    assert "bad: failed. ZeroDivisionError" in waiting.reason
    assert "extra" not in waiting.reason
    assert session.run_plan().status == "blocked"
    [item] = session.pending()
    session.approve(item)
    result = session.run_plan()
    assert (result.status, result.results["sum"].value) == ("partial", ["good_result"])


def test_accept_partial_stops_running_tracks(session):
    first = [build_track("quick"), build_track("slow", WAIT_FOR_MESSAGE_CODE)]
    approve_and_run(
        session,
        build_plan(first, [build_track("sum", "quick_result", needs=["quick", "slow"])]),
        wait=False,
    )
    wait_until(lambda: get_tracks(session)["quick"].status == "passed")

    session.accept_partial()
    result = session.run_plan()

    assert result.status == "partial"
    assert (result.results["slow"].status, result.results["sum"].value) == ("cancelled", 1)


def test_retry_reruns_the_failed_track_and_its_dependants(session):
    flaky = "import osorch\nassert osorch.connect().messages(None)[0].text == 'pass'\n5"
    total = build_track(
        "sum", "good_result + globals().get('flaky_result', 0)", needs=["good", "flaky"]
    )
    approve_and_run(
        session, build_plan([build_track("good"), build_track("flaky", flaky)], [total]), wait=False
    )
    session.send_message(wait_for_state(session, "flaky"), "fail")
    assert session.run_plan().status == "blocked"
    session.accept_partial()
    before = session.run_plan()
    assert before.results["sum"].value == 1

    session.run_plan(retry=True, wait=False)
    session.send_message(wait_for_state(session, "flaky"), "pass")
    after = session.run_plan()

    assert (after.status, after.results["sum"].value) == ("completed", 6)
    assert after.results["good"].id == before.results["good"].id


def test_stopped_plan_resumes_with_its_finished_tracks(session):
    approve_and_run(
        session,
        build_plan([build_track("a")], [build_track("b", WAIT_FOR_MESSAGE_CODE + "2")]),
        wait=False,
    )
    first = wait_for_state(session, "b")

    session.stop_plan()
    assert (session.plan().status, session.collect(first).status) == ("stopped", "cancelled")

    session.run_plan(wait=False)
    session.send_message(wait_for_state(session, "b"), "go")
    assert session.run_plan().status == "completed"
    assert [child.name for child in session.children()] == ["a", "b", "b"]


def test_missing_deliverables_make_the_plan_incomplete(session):
    outputs = ["table.csv", "figures/*.png", "A written answer", "A second opinion", "notes.md"]
    first = [
        build_track("a", build_writer("out/table.csv"), delivers=["A written answer"]),
        build_track("b", delivers=["figures/*.png"]),
    ]

    result = approve_and_run(
        session,
        build_plan(first, [build_track("c", build_writer("notes.md"))], desired_outputs=outputs),
    )

    assert result.status == "incomplete"
    assert result.missing_outputs == ["figures/*.png", "A second opinion"]
    [finding] = result.unresolved
    assert (finding.kind, finding.session_id) == ("missing_deliverable", result.results["b"].id)
    assert "figures/*.png is missing" in result.summaries["p1"]


def test_coordinator_steps_open_when_their_phase_starts(session):
    fields = build_track(
        "write", owner="coordinator", steps=build_steps("draft"), delivers=["paper.md"]
    )
    proposed = build_plan(
        [build_track("a")],
        [fields],
        [build_track("count", "len(open('paper.md').read())", needs=["write"])],
    )
    session.approve(session.propose_plan(proposed))
    with pytest.raises(osorch.NotFound):
        session.update_step("draft")

    waiting = session.run_plan()
    assert (waiting.status, [step.id for step in waiting.your_steps]) == (
        "awaiting_coordinator",
        ["draft"],
    )
    session.update_step("draft")
    [second] = session.run_plan().your_steps
    assert "paper.md is missing" in second.note

    Path("paper.md").write_text("Done.")
    session.add("paper.md")
    session.update_step("draft")
    result = session.run_plan()
    assert (result.status, result.results["count"].value, result.unresolved) == ("completed", 5, [])


def test_export_lists_steps_and_missing_outputs_of_a_blocked_plan(session):
    first = build_track("a", build_writer("a.txt"), steps=build_steps("fit"))
    phases = (
        [first, build_track("b", "1 / 0", steps=build_steps("check"))],
        [build_track("c", steps=build_steps("sum"))],
    )
    approve_and_run(session, build_plan(*phases, desired_outputs=["a.txt", "c.txt"]))

    manifest = json.loads((session.export("run") / "manifest.json").read_text())

    [version] = manifest["plans"]
    assert (version["outcome"], version["missing_outputs"]) == ("blocked", ["c.txt"])
    assert [(step["id"], step["status"], len(step["artifacts"])) for step in manifest["steps"]] == [
        ("fit", "completed", 1),
        ("check", "skipped", 0),
        ("sum", "pending", 0),
    ]


def test_track_can_delegate(session):
    nested = "import osorch\nosorch.connect().delegate({'code': '6 * 7'}).value"
    assert approve_and_run(session, build_plan([build_track("a", nested)])).results["a"].value == 42


def test_every_phase_is_validated_at_proposal(session):
    broken = build_plan(
        [build_track("a", files=["absent.csv"])], [build_track("b", task="Go.", backend="nobody")]
    )

    with pytest.raises(osorch.PreflightError) as raised:
        session.propose_plan(broken)

    assert [error.field for error in raised.value.errors] == [
        "phases[0].delegations[0].files[0]",
        "phases[1].delegations[0].backend",
    ]
    assert session.plan() is None
    assert session.delegate({"code": "1"}).value == 1


def test_syntax_errors_and_name_collisions_are_rejected_at_proposal(session):
    late = [
        build_track("slip", "for n in range(3)\n    pass"),
        build_track("checked", review={"code": "{'verdict': 'ACCEPT'"}),
        build_track("shadow", needs=["a"], parameters={"a_result": 5}),
        build_track("path", inputs={"data.csv": "raw.csv"}),
        build_track("magics", "%time x = 1\nlisted = !ls\nawait f()"),
    ]

    with pytest.raises(osorch.PreflightError) as raised:
        session.propose_plan(build_plan([build_track("a")], late))

    messages = {error.field.partition(".")[2]: error.message for error in raised.value.errors}
    assert list(messages) == [
        "delegations[0].code",
        "delegations[1].review.code",
        "delegations[2].parameters.a_result",
        "delegations[3].inputs",
    ]
    assert "expected ':', in 'for n in range(3)'" in messages["delegations[0].code"]
    assert "under `files`" in messages["delegations[3].inputs"]


def test_result_lists_its_files_and_the_reviewer_output_format(session):
    both = [
        build_track("a", build_writer("out/rates.csv")),
        build_track("b", review={"code": "True"}),
    ]

    result = approve_and_run(session, build_plan(both))

    assert "files, kept in the run: a  out/rates.csv" in repr(result)
    assert 'A reviewer answers {"verdict"' in result.reason
