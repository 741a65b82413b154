import json
import os
import pty
import signal
import subprocess
import sys
from contextlib import contextmanager

import pytest

from osorch.client.cli import main
from tests.client.helpers import SLEEP_CODE
from tests.projects import Project


@pytest.fixture
def cli(session, capsys):
    """Run a command in this process, in the shared project, and check its exit status."""

    def run_command(*arguments, status=0):
        exit_status = main(arguments)
        captured = capsys.readouterr()
        assert exit_status == status, captured
        return json.loads(captured.out) if "--json" in arguments else captured.out + captured.err

    return run_command


@contextmanager
def run_in_terminal(project, *arguments):
    """Yield a process on a pseudo-terminal, and a function that reads until some text."""
    controller, follower = pty.openpty()
    command = [sys.executable, "-m", "osorch", *arguments]
    environment = os.environ | project.variables | {"COLUMNS": "120", "LINES": "20"}

    def read_until(expected):
        received = b""
        while expected.encode() not in received:
            received += os.read(controller, 4096)
        return received.decode(errors="replace")

    with subprocess.Popen(command, stdout=follower, stderr=follower, env=environment) as process:
        os.close(follower)
        try:
            yield process, read_until
        finally:
            process.kill()
            os.close(controller)


def test_a_script_runs_with_inputs_parameters_and_a_sweep(cli, tmp_path):
    (tmp_path / "n.txt").write_text("2")
    (tmp_path / "fit.py").write_bytes(b"\xef\xbb\xbf[int(open('n.txt').read()) * k, rate, zip]\r\n")
    flags = ["-i", str(tmp_path / "n.txt"), "-p", "rate", "-1e-3", "-r", "zip", "10"]
    outcome = cli("delegate", str(tmp_path / "fit.py"), *flags, "--each", "k=1,2", "--json")
    outputs = [result["structured_output"] for result in outcome["results"]]
    assert outputs == [[2, -0.001, "10"], [4, -0.001, "10"]]
    nodes = cli("--json", "tree", outcome["run"])["nodes"]
    assert [node["name"] for node in nodes[1:]] == ["fit[k=1]", "fit[k=2]"]
    assert "> [int(open" in cli("show", nodes[1]["id"], "--transcript")
    assert nodes[1]["id"] in {
        event["session_id"] for event in cli("events", outcome["run"], "--json")
    }
    assert "2 children: 2 completed" in cli("collect", outcome["run"])


def test_failure_exits_1_and_escapes_terminal_controls(cli):
    code = r"print('\x1b[2J\x1b]52;c;eA==\x07'); raise ValueError('\x9b1A oops')"
    output = cli("delegate", "-c", code, "--name", "rude\x1b[1A", status=1)
    assert "ValueError: \\x9b1A oops" in output
    output += cli("tree") + cli("show", "rude\x1b[1A", "--transcript") + cli("events")
    assert not set(output) & set("\x1b\x07\x9b")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["delegate", "absent.ipynb"], "no file or directory 'absent.ipynb'"),
        (["delegate", "-c", "1", "--seed", "-1"], "request 0, seed"),
        (["delegate", "."], "is no .ipynb"),
        (["delegate", "-c", "1", "--each", "a=1,"], "empty value"),
        (["delegate", "-c", "1", "-p", "a", '{"b": 1, "b": 2}'], "given twice"),
        (["events", "--after", "9" * 20], "too large"),
        (["show", "nobody"], "nobody"),
        (["approve", "nothing"], "nothing"),
        (["tree", "--wtach"], "--wtach"),
        (["tree", "--project", "absent"], "not a directory"),
        (["frobnicate"], "invalid choice"),
    ],
)
def test_invalid_input_exits_2_with_its_cause(cli, arguments, message):
    assert message in cli(*arguments, "--json", status=2)["error"]["message"]


def test_a_child_is_started_stopped_collected_and_removed(cli):
    started = cli("delegate", "-c", SLEEP_CODE, "--no-wait", "--json")
    child = started["results"][0]["child_session_id"]
    assert "running" in {
        r["status"] for r in cli("collect", child, "--timeout", "0", "--json")["results"]
    }
    assert "cancelled" in cli("stop", child, "--reason", "enough")
    assert "enough" in cli("collect", child, status=1)
    assert "is not a run's id" in cli("rm", child, status=2)
    assert cli("rm", started["run"], "--json")["sessions"] == 2
    cli("show", child, status=2)


def test_read_only_commands_create_no_project(tmp_path):
    with Project(tmp_path) as project:
        for name in ("tree", "pending", "events", "gc", "shutdown", "doctor"):
            outcome = project.run_cli(name)
            assert (outcome.returncode, outcome.stderr) == (0, "")
        assert "Confinement" in outcome.stdout
        assert project.run_cli("collect").returncode == 2
        assert list(project.path.iterdir()) == []


def test_shutdown_is_rejected_with_running_children_unless_forced(project):
    project.connect().delegate({"code": SLEEP_CODE}, wait=False)
    assert project.run_cli("shutdown").returncode == 2
    assert project.run_cli("shutdown", "--force").returncode == 0
    assert project.find_host() is None


def test_terminal_shows_progress_and_ctrl_c_leaves_the_child_running(session, shared_project):
    arguments = ("delegate", "-c", SLEEP_CODE, "--run", session.id, "--name", "slow")
    with run_in_terminal(shared_project, *arguments) as (process, read_until):
        read_until("0/1 ended (1 running)")
        process.send_signal(signal.SIGINT)
        read_until(f"osorch collect --run {session.id}")
        assert process.wait() == 130
    piped_process = shared_project.run_cli("collect", "--run", session.id, "--timeout", "1.6")
    assert (piped_process.stderr, "running" in piped_process.stdout) == ("", True)
    with run_in_terminal(shared_project, "tree", session.id, "--watch") as (process, read_until):
        read_until("1 running")
        session.stop_child("slow")
        read_until("1 cancelled")
