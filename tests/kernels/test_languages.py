"""Generated source contains values only as escaped literals."""

import math
from pathlib import Path

import pytest

from osorch.contracts.errors import KernelError
from osorch.kernels.languages import get_language
from osorch.kernels.port import KernelInput


def test_python_parameters_round_trip():
    parameters, namespace = {"text": "'\"\n\\", "nested": {"a": [1, -math.inf, None]}}, {}

    exec(get_language("Python").build_parameters_source(parameters), {}, namespace)

    assert namespace == parameters


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ([1, 2.5], "c(1L, 2.5)"),
        ([True, None], "list(TRUE, NULL)"),
        (math.nan, "NaN"),
        ('é"', '"\\U{e9}\\""'),
    ],
)
def test_r_parameters_are_literals(value, expected):
    assert get_language("R").build_parameters_source({"x": value}).endswith(f"`x` <- {expected}\n")


@pytest.mark.parametrize(
    ("language", "parameters"),
    [("python", {"class": 1}), ("r", {"x": "\0"}), ("julia", {"x": "$y"}), ("cobol", {"x": 1})],
)
def test_parameters_that_cannot_be_expressed_are_rejected(language, parameters):
    with pytest.raises(KernelError):
        get_language(language).build_parameters_source(parameters)


def test_python_setup_source_imports_nothing():
    inputs = [KernelInput("x.npy", Path(), "0", "x", "array"), KernelInput("a.csv", Path(), "0")]

    source = get_language("python").build_setup_source(7, {}, inputs)

    assert source == "x = _osorch.load_value('x.npy', 'array')\n\n_osorch.seed_generators(7)"
