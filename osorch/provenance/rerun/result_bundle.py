"""Compares a rerun's results with the recorded ones, and builds its export. Both block."""

import time
from collections.abc import Mapping
from dataclasses import replace

from osorch import __version__
from osorch.contracts.execution import Environment
from osorch.contracts.manifest import (
    ArtifactComparison,
    ChildComparison,
    Manifest,
    Rerun,
    RerunVerdict,
    Tolerance,
)
from osorch.formats.manifest_graph import list_value_sources
from osorch.formats.programs import list_artifact_ids
from osorch.provenance.compare.comparison import HASH_MISMATCH_MESSAGE, compare_json, compare_paths
from osorch.provenance.export.bundle import ExportBundle, link_artifacts
from osorch.provenance.export.environments import list_environment_differences
from osorch.provenance.rerun.artifact_map import RerunArtifacts
from osorch.provenance.rerun.state import ChildEvaluation, RerunState
from osorch.store.codec import generate_id


def build_result_bundle(
    source: ExportBundle, state: RerunState, rerun: Rerun, environments: Mapping[str, Environment]
) -> ExportBundle:
    """Add the verdicts to `rerun`. `environments` has both the recorded and the new ones."""
    # A parent's evaluation ends after its children's, and it is listed before them.
    unrecorded = [item for item in reversed(state.evaluations.values()) if not item.recorded]
    evaluations = [state.evaluations[child.id] for child in source.manifest.children] + unrecorded
    children = [evaluation.session for evaluation in evaluations]
    keys = [child.environment for child in children if child.environment]
    manifest = source.manifest.model_copy()
    manifest.id, manifest.created = generate_id("e"), time.time()
    manifest.osorch_version = __version__
    manifest.sessions, manifest.rerun, manifest.warnings = [manifest.root, *children], rerun, []
    manifest.environments, manifest.files = {key: environments[key] for key in keys}, {}
    paths = {key: current.path for key, current in state.artifacts.items() if current.path}
    inspected_ids = {key for key, _ in paths.items() & source.artifact_paths.items()}
    bundle = replace(source, manifest=manifest, artifact_paths=paths, inspected_ids=inspected_ids)
    environment_pairs = set()
    for evaluation, child in zip(evaluations, children, strict=True):
        if child.not_replayed:
            rerun.skipped[child.name] = child.not_replayed
        else:
            rerun.children.append(compare_child(evaluation, state.artifacts, rerun.tolerance))
        if evaluation.executed and evaluation.recorded:
            environment_pairs.add((evaluation.recorded.environment or "", child.environment or ""))
        if path := evaluation.executed_notebook:
            (bundle.replay_record_paths if child.agent else bundle.record_paths)[child.id] = path
    differences = [
        *list_environment_differences(environments[old], environments[new])
        for old, new in sorted(environment_pairs)
    ]
    rerun.environment_differences = list(dict.fromkeys(differences + rerun.environment_differences))
    # An artifact that was not produced again remains as a hash, if something refers to it.
    referenced_ids = _list_referenced_ids(manifest)
    manifest.artifacts = [
        current.record
        for artifact_id, current in state.artifacts.items()
        if artifact_id in referenced_ids or not current.lost
    ]
    _mark_stale_reviews(manifest, rerun, state)
    link_artifacts(manifest)
    return bundle


def _list_referenced_ids(manifest: Manifest) -> set[str]:
    ids = {source.reference for source in list_value_sources(manifest)}
    for session in manifest.sessions:
        ids.update(list_artifact_ids(session.steps), session.list_input_ids(), session.artifact_ids)
    ids.update(*(claim.artifact_ids for claim in manifest.claims))
    return ids.union(*(step.artifact_ids for step in manifest.steps))


def _mark_stale_reviews(manifest: Manifest, rerun: Rerun, state: RerunState) -> None:
    """Nobody has reviewed what a rerun changed."""
    changed_ids: set[str | None] = {
        child.session
        for child in rerun.children
        if child.verdict not in ("identical", "equivalent")
        or child.response_stale
        or state.evaluations[child.session].has_new_inputs
    }
    for review in manifest.reviews:
        review.stale |= not changed_ids.isdisjoint([review.reviewer_id, *review.reviewed])
    for claim in manifest.claims:
        claim.stale |= claim.session_id in changed_ids
    stale_phases = {(claim.workflow, claim.phase_id) for claim in manifest.claims if claim.stale}
    for version in manifest.plans:
        for phase_id, team in version.teams.items():
            team.stale |= (version.workflow, phase_id) in stale_phases


def compare_child(
    evaluation: ChildEvaluation, artifacts: RerunArtifacts, tolerance: Tolerance
) -> ChildComparison:
    session, recorded = evaluation.session, evaluation.recorded
    comparisons = [
        _compare_artifact(artifacts, artifact_id, tolerance)
        for artifact_id in artifacts.list_output_ids(session, recorded or session)
        if not artifacts[artifact_id].record.holds_result
    ]
    for comparison in comparisons:
        if comparison.verdict == "copied" and session.response_stale:
            comparison.differences = ["The agent wrote it for the old inputs."]
    differences = list(evaluation.differences)
    verdicts = {comparison.verdict for comparison in comparisons}
    if not recorded:
        verdicts.add("new")
    elif evaluation.executed and not evaluation.failed:
        output = compare_json(recorded.structured_output, session.structured_output, tolerance)
        verdicts.add(output.verdict)
        differences += [f"structured output: {difference}" for difference in output.differences]
        if recorded.state != session.state:
            differences.append(f"It {session.state}, where the record says {recorded.state}.")
    verdict: RerunVerdict = "equivalent" if "equivalent" in verdicts else "identical"
    if differences or verdicts & {"different", "missing", "new"}:
        verdict = "different"
        session.response_stale |= session.agent
    failed_again = evaluation.executed and session.failure
    return ChildComparison(
        session=session.id,
        name=session.name,
        executed=evaluation.executed,
        verdict="failed" if evaluation.failed else "stale" if session.stale else verdict,
        reason=evaluation.reason or ("It failed again, as recorded." if failed_again else None),
        differences=differences,
        artifacts=comparisons,
        structured_output=None if session.stale else session.structured_output,
        structured_output_origin=session.structured_output_origin,
        response_stale=session.response_stale,
        unsupported_numbers=session.unsupported_numbers,
    )


def _compare_artifact(
    artifacts: RerunArtifacts, artifact_id: str, tolerance: Tolerance
) -> ArtifactComparison:
    current, old = artifacts[artifact_id], artifacts.recorded.get(artifact_id)
    new = current.record
    result = ArtifactComparison(artifact=new.id, filename=new.filename, verdict="identical")
    if current.lost:
        result.artifact, result.verdict = None, "missing"
    elif new.stale:
        result.verdict = "stale"
    elif not old:
        result.verdict = "new"
    elif new.origin == "authored":
        result.verdict = "copied"
    elif old.sha256 != new.sha256:
        result.verdict, result.differences = "different", [HASH_MISMATCH_MESSAGE]
        if current.path and (old_path := artifacts.recorded_paths.get(artifact_id)):
            comparison = compare_paths(old_path, current.path, new.filename, tolerance)
            result.verdict = comparison.verdict
            result.differences = [comparison.note] if comparison.note else comparison.differences
    return result
