"""Builders of plans and teams, and queries on their runs."""

from tests.projects import wait_until

WAIT_FOR_MESSAGE_CODE = "import osorch\nosorch.connect().messages(timeout=None)\n"
"""Code that blocks until the test sends it a message."""


def build_track(name, code="1", **fields):
    default_code = {} if fields.keys() & {"task", "owner", "notebook", "goal"} else {"code": code}
    return {"id": name, **default_code, **fields}


def build_steps(*ids):
    return [
        {"id": step_id, "title": f"Do {step_id}", "description": f"All of {step_id}."}
        for step_id in ids
    ]


def build_plan(*phases, **fields):
    """Each phase is a list of tracks, or a whole phase."""
    phase_list = [
        {"id": f"p{number}"} | (phase if isinstance(phase, dict) else {"delegations": phase})
        for number, phase in enumerate(phases, 1)
    ]
    feasibility = {"confidence": "high", "rationale": "The data are at hand."}
    return {"task_summary": "A study", "feasibility": feasibility, "phases": phase_list} | fields


def build_writer(path, text="text", then="1"):
    return (
        f"from pathlib import Path\nPath({path!r}).parent.mkdir(parents=True, exist_ok=True)\n"
        f"Path({path!r}).write_text({text!r})\n{then}"
    )


def build_verdict(verdict, *findings):
    return repr({"verdict": verdict, "findings": list(findings)})


def approve_and_run(session, proposed, **options):
    session.approve(session.propose_plan(proposed))
    return session.run_plan(**options)


def get_tracks(session):
    return {track.id: track for phase in session.plan().phases for track in phase.tracks}


def find_child(session, name):
    return next((child for child in reversed(session.children()) if child.name == name), None)


def wait_for_state(session, name, state="running"):
    return wait_until(
        lambda: (child := find_child(session, name)) and child.state == state and child
    )
