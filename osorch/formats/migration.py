"""Converts the JSON data of a format 1 manifest to format 2, before it is validated."""

from typing import Any

type JsonObject = dict[str, Any]

_PAPERMILL_ARCHIVE = ".papermill-folder.zip"
"""In format 1, the one input that a child extracted into its workspace."""
_STEP_KEYS = {
    "cell": ("source", "status", "seconds", "may_fail", "capture", "result"),
    "parameters": ("status", "seconds"),
    "text": ("source",),
    "authored": ("artifact", "filename", "source"),
    "input": ("artifact", "filename", "variable"),
    "keep": ("artifact", "filename"),
    "delegate": ("children", "from_kernel"),
    "restart": (),
}
"""A format 1 step had the keys of every kind."""


def migrate_manifest(data: JsonObject) -> JsonObject:
    """Return `data` in format 2, which may modify it. Any other format is returned unchanged.

    Raises ValueError if `data` lacks the structure of format 1.
    """
    if data.get("format_version", 1) != 1:
        return data
    try:
        _migrate_sessions(data)
        _migrate_plans(data)
    except (LookupError, TypeError, AttributeError) as error:
        raise ValueError(f"it lacks the structure of format 1 ({error!r:.200})") from None
    return data | {"format_version": 2}


def _migrate_sessions(data: JsonObject) -> None:
    sessions = {session["id"]: session for session in data["sessions"]}
    root_id = data["sessions"][0]["id"]
    depths: dict[str | None, int] = {}
    for session in data["sessions"]:
        session["root_id"] = root_id
        session["depth"] = depths[session["id"]] = depths.get(session.get("parent"), -1) + 1
        session["artifact_count"] = len(session["artifacts"])
        session["steps"] = [_migrate_step(step) for step in session["steps"]]
        labels = session.pop("labels")
        labels.pop("connectors", None)
        session["plan"] = labels if "workflow" in labels else None
        for binding in session["inputs"]:
            binding["extracted"] = binding["filename"] == _PAPERMILL_ARCHIVE
    for approval in data["approvals"]:
        session_name = sessions.get(approval["session"], {}).get("name", "")
        approval.update(root_id=root_id, session_name=session_name)


def _migrate_step(step: JsonObject) -> JsonObject:
    migrated = {key: step[key] for key in ("kind", "number", *_STEP_KEYS[step["kind"]])}
    if step["kind"] == "input" and step["children"]:
        migrated["child"] = step["children"][0]
    return migrated


def _migrate_plans(data: JsonObject) -> None:
    for record in (*data["steps"], *data["claims"], *data["reviews"]):
        record.update(record.pop("details"))
    for claim in data["claims"]:
        del claim["text"]
    for review in data["reviews"]:
        del review["track"]
        for finding in review["findings"]:
            finding["session"] = finding.pop("session_id")
    for version in data["plans"]:
        for team in version["teams"].values():
            for output in team["canonical"]:
                output["artifact"] = output.pop("artifact_id")
