"""Fits children's results into a reply. No child's id or status is ever omitted."""

from collections.abc import Iterator
from typing import Any

from osorch.host.mcp.bounds import MAX_REPLY_CHARACTERS, dump_json, fit_json

Row = dict[str, Any]

_REQUIRED_FIELDS = ("child_session_id", "status")
_PAYLOAD_FIELDS = (
    "response",
    "structured_output",
    "structured_output_satisfied",
    "artifact_ids",
    "error",
)
_SHORT_FIELDS = ("name", "state", "failure", "structured_output_satisfied", "in_kernel")
_MIN_SHARE = 500
_TRUNCATION_NOTE = (
    "Some results are shortened. Collect fewer children at a time to see more. Your kernel has "
    "each one's whole structured output and files: see its `in_kernel`, or else NAME_result."
)


def render_results(results: Row, *, has_payloads: bool = True) -> Row:
    rows = [_build_row(result, has_payloads) for result in results["results"]]
    # Messages are delivered once, so they are never truncated.
    messages = {"messages": results["messages"]} if results["messages"] else {}
    remaining = MAX_REPLY_CHARACTERS - 600 - len(dump_json(messages))
    reply = _fit_rows(rows, max(remaining, MAX_REPLY_CHARACTERS // 2))
    notes = [_TRUNCATION_NOTE] if reply.get("results") != rows else []
    if any(row["state"].startswith("waiting") for row in rows):
        notes.append("A child is waiting for the user. No agent can decide in the user's place.")
    if any(row["status"] == "running" for row in rows):
        notes.append("Call collect to wait for those that are running.")
    return reply | messages | ({"note": " ".join(notes)} if notes else {})


def _build_row(result: Row, has_payload: bool) -> Row:
    # An empty field asserts that there is no value, which a listing without payloads cannot know.
    forced = _PAYLOAD_FIELDS if has_payload and result["status"] != "running" else ()
    row = {
        name: value
        for name, value in result.items()
        if name in forced or not (value is None or value is False or value == [])
    }
    if "artifacts" in row:
        row["artifacts"] = [_summarize_artifact(artifact) for artifact in row["artifacts"]]
    if "notebook" in row:
        row["notebook"] = _summarize_artifact(row["notebook"])
    return row


def _summarize_artifact(artifact: Row) -> Row:
    return {name: artifact[name] for name in ("id", "name", "size")}


def _fit_rows(rows: list[Row], max_length: int) -> Row:
    sizes = [len(dump_json(row)) + 1 for row in rows]
    if sum(sizes) <= max_length:
        return {"results": rows}
    if (share := _compute_fair_share(sizes, max_length)) >= _MIN_SHARE:
        pairs = zip(rows, sizes, strict=True)
        return {"results": [row if size <= share else _fit_row(row, share) for row, size in pairs]}
    for names in ((*_SHORT_FIELDS, "structured_output", "error"), ("name", "failure"), ()):
        summaries = [
            {name: row[name] for name in (*_REQUIRED_FIELDS, *names) if row.get(name) is not None}
            for row in rows
        ]
        if len(dump_json(summaries)) <= max_length:
            return {"results": summaries}
    return _group_by_status(rows)


def fit_nested_results(data: Any) -> Any:
    """Fit any other result, such as a plan's, which may hold children's results at any depth."""
    max_length = MAX_REPLY_CHARACTERS - 100
    if len(dump_json(data)) <= max_length or not (rows := list(_find_results(data))):
        return fit_json(data, max_length)
    index = _group_by_status(rows)
    index["note"] = "This is shortened. Collect a child to see its result."
    pruned = fit_json(data, max(max_length - len(dump_json(index)), max_length // 4))
    return (pruned if isinstance(pruned, dict) else {"result": pruned}) | index


def _find_results(data: Any) -> Iterator[Row]:
    if isinstance(data, dict) and all(isinstance(data.get(name), str) for name in _REQUIRED_FIELDS):
        yield data
    elif isinstance(data, dict | list):
        for inner in data.values() if isinstance(data, dict) else data:
            yield from _find_results(inner)


def _group_by_status(rows: list[Row]) -> Row:
    by_status: dict[str, list[str]] = {}
    for row in rows:
        by_status.setdefault(row["status"], []).append(row["child_session_id"])
    return {"ids_by_status": by_status}


def _compute_fair_share(sizes: list[int], max_length: int) -> int:
    """Return the max-min fair share: the size cap at which `sizes` sum to `max_length`."""
    for count, size in enumerate(sorted(sizes)):
        share = max_length // (len(sizes) - count)
        if size > share:
            return share
        max_length -= size
    return max(sizes)


def _fit_row(row: Row, max_length: int) -> Row:
    fixed = {name: row[name] for name in (*_REQUIRED_FIELDS, *_SHORT_FIELDS) if name in row}
    fixed["shortened"] = True
    payload = {name: value for name, value in row.items() if name not in fixed}
    if max_length < 2 * _MIN_SHARE:
        payload = {name: payload[name] for name in _PAYLOAD_FIELDS if payload.get(name) is not None}
    overhead = len(dump_json(fixed | dict.fromkeys(payload, 0)))
    sizes = [len(dump_json(value)) for value in payload.values()]
    share = _compute_fair_share([0, *sizes], max_length - overhead)
    return fixed | {name: fit_json(value, max(share, 60)) for name, value in payload.items()}
