"""What can be checked on Linux of the other platforms."""

import sys
from pathlib import Path

from osorch.client.cli import COMMANDS
from tests.install.environments import run_command

CALL_ENTRY_POINTS = """
import osorch
from osorch.client.cli import COMMANDS, main

assert {main([command]) for command in COMMANDS} == {1}
try:
    osorch.connect()
except osorch.HostUnavailable as error:
    print(error)
"""


def test_windows_is_pointed_to_wsl_before_anything_fails_or_is_written(tmp_path):
    output = run_command(
        sys.executable, Path(__file__).with_name("windows.py"), CALL_ENTRY_POINTS, cwd=tmp_path
    )
    assert output.count("install it under WSL") == len(COMMANDS) + 1, output
    assert not list(tmp_path.iterdir())
