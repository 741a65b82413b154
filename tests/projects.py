"""A project directory with a real host, for tests."""

import json
import os
import subprocess
import sys
import time
from contextlib import suppress
from unittest import mock

import psutil

import osorch
from tests.invariants import assert_store_invariants


def wait_until(condition, timeout_seconds=60):
    """Poll until `condition()` is truthy, and return its value."""
    deadline = time.monotonic() + timeout_seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {condition}"
        time.sleep(0.02)
    return value


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


class Project:
    def __init__(self, directory):
        self.path = directory / "project"
        self.path.mkdir()
        self.config = directory / "config"
        self.config.mkdir()
        self.variables = {"JUPYTER_CONFIG_DIR": str(self.config)}
        self.has_damaged_store = False
        """A test that damages the store sets this, and its invariants are then not checked."""
        self.configure()

    def configure(self, **settings):
        # The short idle time ends a host that a crashed test run leaves behind.
        config = {"Osorch": {"idle_seconds": 180} | settings}
        (self.config / "jupyter_osorch_config.json").write_text(json.dumps(config))

    def connect(self, **options):
        """Connect as a script in the project's directory would."""
        with mock.patch.dict(os.environ, self.variables):
            return osorch.connect(self.path, **options)

    def run_cli(self, *arguments, **options):
        command = [sys.executable, "-m", "osorch", *map(str, arguments)]
        defaults = {"cwd": self.path, "env": os.environ | self.variables}
        return subprocess.run(command, capture_output=True, text=True, **defaults | options)

    def find_host(self):
        """Return the host's process, or None."""
        with suppress(FileNotFoundError, psutil.NoSuchProcess):
            notice = json.loads((self.path / ".osorch" / "host.json").read_text())
            process = psutil.Process(notice["pid"])
            if is_alive(process) and str(self.path) in process.cmdline():
                return process
        return None

    def find_processes(self, *command):
        """Return the host's descendants that run this command."""
        matches = []
        for process in self.find_host().children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                matches += [process] * (process.cmdline() == list(command))
        return matches

    def kill_host(self):
        """`kill -9` the host, and return the processes that it had started."""
        host = self.find_host()
        descendants = host.children(recursive=True)
        host.kill()
        wait_until(lambda: not is_alive(host))
        return descendants

    def __enter__(self):
        return self

    def __exit__(self, *error):
        if host := self.find_host():
            host.terminate()
            wait_until(lambda: not is_alive(host))
        if not self.has_damaged_store:
            assert_store_invariants(self.path)
