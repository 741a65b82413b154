"""The SDK: one session of a run, as a typed view of the host's operations."""

import os
import warnings
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, Literal, Self, TypedDict, Unpack, overload

from osorch.client import history, liveness, plans, waiting, wire
from osorch.client.artifacts import Artifact, add_artifact
from osorch.client.channel import SessionChannel
from osorch.client.containers import ArtifactsByName
from osorch.client.plan_results import PlanRunResult, PlanView, TeamRunResult
from osorch.client.requests import encode_requests
from osorch.client.results import ChildResult, ResultList
from osorch.client.transport import Transport
from osorch.contracts import results
from osorch.contracts.errors import InvalidRequest
from osorch.contracts.results import Delivery, Event, Item, Message, Node, Stats, TaggedEntry
lazy from osorch.client.widget.model import TreeWidget
lazy from osorch.client.widget.view import TreeView

ChildRef = str | results.ResultInfo | Node
"""A child's result, id or name."""
type _Children = Iterable[ChildRef]
type _Policy = Literal["best_effort", "fail_fast", "quorum"]


class _WaitKeywords(TypedDict, total=False):
    wait: bool
    timeout: float | None


class _DelegateKeywords(_WaitKeywords, total=False):
    policy: _Policy
    quorum: int | None
    idempotency_key: str | None
    reuse: bool


