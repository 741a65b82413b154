"""Parsing and validating plans, without a host."""

import json
import random
import time
from collections import Counter
from dataclasses import fields
from functools import partial
from typing import get_args

import pytest
import yaml

from osorch.client.plans import load_preset
from osorch.contracts.errors import InvalidRequest
from osorch.contracts.execution import Environment
from osorch.contracts.plan_state import (
    MergePolicy,
    OrchestrationMode,
    PlatformAdapter,
    TrackStatus,
    WorkerPacket,
)
from osorch.formats.cell_syntax import find_syntax_error
from osorch.formats.plan_yaml import dump_yaml
from osorch.plans.parser import read_plan, read_team
from osorch.plans.teams import evaluate_barrier
from tests.plans.plans import build_plan, build_steps, build_track

HEAD = """\
task_summary: A study
phases:
  - id: 1
    delegations:
      - id: 1.10
        name: no
        code: alpha
"""


def parse_only_track(text):
    return read_plan(text, by_agent=False).plan.phases[0].delegations[0]


def test_names_parse_as_strings_and_parameters_as_yaml_1_2():
    track = parse_only_track(
        HEAD
        + """\
        required: no
        seed: 7
        parameters: {alpha: 1e-3, p: 0.05, day: 2024-01-02, at: 1:30, n: 10,
                     country: "NO", fit: True}
"""
    )

    assert (track.id, track.name, track.required, track.seed) == ("1.10", "no", False, 7)
    expected = {
        "alpha": 0.001,
        "p": 0.05,
        "day": "2024-01-02",
        "at": "1:30",
        "n": 10,
        "country": "NO",
        "fit": True,
    }
    assert json.dumps(track.parameters) == json.dumps(expected)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("        parameters: {country: NO}", "disagree on NO"),
        ("        parameters: {zip: 01234}", "disagree on 01234"),
        ("        parameters: {n: 1_000}", "disagree on 1_000"),
        ("        parameters: {limit: None}", "disagree on None"),
        ("        code: beta", "'code' is also on line 7"),
        ("        neds: [a]", "No such field. Did you mean 'needs'?"),
        ("        needs: [absent]", "'absent' is not a track of an earlier phase"),
        ("        seed: seven", "valid integer"),
        ("        review: {code: x, max_corrections: -1}", "greater than or equal to 0"),
        ("        review: perhaps", "valid boolean"),
        ("        outputs: [*.csv]", "quote text"),
        ("        task: !!python/name:os.system", "is not read"),
        ("\tseed: 1", "Indent with spaces"),
        ("```", "The line is '```'"),
        ("      - {id: 1.10, code: x}", "Another track has the id"),
        ("      - {id: empty}", "Give it `code`"),
        ("      - id: b/c", "An id may contain only"),
        ("        depends_on: [a]", "in `needs`"),
        ("        timeout: 10", "budget: {seconds: N}"),
        ("      - {id: b, code: x, needs: [1.10]}", "move this one to a later phase"),
        ("      - {id: b, code: scripts/fit.py}", "takes the code itself"),
        ("        goal: Fit modèle #2 to the data", "would drop the rest"),
        ("        delivers: [../a.csv]", "Use a relative path"),
        ("        steps: [{id: s, title: t, outputs: [/a.csv]}]", "Use a relative path"),
        ("desired_outputs: [~/a.csv]", "Use a relative path"),
        ("seed: 1", "Give it to each track"),
        ("workers: []", "is a team"),
    ],
)
def test_violation_reports_its_line_number(line, message):
    with pytest.raises(InvalidRequest) as raised:
        parse_only_track(f"{HEAD}{line}\n")

    assert "line 8: " in str(raised.value)
    assert message in str(raised.value)
    assert len(getattr(raised.value, "errors", [None])) == 1


def test_comment_after_two_spaces_is_stripped_from_prose():
    assert parse_only_track(f"{HEAD}        goal: Fit it  # Soon.\n").goal == "Fit it"


@pytest.mark.parametrize(
    ("path", "message"),
    [("[date]/a", r"\[date\] is not"), ("[topic]/a", "Give the team a `topic`")],
)
def test_unresolved_placeholder_in_canonical_path_is_rejected(path, message):
    with pytest.raises(InvalidRequest, match=message):
        read_team({"workers": [build_track("a")], "merge": {"output_artifacts": [path]}}, {})


