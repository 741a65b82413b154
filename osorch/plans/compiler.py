"""Compiles a draft into jobs: checks all of it, and stores every file that it will run with."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from osorch.contracts.errors import BackendError, FieldError, InvalidRequest, PreflightError
from osorch.contracts.operations.artifacts import AddArtifact
from osorch.contracts.operations.table import Caller
from osorch.contracts.plan_state import TeamState
from osorch.contracts.plans import ResearchPlan
from osorch.contracts.records import Assignment
from osorch.contracts.results import ArtifactInfo, Node
from osorch.contracts.settings import Settings
from osorch.contracts.teams import PlanRequest
from osorch.formats.cell_syntax import find_syntax_error
from osorch.formats.plan_yaml import FieldPath
from osorch.plans import jobs, prompts
from osorch.plans.connectors import Connectors
from osorch.plans.parser import Draft, Violation
from osorch.plans.publisher import resolve_target
from osorch.plans.records import Job, ReviewSettings, get_result_variable
from osorch.service.artifact_operations import ArtifactOperations
from osorch.service.placements import Placements
from osorch.service.preflight import PreflightFactory
from osorch.service.runs import Runs
from osorch.store.project import Store

_SKILL_DIRECTORIES = ("", "skills", ".agents/skills", ".claude/skills")


@dataclass
class PlanCompiler:
    """Compiles one proposal. `caller` determines which files and artifacts it may reference."""

    settings: Settings
    store: Store
    runs: Runs
    placements: Placements
    artifact_operations: ArtifactOperations
    connectors: Connectors
    create_preflight: PreflightFactory
    caller: Caller
    root: Node
    untrusted: bool

    def __post_init__(self) -> None:
        self._environment = self.runs.get_environment(self.root)
        self._preflight = self.create_preflight(self.caller, self.root)
        self._violations: list[Violation] = []
        self._artifacts: dict[Path, ArtifactInfo] = {}
        self._tool_listings: dict[str, str | BackendError] = {}

    async def compile_plan(
        self, draft: Draft, run_id: str
    ) -> tuple[list[Job], dict[str, TeamState]]:
        plan, compiled = draft.plan, []
        backends = self._select_backends(plan)
        self._check_size(plan)
        shared_inputs = await self._store_files(plan.files, ()) | plan.inputs
        draft.reject_violations(self._violations)
        for outline in jobs.outline_jobs(plan, backends, run_id):
            if not outline.job.barred:
                await self._compile_job(outline, plan, shared_inputs)
            compiled.append(outline.job)
            await asyncio.sleep(0)
        draft.reject_violations(self._violations)
        teams = {phase.id: phase.team for phase in plan.phases}
        states = {phase_id: selected.state for phase_id, selected in backends.items()}
        for job in compiled:
            job.digest = job.compute_digest(teams[job.phase_id], states.get(job.phase_id))
        return compiled, states

    def _add_violation(self, message: object, *path: str | int) -> None:
        self._violations.append((path, str(message)))

    def _select_backends(self, plan: ResearchPlan) -> dict[str, jobs.TeamBackends]:
        registry, keys = self.runs.backends, self.runs.get_credentials(self.root.id)
        discover = cache(lambda name: registry.discover_adapters(name, self._environment, keys))
        backends = {}
        for index, phase in enumerate(plan.phases):
            if phase.team:
                try:
                    backends[phase.id] = jobs.select_backends(
                        phase.team, phase.delegations, discover
                    )
                except FieldError as error:
                    self._add_violation(error, "phases", index, "team", error.field)
        return backends

    def _check_size(self, plan: ResearchPlan) -> None:
        track_counts = [len(phase.delegations) for phase in plan.phases]
        if sum(track_counts) > (limit := self.settings.max_children):
            self._add_violation(
                f"{sum(track_counts)} tracks are over the limit of {limit} children. "
                "Give each more of the work, or raise Osorch.max_children.",
                "phases",
            )
        for index, count in enumerate(track_counts):
            if count > (limit := self.settings.max_fan_out):
                hint = "Split the phase, or raise Osorch.max_fan_out."
                message = f"{count} tracks are over the limit of {limit}. {hint}"
                self._add_violation(message, "phases", index, "delegations")

    async def _compile_job(
        self, outline: jobs.JobOutline, plan: ResearchPlan, shared_inputs: dict[str, str]
    ) -> None:
        job, track, path = outline.job, outline.job.track, outline.path
        skills = await self._store_skills(track.required_skills, path)
        job.sections |= prompts.build_track_sections(track, list(skills))
        await self._check_servers(job, path)
        for index, output in enumerate(track.delivers if job.role == "merge" else ()):
            try:
                resolve_target(self.store.project, output)
            except InvalidRequest as error:
                self._add_violation(error, *path, "output_artifacts", index)
        job.request = jobs.dump_request(track) | {
            "name": job.name,
            "artifact_ids": plan.artifact_ids + track.artifact_ids,
            "inputs": shared_inputs | skills | track.inputs,
            "parameters": plan.parameters | track.parameters,
        }
        for dependency in track.needs:
            for field in ("parameters", "inputs"):
                if (name := get_result_variable(dependency)) in job.request[field]:
                    message = f"{name!r} receives the result of {dependency!r}. Use another name."
                    self._add_violation(message, *path, field, name)
        if track.owner == "child":
            await self._resolve_request(job.request, track, path)
        if reviewer := outline.reviewer:
            request = jobs.dump_reviewer_request(reviewer)
            await self._resolve_request(request, reviewer, outline.reviewer_path)
            job.check = ReviewSettings(
                request=request, max_corrections=reviewer.max_corrections, replay=reviewer.replay
            )
        for prefix, request in (("", job.request), ("its reviewer's ", job.check.request or {})):
            artifact_ids = request.get("inputs", {}) | {"notebook": request.get("notebook")}
            for name, artifact_id in artifact_ids.items():
                if artifact := artifact_id and self.store.artifacts.find_by_id(artifact_id):
                    job.contents[prefix + name] = artifact.sha256

    async def _resolve_request(
        self, request: dict[str, Any], source: PlanRequest, path: FieldPath
    ) -> None:
        """Check `request`, and replace each file path in it with an artifact of its content."""
        request["inputs"] = request.get("inputs", {}) | await self._store_files(source.files, path)
        assignment = Assignment(untrusted=self.untrusted)
        try:
            [prepared] = await self._preflight.prepare_children([request], [assignment])
        except PreflightError as error:
            for violation in error.errors:
                may_be_path = violation.message.startswith("No artifact")
                hint = " In a plan, list paths under `files`." if may_be_path else ""
                self._add_violation(violation.message + hint, *path, violation.field)
            return
        spec, code = prepared.spec, source.code
        environment = self.placements.get_environment(spec.environment)
        if code and (message := await asyncio.to_thread(find_syntax_error, code, environment)):
            self._add_violation(message, *path, "code")
        if spec.notebook_id:
            request["notebook"] = spec.notebook_id
        if spec.route.agent:
            request["backend"] = spec.route.backend
        for binding in spec.inputs:
            artifact = self.store.artifacts.find_by_id(binding.artifact_id)
            if artifact and artifact.origin == "module":
                request["inputs"][binding.filename] = artifact.id

    async def _store_path(self, path: Path) -> ArtifactInfo:
        if path not in self._artifacts:
            # A coordinator's relative paths may be in its workspace.
            is_coordinator = self.root.kind == "coordinator"
            full_path = path if is_coordinator else self._environment.directory / path.expanduser()
            call = AddArtifact(path=str(full_path))
            self._artifacts[path] = await self.artifact_operations.add_artifact(self.caller, call)
        return self._artifacts[path]

    async def _store_files(self, names: Sequence[str], path: FieldPath) -> dict[str, str]:
        """A file under the plan's directory keeps its relative path, so code finds it in both."""
        inputs: dict[str, str] = {}
        for index, file in enumerate(map(Path, names)):
            is_inside = file.parts and not file.is_absolute() and not {"..", "~"} & set(file.parts)
            try:
                artifact = await self._store_path(file)
                filename = str(file) if is_inside else artifact.name
                if inputs.setdefault(filename, artifact.id) != artifact.id:
                    raise InvalidRequest(f"Another file is named {filename} too. Rename one.")
            except InvalidRequest as error:
                self._add_violation(error, *path, "files", index)
        return inputs

    async def _store_skills(self, names: Sequence[str], path: FieldPath) -> dict[str, str]:
        inputs = {}
        bases = dict.fromkeys([Path(self._environment.directory), self.store.project])
        for index, name in enumerate(names):
            files = (base / sub / name / "SKILL.md" for base in bases for sub in _SKILL_DIRECTORIES)
            try:
                if not (file := next(filter(Path.is_file, files), None)):
                    raise InvalidRequest(
                        f"No directory {name!r} with a SKILL.md is here, or in skills/, "
                        ".agents/skills/ or .claude/skills/. Add it, or give its path."
                    )
                inputs[f"skills/{file.parent.name}"] = (await self._store_path(file.parent)).id
            except (InvalidRequest, OSError) as error:
                self._add_violation(error, *path, "required_skills", index)
        return inputs

    async def _check_servers(self, job: Job, path: FieldPath) -> None:
        listings = []
        for index, server in enumerate(job.track.required_mcp):
            if server not in self.settings.mcp_servers:
                names = ", ".join(self.settings.mcp_servers) or "none"
                message = f"No server {server!r}. Osorch.mcp_servers has: {names}."
                self._add_violation(message, *path, "required_mcp", index)
                continue
            if server not in self._tool_listings:
                try:
                    self._tool_listings[server] = await self.connectors.describe_tools(server)
                except BackendError as error:
                    self._tool_listings[server] = error
            if isinstance(listing := self._tool_listings[server], str):
                listings.append(listing)
            elif "required_mcp_unavailable" in job.track.stop_conditions:
                job.barred = "blocked", f"required_mcp_unavailable: {listing}"
            else:
                self._add_violation(listing, *path, "required_mcp", index)
        if listings:
            job.sections["MCP servers"] = "\n".join(["Call these with use_connector.", *listings])
