import pytest
from hypothesis import given
from hypothesis import strategies as st

from osorch.contracts.errors import FieldError
from osorch.formats.filenames import check_filename
from osorch.rules.naming import bind_inputs, is_variable_name, to_directory_name, to_variable_name
from tests.store.builders import build_artifact


def get_producer_name(artifact):
    return artifact.session_id


@given(st.text())
def test_any_name_converts_to_one_valid_path_component(name):
    directory_name = to_directory_name(name)

    assert "/" not in check_filename(directory_name)


@pytest.mark.parametrize("name", ["fit 1", "1st", "class", "größe", "\ufb01t", "--"])
def test_child_name_converts_to_a_valid_variable(name):
    assert is_variable_name(to_variable_name(name))


def test_duplicate_filenames_are_bound_under_their_producers():
    first = build_artifact("a1", "fit.csv", session_id="left")
    second = build_artifact("a2", "fit.csv", session_id="right")
    value = build_artifact("a3", "frame", filename="frame.parquet", format="frame")

    bindings = bind_inputs([first, second, first], {"trial": value}, get_producer_name)

    assert [(binding.filename, binding.variable) for binding in bindings] == [
        ("left/fit.csv", None),
        ("right/fit.csv", None),
        ("trial.parquet", "trial"),
    ]


@pytest.mark.parametrize("name", ["data", "data/inner.csv", "../outside", "/absolute"])
def test_overlapping_or_escaping_input_name_is_rejected(name):
    with pytest.raises(FieldError):
        bind_inputs(
            [build_artifact("a1", "data")], {name: build_artifact("a2", "x")}, get_producer_name
        )
