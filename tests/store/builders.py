"""Minimal records for tests of the store and the rules."""

from osorch.contracts.delegation import DelegateRequest
from osorch.contracts.records import Assignment, Route, Spec
from osorch.contracts.results import ArtifactInfo, Node, State
from osorch.store.artifacts import ArtifactMetadata


def build_node(node_id, parent=None, **fields):
    defaults = {
        "root_id": parent.root_id if parent else node_id,
        "parent_id": parent and parent.id,
        "depth": parent.depth + 1 if parent else 0,
        "kind": "child" if parent else "script",
        "name": node_id,
        "state": State.RUNNING,
        "permission_profile": "workspace",
        "created": 0,
    }
    return Node(id=node_id, **defaults | fields)


def build_spec(**fields):
    defaults = {
        "request": DelegateRequest(code="1"),
        "route": Route(
            backend="code", adapter="kernel", agent=False, capabilities=[], decided_by="request"
        ),
        "assignment": Assignment(),
        "inputs": [],
        "caller": "caller",
        "environment": "environment",
        "reuse_key": "key",
    }
    return Spec(**defaults | fields)


def build_artifact(artifact_id, name, **fields):
    defaults = {"filename": name, "version": 1, "kind": "file", "sha256": "0" * 64, "size": 1}
    defaults |= {"origin": "added", "session_id": "root", "created": 0}
    return ArtifactInfo(id=artifact_id, name=name, **defaults | fields)


def insert_session(store, node_id, parent=None, spec=None, **fields):
    node = build_node(node_id, parent, **fields)
    store.sessions.insert_node(node, spec or (parent and build_spec()))
    return node


def store_artifact(store, owner, name, content=b"content", **fields):
    metadata = ArtifactMetadata(name, "computed", **fields)
    stored = store.objects.write_bytes(content, metadata.filename)
    return store.artifacts.register_version(owner, stored, metadata)
