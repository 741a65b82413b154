"""The host's part of a team's phase: the barrier, the matrix, the reports and the outputs.

A position is the value that one worker reports for one topic, under its output's `claims` key.
"""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from osorch.contracts.plan_state import (
    BarrierStatus,
    CanonicalOutput,
    Claim,
    MatrixRow,
    TrackStatus,
    WorkerPacket,
)
from osorch.contracts.results import ArtifactInfo
from osorch.contracts.teams import WORKER_SCHEMA, BarrierRules
from osorch.formats.programs import RESULT_FILE
from osorch.guest.values import ARTIFACT_MARKER
from osorch.plans import team_reports
from osorch.plans.output_checks import Defect, get_field, list_unsupported_topics
from osorch.plans.publisher import is_publishable
from osorch.plans.records import Job
from osorch.plans.team_reports import MERGE_REPORT, REVIEW_REPORT
from osorch.plans.workflow import Workflow, list_unresolved
from osorch.rules.output_globs import is_selected_output
from osorch.service.artifact_service import ArtifactService
from osorch.store.artifacts import ArtifactMetadata
from osorch.store.project import Store

_METADATA_FIELDS = {*WORKER_SCHEMA["properties"], "findings", "stop_condition"}
_TEAM_PACKET_FIELDS = {"controller_runtime", "task_id", "paper_type", "topic"}
_TRACK_PACKET_FIELDS = {"goal", "functional_role", "required_skills", "required_mcp"}
_TRACK_PACKET_FIELDS |= {"allowed_artifacts", "forbidden_artifacts"}


