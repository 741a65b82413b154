"""Every attribute that the templates read exists, which mypy cannot check."""

import dataclasses
import inspect
from pathlib import Path

import jinja2
import pydantic
import pytest
from jinja2 import nodes

from osorch.contracts import execution, manifest, plan_records, plan_state, results, steps
from osorch.provenance.report import graph, previews, renderer

TEMPLATE_PATHS = sorted(Path(renderer.__file__).parent.glob("*.html"))
VARIABLE_TYPES = {
    "manifest": manifest.Manifest,
    "rerun": manifest.Rerun,
    "child": manifest.SessionRecord,
    "comparison": manifest.ChildComparison,
    "artifact_comparison": manifest.ArtifactComparison,
    "approval": manifest.Approval,
    "file": manifest.ArtifactRecord,
    "environment": execution.Environment,
    "package": execution.Package,
    "cell": steps.CellStep,
    "version": plan_records.PlanVersionRecord,
    "team": plan_records.TeamRecord,
    "step": plan_records.PlanStepRecord,
    "claim": plan_records.ClaimRecord,
    "review": plan_records.ReviewRecord,
    "finding": plan_state.Finding,
    "row": plan_state.MatrixRow,
    "card": renderer.ChildCard,
    "previews": previews.Previews,
    "layout": graph.GraphLayout,
    "box": graph.Box,
    "root": manifest.SessionRecord,
    "usage": results.Usage,
    "tolerance": manifest.Tolerance,
}
"""By the name of the variable or attribute that has that type."""
UNTYPED_VARIABLES = {"parts", "loop", "states", "verdicts", "cautions", "tones"}


def list_attributes(record_type):
    if issubclass(record_type, pydantic.BaseModel):
        names = set(record_type.model_fields)
    else:
        names = {field.name for field in dataclasses.fields(record_type)}
    return names | {name for name, _ in inspect.getmembers_static(record_type)}


@pytest.mark.parametrize("path", TEMPLATE_PATHS, ids=lambda path: path.name)
def test_template_reads_only_existing_attributes_in_every_branch(path):
    tree, unknown_attributes = jinja2.Environment().parse(path.read_text()), []
    for access in tree.find_all(nodes.Getattr):
        owner = getattr(access.node, "name", None) or getattr(access.node, "attr", None)
        if isinstance(access.node, nodes.Name):
            assert owner in VARIABLE_TYPES.keys() | UNTYPED_VARIABLES
        if owner in VARIABLE_TYPES and access.attr not in list_attributes(VARIABLE_TYPES[owner]):
            unknown_attributes.append(f"line {access.lineno}: {owner}.{access.attr}")

    assert unknown_attributes == []