@pytest.mark.parametrize("start", ["code: x = 1", "code: >\n          x = 1"])
def test_folded_multiline_code_is_rejected(start):
    with pytest.raises(InvalidRequest, match=r"line 7: .*code: \|"):
        parse_only_track(HEAD.replace("code: alpha", start) + "          -x\n")


def test_code_line_wrapped_by_an_emitter_is_parsed_as_one_line():
    code = " + ".join(f"weight_{number}" for number in range(40))

    assert parse_only_track(yaml.safe_dump(build_plan([build_track("a", code)]))).code == code


def test_alias_takes_the_type_of_its_field():
    text = HEAD.replace("name: no", "name: &year 2020") + "        parameters: {year: *year}\n"

    assert (parse_only_track(text).name, parse_only_track(text).parameters) == (
        "2020",
        {"year": 2020},
    )


def test_json_violations_report_line_numbers():
    text = json.dumps(build_plan([build_track("a", "'\U0001f642'", seed="x")]), indent="\t")
    line = 1 + next(index for index, line in enumerate(text.splitlines()) if "seed" in line)

    with pytest.raises(InvalidRequest, match=rf"delegations\[0\].seed: line {line}: "):
        parse_only_track(text)
    with pytest.raises(InvalidRequest, match=f"line {line}: 'code' is also on line {line - 1}"):
        parse_only_track(text.replace('"seed"', '"code"'))
    with pytest.raises(InvalidRequest, match="This is not JSON"):
        parse_only_track(text.replace('"x"', '"x",'))
    assert parse_only_track("\ufeff" + text.replace('"x"', "1")).code == "'\U0001f642'"


def test_team_violations_use_worker_plan_field_paths():
    text = "worker_plan:\n  workers:\n    - id: a\n  merge:\n    output_artifacts: [../x]\n"

    with pytest.raises(InvalidRequest) as raised:
        read_team(text, {})

    assert [(error.field, error.message[:6]) for error in raised.value.errors] == [
        ("workers[0]", "line 3"),
        ("merge.output_artifacts[0]", "line 5"),
    ]


def test_coordinator_track_is_rejected_in_a_parallel_phase():
    tracks = [build_track("a"), build_track("own", owner="coordinator", steps=build_steps("s"))]

    with pytest.raises(InvalidRequest, match="single-track or synthesis"):
        read_plan(build_plan(tracks), by_agent=False)
    assert read_plan(build_plan({"synthesis": True, "delegations": tracks}), by_agent=False)


def test_agent_plan_requires_an_owner_for_a_non_file_output():
    outputs = ["table.csv", "A written answer"]

    with pytest.raises(InvalidRequest, match=r"desired_outputs\[1\]: Name a file"):
        read_plan(build_plan([build_track("a")], desired_outputs=outputs), by_agent=True)
    assert read_plan(
        build_plan([build_track("a", delivers=outputs)], desired_outputs=outputs), by_agent=True
    )


def build_alias_bomb(start, levels=40):
    return f"a0: &a0 {start}\n" + "".join(
        f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(levels)
    )


def build_nested_aliases():
    return "a0: &a0 x\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(100))


OVERSIZED = {
    "aliases": (lambda: build_alias_bomb("[x, x]"), "over 200,000 values"),
    "aliased text": (lambda: build_alias_bomb("x" * 10**6, 10), "over 200,000 values"),
    "aliased key": (
        lambda: build_alias_bomb(f"{{? {'x' * 10**6} : 1}}", 10),
        "over 200,000 values",
    ),
    "merges": (
        lambda: f"<<: [{''.join(f'{{k{n}: 1}},' for n in range(20_000))}]",
        "Field required",
    ),
    "nesting": (lambda: "a: " + "[" * 10**6, "nests deeper|nesting depth"),
    "aliased nesting": (build_nested_aliases, "nests deeper"),
    "JSON nesting": (lambda: '{"a": ' + "[" * 10**6, "nests too deeply"),
    "JSON number": (lambda: '{"a": ' + "1" * 10**6 + "}", "too long a number"),
    "text": (lambda: "#" * 2**24 + "\n", "16 MiB"),
    "data": (lambda: build_plan([build_track("a", "#" * 2**24)]), "16 MiB"),
    "faults": (
        lambda: build_plan([build_track("a")]) | dict.fromkeys(map(str, range(30_000))),
        "No such field",
    ),
    "slashes": (
        lambda: build_plan([build_track("a", delivers=["/" * 10**6 + " x"])]),
        "neither a file",
    ),
    "surrogate": (
        lambda: json.dumps(build_plan([build_track("a", parameters={"x": "\ud800"})])),
        "surrogate",
    ),
}


