"""Reads a whole store through public interfaces.

The release executes this file as a script (PROJECT OUTPUT_FILE), and the tests import it, so both
sides of a comparison come from the same calls.
"""

import hashlib
import json
import sys
from pathlib import Path

import numpy as np
import pandas as pd

import osorch


def describe_value(value):
    """Return JSON data that identifies `value`, including its type, dtypes and labels."""
    match value:
        case pd.DataFrame():
            columns = [describe_value(value[label]) for label in value]
            return {"type": "frame", "columns": columns, "attrs": value.attrs}
        case pd.Series():
            description = {"type": "series", "name": value.name, "dtype": str(value.dtype)}
            if isinstance(value.dtype, pd.CategoricalDtype):
                description |= {"categories": [*value.cat.categories], "ordered": value.cat.ordered}
            return description | {
                "index": [str(label) for label in value.index],
                "index_name": value.index.name,
                "index_frequency": getattr(value.index, "freqstr", None),
                "items": [str(item) for item in value],
            }
        case np.ndarray():
            return {"type": "array", "dtype": str(value.dtype), "items": value.tolist()}
        case dict():
            return {key: describe_value(item) for key, item in value.items()}
        case list():
            return [describe_value(item) for item in value]
    return value


def hash_content(path):
    """Return the SHA-256 of a file, or a list of each member's path and SHA-256 for a directory."""
    if path.is_file():
        return hashlib.sha256(path.read_bytes()).hexdigest()
    return [[member.name, hash_content(member)] for member in sorted(path.iterdir())]


def read_artifact(session, artifact_id):
    artifact = session.artifact(artifact_id)
    record = session.call("get_artifact", artifact_id=artifact_id)
    content = {"record": record, "content_hash": hash_content(Path(artifact.path))}
    if record["format"]:
        content["value"] = describe_value(artifact.load())
    return content


def find_artifact_ids(data):
    """Yield the id of every artifact record that is nested in `data`."""
    if isinstance(data, dict):
        if {"id", "sha256"} <= data.keys():
            yield data["id"]
        data = list(data.values())
    if isinstance(data, list):
        for item in data:
            yield from find_artifact_ids(item)


def read_session(session, node):
    transcript = session.call("transcript", session=node["id"], limit=5000, native=True)
    assert not transcript["more"], f"The transcript of {node['id']} exceeds one page."
    content = {"show": session.call("show", session=node["id"]), "entries": transcript["entries"]}
    if node["id"] != session.id and node["state"] == "completed":
        content["value"] = describe_value(session.collect(node["id"]).value)
    return content


def read_run(session):
    # Events are read first because `collect` can append one.
    run = {"events": session.call("events", root_id=session.id, limit=10_000)["events"]}
    run["tree"] = session.call("tree", root_id=session.id)["nodes"]
    for operation in ("pending", "plan_state", "list_artifacts"):
        run[operation] = session.call(operation)
    run["messages"] = session.call("messages", timeout=0)
    run["sessions"] = {node["id"]: read_session(session, node) for node in run["tree"]}
    artifact_ids = sorted(set(find_artifact_ids(run)))
    run["artifacts"] = {key: read_artifact(session, key) for key in artifact_ids}
    return run


def read_store(project_directory, connect):
    """Return all runs by id. `connect(**options)` opens a session in `project_directory`."""
    with connect() as session:
        store = {"runs": session.call("runs"), "contents": {}}
    for run in store["runs"]:
        with connect(session_id=run["root"]["id"]) as session:
            store["contents"][session.id] = read_run(session)
    return json.loads(json.dumps(store).replace(str(project_directory), "<project>"))


if __name__ == "__main__":
    project_directory, output_path = map(Path, sys.argv[1:])
    store = read_store(project_directory, lambda **opts: osorch.connect(project_directory, **opts))
    output_path.write_text(json.dumps(store))
