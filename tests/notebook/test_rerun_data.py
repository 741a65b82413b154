"""The JSON data that `osorch.rerun` returns, and the assignments that it accepts."""

import pytest

from osorch import InvalidRequest
from osorch.client import reruns
from osorch.contracts.manifest import ArtifactComparison, ChildComparison
from osorch.contracts.operations.provenance import RerunResult


@pytest.mark.parametrize(
    ("typed_dict", "model"),
    [
        (reruns.RerunData, RerunResult),
        (reruns.ChildComparisonData, ChildComparison),
        (reruns.ArtifactComparisonData, ArtifactComparison),
    ],
)
def test_typed_dict_has_the_fields_of_its_model(typed_dict, model):
    assert typed_dict.__required_keys__ == model.model_fields.keys()


def test_assignment_is_split_before_an_existing_path(tmp_path):
    path = tmp_path / "year=2020.csv"
    path.touch()

    assert reruns.parse_assignments([f"a=b.csv={path}"], "--input") == {"a=b.csv": str(path)}


@pytest.mark.parametrize("arguments", [["data.csv"], ["=new.csv"], ["a=1", "a=2"]])
def test_invalid_assignment_names_its_option(arguments):
    with pytest.raises(InvalidRequest, match="--input"):
        reruns.parse_assignments(arguments, "--input")
