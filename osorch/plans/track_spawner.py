"""Spawns a workflow's children, each with its prompt and the results of its dependencies."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from osorch.contracts.errors import Conflict, PreflightError
from osorch.contracts.operations.delegation import Delegate
from osorch.contracts.operations.table import Caller
from osorch.contracts.plan_state import Claim
from osorch.contracts.records import Assignment, PlanLink
from osorch.contracts.results import ArtifactInfo, Node
from osorch.guest.values import ARTIFACT_MARKER
from osorch.plans import prompts
from osorch.plans.output_checks import list_assigned_outputs
from osorch.plans.records import Job, get_result_variable
from osorch.plans.workflow import Workflow, list_unresolved
from osorch.rules.naming import bind_input
from osorch.service.artifact_service import ArtifactService
from osorch.service.runs import Runs
from osorch.service.spawner import Spawner
from osorch.service.tree import SessionTree
from osorch.store.artifacts import ArtifactMetadata
from osorch.store.codec import encode_json


def restore_environment(runs: Runs, workflow: Workflow) -> None:
    """Select the environment of the current version's proposal, if this install recorded it."""
    root, version = workflow.root, workflow.version
    if version.mark == runs.store.install_secret:
        runs.set_environment(root, runs.get_environment(root, version.caller))


@dataclass
class TrackSpawner:
    tree: SessionTree
    runs: Runs
    artifacts: ArtifactService
    spawner: Spawner
    workflow: Workflow
    _results: dict[str, ArtifactInfo] = field(default_factory=dict)

    async def claim_jobs(self, jobs: Sequence[Job]) -> None:
        """Give each job its one owner: a new child, or the coordinator."""
        owner_ids = {}
        if child_jobs := [job for job in jobs if job.track.owner == "child"]:
            requests = [await self._build_request(job) for job in child_jobs]
            assignments = [self._build_assignment(job) for job in child_jobs]
            child_ids = await self._spawn_children(requests, assignments, jobs)
            owner_ids = dict(zip((job.id for job in child_jobs), child_ids, strict=True))
        for job in jobs:
            self.workflow.add_claim(job, owner_ids.get(job.id, self.workflow.root.id))

    async def spawn_reviewer(self, job: Job, claim: Claim, request: dict[str, Any]) -> str:
        link = self._build_link(job, reviews=claim.session_id)
        assignment = Assignment(role="reviewer", leaf=True, plan=link)
        return (await self._spawn_children([request], [assignment]))[0]

    async def _spawn_children(
        self, requests: list[Any], assignments: list[Assignment], unclaimed: Sequence[Job] = ()
    ) -> list[str]:
        """The caller's writes up to its next suspension are committed with the children."""
        workflow, version = self.workflow, self.workflow.version
        restore_environment(self.runs, workflow)

        def check_current(_: Node) -> None:
            if workflow.version is not version or not workflow.is_approved:
                raise Conflict("The plan was revised meanwhile.")
            workflow.check_unclaimed(unclaimed)

        for assignment in assignments:
            assignment.untrusted = version.untrusted
        # The proposer's access to the inputs was checked at compilation.
        caller, call = Caller("user", workflow.root.id, "workflow"), Delegate(requests=requests)
        try:
            batch = await self.spawner.spawn_batch(
                caller, call, assignments, check_may_work=check_current
            )
        except PreflightError as error:
            causes = (
                str(item)
                if item.index is None
                else f"{requests[item.index]['name']}: {item.message}"
                for item in error.errors[:20]
            )
            raise Conflict(" ".join(causes)) from None
        return batch.children

    async def store_result(self, claim: Claim) -> ArtifactInfo:
        """Return a child's result as an input for another child. A frame keeps its format."""
        output = self.workflow.get_outcome(claim).structured_output
        for artifact in self.workflow.list_artifacts(claim):
            if artifact.format and output == {ARTIFACT_MARKER: artifact.filename}:
                return artifact
        return await self._store_json_result(claim)

    async def _store_json_result(self, claim: Claim) -> ArtifactInfo:
        child = self.tree.get_session(claim.session_id)
        metadata = ArtifactMetadata(get_result_variable(child.name), "record", format="json")
        content = encode_json(self.workflow.get_outcome(claim).structured_output)
        return await self.artifacts.store_bytes(child, metadata, content.encode())

    async def _build_request(self, job: Job) -> dict[str, Any]:
        workflow, get_artifact = self.workflow, self.artifacts.get_artifact
        inputs, claims = dict(job.request["inputs"]), workflow.list_passed_claims(job.track.needs)
        for claim in (claim for claim in claims if claim.session_id != workflow.root.id):
            if claim.id not in self._results:
                self._results[claim.id] = await self.store_result(claim)
            result = self._results[claim.id]
            inputs[get_result_variable(claim.track_id)] = result.id
            if job.role == "merge":
                result = result if result.format == "json" else await self._store_json_result(claim)
                inputs[f"workers/{claim.track_id}"] = result.id
        counts = Counter(bind_input(get_artifact(inputs[name]), name).filename for name in inputs)
        counts.update(get_artifact(key).filename for key in job.request["artifact_ids"])
        outputs = {claim.track_id: workflow.list_artifacts(claim) for claim in claims}
        counts.update(artifact.filename for artifacts in outputs.values() for artifact in artifacts)
        for track_id, artifacts in outputs.items():
            for artifact in artifacts:
                if job.role == "merge":
                    prefix = f"workers/{track_id}/"
                else:
                    prefix = f"{track_id}/" if counts[artifact.filename] > 1 else ""
                inputs[prefix + artifact.name] = artifact.id
        return job.request | {"inputs": inputs}

    def _build_link(self, job: Job, **fields: Any) -> PlanLink:
        workflow, number = self.workflow, self.workflow.header.version
        return PlanLink(
            workflow=workflow.id, version=number, phase=job.phase_id, track=job.id, **fields
        )

    def _build_assignment(self, job: Job) -> Assignment:
        workflow, version, track = self.workflow, self.workflow.version, job.track
        sections = prompts.build_plan_sections(version.plan, list_assigned_outputs(workflow, job))
        sections |= job.sections
        sections["Results that are missing"] = prompts.format_list(
            f"{dependency.id} ({status}): {' '.join(workflow.get_job_issues(dependency)):.500}"
            for dependency in (version.jobs_by_id[track_id] for track_id in track.needs)
            if (status := workflow.get_job_status(dependency)) != "passed"
        )
        findings = list_unresolved(*workflow.list_passed_claims(track.needs))
        sections["Unresolved review findings"] = prompts.format_findings(findings)
        if job.role == "merge" and (team := workflow.header.phases[job.phase_id].team):
            sections["Conflicts"] = prompts.format_conflicts(team.conflict_matrix)
        return Assignment(
            role=job.role,
            leaf=job.leaf,
            sections={heading: text for heading, text in sections.items() if text},
            plan=self._build_link(job, steps=[step.id for step in track.steps]),
            connectors=track.required_mcp,
        )