class Session:
    """A notebook's or script's run, or a child as its own kernel sees it. See `connect`."""

    def __init__(
        self, transport: Transport, request: Mapping[str, Any], variables: Iterable[str] = ()
    ) -> None:
        self.channel = channel = SessionChannel(transport, request, variables)
        self.id, self.name = channel.id, channel.name
        self.transport, self.project, self.in_child = transport, transport.project, channel.in_child
        self.inputs = wire.decode_value(ArtifactsByName[Artifact], channel.input_records, channel)
        """The artifacts that the parent passed to this child, by name."""

    def call(self, operation: str, /, **fields: Any) -> Any:
        """Run any operation of the host as this session, and return its result as JSON data."""
        return waiting.call_and_display(self.channel, operation, wire.encode_value(fields))

    def add(self, source: object, name: str | None = None, *, copy: bool = True) -> Artifact:
        """Store a file, a directory or a named value, to pass to children.

        A string is a path. With `copy=False`, a file or directory is not copied: it becomes a
        hashed, read-only reference.
        """
        return add_artifact(self.channel, source, name, copy)

    def artifact(self, artifact_id: str | results.ArtifactInfo) -> Artifact:
        return self._call_typed(Artifact, "get_artifact", artifact_id=artifact_id)

    def artifacts(self) -> list[Artifact]:
        """Return this session's inputs, the artifacts that it added, and its children's."""
        artifacts: list[Artifact] = []
        while True:
            page = self.call("list_artifacts", start=len(artifacts), limit=history.PAGE_SIZE)
            artifacts += wire.decode_value(list[Artifact], page, self.channel)
            if len(page) < history.PAGE_SIZE:
                return artifacts

    @overload
    def delegate(
        self, requests: Mapping[str, Any], **options: Unpack[_DelegateKeywords]
    ) -> ChildResult: ...
    @overload
    def delegate(
        self, requests: Iterable[Mapping[str, Any]], **options: Unpack[_DelegateKeywords]
    ) -> ResultList: ...
    def delegate(
        self,
        requests: Any,
        *,
        wait: bool = True,
        timeout: float | None = None,
        policy: _Policy = "best_effort",
        quorum: int | None = None,
        idempotency_key: str | None = None,
        reuse: bool = False,
    ) -> ChildResult | ResultList:
        """Start children in parallel. A list returns a list in its order, and a dict one result.

        If any request is invalid, none starts and PreflightError says why. After `timeout` seconds,
        or at once with `wait=False`, unfinished children are returned as "running" and continue.
        """
        is_single = isinstance(requests, Mapping | str) or not isinstance(requests, Iterable)
        is_single = is_single or hasattr(requests, "model_dump")
        batch = [requests] if is_single else requests
        if idempotency_key is None and not self.in_child:
            # Makes resending safe. In a child, the host derives keys that survive a restart.
            idempotency_key = os.urandom(16).hex()
        options = {"policy": policy, "quorum": quorum, "idempotency_key": idempotency_key}
        fields = wire.encode_value(options | {"reuse": reuse})
        with liveness.apply_timeout(timeout):
            fields["requests"] = encode_requests(self.channel, batch)
            started = self._start_children("delegate", fields, wait, timeout)
        return started[0] if is_single else started

    @overload
    def retry(self, children: ChildRef, **options: Unpack[_WaitKeywords]) -> ChildResult: ...  # type: ignore[overload-overlap]
    @overload
    def retry(self, children: _Children, **options: Unpack[_WaitKeywords]) -> ResultList: ...
    def retry(self, children: Any, *, wait: bool = True, timeout: float | None = None) -> Any:
        """Run the failed children again as new attempts, and return all in the same order."""
        with liveness.apply_timeout(timeout):
            started = self._start_children("retry", {"children": _to_ids(children)}, wait, timeout)
        return started[0] if isinstance(children, ChildRef) else started

    @overload
    def collect(self, children: ChildRef, timeout: float | None = ...) -> ChildResult: ...  # type: ignore[overload-overlap]
    @overload
    def collect(
        self, children: _Children | None = ..., timeout: float | None = ...
    ) -> ResultList: ...
    def collect(self, children: Any = None, timeout: float | None = None) -> Any:
        """Wait for `children`, by default all. Those unfinished at `timeout` are "running"."""
        ids = None if children is None else _to_ids(children)
        with liveness.apply_timeout(timeout), self._explain_interrupt():
            records = [] if ids == [] else waiting.wait_for_children(self.channel, ids, timeout)
        collected = ResultList.from_json(self.channel, records)
        if isinstance(children, ResultList):  # Only the call that reused a child reports `reused`.
            for previous, current in zip(children, collected, strict=False):
                current.reused |= previous.reused
        return collected[0] if isinstance(children, ChildRef) else collected

    def children(self) -> ResultList:
        """Return the direct children, without their payloads."""
        return ResultList.from_json(self.channel, self.call("children")["results"])

    @overload
    def stop_child(  # type: ignore[overload-overlap]
        self, child: ChildRef, reason: str | None = ..., *, descendants: str = ...
    ) -> ChildResult: ...
    @overload
    def stop_child(
        self, child: _Children, reason: str | None = ..., *, descendants: str = ...
    ) -> ResultList: ...
    def stop_child(
        self, child: Any, reason: str | None = None, *, descendants: str = "stop"
    ) -> Any:
        """Stop one child or several. `descendants` is "stop", "finish" or "keep"."""
        fields = {"children": _to_ids(child), "reason": reason, "descendants": descendants}
        stopped = ResultList.from_json(self.channel, self.call("stop_child", **fields)["results"])
        return stopped[0] if isinstance(child, ChildRef) else stopped

    def send_message(self, child: ChildRef, message: str, kind: str | None = None) -> Delivery:
        """Send a message to a direct child, or from a child's kernel to "parent"."""
        return self._call_typed(Delivery, "send_message", target=child, message=message, kind=kind)

    def messages(self, timeout: float | None = 0) -> list[Message]:
        """Take the messages that have arrived, waiting up to `timeout` seconds for one."""
        return self._call_typed(list[Message], "messages", timeout=timeout)

    def tree(self) -> TreeWidget | TreeView:
        """Return the whole run as a live widget, or as text where no widget can be displayed."""
        view = TreeView(self.channel, None)
        return view.widget or view

    def delegation_stats(self) -> Stats:
        """Return the counts of children by state, the limits, and the remaining budget."""
        return self._call_typed(Stats, "delegation_stats")

    def pending(self) -> list[Item]:
        """Return this run's items that await the user's decision."""
        return self._call_typed(list[Item], "pending")

    def approve(self, item: Item | str, reason: str | None = None) -> Item:
        return self._call_typed(Item, "decide", item_id=item, approve=True, reason=reason)

    def deny(self, item: Item | str, reason: str | None = None) -> Item:
        return self._call_typed(Item, "decide", item_id=item, approve=False, reason=reason)

    def answer(self, item: Item | str, text: str) -> Item:
        return self._call_typed(Item, "answer", item_id=item, text=text)

    def draft_plan(
        self, question: str, *, wait: bool = True, timeout: float | None = None, **request: Any
    ) -> ChildResult:
        """Have an agent propose a plan or a revision, for `plan()` to show. Return the planner.

        Other keywords are fields of the planner's request. Its inputs go to every track.
        """
        with liveness.apply_timeout(timeout):
            record = plans.start_planner(self.channel, request | {"task": question})
            planner = wire.decode_value(ChildResult, record, self.channel)
            return self.collect(planner, timeout) if wait else planner

    def propose_plan(self, plan: plans.PlanSource) -> Item:
        """Turn Plan Mode on, and return the item by which the user approves this version.

        `plan` is a dictionary, a file's path, or YAML or JSON text.
        """
        return wire.decode_value(Item, plans.propose_plan(self.channel, plan, {}))

    def run_plan(
        self, *, wait: bool = True, timeout: float | None = None, retry: bool = False
    ) -> PlanRunResult:
        """Run or resume the approved plan. With `retry`, tracks that did not pass run again."""
        with liveness.apply_timeout(timeout):
            record = plans.run_plan(self.channel, wait, timeout, retry)
        return wire.decode_value(PlanRunResult, record, self.channel)

    def plan(self) -> PlanView | None:
        """Return the plan's current versions, phases, tracks, steps and findings."""
        record = self.call("plan_state")["plan"]
        return wire.decode_value(PlanView, record) if record else None

    def plan_mode(self, on: bool = True) -> None:
        """While Plan Mode is on, nothing runs without an approved plan."""
        self.call("set_plan_mode", on=on)

    def update_step(self, step_id: str, status: str = "completed", note: str | None = None) -> None:
        """Report one of this session's own steps as running, completed, failed or skipped."""
        self.call("update_step", step_id=step_id, status=status, note=note)

    def accept_partial(self) -> None:
        """Let the plan continue without the current phase's failed or unfinished tracks."""
        self.call("accept_partial")

    def stop_plan(self, run_id: str = "plan") -> None:
        """Stop the plan, or the worker team with `run_id`. Finished tracks are kept."""
        self.call("stop_plan", workflow=run_id)

    def run_workers(
        self,
        worker_plan: plans.PlanSource,
        *,
        wait: bool = True,
        timeout: float | None = None,
        **overrides: Any,
    ) -> TeamRunResult:
        """Run a worker team from a dictionary, a file or a preset. Keywords replace its fields."""
        with liveness.apply_timeout(timeout):
            record = plans.run_team(self.channel, worker_plan, wait, timeout, overrides, {})
        return wire.decode_value(TeamRunResult, record, self.channel)

    def collect_workers(self, run_id: str, timeout: float | None = None) -> TeamRunResult:
        with liveness.apply_timeout(timeout):
            record = plans.collect_team(self.channel, run_id, timeout)
        return wire.decode_value(TeamRunResult, record, self.channel)

    def transcript(self, child: ChildRef, *, native: bool = False) -> list[TaggedEntry]:
        """Return all that `child` has done so far. `native` adds its backend's own payloads."""
        records = history.read_transcript(self.transport, wire.encode_value(child), native, self.id)
        return wire.decode_value(list[TaggedEntry], records)

    def events(self, after: int = 0) -> list[Event]:
        """Return this run's events whose id is greater than `after`."""
        return wire.decode_value(list[Event], history.read_events(self.transport, self.id, after))

    def export(
        self,
        path: str | os.PathLike[str],
        results: ChildRef | _Children | None = None,
        *,
        withhold: Iterable[str | Artifact] | str | Artifact = (),
        withhold_inputs: bool = False,
    ) -> Path:
        """Write the run, or `results` and their sources, as a directory or .zip that reruns.

        Artifacts in `withhold`, or all input data with `withhold_inputs`, are exported as hashes.
        """
        if self.channel.trace:
            self.channel.trace.send_changes(self.channel, reads=False)
        response = self.call(
            "export",
            path=wire.to_absolute_path(path),
            children=None if results is None else _to_ids(results),
            withhold=[withhold] if isinstance(withhold, str | Artifact) else list(withhold),
            withhold_inputs=withhold_inputs,
        )
        for warning in response["warnings"]:
            warnings.warn(warning, stacklevel=2)
        return Path(response["path"])

    def close(self) -> None:
        """Disconnect from the host. Children continue, and the run can be reopened by its id."""
        self.transport.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Session {self.name!r} ({self.id}) in {self.project}>"

    def _call_typed[T](self, result_type: type[T], operation: str, /, **fields: Any) -> T:
        return wire.decode_value(result_type, self.call(operation, **fields), self.channel)

    def _start_children(
        self, operation: str, fields: dict[str, Any], wait: bool, timeout: float | None
    ) -> ResultList:
        # `timeout` is sent so that an invalid one is rejected before anything starts.
        fields |= {"wait": False, "timeout": wire.encode_value(timeout)}
        fields["environment"] = self.channel.get_environment()
        if self.channel.trace:
            self.channel.trace.send_changes(self.channel, reads=False)
        with self._explain_interrupt():
            response = waiting.call_and_display(self.channel, operation, fields)
            started = ResultList.from_json(self.channel, response["results"])
        return self.collect(started, timeout) if wait else started

    def _explain_interrupt(self) -> AbstractContextManager[None]:
        return waiting.explain_interrupt(
            "the children continue and can be collected. Use session.collect() or %collect, or "
            f"in a terminal `osorch collect --run {self.id}`. session.stop_child(...), %stop_child "
            "and `osorch stop` end them."
        )


def _to_ids(children: Any) -> list[str]:
    if isinstance(children, Mapping):
        children = children.values()
    is_collection = isinstance(children, Iterable) and not isinstance(children, str)
    children = list(children) if is_collection else [children]
    for child in children:
        if not isinstance(child, ChildRef):
            raise InvalidRequest(f"Name a child by its result, id or name, not by {child!r:.80}.")
    return [wire.encode_value(child) for child in children]
