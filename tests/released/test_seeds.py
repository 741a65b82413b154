"""A new delegation of a seeded request gives the draws that the release gave."""

import json
import os
import subprocess
import sys
from unittest import mock

import pytest

from tests.released.checks import run_cli
from tests.released.write_fixtures import MAGIC_RUNNER


@pytest.fixture(autouse=True)
def default_hash_seed(monkeypatch):
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)


def delegate_case(project, case):
    with project.connect() as session, mock.patch.dict(os.environ, case["variables"]):
        return session.delegate(case["request"]).value


def test_python_requests_give_the_released_draws(new_project, expected):
    cases = {
        name: case
        for name, case in expected["seeded_requests"].items()
        if "kernel" not in case["request"]
    }

    values = {name: delegate_case(new_project, case) for name, case in cases.items()}

    assert values == {name: case["value"] for name, case in cases.items()}


def test_r_request_gives_the_released_draws(new_project, expected, r_kernel):
    case = expected["seeded_requests"]["r-sample"]

    assert delegate_case(new_project, case) == case["value"]


def test_each_option_of_the_command_derives_the_released_seeds(new_project, expected):
    results = run_cli(new_project, *expected["each_command"]["arguments"])["results"]

    children = [[child["name"], child["seed"], child["structured_output"]] for child in results]
    assert children == expected["each_command"]["children"]


def test_each_option_of_the_magic_derives_the_released_seeds(new_project, expected):
    printed = subprocess.check_output(
        [sys.executable, "-c", MAGIC_RUNNER, expected["each_magic"]["cell"]],
        cwd=new_project.path,
        env=os.environ | new_project.variables,
        text=True,
    )

    assert json.loads(printed.splitlines()[-1]) == expected["each_magic"]["children"]
