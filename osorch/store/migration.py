"""Migrates a store from format 1 to format 2, inside the caller's transaction.

Records are edited as raw JSON, so that later changes to the contracts do not affect this module.
"""

import json
import sqlite3
from typing import Any

_PAPERMILL_ARCHIVE = ".papermill-folder.zip"
_SCHEMA_CHANGES = (
    "ALTER TABLE artifacts RENAME COLUMN stamp TO stat_signature",
    """CREATE TABLE sweep_items (
        session_id TEXT NOT NULL, item_index INTEGER NOT NULL, status TEXT NOT NULL,
        fingerprint TEXT, body TEXT NOT NULL, PRIMARY KEY (session_id, item_index)
    ) WITHOUT ROWID""",
    """CREATE INDEX sweep_items_by_fingerprint ON sweep_items (fingerprint)
        WHERE fingerprint IS NOT NULL""",
)
# The flag spreads from a producer to the sessions that took its artifacts as inputs, and from a
# child to a parent kernel that could load its result. A root's own artifacts stay trusted.
_FLAG_UNTRUSTED_ARTIFACTS = """
    WITH RECURSIVE edges (source, target) AS (
        SELECT artifacts.session_id, specs.session_id
        FROM specs, json_each(specs.artifact_ids) AS input
        JOIN artifacts ON artifacts.id = input.value
        UNION SELECT id, parent_id FROM sessions WHERE parent_id IN (SELECT session_id FROM specs)
    ), untrusted (id) AS (
        SELECT value FROM json_each(?)
        UNION SELECT id FROM sessions WHERE json_extract(body, '$.kind') = 'coordinator'
        UNION SELECT target FROM untrusted JOIN edges ON source = untrusted.id
    )
    UPDATE artifacts SET body = json_set(body, '$.untrusted', json('true'))
    WHERE session_id IN untrusted
"""


def migrate_store(connection: sqlite3.Connection) -> None:
    for statement in _SCHEMA_CHANGES:
        connection.execute(statement)
    untrusted_ids = []
    # In Python, because SQLite's JSON functions would replace a NaN parameter with null.
    for [session_id] in connection.execute("SELECT session_id FROM specs").fetchall():
        row = connection.execute("SELECT body FROM specs WHERE session_id = ?", [session_id])
        spec = json.loads(row.fetchone()[0])
        _migrate_spec(spec)
        connection.execute(
            "UPDATE specs SET body = ? WHERE session_id = ?", [json.dumps(spec), session_id]
        )
        if spec["assignment"]["untrusted"]:
            untrusted_ids.append(session_id)
    connection.execute(_FLAG_UNTRUSTED_ARTIFACTS, [json.dumps(untrusted_ids)])


def _migrate_spec(spec: dict[str, Any]) -> None:
    assignment = spec["assignment"]
    labels = assignment.pop("labels")
    assignment["connectors"] = labels.pop("connectors", [])
    assignment["replay"] = labels.pop("replay", None) is not None
    assignment["plan"] = labels if "workflow" in labels else None
    for binding in spec["inputs"]:
        if binding["filename"] == _PAPERMILL_ARCHIVE:
            binding["extracted"] = True
            spec["request"]["extracted_inputs"] = [_PAPERMILL_ARCHIVE]
