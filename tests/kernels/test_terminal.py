"""Control characters in a cell's text."""

import io
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tqdm import tqdm

from osorch.contracts.execution import Cell
from osorch.kernels.outputs import MAX_TEXT_CHARACTERS, OutputBuffer
from osorch.kernels.terminal import TerminalBuffer, render_text

TOKENS = ["a", "bc", "é", "\n", "\r", "\r\n", "\b", "\x1b[A", "\x1b[2A", "\x1b[K", "\x1b[31m"]


def get_texts(outputs):
    return [output.get("text") for output in outputs.fill_cell(Cell(source="")).outputs]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("\r1%\r50%\r100%\n", "100%\n"),
        ("1%\r100%\r", "100%"),
        ("abcdef\rxy", "xycdef"),
        ("a,b\r\n1,2\r\r\n", "a,b\r\n1,2\r\n"),
        ("Epoch 1\n1/2 loss 9" + "\b" * 20 + "\r2/2 ok\n", "Epoch 1\n2/2 ok\n"),
        ("working |\b/\b-", "working -"),
        ("a long line\r\x1b[Kdone", "done"),
        ("a long line\x1b[2K\rdone", "done"),
        ("outer 0\n\rinner 0\x1b[A\n\rinner 1\x1b[A\router 1", "outer 1\ninner 1"),
        ("\x1b[31mred\x1b[0m\x1b[", "\x1b[31mred\x1b[0m\x1b["),
    ],
)
def test_render_text_applies_control_characters(text, expected):
    assert render_text(text) == expected


@given(st.lists(st.sampled_from(TOKENS)).map("".join), st.integers(1, 5))
def test_result_does_not_depend_on_chunk_size(text, size):
    buffer = TerminalBuffer()
    released = [
        buffer.write_text(text[start : start + size]) for start in range(0, len(text), size)
    ]
    assert "".join(released) + buffer.get_text() == render_text(text)


@given(st.lists(st.integers(0, 50_000), max_size=8), st.sampled_from(["\n", "\r\n"]))
def test_ordinary_lines_are_unchanged(lengths, line_end):
    lines = [str(index) * length for index, length in enumerate(lengths)]
    assert render_text(line_end.join(lines)) == line_end.join(lines)


def test_nested_tqdm_keeps_only_the_last_state():
    stream = io.StringIO()
    options = {"file": stream, "mininterval": 0, "miniters": 1}
    for _ in tqdm(range(5), **options):
        for _ in tqdm(range(20), leave=False, **options):
            pass
    [line] = render_text(stream.getvalue()).strip().splitlines()
    assert "5/5" in line


def test_updates_do_not_count_against_the_text_limit():
    outputs, start_time = OutputBuffer(), time.process_time()
    outputs.add_text("stdout", "first\n")
    for index in range(MAX_TEXT_CHARACTERS // 4):
        outputs.add_text("stderr", f"\router {index}\n\rinner {index}\x1b[A")
    assert get_texts(outputs) == ["first\n", f"outer {index}\ninner {index}"]
    assert time.process_time() - start_time < 10


def test_text_stays_editable_until_a_rich_output():
    outputs = OutputBuffer()
    outputs.add_text("stdout", "1%")
    assert get_texts(outputs) == ["1%"]
    outputs.add_text("stdout", "\r2%")
    outputs.add_message("display_data", {"data": {"text/plain": "figure"}}, 10)
    outputs.add_text("stdout", "\r3%")
    assert get_texts(outputs) == ["2%", None, "3%"]
    outputs.add_message("clear_output", {"wait": True}, 10)
    assert get_texts(outputs) == ["2%", None, "3%"]
    outputs.add_text("stdout", "4")
    assert get_texts(outputs) == ["4"]
