"""Validates a whole batch, and resolves all that its children need, before any exists."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from osorch.contracts import limits
from osorch.contracts.delegation import DelegateRequest
from osorch.contracts.errors import FieldError, OsorchError, PreflightError, RequestViolation
from osorch.contracts.execution import Environment
from osorch.contracts.operations.artifacts import AddArtifact
from osorch.contracts.operations.table import Caller
from osorch.contracts.records import Assignment, Binding, Route, Spec
from osorch.contracts.results import ArtifactInfo, Descriptor, Node, PermissionProfile
from osorch.contracts.settings import Settings
from osorch.formats import notebook_reader
from osorch.formats.files import FileSource
from osorch.formats.notebook_writer import Notebook
from osorch.formats.text_notebooks import get_suffix
from osorch.formats.validation import list_violations
from osorch.kernels.languages import get_language
from osorch.rules import naming, permissions, routing
from osorch.rules.admission import Capacity
from osorch.rules.nesting import exceeds_json_depth
from osorch.service import quarto
from osorch.service.artifact_operations import ArtifactOperations
from osorch.service.artifact_service import ArtifactService, get_path
from osorch.service.placements import Placements
from osorch.service.runs import Runs
from osorch.service.schemas import SchemaValidator
from osorch.service.tree import SessionTree
from osorch.store.artifacts import ArtifactMetadata
from osorch.store.codec import encode_json, hash_json
from osorch.store.project import Store

type PreflightFactory = Callable[[Caller, Node], Preflight]
"""Takes the caller and the parent of one batch."""


@dataclass(frozen=True)
class PreparedChild:
    spec: Spec
    permission_profile: PermissionProfile
    budget: dict[str, float]


@dataclass
class Preflight:
    """One batch's checks. What its requests share is looked up once."""

    settings: Settings
    capacity: Capacity
    store: Store
    tree: SessionTree
    runs: Runs
    placements: Placements
    schemas: SchemaValidator
    artifacts: ArtifactService
    artifact_operations: ArtifactOperations
    caller: Caller
    parent: Node

    def __post_init__(self) -> None:
        parent = self.parent
        self._parent_spec = self.store.sessions.get_spec(parent.id) if parent.parent_id else None
        self._environment_key = self.runs.get_environment_key(parent)
        self._environment = self.runs.get_environment(parent)
        self._results: dict[tuple[object, str], Any] = {}
        self._hashes: dict[str, str] = {}
        self._unseeded_counts: Counter[str] = Counter()
        self._discover_adapters = cache(self._list_adapters)

    async def prepare_children(
        self, requests: Sequence[Any], assignments: Sequence[Assignment] = ()
    ) -> list[PreparedChild]:
        prepared, violations = [], []
        for index, data in enumerate(requests):
            assignment = assignments[index] if assignments else Assignment()
            try:
                request = DelegateRequest.model_validate(data)
                prepared.append(await self._prepare_child(request, assignment))
            except ValidationError as error:
                violations += list_violations(error, index, DelegateRequest.model_fields)
            except FieldError as error:
                violations.append(RequestViolation(index, error.field, str(error)))
            if index % 100 == 99:
                await asyncio.sleep(0)
        if violations:
            raise PreflightError(violations)
        return prepared

    def _list_adapters(self, name: str | None) -> list[Descriptor]:
        credentials = self.runs.get_credentials(self.parent.root_id)
        return self.runs.backends.discover_adapters(name, self._environment, credentials)

    async def _prepare_child(
        self, request: DelegateRequest, assignment: Assignment
    ) -> PreparedChild:
        parent, parent_spec = self.parent, self._parent_spec
        parent_route = parent_spec.route if parent_spec else None
        route = routing.select_route(request, parent_route, self.settings, self._discover_adapters)
        is_parent_untrusted = parent_spec and parent_spec.assignment.untrusted
        if route.agent or is_parent_untrusted or parent.kind == "coordinator":
            assignment = replace(assignment, untrusted=True)
        await self._check_placement(request, assignment)
        await self._check_contract(request)

        source, notebook = await self.resolve_notebook(request.notebook)
        kernel = request.kernel or (notebook_reader.get_kernel_name(notebook) if notebook else None)
        if kernel is None and parent_spec:
            kernel = parent_spec.kernel
        environment = await self._call_once(
            "kernel", self._describe_environment, request.placement, kernel
        )
        inputs = await self._resolve_inputs(request, kernel)
        _check_parameters(request, inputs, notebook, environment)

        profile = self.settings.profiles.get(route.agent_profile or "")
        permission_profile = permissions.resolve_profile(
            request.permission_profile,
            profile.permission_profile if profile else None,
            parent.permission_profile,
        )
        # On Dask it is known only once the child has a worker, and is compared on reuse.
        software = environment.digest if request.placement == "local" else request.placement
        identity = [
            request.model_dump(
                mode="json", include={"task", "context_summary", "seed", "outputs", "resources"}
            ),
            [request.code, source and source.sha256, request.parameters, request.output_schema],
            [self._identify_input(binding) for binding in inputs],
            [encode_json(route), encode_json(assignment), software, permission_profile],
        ]
        spec = Spec(
            request=request,
            route=route,
            assignment=assignment,
            inputs=inputs,
            notebook_id=source.id if source else None,
            kernel=kernel,
            caller=self._environment_key,
            environment=environment.digest,
            reuse_key=self._build_reuse_key(request, hash_json(identity)),
        )
        return PreparedChild(spec, permission_profile, self._resolve_budget(request, route))

    def _identify_input(self, binding: Binding) -> tuple[object, ...]:
        sha256 = self._hashes[binding.artifact_id]
        return binding.filename, binding.variable, binding.extracted, sha256

    def _build_reuse_key(self, request: DelegateRequest, identity: str) -> str:
        if request.seed is not None:
            return identity
        # Unseeded children are independent draws: one must never replace another.
        key = hash_json([identity, request.name])
        self._unseeded_counts[key] += 1
        return f"{key}-{self._unseeded_counts[key]}"

    async def _check_placement(self, request: DelegateRequest, assignment: Assignment) -> None:
        call_once, resources = self._call_once, request.resources
        self.placements.get_placement(request.placement)
        if assignment.untrusted:
            await call_once("placement", self.placements.require_confinement, request.placement)
        if request.placement == "dask" and (dask := self.placements.dask):
            await call_once("placement", dask.get_confinement)
            await call_once("resources", dask.check_resources, resources)
            if assignment.untrusted and request.permission_profile == "network":
                await call_once("permission_profile", dask.require_authentication)
            return
        for name, amount, available in (
            ("cpus", resources.cpus, self.capacity.cpus),
            ("memory", resources.memory, self.capacity.memory),
            ("gpus", resources.gpus, len(self.capacity.devices)),
        ):
            if amount and amount > available:
                message = f"{name} is {amount}, and this machine has {available}. Ask for less."
                raise FieldError("resources", message)

    async def _check_contract(self, request: DelegateRequest) -> None:
        schema = request.output_schema
        for name, value in (("parameters", request.parameters), ("output_schema", schema)):
            if exceeds_json_depth(value):
                message = f"It nests deeper than {limits.JSON_DEPTH} levels. Flatten it."
                raise FieldError(name, message)
        for glob in request.outputs or ():
            if not glob or glob.startswith("/") or ".." in glob.split("/"):
                message = f"{glob!r} is not in the workspace. Use a relative glob."
                raise FieldError("outputs", message)
        if schema is not None:
            validate = self.schemas.validate_schema
            if errors := await self._call_once("output_schema", validate, schema):
                raise FieldError("output_schema", " ".join(errors))

    async def _describe_environment(self, placement_name: str, kernel: str | None) -> Environment:
        placement = self.placements.get_placement(placement_name)
        environment = await placement.describe_environment(self._environment, kernel)
        self.placements.save_environment(environment)
        return environment

    def _resolve_budget(self, request: DelegateRequest, route: Route) -> dict[str, float]:
        stated = request.budget.get_limits() if request.budget else {}
        if not route.agent:
            return stated
        profile = self.settings.profiles.get(route.agent_profile or "")
        stated = (profile.budget.get_limits() if profile and profile.budget else {}) | stated
        budget = self.settings.agent_budget.get_limits() | stated
        ancestors = self.tree.get_ancestor_chain(self.parent)
        caps_cost = "cost_usd" in budget or any("cost_usd" in node.budget for node in ancestors)
        for capability, is_capped in (("cost", caps_cost), ("tokens", "tokens" in stated)):
            if is_capped and capability not in route.capabilities:
                raise FieldError(
                    "budget",
                    f"{route.backend} does not report {capability}, so that cap cannot be kept. "
                    "Cap turns or seconds instead, or choose another backend.",
                )
        return budget

    async def _call_once[*Arguments, Result](
        self,
        field: str,
        function: Callable[[*Arguments], Awaitable[Result]],
        *arguments: *Arguments,
    ) -> Result:
        """Cache a call for the batch, and raise its failure as an error of `field`."""
        key = function, repr(arguments)
        if key not in self._results:
            try:
                self._results[key] = await function(*arguments)
            except OsorchError as error:
                self._results[key] = error
        result: Result | OsorchError = self._results[key]
        if isinstance(result, OsorchError):
            raise FieldError(field, str(result))
        return result

    async def resolve_notebook(
        self, reference: str | None
    ) -> tuple[ArtifactInfo, Notebook] | tuple[None, None]:
        if reference is None:
            return None, None
        return await self._call_once("notebook", self._load_notebook, reference)

    async def _resolve_inputs(self, request: DelegateRequest, kernel: str | None) -> list[Binding]:
        """Return the request's inputs, then the user's modules that its code imports."""
        load = self._load_artifact
        listed = [await self._call_once("artifact_ids", load, key) for key in request.artifact_ids]
        renamed = {
            name: await self._call_once("inputs", load, key) for name, key in request.inputs.items()
        }
        inputs = naming.bind_inputs(listed, renamed, self._get_producer_name)
        by_filename = {binding.filename: binding for binding in inputs}
        for name in request.extracted_inputs:
            if name not in by_filename:
                message = f"{name!r} is not among the inputs: {', '.join(by_filename) or 'none'}."
                raise FieldError("extracted_inputs", message)
            by_filename[name].extracted = True
        modules = await self._call_once(
            "code" if request.notebook is None else "notebook",
            self._resolve_modules,
            request.placement,
            kernel,
            request.code,
            request.notebook,
        )
        return inputs + [module for module in modules if module.filename not in by_filename]

    def _get_producer_name(self, artifact: ArtifactInfo) -> str | None:
        owner = self.tree.get_session(artifact.session_id)
        return owner.name if owner.parent_id and owner is not self.parent else None

    async def _load_artifact(self, artifact_id: str) -> ArtifactInfo:
        artifact = self.artifacts.get_artifact(artifact_id, self.caller)
        await self.artifacts.verify_content(artifact)
        self._hashes[artifact.id] = artifact.sha256
        return artifact

    async def _load_notebook(self, reference: str) -> tuple[ArtifactInfo, Notebook]:
        artifact_id = reference
        if self.caller.role != "kernel" and not self.store.artifacts.find_by_id(reference):
            directory = self._environment.directory if self.caller.role == "user" else ""
            request = AddArtifact(path=str(Path(directory, reference)))
            artifact_id = (await self.artifact_operations.add_artifact(self.caller, request)).id
        artifact = await self._load_artifact(artifact_id)
        if get_suffix(artifact.name) == ".qmd":
            search_path = self._environment.variables.get("PATH", "")
            content = await quarto.convert_document(self.placements.local, artifact, search_path)
            metadata = ArtifactMetadata(f"{artifact.name}.ipynb", "added")
            artifact = await self.artifacts.store_bytes(self.parent, metadata, content)
        read = notebook_reader.read_notebook
        return artifact, await asyncio.to_thread(read, get_path(artifact), artifact.name)

    async def _resolve_modules(
        self, placement_name: str, kernel: str | None, code: str | None, reference: str | None
    ) -> list[Binding]:
        source, notebook = await self.resolve_notebook(reference)
        modules: dict[str, Binding] = {}
        if source and notebook and (filename := notebook_reader.get_script_filename(notebook)):
            # `__file__` must exist: multiprocessing's workers import it.
            modules[filename] = await self._store_module(filename, get_path(source))
        if self._parent_spec:  # A child passes on only the modules that it has.
            for binding in self._parent_spec.inputs:
                artifact = await self._call_once("code", self._load_artifact, binding.artifact_id)
                if artifact.origin == "module":
                    modules.setdefault(binding.filename, binding)
            return list(modules.values())
        environment = self._environment
        if reference and (path := Path(environment.directory, reference)).is_file():
            sys_path = [environment.directory, *environment.sys_path]
            update = {"directory": str(path.parent), "sys_path": sys_path}
            environment = environment.model_copy(update=update)
        steps = notebook_reader.select_code_cells(notebook).values() if notebook else ()
        sources = [step.source for step in steps] or [code or ""]
        placement = self.placements.get_placement(placement_name)
        paths = await placement.find_user_modules(environment, kernel, sources)
        for name, path in paths.items():
            if name not in modules:
                modules[name] = await self._call_once("code", self._store_module, name, path)
        return list(modules.values())

    async def _store_module(self, filename: str, path: Path) -> Binding:
        metadata = ArtifactMetadata(filename, "module")
        artifact = await self.artifacts.store_path(self.parent, metadata, FileSource(path))
        self._hashes[artifact.id] = artifact.sha256
        return naming.bind_input(artifact, filename)


def _check_parameters(
    request: DelegateRequest,
    inputs: Sequence[Binding],
    notebook: Notebook | None,
    environment: Environment,
) -> None:
    if not request.parameters:
        return
    for variable in (binding.variable for binding in inputs):
        if variable in request.parameters:
            raise FieldError("parameters", f"{variable!r} is also an input's name. Rename one.")
    try:
        get_language(environment.language).build_parameters_source(request.parameters)
    except OsorchError as error:
        raise FieldError("parameters", str(error)) from None
    if notebook:
        notebook_reader.check_parameters(notebook, request.parameters)
