"""Commands that read a child's record and the event log."""

import json
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from textwrap import indent
from typing import Any

from osorch.client import history, rendering, text, wire
from osorch.client.cli.invocation import Invocation, accept_argument
from osorch.client.text_tree import format_spending
from osorch.contracts.results import ArtifactInfo, SessionDetail
from osorch.formats import units


@accept_argument("child", metavar="CHILD", help="an id, or the newest child with this name")
@accept_argument("--transcript", action="store_true", help="add cells, messages, tool calls")
def show_session(invocation: Invocation) -> None:
    record = invocation.call("show", session=invocation.options.child)
    if invocation.options.transcript:
        entries = history.read_transcript(invocation.transport, record["node"]["id"], False)
        record["transcript"] = list(entries)
    invocation.print_output(record, lambda: "\n".join(_format_detail(record)))


def _format_detail(record: Any) -> Iterator[str]:
    detail = wire.decode_value(SessionDetail, record)
    node, result, request = detail.node, detail.result, detail.request or {}
    heading = text.format_line(f"{node.name} [{node.id}]: {node.state}")
    yield rendering.format_result(result, None) if result else heading
    sections = {
        "run": node.root_id,
        "permission": node.permission_profile,
        "spent": format_spending(record["node"]),
        "idle": units.format_duration(detail.idle_seconds) if detail.idle_seconds else None,
        **{field: request.get(field) for field in ("task", "code", "notebook")},
        "parameters": request.get("parameters") and json.dumps(request["parameters"]),
        "inputs": _format_artifacts(detail.inputs),
        "files": _format_artifacts([*result.artifacts, result.notebook] if result else []),
    }
    yield from (rendering.format_section(title, body) for title, body in sections.items() if body)
    yield from (rendering.format_item(item) for item in detail.items if item.status == "pending")
    yield from map(_format_entry, record.get("transcript", ()))


def _format_artifacts(artifacts: Iterable[ArtifactInfo | None]) -> str:
    return text.format_table(
        (text.format_line(file.filename), file.id, units.format_size(file.size), file.path or "")
        for file in filter(None, artifacts)
    )


def _format_entry(entry: Any) -> str:
    data = entry["data"]
    if entry["kind"] == "cell":
        outputs = [
            "".join(output.get("text") or output.get("data", {}).get("text/plain", "")).rstrip()
            for output in data["outputs"]
        ]
        source = indent(data["source"].rstrip(), "> ", lambda _: True)
        body = f"{source}\n" + "\n".join(filter(None, [*outputs, data["error"]]))
    else:
        body = entry["text"] or json.dumps(data, ensure_ascii=False)
    return f"\n[{entry['number']}] {entry['kind']}\n{indent(body.rstrip(), '    ')}"


@accept_argument("run", nargs="?", metavar="RUN", help="the default is the whole project")
@accept_argument("--after", type=int, default=0, metavar="ID", help="start after this event")
@accept_argument("-f", "--follow", action="store_true", help="continue until Ctrl-C")
def print_events(invocation: Invocation) -> None:
    """Print lifecycle events. With --json, they are one list, or one per line with --follow."""
    options = invocation.options
    root_id = options.run and invocation.get_node(options.run)["root_id"]
    events = history.read_events(
        invocation.transport, root_id, options.after, follow=options.follow
    )
    if not options.follow:
        records = list(events) if invocation.has_store else []
        invocation.print_output(records, "\n".join(map(_format_event, records)) or "No events.")
        return
    invocation.require_store()
    with suppress(KeyboardInterrupt):
        for event in events:
            invocation.print_output(event, _format_event(event))
            sys.stdout.flush()


def _format_event(event: Any) -> str:
    timestamp = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(event["time"]))
    data = " ".join(f"{key}={value}" for key, value in event["data"].items() if value is not None)
    return text.format_line(
        f"{event['id']} {timestamp} {event['session_id']} {event['type']} {data}"
    )
