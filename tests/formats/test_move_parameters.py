"""A stored notebook's parameters step follows what the child executed."""

import pytest

from osorch.contracts.results import TaggedEntry
from osorch.contracts.steps import CellStep, ParametersStep
from osorch.contracts.transcript import ExecutedCell
from osorch.formats.programs import move_parameters


@pytest.mark.parametrize(
    ("sources", "expected_index"),
    [
        (["a = 1", "a = 5", "b = a", "c"], 1),
        (["a = 1", "b = a", "a = 5", "c"], 2),
        (["a = 1", "b = a", "c", "a = 5"], 3),
        (["a = 1"], 1),
    ],
)
def test_parameters_step_moves_to_where_it_was_executed(sources, expected_index):
    first, *others = (CellStep(source=source) for source in ("a = 1", "b = a", "c"))
    entries = [
        TaggedEntry(number=number, kind="cell", time=0, data=ExecutedCell(source=source))
        for number, source in enumerate(sources)
    ]

    program = move_parameters([first, ParametersStep(), *others], entries)

    assert program.pop(expected_index) == ParametersStep()
    assert program == [first, *others]
