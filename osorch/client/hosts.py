"""Finds a project's host, and starts one if none is running."""

import json
import os
import socket
import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any
lazy import subprocess

lazy import psutil

from osorch.client import liveness
from osorch.contracts import discovery
from osorch.contracts.discovery import HostConnectionInfo
from osorch.contracts.errors import HostUnavailable, decode_error

_START_TIMEOUT_SECONDS = 120
_LOG_TAIL_BYTES = 2000
# The host must not be our child: editors end a kernel's whole process tree when they restart it.
_DETACH = "import os, sys; os.fork() or os.execvp(sys.argv[1], sys.argv[1:])"


def require_posix() -> None:
    if os.name != "posix":
        raise HostUnavailable(
            "osorch runs on Linux and macOS. On Windows, install it under WSL: "
            "https://learn.microsoft.com/windows/wsl/install"
        )


def find_host(project: Path) -> HostConnectionInfo | None:
    """Return the running host of `project`, a resolved path. This creates nothing."""
    require_posix()
    try:
        notice = _read_json(project / discovery.STORE_DIRECTORY / discovery.NOTICE_FILE)
        # The notice may have come with a copied or cloned directory, so it is only a hint.
        file = Path(notice["connection_file"])
        if not _is_owned_by_user(file) or file.stat().st_mode & 0o077:
            return None
        fields = _read_json(file)
        host = HostConnectionInfo(*(fields[name] for name in HostConnectionInfo.__annotations__))
        if not project.samefile(host.project) or not _is_owned_by_user(Path(host.socket)):
            return None
        with socket.socket(socket.AF_UNIX) as probe, suppress(BlockingIOError):
            probe.setblocking(False)  # A suspended host's backlog of connections may be full.
            probe.connect(host.socket)
    except OSError, ValueError, KeyError, TypeError:
        return None
    return host


def ensure_host(project: Path, environment: Mapping[str, str] | None = None) -> HostConnectionInfo:
    """Return the project's host, starting it with `environment`. Block until it responds."""
    deadline = time.monotonic() + _START_TIMEOUT_SECONDS
    next_start_time = 0.0
    while not (host := find_host(project)):
        if time.monotonic() > deadline:
            raise HostUnavailable(
                f"Another host holds the lock of {project} but does not answer. End the process "
                f"named in {project / discovery.STORE_DIRECTORY / discovery.NOTICE_FILE}."
            )
        if time.monotonic() < next_start_time:
            time.sleep(0.02)
            continue
        _start_host(project, os.environ if environment is None else environment)
        margin_end = time.monotonic() + liveness.UNRESPONSIVE_SECONDS
        deadline = min(deadline, max(liveness.get_deadline(), margin_end))
        # If another host has the lock, it is about to either respond or exit.
        next_start_time = time.monotonic() + 1
    return host


def wait_for_exit(host: HostConnectionInfo) -> None:
    deadline = time.monotonic() + _START_TIMEOUT_SECONDS
    with suppress(psutil.NoSuchProcess):
        process = psutil.Process(host.pid)
        # In a container, nothing may be there to reap it.
        while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
            if time.monotonic() > deadline:
                raise HostUnavailable(f"The host has not ended. Run `kill {host.pid}`.")
            time.sleep(0.02)


def _is_owned_by_user(path: Path) -> bool:
    return path.stat().st_uid == os.geteuid()


def _read_json(path: Path) -> Any:
    if not path.is_file():
        raise FileNotFoundError(path)
    with open(path, "rb") as file:  # Through pathlib, it would count as data that the root read.
        return json.load(file)


def _start_host(project: Path, environment: Mapping[str, str]) -> None:
    discovery.check_project_path(project)
    python = environment.get(discovery.HOST_PYTHON_VARIABLE) or sys.executable
    command = [python, "-P", "-m", "osorch.host", str(project)]
    log_path = project / discovery.STORE_DIRECTORY / discovery.LOG_FILE
    try:
        discovery.reject_special_file(log_path.parent)
        log_path.parent.mkdir(mode=0o700, exist_ok=True)
        flags = os.O_RDWR | os.O_CREAT | os.O_APPEND | os.O_NOFOLLOW
        with open(os.open(log_path, flags, 0o600), "rb") as log:
            initial_size = log.seek(0, os.SEEK_END)
            output = subprocess.run(
                [sys.executable, "-I", "-S", "-c", _DETACH, *command],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=log,
                cwd=project,
                env=environment,
                start_new_session=True,
                timeout=_START_TIMEOUT_SECONDS,
            ).stdout
            log.seek(max(initial_size, log.seek(0, os.SEEK_END) - _LOG_TAIL_BYTES))
            log_tail = log.read().decode(errors="replace").strip()
    except (OSError, subprocess.TimeoutExpired) as error:
        raise HostUnavailable(
            f"Cannot start a host for {project}: {error}. The project must be a writable directory."
        ) from None
    try:
        rejection = json.loads(output.splitlines()[-1]).get("error")
    except ValueError, IndexError, AttributeError:
        raise HostUnavailable(
            f"The host ended as it started. It needs osorch with its dependencies in {python}; "
            f"set {discovery.HOST_PYTHON_VARIABLE} to use another. From {log_path}:\n{log_tail}"
        ) from None
    if rejection:
        raise decode_error(rejection) if isinstance(rejection, dict) else HostUnavailable(rejection)
