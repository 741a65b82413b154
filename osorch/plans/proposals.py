"""Turns a draft into the next version of a workflow, with its changes from an earlier one."""

import asyncio
import difflib
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from osorch.contracts.errors import Conflict
from osorch.contracts.operations.table import Caller
from osorch.contracts.plan_state import PlanChange, PlanVersion
from osorch.contracts.plans import ResearchPlan
from osorch.contracts.results import Node
from osorch.formats.plan_yaml import dump_yaml
from osorch.plans.compiler import PlanCompiler
from osorch.plans.manager import WorkflowManager
from osorch.plans.parser import Draft
from osorch.plans.records import CompiledVersion, Job, WorkflowHeader
from osorch.plans.workflow import Workflow, WorkflowRegistry
from osorch.service.artifact_service import ArtifactService
from osorch.service.runs import Runs
from osorch.store.artifacts import ArtifactMetadata
from osorch.store.project import Store


@dataclass
class Proposals:
    store: Store
    runs: Runs
    artifacts: ArtifactService
    workflows: WorkflowRegistry
    manager: WorkflowManager
    create_compiler: Callable[[Caller, Node, bool], PlanCompiler]
    _locks: dict[str, asyncio.Lock] = field(default_factory=dict)

    async def propose_version(
        self, caller: Caller, root: Node, draft: Draft, header: WorkflowHeader, base: int | None
    ) -> Workflow:
        """`header` is used if the workflow is new. `base` is the version that the caller edited."""
        async with self._locks.setdefault(root.id, asyncio.Lock()):
            workflow = self.workflows.find_workflow(root.id, header.id)
            if workflow and draft.is_team:
                return workflow
            earlier = workflow.versions if workflow else []
            if base not in (None, len(earlier)):
                raise Conflict(f"You edited version {base}. Edit the current one, {len(earlier)}.")
            # An agent's code stays untrusted after the user has edited the plan.
            is_user = caller.role == "user"
            untrusted = not is_user or bool(workflow and workflow.version.untrusted)
            environment_key = self.runs.get_environment_key(root)
            file_reader = caller if is_user else Caller("coordinator", root.id)
            compiler = self.create_compiler(file_reader, root, untrusted)
            jobs, teams = await compiler.compile_plan(
                draft, header.id if draft.is_team else root.id
            )
            if workflow and _is_unchanged(workflow.version, draft, jobs):
                self.manager.set_plan_mode(root, True)
                return workflow
            text = draft.text or await asyncio.to_thread(dump_yaml, draft.document.data)
            text = self.store.redactor(text)
            filename = f"teams/{header.id}.yaml" if draft.is_team else "plan.yaml"
            metadata = ArtifactMetadata(filename, "record")
            record = PlanVersion(
                number=len(earlier) + 1,
                artifact_id=(await self.artifacts.store_bytes(root, metadata, text.encode())).id,
                item_id="",
                status="pending",
                proposed_by="user" if is_user else str(caller.session_id),
                created=time.time(),
            )
            version = CompiledVersion(
                record=record,
                data=draft.document.data,
                text=text,
                plan=draft.plan,
                jobs=jobs,
                teams=teams,
                untrusted=untrusted,
                caller=environment_key,
                mark=self.store.install_secret,
            )
            if earlier:
                old = ([old for old in earlier if old.record.status == "approved"] or earlier)[-1]
                record.changes, version.diff = await asyncio.to_thread(
                    _compare_versions, old, version
                )
            workflow = workflow or self.workflows.add_workflow(root, header)
            self.manager.add_version(workflow, version)
            return workflow


def _is_unchanged(current: CompiledVersion, draft: Draft, jobs: list[Job]) -> bool:
    has_same_jobs = [job.digest for job in current.jobs] == [job.digest for job in jobs]
    is_open = current.record.status in ("pending", "approved")
    return is_open and has_same_jobs and not compare_plans(current.plan, draft.plan)


def _compare_versions(old: CompiledVersion, new: CompiledVersion) -> tuple[list[PlanChange], str]:
    """Return the changes, and a unified diff of the YAML."""
    diff_lines = difflib.unified_diff(
        old.text.splitlines(),
        new.text.splitlines(),
        f"version {old.record.number}",
        f"version {new.record.number}",
        lineterm="",
    )
    # Unchanged text can name a file, notebook or module whose content has changed.
    changes = []
    for job in new.jobs:
        for name, after in job.contents.items():
            if (before := old.jobs_by_id.get(job.id, job).contents.get(name, after)) != after:
                path = f"track {job.id}: content of {name}"
                changes.append(PlanChange(kind="changed", place=path, before=before, after=after))
    comments = [f"# {change.place} changed" for change in changes]
    return compare_plans(old.plan, new.plan) + changes, "\n".join([*diff_lines, *comments])


def compare_plans(old: ResearchPlan, new: ResearchPlan) -> list[PlanChange]:
    old_sections, new_sections = _split_sections(old), _split_sections(new)
    changes = []
    for section in old_sections | new_sections:
        if section not in old_sections or section not in new_sections:
            is_added = section in new_sections
            changes.append(PlanChange(kind="added" if is_added else "removed", place=section))
            continue
        for name in old_sections[section] | new_sections[section]:
            before, after = old_sections[section].get(name), new_sections[section].get(name)
            # 1, 1.0 and True are equal in Python, but a child can distinguish them.
            if repr(before) != repr(after):
                path = f"{section}: {name}" if section else name
                changes.append(PlanChange(kind="changed", place=path, before=before, after=after))
    return changes


def _split_sections(plan: ResearchPlan) -> dict[str, dict[str, Any]]:
    options: dict[str, Any] = {"mode": "json", "exclude_defaults": True}
    phase_ids = [phase.id for phase in plan.phases]
    sections = {"": plan.model_dump(exclude={"phases"}, **options) | {"phases": phase_ids}}
    for phase in plan.phases:
        sections[f"phase {phase.id}"] = phase.model_dump(exclude={"delegations"}, **options)
        for track in phase.delegations:
            sections[f"track {track.id}"] = track.model_dump(**options) | {"phase": phase.id}
    return sections
