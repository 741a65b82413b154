"""Sends plans and worker teams to the host, and waits for them. Results are JSON data."""

import os
import time
from collections.abc import Mapping
from importlib.resources import files
from typing import Any

from osorch.client import text, waiting, wire
from osorch.client.channel import SessionChannel
from osorch.client.requests import encode_plan, encode_requests
from osorch.contracts.plan_state import PLAN_WORKFLOW_ID

PlanSource = Mapping[str, Any] | str | os.PathLike[str]
"""A plan as data, the path of its file, its YAML or JSON text, or a preset's name or code."""
_PRESETS = {"B1": "literature-search", "H3": "peer-review", "I8": "reproducibility-review"}
PRESET_LISTING = ", ".join(f"{name} ({code})" for code, name in _PRESETS.items())
_REDRAW_SECONDS = 1.0


def load_preset(name_or_code: str) -> str | None:
    """Return a preset's YAML, or None if there is no such preset."""
    name = _PRESETS.get(name_or_code.upper(), name_or_code)
    if name not in _PRESETS.values():
        return None
    return (files("osorch.client") / "presets" / f"{name}.yaml").read_text("utf-8")


def start_planner(channel: SessionChannel, request: Mapping[str, Any]) -> Any:
    [encoded] = encode_requests(channel, [request])
    fields = {"environment": channel.get_environment(), "idempotency_key": os.urandom(16).hex()}
    response = waiting.call_and_display(channel, "draft_plan", fields | {"request": encoded})
    return response["results"][0]


def propose_plan(channel: SessionChannel, plan: PlanSource, shared: Mapping[str, Any]) -> Any:
    """`shared` holds request fields for every track."""
    fields = _encode_source(channel, "plan", plan) | {"shared": encode_plan(channel, shared)}
    return waiting.call_and_display(channel, "propose_plan", wire.encode_value(fields))


def run_plan(channel: SessionChannel, wait: bool, timeout: float | None, retry: bool) -> Any:
    environment = channel.get_environment()
    fields = {"wait": False, "timeout": timeout, "retry": retry, "environment": environment}
    result = waiting.call_and_display(channel, "run_plan", wire.encode_value(fields))
    if not wait or result["status"] != "running":
        return result
    _wait_for_workflow(channel, PLAN_WORKFLOW_ID, timeout)
    return channel.call("collect_plan", timeout=0)


def run_team(
    channel: SessionChannel,
    plan: PlanSource,
    wait: bool,
    timeout: float | None,
    overrides: Mapping[str, Any],
    shared: Mapping[str, Any],
) -> Any:
    fields = _encode_source(channel, "worker_plan", plan) | {"wait": False, "timeout": timeout}
    fields["overrides"] = encode_plan(channel, overrides)
    fields["shared"] = encode_plan(channel, shared)
    fields["idempotency_key"] = os.urandom(16).hex()
    result = waiting.call_and_display(channel, "run_workers", wire.encode_value(fields))
    return collect_team(channel, result["run_id"], timeout) if wait else result


def collect_team(channel: SessionChannel, run_id: str, timeout: float | None) -> Any:
    _wait_for_workflow(channel, run_id, timeout)
    return channel.call("collect_workers", run_id=run_id, timeout=0)


def _wait_for_workflow(channel: SessionChannel, workflow_id: str, timeout: float | None) -> None:
    """Wait while the workflow is running, or is paused for a revision."""

    def poll_status(seconds: float) -> str | None:
        progress = channel.call("watch_workflow", workflow=workflow_id, timeout=seconds)
        return text.format_state_counts(progress["tracks"]) if progress["goes_on"] else None

    team_argument = "" if workflow_id == PLAN_WORKFLOW_ID else repr(workflow_id)
    wait_call = f"collect_workers({team_argument})" if team_argument else "run_plan()"
    with waiting.explain_interrupt(
        f"the work continues in the run {channel.id}. session.{wait_call} or `osorch run --run "
        f"{channel.id}` waits again, and session.stop_plan({team_argument}) ends it."
    ):
        waiting.poll_with_progress(channel, poll_status, time.monotonic(), timeout, _REDRAW_SECONDS)


def _encode_source(channel: SessionChannel, field: str, source: PlanSource) -> dict[str, Any]:
    """Return `field` and `environment`. A file's paths and modules resolve in its directory."""
    environment = channel.get_environment()
    if hasattr(source, "model_dump"):
        source = source.model_dump(exclude_unset=True)
    if isinstance(source, Mapping):
        content = encode_plan(channel, source)
    elif isinstance(source, str) and ("\n" in source or source.startswith("{")):
        content = source
    elif isinstance(source, str) and not os.path.isfile(source) and (preset := load_preset(source)):
        content = preset
    else:
        content = wire.read_text_file(source)
        if environment:
            path = os.path.normpath(wire.to_absolute_path(source))
            environment["directory"] = os.path.dirname(path)
    return {field: content, "environment": environment}
