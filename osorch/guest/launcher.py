"""Runs a command in a sandbox. Its process tree is killed when this process or the host exits."""

import json
import os
import select
import signal
import socket
import sys
from typing import Any, NoReturn

from . import linux
from .sandbox_parent import fork_sandbox


def main(config_json: str, host_pid: str, control_descriptor: str, *command: str) -> None:
    """`control_descriptor` is empty, unless the host holds the control socket's other end."""
    config = json.loads(config_json)
    config["directory"] = config["directory"] or os.getcwd()
    if control_descriptor:
        if fork_sandbox(config, int(control_descriptor)):
            _exec_command(command)
        return
    control_socket, sandbox_socket = socket.socketpair()
    if fork_sandbox(config, sandbox_socket.fileno(), private=[control_socket.fileno()]):
        _exec_command(command)
    sandbox_socket.close()
    for forwarded_signal in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(forwarded_signal, lambda number, _: control_socket.send(bytes([number])))
    report = _wait_for_exit_report(control_socket, int(host_pid))
    if (code := report.get("code")) is None:
        sys.exit(f"osorch could not run {command[0]} confined: {report.get('failure', report)}")
    sys.exit(code if code >= 0 else 128 - code)


def _exec_command(command: tuple[str, ...]) -> NoReturn:
    for ignored_signal in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_signal, signal.SIG_DFL)
    try:
        os.execvp(command[0], command)
    except OSError as error:
        print(f"osorch could not run {command[0]}: {error.strerror}", file=sys.stderr, flush=True)
        os._exit(127)


def _wait_for_exit_report(control_socket: socket.socket, host_pid: int) -> Any:
    descriptors = [control_socket.fileno()]
    if sys.platform == "linux":
        try:
            descriptors.append(linux.open_pidfd(host_pid))
        except ProcessLookupError:
            os._exit(1)
        except OSError:
            pass  # Without pidfds, the `getppid` poll detects the host's exit slightly later.
    parent_pid = os.getppid()
    while not (ready := select.select(descriptors, [], [], 0.5)[0]) and os.getppid() == parent_pid:
        pass
    if control_socket.fileno() not in ready:
        os._exit(1)
    return json.loads(control_socket.makefile("rb").readline() or "{}")