@pytest.mark.parametrize("case", OVERSIZED)
def test_oversized_plan_is_rejected_in_bounded_time(case):
    build_source, message = OVERSIZED[case]
    source, started = build_source(), time.process_time()

    with pytest.raises(InvalidRequest, match=message):
        read_plan(source, by_agent=False)

    assert time.process_time() - started < 5


SAMPLE = build_plan(
    [
        build_track(
            "a", "x = 1\nx", steps=build_steps("s"), parameters={"p": [0.5]}, review={"code": "1"}
        )
    ],
    {
        "team": {"merge": {"output_artifacts": ["a.txt"]}},
        "delegations": [build_track("b", needs=["a"])],
    },
    desired_outputs=["a.txt"],
)


FRAGMENTS = [
    *"\t\n\r\0\x7f\x85\ufeff\u2028 :-,?[]{}&*!|>%@`#'\"\\",
    "<<: ",
    "&a ",
    "*a",
    "---\n",
    "null",
    "[]",
]


def test_mutated_text_parses_or_raises_invalid_request():
    generator, outcomes = random.Random(0), Counter()
    readers = [partial(read_plan, by_agent=True), partial(read_team, overrides={})]
    texts = [(readers[0], dump_yaml(SAMPLE)), (readers[0], json.dumps(SAMPLE, indent=1))]
    for _ in range(1500):
        read, text = generator.choice([*texts, (readers[1], load_preset("H3"))])
        for _ in range(generator.randint(1, 3)):
            index = generator.randrange(len(text))
            fragment = generator.choice(
                ["", *FRAGMENTS, text[generator.randrange(len(text)) :][:40]]
            )
            text = text[:index] + fragment + text[index + generator.choice([0, 1, 8]) :]
        try:
            read(text)
            outcomes["read"] += 1
        except InvalidRequest:
            outcomes["refused"] += 1

    assert outcomes["read"] and outcomes["refused"]


def test_worker_contract_has_its_names_and_safe_defaults():
    team = read_team({"workers": [{"id": "a", "goal": "Search."}]}, {}).plan.phases[0].team

    assert [
        get_args(literal)
        for literal in (OrchestrationMode, PlatformAdapter, TrackStatus, MergePolicy)
    ] == [
        ("none", "delegated_workers", "review_swarm"),
        ("generic_prompt", "codex_subagent", "claude_cowork"),
        ("planned", "running", "passed", "failed", "blocked", "skipped"),
        ("synthesize_with_conflict_matrix", "consensus_then_gaps", "controller_adjudication"),
    ]
    assert {field.name for field in fields(WorkerPacket)} >= {
        *("run_id", "worker_id", "controller_runtime", "platform_adapter", "task_id", "paper_type"),
        *("topic", "goal", "functional_role", "required_skills", "required_mcp", "status"),
        *("allowed_artifacts", "forbidden_artifacts", "artifacts_read", "artifacts_written"),
        *("warnings", "blocking_issues", "confidence"),
    }
    assert (team.merge.agent, team.final_review.gate) == ("controller", "accept_revise_block")
    assert (team.platform_adapter, team.merge.output_artifacts) == ("generic_prompt", [])
    assert evaluate_barrier(["passed"] * 99 + ["failed"], team.barrier_rules) == "blocked"


@pytest.mark.parametrize(
    ("language", "version", "is_checked"),
    [
        ("python", "3.9.2", True),
        ("python", "3.99", False),
        ("python", "unknown", False),
        ("R", "3.6", False),
    ],
)
def test_syntax_is_checked_only_for_a_supported_python(language, version, is_checked):
    kernel = Environment(
        digest="", kernel=None, language=language, language_version=version, platform=""
    )

    assert bool(find_syntax_error("x <- function(a) a", kernel)) is is_checked
