"""Commands that start, wait for, message and stop children."""

import json
import os
import sys
from pathlib import Path
from typing import Any

from osorch.client import rendering, sweeps, wire
from osorch.client.cli import parameters
from osorch.client.cli.invocation import Invocation, accept_argument, accept_options
from osorch.client.options import (
    add_request_options,
    add_stop_options,
    add_timeout_option,
    get_request_fields,
)
from osorch.client.results import ResultList
from osorch.client.session import Session
from osorch.contracts.errors import InvalidRequest

_NOTEBOOK_SUFFIXES = (".ipynb", ".py", ".md", ".markdown", ".myst", ".mystnb", ".mnb", ".qmd")
_FILE_KINDS = dict.fromkeys(_NOTEBOOK_SUFFIXES, "notebook") | {".r": "code", ".json": "requests"}
_POLICIES = ("best_effort", "fail_fast", "quorum")
_BATCH_OPTIONS = ("wait", "timeout", "policy", "quorum", "reuse")
_accept_run = accept_argument("--run", metavar="ID", help="the run that the children belong to")


@accept_argument(
    "work",
    nargs="?",
    metavar="TASK_OR_FILE",
    help="an agent's task, a notebook, a script, or a .json file of requests (- reads those)",
)
@accept_argument("-c", "--code", help="code to run with no model")
@accept_argument("-i", "--input", action="append", metavar="FILE", help="an input")
@accept_argument("--schema", metavar="FILE", help="a JSON Schema for the structured output")
@accept_options(parameters.add_parameter_options)
@accept_options(add_request_options)
@accept_argument("--policy", choices=_POLICIES, default="best_effort")
@accept_argument("--quorum", type=int, metavar="COUNT", help="successes that a quorum needs")
@accept_argument("--run", metavar="ID", help="add to this run instead of starting one")
def delegate_work(invocation: Invocation) -> int:
    """Start children and print their results. Exits 1 if one fails."""
    options = invocation.options
    overrides = get_request_fields(options)
    if options.schema:
        overrides["output_schema"] = _read_json(options.schema)
    sources = sweeps.split_assignments(options.each)
    grid = {name: parameters.parse_value_list(source) for name, source in sources.items()}
    overrides["parameters"] = parameters.parse_parameters(options)
    overrides["artifact_ids"] = [_require_path(name) for name in options.input]
    requests = [_merge_request(base, overrides) for base in _load_work(options.work, options.code)]
    if (options.work or "").lower().endswith(".r") and "code" in requests[0] and not options.kernel:
        raise InvalidRequest("An R script needs --kernel. `osorch doctor` lists the kernels.")
    requests = [*sweeps.expand_request(request, grid) for request in requests]
    session = invocation.open_session(options.run, options.name)
    results = session.delegate(requests, **{key: getattr(options, key) for key in _BATCH_OPTIONS})
    exit_status = _print_results(invocation, session, results)
    if options.policy == "quorum":
        viable_count = sum(result.status in ("completed", "running") for result in results)
        return int(viable_count < (options.quorum or len(results) // 2 + 1))
    return exit_status


@accept_argument("children", nargs="*", metavar="CHILD", help="default: the newest run's")
@accept_options(add_timeout_option)
@_accept_run
def collect_children(invocation: Invocation) -> int:
    """Wait for children, or all those of a run, and print their results. Exits 1 if one failed."""
    session, children = _open_parent(invocation, invocation.options.children)
    results = session.collect(children or None, invocation.options.timeout)
    return _print_results(invocation, session, results)


@accept_argument("children", nargs="+", metavar="CHILD")
@accept_options(add_stop_options)
@_accept_run
def stop_children(invocation: Invocation) -> None:
    """Stop children, or all those of a run, and end their processes."""
    options = invocation.options
    session, children = _open_parent(invocation, options.children)
    targets = children or session.children()
    if not children and options.descendants == "stop":  # Otherwise its plan would start more.
        session.stop_child([session.id], options.reason)
    results = session.stop_child(targets, options.reason, descendants=options.descendants)
    _print_results(invocation, session, results)


@accept_argument("child", metavar="CHILD")
@accept_argument("message", nargs="+", metavar="TEXT")
@accept_argument("--kind", choices=("steer", "clarify", "resume"))
@_accept_run
def send_message(invocation: Invocation) -> None:
    """Steer a running child, or resume a finished one. A message never approves anything."""
    options = invocation.options
    session, children = _open_parent(invocation, [options.child])
    if not children:
        raise InvalidRequest(f"{options.child} is a run. Name one of its children.")
    delivery = session.send_message(children[0], " ".join(options.message), options.kind)
    invocation.print_output(vars(delivery), f"{delivery.outcome}: {delivery.note}")


def _load_work(work: str | None, code: str | None) -> list[Any]:
    """Return the requests that TASK_OR_FILE and --code describe."""
    if code is not None:
        return [{"code": code} | ({"task": work} if work else {})]
    if not work:
        raise InvalidRequest("Pass a task, a notebook, a script, a file of requests, or --code.")
    kind = "requests" if work == "-" else _FILE_KINDS.get(os.path.splitext(work)[1].lower())
    # A task may end in a filename, but a mistyped filename must not go to an agent as a task.
    if kind is None and os.path.exists(work):
        raise InvalidRequest(
            f"{work} is no .ipynb, .py, .md, .qmd, .R or .json file. Run a plan with `osorch run`, "
            'pass data with -i, or use a file\'s text as a task with "$(cat FILE)".'
        )
    if kind is None or (" " in work and not os.path.isfile(work)):
        return [{"task": work}]
    if kind == "requests":
        return data if isinstance(data := _read_json(work), list) else [data]
    content = _require_path(work) if kind == "notebook" else wire.read_text_file(work)
    return [{kind: content, "name": Path(work).stem}]


def _merge_request(request: Any, overrides: dict[str, Any]) -> dict[str, Any]:
    try:
        return {
            **request,
            **overrides,
            "parameters": {**request.get("parameters", {}), **overrides["parameters"]},
            "artifact_ids": request.get("artifact_ids", []) + overrides["artifact_ids"],
        }
    except TypeError, AttributeError:
        raise InvalidRequest(
            "Each request must be an object, with `parameters` an object and `artifact_ids` a "
            f"list, unlike {json.dumps(request):.200}"
        ) from None


def _require_path(name: str) -> Path:
    if not os.path.exists(name):
        raise InvalidRequest(f"There is no file or directory {name!r} in {Path.cwd()}.")
    return Path(name)


def _read_json(name: str) -> Any:
    try:
        content = sys.stdin.buffer.read() if name == "-" else wire.read_text_file(name)
        return json.loads(content, object_pairs_hook=parameters.build_unique_dict)
    except (OSError, ValueError, RecursionError) as error:
        raise InvalidRequest(f"{name} is not valid JSON: {error}.") from None


def _open_parent(invocation: Invocation, children: list[str]) -> tuple[Session, list[str]]:
    """Return the parent session of `children`, and the references by which it finds them."""
    if invocation.options.run or not children:
        run_id = invocation.options.run or invocation.get_newest_run_id()
        return invocation.open_session(run_id), children
    nodes = [invocation.get_node(child) for child in children]
    if len(nodes) == 1 and nodes[0]["parent_id"] is None:
        return invocation.open_session(nodes[0]["id"]), []
    parent_ids = {node["parent_id"] for node in nodes}
    if len(parent_ids) > 1 or None in parent_ids:
        raise InvalidRequest(f"{children} belong to different parents. Run one command per parent.")
    return invocation.open_session(parent_ids.pop()), [node["id"] for node in nodes]


def _print_results(invocation: Invocation, session: Session, results: ResultList) -> int:
    """Return the exit status: 1 if a child failed or was cancelled."""

    def format_output() -> str:
        output = rendering.format_result(results[0], None) if len(results) == 1 else repr(results)
        if any(result.status == "running" for result in results):
            output += f"\nRun `osorch collect --run {session.id}` to wait for the rest."
        return output

    records = [result.to_json() for result in results]
    invocation.print_output({"run": session.id, "results": records}, format_output)
    return int(any(result.status in ("failed", "cancelled") for result in results))