class TeamPhase:
    def __init__(
        self, store: Store, artifacts: ArtifactService, workflow: Workflow, merge: Job
    ) -> None:
        self._store, self._artifacts = store, artifacts
        self._workflow, self._merge = workflow, merge
        version, started = workflow.version, workflow.header.phases.get(merge.phase_id)
        self.state = (started and started.team) or version.teams[merge.phase_id]
        self._workers = [version.jobs_by_id[track_id] for track_id in merge.track.needs]
        [self._team] = [
            phase.team for phase in version.plan.phases if phase.id == merge.phase_id and phase.team
        ]

    def _list_passed_claims(self) -> list[Claim]:
        return self._workflow.list_passed_claims(self._merge.track.needs)

    def explain_blocked_barrier(self) -> str:
        rules = self._team.barrier_rules
        rule = f"min_success_ratio is {rules.min_success_ratio:g}"
        if rules.on_failure == "block":
            rule = "on_failure is block"
        counts = f"{len(self._list_passed_claims())} of {len(self._workers)}"
        return f"Too few workers passed the barrier: {counts}, and {rule}."

    def apply_barrier(self) -> None:
        """Evaluate the barrier, and compare the positions and files of the workers that passed."""
        workflow, state = self._workflow, self.state
        statuses = list(map(workflow.get_job_status, self._workers))
        statuses = ["failed" if status == "planned" else status for status in statuses]
        state.barrier = evaluate_barrier(statuses, self._team.barrier_rules)
        state.gaps = [
            f"The goal of {worker.id} is not covered ({status})"
            + (f": {worker.track.goal}" if worker.track.goal else ".")
            for worker, status in zip(self._workers, statuses, strict=True)
            if status != "passed" and state.mode != "none"
        ]
        positions, hashes = {}, {}
        for claim in self._list_passed_claims():
            worker_id, output = claim.track_id, workflow.get_outcome(claim).structured_output
            positions[worker_id] = extract_positions(output)
            hashes[worker_id] = {
                f"file {artifact.filename}": artifact.sha256[:12]
                for artifact in workflow.list_artifacts(claim)
                if artifact.filename != RESULT_FILE
            }
            topics = list_unsupported_topics(output)
            state.gaps += [f"{worker_id} gives no evidence for {topic}." for topic in topics]
            state.gaps += [f"{worker_id}: {finding.message}" for finding in list_unresolved(claim)]
        file_rows = [row for row in build_conflict_matrix(hashes) if row.status != "single"]
        state.conflict_matrix = build_conflict_matrix(positions) + file_rows
        if state.policy == "consensus_then_gaps":
            topics = [row.topic for row in state.conflict_matrix if row.status != "agreed"]
            state.gaps += [f"There is no consensus on {topic}." for topic in topics]
        if state.barrier == "degraded":
            counts = f"{statuses.count('passed')} of {len(statuses) - statuses.count('skipped')}"
            state.notes.append(f"The merge is degraded: {counts} workers passed.")
        workflow.save_header("team.barrier", phase=self._merge.phase_id, barrier=state.barrier)

    def check_merge(self, claim: Claim) -> Iterator[Defect]:
        """Yield the merge's defects, and record its adjudications in the conflict matrix."""
        state, artifacts = self.state, self._workflow.list_artifacts(claim)
        for path in self._merge.track.delivers:
            is_report = path.rpartition("/")[2] in (MERGE_REPORT, REVIEW_REPORT)
            if not (is_report or _match_artifacts(path, artifacts)):
                yield Defect("missing_deliverable", f"The canonical output {path} is missing.")
        output = self._workflow.get_outcome(claim).structured_output
        merged = get_field(output, "claims", dict)
        for row in (row for row in state.conflict_matrix if row.status == "conflict"):
            if row.topic in merged and is_blended(row, merged[row.topic]):
                message = (
                    f"No worker reported the merged value for {row.topic}. Keep each position."
                )
                yield Defect("blended_conflict", message)
            decision = get_field(output, "adjudications", dict).get(row.topic)
            worker, reason = get_field(decision, "worker", str), get_field(decision, "reason", str)
            is_decided = worker in row.positions and reason
            row.adjudication = f"for {worker}: {reason}" if is_decided else None
            if state.policy == "controller_adjudication" and not is_decided:
                message = f"The conflict on {row.topic} is not decided for a worker, with a reason."
                yield Defect("not_adjudicated", message, "warning")
            if state.policy == "consensus_then_gaps" and row.topic in merged:
                yield Defect("no_consensus", f"The workers disagree on {row.topic}: it is a gap.")
        self._workflow.save_header()

    def build_packets(self) -> list[WorkerPacket]:
        return [self._build_packet(worker) for worker in self._workers]

    def _build_packet(self, job: Job) -> WorkerPacket:
        workflow, claim = self._workflow, self._workflow.claims.get(job.id)
        output = workflow.get_outcome(claim).structured_output
        owner = self._store.sessions.find_by_id(claim.session_id) if claim else None
        bindings = self._artifacts.list_bindings(owner) if owner else []
        warnings = [str(warning) for warning in get_field(output, "warnings", list)]
        return WorkerPacket(
            run_id=workflow.id,
            worker_id=job.id,
            platform_adapter=self.state.adapter,
            **self._team.model_dump(include=_TEAM_PACKET_FIELDS),
            **job.track.model_dump(include=_TRACK_PACKET_FIELDS),
            artifacts_read=[binding.filename for binding in bindings],
            artifacts_written=[artifact.filename for artifact in workflow.list_artifacts(claim)],
            warnings=warnings + [finding.message for finding in list_unresolved(claim)],
            blocking_issues=workflow.get_job_issues(job),
            status=workflow.get_job_status(job),
            confidence=get_field(output, "confidence", str) or None,
        )

    async def _store_report(self, filename: str, text: str) -> str:
        name = f"teams/{self._workflow.id}/{self._merge.phase_id}/{filename}"
        metadata, content = ArtifactMetadata(name, "record"), self._store.redactor(text).encode()
        return (await self._artifacts.store_bytes(self._workflow.root, metadata, content)).id

    async def _store_merge_report(self) -> str:
        outcome = self._workflow.get_outcome(self._workflow.claims.get(self._merge.id))
        gaps = [str(gap) for gap in get_field(outcome.structured_output, "gaps", list)]
        text = team_reports.format_merge_report(
            self.state, self.build_packets(), self._merge.track.delivers, outcome.response, gaps
        )
        return await self._store_report(MERGE_REPORT, text)

    async def store_reviewer_inputs(self) -> dict[str, str]:
        """Return the inputs that only a team's final reviewer receives."""
        inputs = {MERGE_REPORT: await self._store_merge_report()}
        for claim in self._list_passed_claims():
            track = self._workflow.version.jobs_by_id[claim.track_id].track
            notebook_id = self._workflow.get_outcome(claim).notebook_id
            if track.review_required and notebook_id:
                inputs[f"records/{track.id}.ipynb"] = notebook_id
        return inputs

    async def record_verdict(self) -> None:
        """Store the verdict, both reports and, for ACCEPT, the outputs to publish."""
        state, claim = self.state, self._workflow.claims.get(self._merge.id)
        reviews = claim.reviews if claim else []
        is_reviewed = reviews and not reviews[-1].corrected and claim and claim.status != "failed"
        state.verdict = (reviews[-1].verdict if is_reviewed else None) or "BLOCK"
        issues = claim.issues if claim else [self.explain_blocked_barrier()]
        text = team_reports.format_review_report(state, reviews, issues)
        reports = {
            MERGE_REPORT: await self._store_merge_report(),
            REVIEW_REPORT: await self._store_report(REVIEW_REPORT, text),
        }
        state.merge_report_id, state.review_report_id = reports.values()
        if state.verdict == "ACCEPT":
            artifacts, sources = self._workflow.list_artifacts(claim), dict[str, str]()
            for path in self._merge.track.delivers:
                report_id = reports.get(path.rpartition("/")[2])
                sources |= {path: report_id} if report_id else _match_artifacts(path, artifacts)
            state.canonical = [
                CanonicalOutput(path=key, artifact_id=sources[key]) for key in sources
            ]
        self._workflow.save_header(
            "team.verdict", phase=self._merge.phase_id, verdict=state.verdict
        )


