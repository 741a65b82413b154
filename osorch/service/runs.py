"""The roots of runs, with the environment and the model keys that their callers supply."""

import os
import sys
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from osorch.backends.registry import BackendRegistry
from osorch.contracts.errors import Conflict, NotFound
from osorch.contracts.execution import CallerEnvironment
from osorch.contracts.operations.delegation import LendCredentials, OpenSession
from osorch.contracts.operations.table import Caller
from osorch.contracts.results import Node, OpenedSession, RootKind, State
from osorch.kernels.local import LocalPlacement
from osorch.service.artifact_service import ArtifactService, hide_paths
from osorch.service.tree import SessionTree
from osorch.store.codec import encode_json, generate_id, hash_json
from osorch.store.project import Store
from osorch.store.records import PROJECT_SCOPE


@dataclass
class Runs:
    store: Store
    tree: SessionTree
    artifacts: ArtifactService
    backends: BackendRegistry
    local: LocalPlacement
    _credentials: dict[str | None, dict[str, str]] = field(default_factory=dict)
    _environments: dict[str, CallerEnvironment] = field(default_factory=dict)
    _current_keys: dict[str, str] = field(default_factory=dict)

    async def open_session(self, caller: Caller, request: OpenSession) -> OpenedSession:
        is_user = caller.role == "user"
        node = self._open_root(request) if is_user else self.tree.get_caller_session(caller)
        if is_user and request.environment:
            self.set_environment(node, request.environment)
            if request.kind != "script":  # Its first child is some time away.
                self.local.warm_template(request.environment)
        if is_user and request.budget and not node.parent_id:
            node.budget = request.budget.get_limits()
            self.tree.record_event(node, "orchestrator.session.updated")
        return OpenedSession(
            session=node,
            project=str(self.store.project),
            credential_variables=self.backends.list_credential_variables() if is_user else [],
            inputs=hide_paths(caller, self.artifacts.list_inputs(node)),
        )

    def _open_root(self, request: OpenSession) -> Node:
        if request.session_id:
            return self.tree.get_session(request.session_id)
        if not request.notebook:
            return self.create_root(request.name or request.kind, request.kind)
        path, project, documents = Path(request.notebook), self.store.project, self.store.documents
        notebook = str(path.relative_to(project) if path.is_relative_to(project) else path)
        root_id = documents.find_document(PROJECT_SCOPE, "notebook", notebook, str)
        if root_id and not request.fresh and (node := self.store.sessions.find_by_id(root_id)):
            return node
        node = self.create_root(request.name or notebook, request.kind)
        documents.put_document(PROJECT_SCOPE, "notebook", notebook, node.id)
        return node

    def create_root(self, name: str, kind: RootKind = "script") -> Node:
        session_id = generate_id("s")
        node = Node(
            id=session_id,
            root_id=session_id,
            kind=kind,
            name=self.store.redactor(name),
            state=State.RUNNING,
            permission_profile="workspace" if kind == "coordinator" else "network",
            created=time.time(),
        )
        self.store.sessions.insert_node(node)
        self.tree.record_event(node, "orchestrator.session.opened")
        return node

    def set_environment(self, node: Node, environment: CallerEnvironment) -> None:
        key = self._compute_key(environment)
        if self._current_keys.get(node.id) != key:
            self.store.documents.put_document(node.root_id, "caller", key, environment)
            self._environments[key], self._current_keys[node.id] = environment, key

    def get_environment_key(self, node: Node) -> str:
        """Return the key of the environment in which the children of `node` work."""
        if node.id not in self._current_keys:
            if node.parent_id:
                return self.store.sessions.get_spec(node.id).caller
            self.set_environment(node, self.build_host_environment())
        return self._current_keys[node.id]

    def get_environment(self, node: Node, key: str | None = None) -> CallerEnvironment:
        """Return an environment to execute in; the default is that of the children of `node`.

        A cloned store could name any program, so it must be one that this user recorded.
        """
        key = key or self.get_environment_key(node)
        if key not in self._environments:
            environment = self.get_recorded_environment(node.root_id, key)
            if self._compute_key(environment) != key:
                raise Conflict(
                    "This work was started before the project was moved or copied here, so the "
                    "programs on its record are not run. Use `retry`, or delegate it again."
                )
            self._environments[key] = environment
        return self._environments[key]

    def get_recorded_environment(self, root_id: str, key: str) -> CallerEnvironment:
        """Return an environment to read, and never to execute in."""
        documents = self.store.documents
        if environment := documents.find_document(root_id, "caller", key, CallerEnvironment):
            return environment
        raise NotFound("The record of the caller's environment is gone. Delegate again.")

    def _compute_key(self, environment: CallerEnvironment) -> str:
        return hash_json([self.store.install_secret, encode_json(environment)])[:32]

    def build_host_environment(self) -> CallerEnvironment:
        """For a caller that has no kernel, such as a REST client."""
        return CallerEnvironment(
            python=sys.executable,
            directory=str(self.store.project),
            variables=_read_variables(["PATH", "LANG", "TZ"]),
        )

    async def register_credentials(self, caller: Caller, request: LendCredentials) -> None:
        self.store.redactor.register_secrets(request.credentials, request.credentials)
        self._credentials[self.tree.get_caller_session(caller).root_id] = request.credentials

    def get_credentials(self, root_id: str | None) -> Mapping[str, str]:
        """Return the keys that the run's caller registered, or else the host's own."""
        if root_id in self._credentials:
            return self._credentials[root_id]
        names = self.backends.list_credential_variables()
        self.store.redactor.register_secrets(os.environ, names)
        return _read_variables(names)


def _read_variables(names: list[str]) -> dict[str, str]:
    return {name: os.environ[name] for name in names if name in os.environ}
