"""Forks a confined process under a sandbox parent, which finally kills all its descendants.

The sandbox parent holds one end of the control socket. Each byte that it receives is a signal for
the confined process, and end-of-file kills the process tree. Its only reply is the exit report.
"""

# The standard library imports `array` (in `socket.send_fds`) and `warnings` (in `os.execvp`) on
# first use, which is after confinement has hidden this interpreter from another program.
import array  # noqa: F401
import contextlib
import ctypes
import json
import os
import select
import signal
import socket
import sys
import time
import warnings  # noqa: F401
from collections.abc import Mapping, Sequence

from . import landlock, linux, mounts, seccomp, seccomp_responder, usage
from .sandbox_config import SandboxConfig

_IS_LINUX = sys.platform == "linux"


def fork_sandbox(config: SandboxConfig, control_socket: int, private: Sequence[int] = ()) -> bool:
    """Return True in the confined process, and False in the caller.

    The descriptors in `private` stay open only in the caller.
    """
    identity = os.geteuid(), os.getegid()
    try:
        if config["mode"] == "namespaces":
            pid = linux.fork_into_namespaces(network=config["network"])
        else:
            pid = os.fork()
    except (OSError, KeyError) as error:
        _send_report(control_socket, {"failure": str(error)})
        return False
    if pid:
        return False
    try:
        for descriptor in private:
            os.close(descriptor)
        _initialize_parent(config, identity)
        parent_socket, child_socket = socket.socketpair()
        liveness_reader, liveness_writer = os.pipe()
        if not (pid := os.fork()):
            parent_socket.close()
            os.close(liveness_writer)
            _confine_process(config, child_socket, liveness_reader)
            child_socket.close()
            os.close(control_socket)
            return True
        child_socket.close()
        try:
            listeners = socket.recv_fds(parent_socket, 1, 1)[1]
            report = _monitor_process(config, pid, control_socket, listeners)
        finally:
            _kill_descendants(pid, config["mode"])
        _send_report(control_socket, report)
        os._exit(0)
    except BaseException as error:
        _send_report(control_socket, {"failure": str(error) or repr(error)})
    os._exit(1)


def _send_report(control_socket: int, report: Mapping[str, object]) -> None:
    with contextlib.suppress(OSError):
        os.write(control_socket, json.dumps(report).encode() + b"\n")


def _initialize_parent(config: SandboxConfig, identity: tuple[int, int]) -> None:
    os.setsid()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    with contextlib.suppress(OSError):  # Only Linux has this file.
        linux.write_process_file("oom_score_adj", "500")
    if config["mode"] == "namespaces":
        linux.map_identity(*identity)
        mounts.enter_new_root(config)
    elif _IS_LINUX:
        linux.become_subreaper()
    directory = config["directory"]
    os.chdir(directory if directory and os.path.isdir(directory) else "/")


def _confine_process(config: SandboxConfig, channel: socket.socket, liveness_reader: int) -> None:
    os.setsid()
    linux.set_parent_death_signal()
    if _IS_LINUX:
        linux.kill_group_on_eof(liveness_reader)
    if config["mode"] == "seatbelt":
        message = ctypes.c_char_p()
        if linux.libc.sandbox_init(config["seatbelt_profile"].encode(), 0, ctypes.byref(message)):
            raise OSError(f"Seatbelt: {message.value!r}")
    elif config["mode"] != "off":
        linux.drop_privileges()
        landlock.apply_rules(config)
        if (listener := seccomp.install_filter(config)) is not None:
            socket.send_fds(channel, [b"."], [listener])
            os.close(listener)


def _monitor_process(
    config: SandboxConfig, pid: int, control_socket: int, listeners: list[int]
) -> dict[str, int]:
    """Return the exit report when `pid` exits, a limit is exceeded or `control_socket` closes."""
    wakeup_reader, wakeup_writer = os.pipe()
    os.set_blocking(wakeup_writer, False)
    signal.set_wakeup_fd(wakeup_writer, warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    poller = select.poll()
    for descriptor in (control_socket, wakeup_reader, *listeners):
        poller.register(descriptor, select.POLLIN)
    interval_seconds = 0.02 if config["memory_limit"] else 0.2
    next_check_time = time.monotonic() + interval_seconds
    while True:
        while (reaped := os.waitpid(-1, os.WNOHANG))[0]:
            if reaped[0] == pid:
                return {"code": os.waitstatus_to_exitcode(reaped[1])}
        for descriptor, event in poller.poll(interval_seconds * 1000):
            if descriptor == wakeup_reader:
                os.read(wakeup_reader, 4096)
            elif descriptor == control_socket:
                if not (signal_numbers := os.read(control_socket, 64)):
                    return {}
                for signal_number in signal_numbers:
                    with contextlib.suppress(ProcessLookupError):
                        os.killpg(pid, signal_number)
            elif event & select.POLLIN:
                seccomp_responder.handle_notification(descriptor, config)
            else:
                poller.unregister(descriptor)
        if _IS_LINUX and time.monotonic() >= next_check_time:
            if report := usage.find_exceeded_limit(config):
                return report
            next_check_time = time.monotonic() + interval_seconds


def _kill_descendants(pid: int, mode: str) -> None:
    """Kill children until none is left. Orphans are reparented here, so that covers the tree."""
    is_init = mode == "namespaces" and os.getpid() == 1
    with contextlib.suppress(OSError):
        os.kill(-1 if is_init else -pid, signal.SIGKILL)
    with contextlib.suppress(ChildProcessError):
        while True:
            for child_pid in [] if is_init else usage.list_children(os.getpid()):
                with contextlib.suppress(OSError):
                    os.kill(child_pid, signal.SIGKILL)
            os.waitpid(-1, 0)
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
