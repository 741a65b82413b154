"""`%plan` drafts, shows, approves and runs a plan, and `%run_workers` runs a team."""

import sys
from collections.abc import Mapping
from typing import Any

from osorch.client import liveness, plans, rendering, text, wire
from osorch.client.connection import get_current_session
from osorch.client.magics import arguments, inputs
from osorch.client.options import (
    OptionParser,
    add_team_options,
    add_wait_options,
    get_team_overrides,
)
from osorch.client.plan_results import PlanRunResult, PlanView, TeamRunResult
from osorch.client.results import ChildResult
from osorch.client.session import Session
from osorch.contracts.errors import Conflict, InvalidRequest
from osorch.contracts.results import Item

_POLL_INTERVAL_SECONDS = 0.5
_PLANNER_OPTIONS = {"--backend": "backend", "--model": "model", "--profile": "agent_profile"}
_ACTIONS = ("approve", "run", "retry", "stop", "off")


def run_plan_magic(
    session: Session, namespace: Mapping[str, Any], line: str, cell: str | None
) -> PlanView | PlanRunResult | ChildResult | Item | None:
    parser = OptionParser("%plan")
    parser.add_argument("-i", "--input", action="append", metavar="VARIABLE_OR_FILE")
    parser.add_argument("--no-wait", dest="wait", action="store_false")
    parser.add_argument("--file")
    for flag, field in _PLANNER_OPTIONS.items():
        parser.add_argument(flag, dest=field)
    for action in _ACTIONS:
        parser.add_argument(f"--{action}", action="store_true")
    options, question = arguments.parse_with_text(parser, line, namespace)
    source = _select_source(options.file, cell)
    planner_fields = {field: getattr(options, field) for field in _PLANNER_OPTIONS.values()}
    if question and (source or any(getattr(options, action) for action in _ACTIONS)):
        raise InvalidRequest("Pass only the question. Read the plan, then approve and run it.")
    if any(planner_fields.values()) and not question:
        raise InvalidRequest("--backend, --model and --profile choose a planner. Add a question.")
    if options.input and not (question or source):
        raise InvalidRequest("-i requires a question, a cell or --file. Add one.")
    if options.off and (source or options.approve or options.run or options.retry):
        raise InvalidRequest(
            "--off leaves Plan Mode, so it cannot be combined with a plan, --approve, --run or "
            "--retry. Use a separate `%plan --off`."
        )
    input_fields = inputs.build_input_fields(session, inputs.split_names(options.input), namespace)
    if question:
        return _draft_plan(session, question, planner_fields | input_fields, options.wait)
    if options.stop:
        session.stop_plan()
    if options.off:
        session.plan_mode(False)
        return None
    if source:
        plans.propose_plan(session.channel, source, input_fields)
    if (view := session.plan()) is None:
        raise Conflict("This run has no plan. Ask for one with `%plan QUESTION`.")
    if options.approve and view.pending:
        session.approve(view.pending)
    if options.run or options.retry:
        return session.run_plan(wait=options.wait, retry=options.retry)
    return session.plan()


def run_team_magic(namespace: Mapping[str, Any], line: str, cell: str | None) -> TeamRunResult:
    parser = OptionParser("%run_workers")
    parser.add_argument("-i", "--input", action="append", metavar="VARIABLE_OR_FILE")
    parser.add_argument("file", nargs="?", metavar="FILE_OR_PRESET")
    add_team_options(parser)
    add_wait_options(parser)
    options = arguments.parse_line(parser, line)
    if not (source := _select_source(options.file, cell)):
        parser.error(f"Pass a cell, a file, or a preset: {plans.PRESET_LISTING}.")
    with liveness.apply_timeout(options.timeout):
        session = get_current_session()
        shared = inputs.build_input_fields(session, inputs.split_names(options.input), namespace)
        channel, overrides = session.channel, get_team_overrides(options)
        record = plans.run_team(channel, source, options.wait, options.timeout, overrides, shared)
    return wire.decode_value(TeamRunResult, record, channel)


def _select_source(file: str | None, cell: str | None) -> str | None:
    if file and cell:
        raise InvalidRequest(f"Pass a file ({file}) or a cell, not both.")
    return cell + "\n" if cell else file


def _draft_plan(
    session: Session, question: str, fields: dict[str, Any], wait: bool
) -> PlanView | ChildResult | Item:
    previous = session.plan()
    planner = session.draft_plan(question, wait=False, **fields)
    # The cell ends at the planner's question, since the user may answer it from this kernel.
    while wait and planner.status == "running":
        with liveness.apply_timeout(None):
            planner = session.collect(planner, _POLL_INTERVAL_SECONDS)
        for item in session.pending():
            if item.session_id == planner.id:
                print(rendering.format_item(item), file=sys.stderr)
                print(f"  Or here: session.answer({item.id!r}, TEXT), then %plan.", file=sys.stderr)
                return item
    current = session.plan()
    if not current or (previous and previous.version == current.version):
        return planner
    if planner.response:
        print(text.escape_controls(planner.response))
    return current
