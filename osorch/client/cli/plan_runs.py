"""`osorch run`: a plan or a worker team from a file."""

import os
import re
from argparse import Namespace
from pathlib import Path
from typing import Any

from osorch.client import plans, wire
from osorch.client.cli.invocation import Invocation, accept_argument, accept_options
from osorch.client.options import add_team_options, add_wait_options, get_team_overrides
from osorch.client.plan_results import PlanRunResult, PlanView, TeamRunResult
from osorch.client.session import Session
from osorch.contracts.errors import InvalidRequest, NotFound
from osorch.formats.plan_yaml import parse_plan

_SUCCESS_STATUSES = ("completed", "running", "awaiting_approval", "awaiting_coordinator")
_FILE_HELP = f"YAML or JSON, or a preset: {plans.PRESET_LISTING}"


@accept_argument("file", nargs="?", metavar="FILE", help=_FILE_HELP)
@accept_argument("--ask", metavar="QUESTION", help="have an agent draft or revise the plan")
@accept_argument("--backend", help="the agent for --ask")
@accept_argument("--model", help="its model")
@accept_argument("--run", metavar="ID", help="revise this run's plan; with no FILE, resume it")
@accept_argument("--propose", action="store_true", help="only check it and ask for approval")
@accept_argument("--retry", action="store_true", help="run the tracks that did not pass again")
@accept_argument("--print", action="store_true", help="print a preset, or the plan of --run")
@accept_options(add_wait_options)
@accept_argument("-i", "--input", action="append", metavar="FILE", help="for every track")
@accept_options(add_team_options)
def run_workflow(invocation: Invocation) -> int:
    """Run a plan or a worker team, which approves it. Exits 1 if it fails or is incomplete."""
    options = invocation.options
    if options.ask:
        _allow_only(options, "--ask", "ask", "backend", "model", "input")
        return _draft_plan(invocation)
    if options.file:
        return _run_file(invocation)
    if not options.run:
        raise InvalidRequest(f"Pass --ask, --run ID, a file, or a preset: {plans.PRESET_LISTING}.")
    _allow_only(options, "--run alone", "retry", "print")
    session = invocation.open_session(options.run)
    state = session.call("plan_state")
    if state["plan"] or not state["teams"]:
        return _print_plan(invocation, session) if options.print else _run_plan(invocation, session)
    _allow_only(options, "a run that has teams and no plan")
    timeout = options.timeout if options.wait else 0
    record = plans.collect_team(session.channel, state["teams"][-1]["id"], timeout)
    return _print_result(invocation, session, record, TeamRunResult)


def _allow_only(options: Namespace, context: str, *allowed: str) -> None:
    """Reject the options that would have no effect in `context`."""
    for name in ("file", "ask", "backend", "model", "input", "propose", "retry", "print"):
        if getattr(options, name) and name not in allowed:
            flag = "FILE" if name == "file" else f"--{name}"
            raise InvalidRequest(f"{flag} cannot be combined with {context}. Omit it.")
    if get_team_overrides(options) and "team" not in allowed:
        raise InvalidRequest("--topic and the worker options are for a file with `workers`.")


def _draft_plan(invocation: Invocation) -> int:
    options = invocation.options
    session = invocation.open_session(options.run, "plan")
    previous = session.plan()
    fields = {name: getattr(options, name) for name in ("wait", "timeout", "backend", "model")}
    planner = session.draft_plan(options.ask, artifact_ids=[*map(Path, options.input)], **fields)
    current = session.plan()
    if current and not (previous and previous.version == current.version):
        return _print_plan(invocation, session)
    response = planner.error or planner.response or "The planner is still running."
    data = {
        "run": session.id,
        "planner": planner.id,
        "status": planner.status,
        "response": response,
    }
    invocation.print_output(data, f"No plan was proposed. {response}\nRun: {session.id}")
    return int(planner.status != "running")


def _run_file(invocation: Invocation) -> int:
    options = invocation.options
    preset = None if os.path.isfile(options.file) else plans.load_preset(options.file)
    content = preset or wire.read_text_file(options.file)
    data = parse_plan(content).data
    if options.print:
        _allow_only(options, "--print", "file", "print")
        invocation.print_output(data, content.rstrip())
        return 0
    if is_team := "phases" not in data and ("worker_plan" in data or "workers" in data):
        _allow_only(options, "a team", "file", "input", "team")
    else:
        _allow_only(options, "a plan's file", "file", "input", "propose", "retry")
    run_name = re.sub(r"\.\w+$", "", os.path.basename(options.file))
    session = invocation.open_session(options.run, run_name)
    shared = {"files": list(map(wire.to_absolute_path, options.input))}
    if is_team:
        overrides = get_team_overrides(options)
        record = plans.run_team(
            session.channel, options.file, options.wait, options.timeout, overrides, shared
        )
        return _print_result(invocation, session, record, TeamRunResult)
    item = plans.propose_plan(session.channel, options.file, shared)
    if options.propose:
        return _print_plan(invocation, session)
    session.approve(item["id"])
    return _run_plan(invocation, session)


def _print_plan(invocation: Invocation, session: Session) -> int:
    if not (record := session.call("plan_state")["plan"]):
        raise NotFound(f"The run {session.id} has no plan. Propose one with FILE or --ask.")
    view, hint = wire.decode_value(PlanView, record), f"osorch run --run {session.id}"
    invocation.print_output({"run": session.id} | record, f"{view!r}\nTo continue it: {hint}")
    return 0


def _run_plan(invocation: Invocation, session: Session) -> int:
    options = invocation.options
    record = plans.run_plan(session.channel, options.wait, options.timeout, options.retry)
    return _print_result(invocation, session, record, PlanRunResult)


def _print_result(
    invocation: Invocation, session: Session, record: Any, kind: type[PlanRunResult | TeamRunResult]
) -> int:
    result: PlanRunResult | TeamRunResult = wire.decode_value(kind, record, session.channel)
    invocation.print_output({"run": session.id} | record, lambda: f"{result!r}\nRun: {session.id}")
    return int(result.status not in _SUCCESS_STATUSES)
