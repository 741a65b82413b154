"""Parsing of magics' lines and of command-line values."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from osorch import InvalidRequest, LimitExceeded
from osorch.client import sweeps
from osorch.client.cli import parameters
from osorch.client.magics import arguments, build_delegate_parser

PARSER = build_delegate_parser()
FRAGMENTS = [
    "--name",
    "--each",
    "--seed",
    "--no-wait",
    "--",
    "-i",
    "-o",
    "-",
    "=",
    " ",
    " ",
    " ",
    "a",
]
LINES = st.lists(st.sampled_from([*FRAGMENTS, *"1'\"\\[](){}$#?\n\té"]) | st.text(max_size=2)).map(
    "".join
)


def parse_task_line(line):
    return arguments.parse_with_text(PARSER, line)


@pytest.mark.parametrize(
    "task",
    [
        "Don't trust {x} or $y -- it's  the model's \\alpha",
        "-5 is the lower bound (see [1",
        '"wt71" against "wt82"',
        "Explain what grep -i and sort -o do",
    ],
)
@pytest.mark.parametrize("leading", ["", "--name a -i b "])
def test_task_text_is_preserved(task, leading):
    assert parse_task_line(leading + task)[1] == task


def test_options_that_name_an_input_may_follow_the_task():
    options, task = parse_task_line("--seed 3 Check positivity -o found -i frame")
    assert (task, options.input, options.seed) == ("Check positivity", ["frame"], 3)


def test_option_values_may_hold_spaces_quotes_and_brackets():
    line = """--name "my fit" --each m=["a b", 'c]'] --each='k=1, 2' -i o'brien.csv --seed=3 Go"""
    options, task = parse_task_line(line)
    assert (options.name, options.input, options.seed, task) == ("my fit", ["o'brien.csv"], 3, "Go")
    assert options.each == ["""m=["a b", 'c]']""", "k=1, 2"]


def test_options_after_a_task_are_never_parsed_as_text():
    options, task = parse_task_line('"Check it" --backend codex')
    assert (options.backend, task) == ("codex", "Check it")
    with pytest.raises(InvalidRequest, match="Put options before the task"):
        parse_task_line("Check it --backend codex")
    assert parse_task_line("-- Explain --backend codex")[1] == "Explain --backend codex"


@pytest.mark.parametrize(
    "line", ["--nmae a Go", "--name", "--name --reuse Go", "--each a=[1, 2 Go"]
)
def test_malformed_options_are_rejected(line):
    with pytest.raises(InvalidRequest):
        parse_task_line(line)


def parse_code_line(line):
    return arguments.parse_with_text(PARSER, line, {"a", "b"}, lambda options: True)


@pytest.mark.parametrize("parse_line", [parse_task_line, parse_code_line])
@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--each dose=np.linspace(0, 1, 3) * 100 -o x", "in parentheses"),
        ("--each n=1, 2, 3", "in parentheses"),
        ("--each n=[1] + [2] Explain it", "in parentheses"),
        ("--each n=a if b else c", "in parentheses"),
        ("--each m=[1] n=[2]", "its own --each"),
        ("--seed 1 --seed=2", "--seed is repeated"),
        ("--seed 1 Check it -i a --seed 2", "--seed is repeated"),
        ("--no-wait --timeout 5", "no effect"),
        ("-seed 1", "not an option"),
        ("\N{EM DASH}seed 1", "not an option"),
        ("-o x \\", "backslash"),
        ("-o x, --seed 1", "ends in a comma"),
        ("Check it -o x", "Put options before the task"),
        ("'Check it' --bakend codex", "unrecognized"),
    ],
)
def test_stray_words_are_rejected_with_the_cause(parse_line, line, message):
    with pytest.raises(InvalidRequest, match=message):
        parse_line(line)


@pytest.mark.parametrize("line", ["-i a b", "-o x y", "--name my fit", "a", "fit --seed 1 now"])
def test_ambiguous_description_of_a_code_cell_is_rejected(line):
    with pytest.raises(InvalidRequest, match="put -- before it"):
        parse_code_line(line)


@pytest.mark.parametrize(
    ("line", "expected_text"),
    [
        ("-i a, b -o x  # it's the (first", ""),
        ("-i a,b -o x Fit the model", "Fit the model"),
        ("-i a,b 'my fit' -o x # note", "my fit"),
        ("-o x -i a,b -- b", "b"),
        ("-o x --each n=([1] + [2]) Fit it -i a,b # note", "Fit it"),
    ],
)
def test_comments_and_descriptions_keep_every_option(line, expected_text):
    options, text = parse_code_line(line)
    assert (options.input, options.output, text) == (["a,b"], ["x"], expected_text)


def test_option_inside_a_task_is_reported(capsys):
    assert parse_task_line("Check --backend codex please")[1] == "Check --backend codex please"
    assert "--backend is inside the task" in capsys.readouterr().err


@settings(max_examples=1000)
@given(LINES)
def test_any_line_is_parsed_or_rejected(line):
    try:
        options, task = parse_task_line(line)
        sweeps.split_assignments(options.each)
    except InvalidRequest:
        return
    is_preserved = task in line if options.input else line.strip().endswith(task)
    assert is_preserved or any(quote in line for quote in "'\"")
    assert all(
        isinstance(value, str) for value in [*options.input, *options.output, options.name or ""]
    )


@given(LINES)
def test_anything_after_two_dashes_is_the_task(line):
    assert parse_task_line(f"--name a -- {line}")[1] == line.strip()


def test_sweep_has_every_combination_with_seeds_derived_from_values():
    short = sweeps.expand_request({"name": "fit", "seed": 1}, {"a": [2, 2], "b": ["x", "y"]})
    longer = sweeps.expand_request({"name": "fit", "seed": 1}, {"a": [1, 2, 2], "b": ["x", "y"]})
    assert [child["name"] for child in short[1:3]] == ["fit[a=2, b=y]", "fit[a=2, b=x] #2"]
    assert longer[2:] == short
    assert len({child["seed"] for child in longer}) == 6
    with pytest.raises(LimitExceeded):
        sweeps.expand_request({}, {"a": range(1000), "b": range(1000)})


@pytest.mark.parametrize(
    ("source", "expected"),
    [("007", "007"), (".5", 0.5), ("-1e-3", -0.001), ("True", True), ("['a', 1]", ["a", 1])],
)
def test_command_line_value_is_parsed_to_the_expected_type(source, expected):
    assert repr(parameters.parse_value(source)) == repr(expected)
