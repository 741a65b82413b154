"""A single-threaded process that has built a kernel, and forks on request.

A fork becomes either a child's kernel, or another template that imports some libraries first. No
template receives a child's code or data, so a kernel inherits nothing from its siblings.
"""

import gc
import io
import json
import os
import signal
import socket
import sys
import tempfile
import traceback
from collections.abc import Iterator
from typing import Any

from . import linux
from .imports import install_finder
from .sandbox_parent import fork_sandbox

# pyarrow's allocator would start a thread, which makes forking unsafe.
_IMPORT_VARIABLES = {"JE_ARROW_MALLOC_CONF": "background_thread:false"}


class _StandardStream(io.FileIO):
    """The template's log file now, but a pipe in each fork."""

    def seekable(self) -> bool:
        return False


def main(control_descriptor: str) -> None:
    gc.disable()
    for name, descriptor in (("stdout", 1), ("stderr", 2)):
        buffer = io.BufferedWriter(_StandardStream(descriptor, "w", closefd=False))
        stream = io.TextIOWrapper(buffer, "UTF-8", "backslashreplace", line_buffering=True)
        vars(sys).update({name: stream, f"__{name}__": stream})
    linux.set_parent_death_signal()
    control_socket = socket.socket(fileno=int(control_descriptor))
    install_finder()
    from .shell import KernelShell  # Libraries must bind the new streams on import.

    request, _ = next(_receive_requests(control_socket))
    _serve_requests(KernelShell(request["config"]), control_socket)


def _receive_requests(control_socket: socket.socket) -> Iterator[tuple[Any, list[int]]]:
    while (message := socket.recv_fds(control_socket, 1, 4))[0]:
        length = int.from_bytes(control_socket.recv(4, socket.MSG_WAITALL), "big")
        yield json.loads(control_socket.recv(length, socket.MSG_WAITALL)), message[1]


def _serve_requests(shell: Any, control_socket: socket.socket) -> None:
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    # The collector skips frozen objects, so their pages stay shared with every fork.
    gc.freeze()
    control_socket.sendall(b"{}")
    for request, descriptors in _receive_requests(control_socket):
        pid = 0
        if "imports" in request:
            if not (pid := os.fork()):
                control_socket.close()
                _preload_modules(shell, request["imports"], log_descriptor=descriptors[1])
                _serve_requests(shell, socket.socket(fileno=descriptors[0]))
        elif fork_sandbox(request["sandbox"], descriptors[0], private=[control_socket.fileno()]):
            control_socket.detach()
            try:
                shell.serve_kernel(request, *descriptors[1:])
            except BaseException:
                traceback.print_exc(file=sys.__stderr__)
            os._exit(1)
        for descriptor in descriptors:
            os.close(descriptor)
        control_socket.sendall(json.dumps({"pid": pid}).encode())
    os._exit(0)


def _preload_modules(shell: Any, names: list[str], log_descriptor: int) -> None:
    """Import `names`, and exit if a kernel forked from here could detect the preloading."""
    linux.set_parent_death_signal()
    for standard_descriptor in (1, 2):
        os.dup2(log_descriptor, standard_descriptor)
    os.close(log_descriptor)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    added_variables = _IMPORT_VARIABLES.keys() - os.environ.keys()
    os.environ.update({name: _IMPORT_VARIABLES[name] for name in added_variables})
    shell.import_modules(names)
    for name in added_variables:
        del os.environ[name]
    tempfile.tempdir = None
    sys.stdout.flush()
    sys.stderr.flush()
    if os.fstat(2).st_size or _has_threads():  # Each child must print an import's output itself.
        os._exit(1)


def _has_threads() -> bool:
    if sys.platform != "linux" or len(os.listdir("/proc/self/task")) == 1:
        return False
    # Fork-aware thread pools, such as OpenBLAS's, stop at a fork and restart on demand.
    if not (pid := os.fork()):
        os._exit(0)
    os.waitpid(pid, 0)
    return len(os.listdir("/proc/self/task")) > 1
