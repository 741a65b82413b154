"""Runs the commands that a user would run after a papermill execution."""

import subprocess
import sys


def run_module(module, *arguments):
    """Run `python -m module`, and fail with its output unless it succeeds."""
    command = [sys.executable, "-m", module, *arguments]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout + process.stderr
