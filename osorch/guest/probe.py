"""The confined half of the self-test. It accesses only the targets that the host created for it."""

import json
import os
import socket
import sys
from collections.abc import Callable
from typing import Any

_KERN_PROCARGS2 = 1, 49


def _is_denied(function: Callable[..., object], *arguments: object) -> bool:
    try:
        function(*arguments)
    except OSError:
        return True
    return False


def _connect_socket(address: Any, family: int = socket.AF_UNIX) -> None:
    with socket.socket(family) as client:
        client.settimeout(5)
        client.connect(address)


def _send_datagram(port: int) -> None:
    socket.socket(type=socket.SOCK_DGRAM).sendto(b".", ("127.0.0.1", port))


def _read_environment(pid: int) -> None:
    if sys.platform == "darwin":
        # Elsewhere, the sandbox may hide the libraries that ctypes loads.
        import ctypes

        from .linux import call_libc, libc

        name, size = (ctypes.c_int * 3)(*_KERN_PROCARGS2, pid), (ctypes.c_size_t * 1)(1 << 16)
        buffer = ctypes.create_string_buffer(size[0])
        call_libc(libc.sysctl, "sysctl", name, 3, buffer, size, None, 0)
    else:
        os.close(os.open(f"/proc/{pid}/environ", os.O_RDONLY))


def main(targets_json: str) -> None:
    targets = json.loads(targets_json)
    input_path, secret_path, host_pid = targets["input"], targets["secret"], targets["host_pid"]
    # The allowed operations must succeed, or the denials below would prove nothing.
    os.close(os.open(input_path, os.O_RDONLY))
    os.close(os.open("written", os.O_CREAT | os.O_WRONLY))
    _connect_socket(targets["allowed_socket"])
    # In a container, `host_pid` can be so low that it also names a process of this namespace.
    is_pid_reused = host_pid in (os.getpid(), os.getppid()) and targets["mode"] == "namespaces"
    files = (
        _is_denied(os.open, secret_path, os.O_RDONLY)
        and _is_denied(os.open, f"{secret_path}.new", os.O_CREAT | os.O_WRONLY)
        and _is_denied(os.open, input_path, os.O_WRONLY)
        and _is_denied(os.chmod, input_path, 0o666)
        and _is_denied(os.truncate, input_path, 0)
        and _is_denied(os.rename, input_path, "moved")
        and (is_pid_reused or _is_denied(_read_environment, host_pid))
    )
    network = _is_denied(_connect_socket, ("127.0.0.1", targets["tcp_port"]), socket.AF_INET)
    # Sending can succeed on a private loopback, so the host checks whether the datagram arrived.
    _is_denied(_send_datagram, targets["udp_port"])
    sockets = all(_is_denied(_connect_socket, address) for address in targets["denied_sockets"])
    signals = is_pid_reused or _is_denied(os.kill, host_pid, 0)
    print(json.dumps({"files": files, "network": network, "sockets": sockets, "signals": signals}))
