"""Starts a rerun's children in temporary runs."""

import os
import re
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, fields, replace
from pathlib import Path

from osorch.contracts.delegation import DelegateRequest
from osorch.contracts.errors import OsorchError
from osorch.contracts.execution import CallerEnvironment, Environment, Resources
from osorch.contracts.manifest import SessionRecord
from osorch.contracts.records import Assignment, Outcome
from osorch.contracts.results import Node
from osorch.formats.programs import list_sources
from osorch.kernels.local import LocalPlacement
from osorch.provenance.export.environments import build_environment, get_environment_directory
from osorch.provenance.rerun.artifact_map import RerunArtifacts
from osorch.rules.admission import Capacity
from osorch.service.ports import Replay
from osorch.service.runs import Runs
from osorch.service.spawner import Spawner
from osorch.service.tree import SessionTree
from osorch.store.codec import generate_id
from osorch.store.project import Store

# An export sets these, and the template that receives them is not confined.
_REPEATED_VARIABLE = re.compile(r"TZ|LANG|LANGUAGE|LC_[A-Z]+|PYTHON(UTF8|OPTIMIZE)|MKL_CBWR")
_SAFE_VALUE = re.compile(r"(\w[\w+,:@-]*([./]\w[\w+,:@-]*)*)?", re.ASCII)
_ENVIRONMENT_PREFIXES = ("PYTHONPATH", "PYTHONHOME", "VIRTUAL_ENV", "CONDA_", "R_")


@dataclass
class ReplayOptions:
    """Where and how the user lets an export's code execute."""

    caller: CallerEnvironment
    environments: Mapping[str, Environment]
    """The recorded ones, by key."""
    allow_network: bool
    kernels: Mapping[str, str] = field(default_factory=dict)
    interpreters: dict[str, Path] = field(default_factory=dict)
    """Those of the environments that were installed for the rerun, by key."""

    def install_environments(self, export: Path) -> None:
        cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "osorch")
        for key, environment in self.environments.items():
            target = cache / get_environment_directory(environment)
            self.interpreters[key] = build_environment(export, environment, target)

    def build_caller(self, key: str) -> CallerEnvironment:
        caller, recorded = self.caller, self.environments[key]
        variables = {
            name: value
            for name, value in caller.variables.items()
            if not _REPEATED_VARIABLE.fullmatch(name)
            and not (key in self.interpreters and name.startswith(_ENVIRONMENT_PREFIXES))
        }
        for name, value in recorded.variables.items():
            if _REPEATED_VARIABLE.fullmatch(name) and _SAFE_VALUE.fullmatch(value[:200]):
                variables[name] = value
        if not (interpreter := self.interpreters.get(key)):
            return caller.model_copy(update={"variables": variables})
        variables["PATH"] = os.pathsep.join([str(interpreter.parent), variables.get("PATH", "")])
        variables["JUPYTER_PATH"] = str(interpreter.parent.parent / "share" / "jupyter")
        python = str(interpreter) if recorded.language == "python" else caller.python
        return CallerEnvironment(python=python, directory=caller.directory, variables=variables)

    def select_kernel(self, key: str) -> str | None:
        recorded = self.environments[key]
        if key in self.interpreters:
            return None if recorded.language == "python" else "ir"
        return self.kernels.get(recorded.kernel or "", recorded.kernel)


def exclude_export(caller: CallerEnvironment, export: Path, project: Path) -> CallerEnvironment:
    """Return `caller` without the search paths that would load the export's files as programs."""

    def is_outside(entry: str) -> bool:
        return not Path(caller.directory, entry).resolve().is_relative_to(export)

    sys_path = list(filter(is_outside, caller.sys_path))
    if caller.directory in sys_path:
        sys_path.remove(caller.directory)
    variables = caller.variables | {
        name: os.pathsep.join(filter(is_outside, value.split(os.pathsep)))
        for name, value in caller.variables.items()
        if name.endswith("PATH")
    }
    return CallerEnvironment(
        python=caller.python, directory=str(project), sys_path=sys_path, variables=variables
    )


