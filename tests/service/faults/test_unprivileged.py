"""Runs the guard tests as an unprivileged user, and under a container's seccomp filter."""

import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).parents[3]
UNPRIVILEGED_ID = 54321  # It has no passwd entry, as is common in containers.
PYTEST = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]


def build_mount_commands(staging_directory):
    """Yield commands that expose Python and the checkout below non-searchable directories."""
    prefixes = (sys.base_prefix, sys.prefix, CHECKOUT)
    # A version manager's prefix can be a link from a private directory to a public one.
    required_paths = {
        path for prefix in prefixes for path in (Path(prefix), Path(prefix).resolve())
    }
    blocking_parents = {
        path: parents[-1]
        for path in sorted(required_paths)
        if (parents := [parent for parent in path.parents if not parent.stat().st_mode & 0o001])
    }
    staged_paths = {
        path: staging_directory / str(index) for index, path in enumerate(blocking_parents)
    }
    bind = ["mount", "--rbind", "--mkdir"]
    yield from ([*bind, path, staged_paths[path]] for path in blocking_parents)
    yield from (
        ["mount", "-t", "tmpfs", "-o", "mode=755", "none", parent]
        for parent in {*blocking_parents.values()}
    )
    yield from ([*bind, staged_paths[path], path] for path in blocking_parents)


@pytest.mark.skipif(os.geteuid() != 0, reason="the whole suite already runs as an ordinary user")
def test_guards_hold_for_an_unprivileged_user():
    home = Path(tempfile.mkdtemp())
    os.chown(home, UNPRIVILEGED_ID, UNPRIVILEGED_ID)
    tests = ["tests/service/faults/test_guards.py", "tests/kernels/test_confinement.py"]
    drop_privileges = [
        "setpriv",
        f"--reuid={UNPRIVILEGED_ID}",
        f"--regid={UNPRIVILEGED_ID}",
        "--clear-groups",
    ]
    options = ["-k", "not old and not flood and not uploads", f"--basetemp={home}/tests"]
    commands = [
        *build_mount_commands(home),
        ["cd", CHECKOUT],
        ["exec", *drop_privileges, *PYTEST, *tests, *options],
    ]
    script = " && ".join(shlex.join(map(str, command)) for command in commands)
    variables = {"HOME": str(home), "HYPOTHESIS_STORAGE_DIRECTORY": str(home), "PATH": os.defpath}
    try:
        process = subprocess.run(
            ["unshare", "--mount", "sh", "-c", script],
            env=variables,
            capture_output=True,
            text=True,
        )
    finally:
        shutil.rmtree(home)

    assert process.returncode == 0, process.stdout + process.stderr


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the container's filter is for x86-64")
def test_old_landlock_abi_confines_in_a_container():
    container = [sys.executable, CHECKOUT / "tests/install/container.py", "landlock"]
    expression = "old and landlock and (self_test or network or sibling)"

    process = subprocess.run(
        [*container, *PYTEST, "tests/kernels", "-k", expression],
        cwd=CHECKOUT,
        capture_output=True,
        text=True,
    )

    assert process.returncode == 0, process.stdout + process.stderr
