"""Conversion of kernel messages and exit reports, without a kernel."""

import signal

import pytest

from osorch.contracts.execution import Cell
from osorch.kernels.outputs import MAX_TEXT_CHARACTERS, OutputBuffer
from osorch.kernels.process import describe_exit


def build_cell(*messages):
    outputs = OutputBuffer(1)
    for msg_type, content in messages:
        outputs.add_message(msg_type, content, 10)
    return outputs.fill_cell(Cell(source=""))


def build_stream(name, text):
    return "stream", {"name": name, "text": text}


def build_display(text, msg_type="display_data"):
    return msg_type, {"data": {"text/plain": text}, "transient": {"display_id": "id"}}


def test_streams_merge_with_stdout_first_between_rich_outputs():
    cell = build_cell(
        build_stream("stderr", "a"),
        build_stream("stdout", "b"),
        build_stream("stderr", "c"),
        build_display("d"),
        build_stream("stdout", "e"),
    )

    assert [output.get("text") for output in cell.outputs] == ["b", "ac", None, "e"]


def test_a_display_update_replaces_the_original_output():
    cell = build_cell(build_display("old"), build_display("new", "update_display_data"))

    assert [output["data"] for output in cell.outputs] == [{"text/plain": "new"}]
    assert cell.displays == {"id": [0]}


def test_truncation_counts_every_dropped_character():
    cell = build_cell(build_stream("stdout", "x" * 3 * MAX_TEXT_CHARACTERS))

    head, notice, tail = (output["text"] for output in cell.outputs)
    assert cell.truncated
    assert f" {3 * MAX_TEXT_CHARACTERS - len(head + tail):,} characters" in notice


def test_malformed_messages_become_valid_outputs():
    cell = build_cell(
        ("display_data", {"data": {"text/plain": ["\ud800", 1], "image/png": 2}, "metadata": 3}),
        ("error", {"traceback": None}),
    )

    assert cell.outputs == [
        {"output_type": "display_data", "data": {"text/plain": "?1"}, "metadata": {}},
        {"output_type": "error", "ename": "Error", "evalue": "", "traceback": []},
    ]


@pytest.mark.parametrize(
    ("report", "expected"),
    [
        ({}, "from outside"),
        ({"code": None}, "from outside"),
        ({"code": 3}, "exited with code 3"),
        ({"code": -signal.SIGKILL}, "out of memory"),
        ({"code": -signal.SIGKILL, "memory": 2**30}, "1.0GiB"),
        ({"code": -signal.SIGKILL, "processes": 9}, "more than 9 processes"),
        ({"failure": "no namespaces"}, "osorch doctor"),
    ],
)
def test_describe_exit_names_the_cause(report, expected):
    assert expected in describe_exit(report)