def _match_artifacts(output: str, artifacts: Sequence[ArtifactInfo]) -> dict[str, str]:
    """Return the artifact id for each project path that the canonical `output` covers."""
    files = {file.filename: file.id for file in artifacts if file.kind == "file"}
    files = {filename: files[filename] for filename in filter(is_publishable, files)}
    matches = {name: files[name] for name in files if is_selected_output(name, [output])}
    # A merge need not create the output's directories in its workspace.
    basename = output.rpartition("/")[2]
    return matches or ({output: files[basename]} if basename in files else {})


def evaluate_barrier(statuses: Sequence[TrackStatus], rules: BarrierRules) -> BarrierStatus:
    """Skipped workers never started, so they are not counted."""
    started_count = len(statuses) - statuses.count("skipped")
    passed_count = statuses.count("passed")
    if passed_count == started_count:
        return "ok"
    meets_ratio = passed_count > 0 and passed_count / started_count >= rules.min_success_ratio
    return "degraded" if meets_ratio and rules.on_failure == "degrade" else "blocked"


def extract_positions(output: Any) -> dict[str, Any]:
    """Return a worker's positions by topic: its `claims`, else the fields of its output."""
    if not isinstance(output, dict):
        return {} if output is None else {"result": output}
    if ARTIFACT_MARKER in output:
        return {}
    if isinstance(output.get("claims"), dict):
        verdict = {"verdict": output["verdict"]} if "verdict" in output else {}
        return verdict | dict(output["claims"])
    return {topic: value for topic, value in output.items() if topic not in _METADATA_FIELDS}


def build_conflict_matrix(by_worker: Mapping[str, Mapping[str, Any]]) -> list[MatrixRow]:
    """Return one row per topic. Positions are compared, and never combined."""
    by_topic: dict[str, dict[str, Any]] = defaultdict(dict)
    for worker_id, positions in by_worker.items():
        for topic, value in positions.items():
            by_topic[topic][worker_id] = value
    rows = []
    for topic, positions in by_topic.items():
        row = MatrixRow(topic=topic, status="single", positions=positions)
        if len(positions) > 1:
            is_unanimous = len(set(map(_normalize_json, positions.values()))) == 1
            row.status = "agreed" if is_unanimous else "conflict"
        rows.append(row)
    return rows


def is_blended(row: MatrixRow, merged_value: Any) -> bool:
    """Whether `merged_value` is neither one worker's position, nor all as a list or by worker."""
    values = set(map(_normalize_json, row.positions.values()))
    if isinstance(merged_value, list) and set(map(_normalize_json, merged_value)) == values:
        return False
    return _normalize_json(merged_value) not in {*values, _normalize_json(row.positions)}


def _normalize_json(value: Any) -> str:
    def parse_number(text: str) -> float | int:
        return int(number) if (number := float(text)).is_integer() else number

    return json.dumps(json.loads(json.dumps(value), parse_float=parse_number), sort_keys=True)
