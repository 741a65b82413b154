import pytest

from osorch.contracts.results import TaggedEntry
from osorch.contracts.steps import (
    AuthoredStep,
    CellStep,
    DelegateStep,
    InputStep,
    ParametersStep,
    RestartStep,
)
from osorch.contracts.transcript import (
    AuthoredFile,
    ExecutedCell,
    ReceivedInput,
    StartedChildren,
    SubmittedResult,
)
from osorch.formats import programs
from tests.kernel_free import FakeKernel


def build_entries(*pairs):
    return [
        TaggedEntry(number=number, kind=kind, time=0, data=data)
        for number, (kind, data) in enumerate(pairs)
    ]


@pytest.mark.parametrize(
    ("is_agent", "has_value", "has_result_file", "expected"),
    [
        (True, True, True, "value"),
        (False, True, True, "file"),
        (True, False, True, "file"),
        (False, True, False, "value"),
        (False, False, False, None),
    ],
)
def test_result_precedence(is_agent, has_value, has_result_file, expected):
    flags = {"is_agent": is_agent, "has_value": has_value, "has_result_file": has_result_file}

    assert programs.select_result_source(**flags) == expected


def test_agent_program_takes_only_the_last_submission_as_its_result():
    kernel = FakeKernel.record
    entries = build_entries(
        ("kernel", kernel),
        ("cell", ExecutedCell(source="1", formats={})),
        ("result", SubmittedResult(origin="typed", cell=1, value=1)),
        ("cell", ExecutedCell(source="crash()", status="died", seconds=1.23456)),
        ("kernel", kernel),
        ("authored", AuthoredFile(filename="a.py", artifact_id="a_1")),
        ("input", ReceivedInput(artifact_id="a_2", filename="b.json", child_id="s_1")),
        ("message", {}),
        ("cell", ExecutedCell(source="mean", formats={})),
        ("result", SubmittedResult(origin="computed", cell=8, value=2)),
    )

    assert programs.build_agent_program(entries) == [
        CellStep(number=1, source="1", status="ok", capture=True),
        CellStep(number=3, source="crash()", status="died", seconds=1.2346, may_fail=True),
        RestartStep(number=4),
        AuthoredStep(number=5, filename="a.py", artifact_id="a_1"),
        InputStep(number=6, artifact_id="a_2", filename="b.json", child_id="s_1"),
        CellStep(number=8, source="mean", status="ok", capture=True, result=True),
    ]


def test_annotation_replaces_earlier_statuses_and_delegations():
    program = [
        ParametersStep(),
        CellStep(source="a"),
        CellStep(source="b", number=7, status="ok"),
        DelegateStep(children=["s_old"], from_kernel=True),
    ]
    entries = build_entries(
        ("cell", ExecutedCell(source="x = 1")),
        ("delegated", StartedChildren(children=["s_new"], from_kernel=True)),
        ("cell", ExecutedCell(source="a", status="error")),
    )

    assert programs.annotate_program(program, entries, has_parameters=True) == [
        ParametersStep(number=0, status="ok"),
        CellStep(source="a", number=2, status="error"),
        CellStep(source="b"),
        DelegateStep(number=1, children=["s_new"], from_kernel=True),
    ]