@dataclass
class ReplayLauncher:
    store: Store
    tree: SessionTree
    runs: Runs
    local: LocalPlacement
    spawner: Spawner
    capacity: Capacity
    artifacts: RerunArtifacts
    run_name: str
    options: ReplayOptions
    resource_differences: list[str] = field(default_factory=list)
    roots: dict[str, Node] = field(default_factory=dict)
    """A run has one environment, so there is one for each recorded environment."""

    async def preload_libraries(self, sessions: Sequence[SessionRecord]) -> None:
        """Tell each template which libraries are imported, as delegating the code would have."""
        sources: dict[str, set[str]] = {}
        for session in (session for session in sessions if not session.not_replayed):
            sources.setdefault(session.environment or "", set()).update(list_sources(session.steps))
        for key in sources:
            caller, kernel = self.options.build_caller(key), self.options.select_kernel(key)
            with suppress(OsorchError):  # Each child that needs this kernel fails with the cause.
                await self.local.find_user_modules(caller, kernel, sorted(sources[key]))

    def _limit_resources(self, resources: Resources) -> Resources:
        capacity, amounts = self.capacity, resources.model_dump()
        limits = {"cpus": capacity.cpus, "memory": capacity.memory, "gpus": len(capacity.devices)}
        for name, limit in limits.items():
            if (amounts[name] or 0) > limit:
                difference = f"{name}: {amounts[name]} -> {limit}, all that this machine has"
                self.resource_differences.append(difference)
                amounts[name] = limit
        return Resources.model_validate(amounts)

    def lacks_network(self, session: SessionRecord) -> bool:
        return session.permission_profile == "network" and not self.options.allow_network

    async def spawn_replay(self, replay: Replay, parent: Node | None) -> Node:
        session, key = replay.session, replay.session.environment or ""
        if not (root := self.roots.get(key)):
            self.roots[key] = root = self.runs.create_root(self.run_name)
            self.runs.set_environment(root, self.options.build_caller(key))
        inputs = {}
        for binding in session.inputs:
            stored = await self.artifacts.import_artifact(binding.artifact_id, root)
            inputs[binding.variable or binding.filename] = stored.id
        profile = "workspace" if self.lacks_network(session) else session.permission_profile
        # Preflight validates it, so that a bad value of the export fails only this child.
        request = DelegateRequest.model_construct(
            name=session.name,
            inputs=inputs,
            extracted_inputs=[binding.filename for binding in session.inputs if binding.extracted],
            parameters=session.parameters,
            seed=session.seed,
            kernel=self.options.select_kernel(key),
            output_schema=session.output_schema,
            outputs=session.outputs,
            resources=self._limit_resources(session.resources),
            permission_profile=profile,
        )
        assignment = Assignment(hash_seed=self.options.environments[key].hash_seed)
        return await self.spawner.spawn_replay(parent or root, request, assignment, replay)

    async def add_finished_child(self, parent: Node, session: SessionRecord) -> Node:
        """Add a child with the outcome of `session`, for the kernel of `parent` to collect."""
        node = Node(
            id=generate_id("s"),
            root_id=parent.root_id,
            parent_id=parent.id,
            depth=parent.depth + 1,
            name=session.name,
            state=session.state,
            backend=session.backend,
            model=session.model,
            permission_profile="workspace",
            seed=session.seed,
            attempt=session.attempt,
            created=(now := time.time()),
            ended=now,
            usage=session.usage,
            failure=session.failure,
        )
        request = DelegateRequest(name=session.name, code="")
        spec = replace(self.store.sessions.get_spec(parent.id), request=request)
        self.tree.insert_child(node, spec)
        artifacts = self.artifacts
        outcome = Outcome(**{item.name: getattr(session, item.name) for item in fields(Outcome)})
        available = [artifacts[key] for key in session.artifact_ids if artifacts[key].path]
        outcome.artifact_ids = [(await artifacts.store_copy(item, node)).id for item in available]
        outcome.notebook_id = None
        if session.output_schema is not None:
            outcome.structured_output_satisfied = not session.failure
        self.store.sessions.set_outcome(node.id, outcome)
        return node
