"""The system calls that Python's standard library does not wrap."""

from __future__ import annotations

import ctypes
import fcntl
import os
import signal
import struct
import sys
from typing import Any

libc = ctypes.CDLL(None, use_errno=True)
MACHINE = os.uname().machine

_SYSCALL_NUMBERS = {
    "clone": {"x86_64": 56, "aarch64": 220, "ppc64le": 120},
    "pivot_root": {"x86_64": 155, "aarch64": 41, "ppc64le": 203},
    "memfd_create": {"x86_64": 319, "aarch64": 279, "ppc64le": 360},
}
_PIDFD_OPEN, _MFD_CLOEXEC, _MNT_DETACH, _F_SETSIG = 434, 1, 2, 10
_NEW_MOUNTS, _NEW_IPC, _NEW_USER = 0x20000, 0x8000000, 0x10000000
_NEW_PIDS, _NEW_NETWORK = 0x20000000, 0x40000000
_SET_DEATH_SIGNAL, _SET_SUBREAPER, _SET_NO_NEW_PRIVILEGES = 1, 36, 38
_CAPABILITY_VERSION = 0x20080522


def call_libc(function: Any, label: str, *arguments: int | bytes | ctypes.Array[Any] | None) -> int:
    """Return `function`'s result, or raise an OSError whose message starts with `label`."""
    converted = (ctypes.c_long(value) if isinstance(value, int) else value for value in arguments)
    result: int = function(*converted)
    if result < 0:
        error_number = ctypes.get_errno()
        raise OSError(error_number, f"{label}: {os.strerror(error_number)}")
    return result


def fork_into_namespaces(*, network: bool) -> int:
    """Fork directly into new namespaces, as their process 1. The caller must have one thread.

    `unshare` would need one more fork of a large process.
    """
    flags = _NEW_USER | _NEW_MOUNTS | _NEW_PIDS | _NEW_IPC | (0 if network else _NEW_NETWORK)
    number = _SYSCALL_NUMBERS["clone"][MACHINE]
    return call_libc(libc.syscall, "create namespaces", number, flags | signal.SIGCHLD, 0, 0, 0, 0)


def map_identity(user_id: int, group_id: int) -> None:
    """Keep the same IDs in a new user namespace as outside it."""
    write_process_file("setgroups", "deny")
    write_process_file("uid_map", f"{user_id} {user_id} 1")
    write_process_file("gid_map", f"{group_id} {group_id} 1")


def write_process_file(name: str, text: str) -> None:
    with open(os.open(f"/proc/self/{name}", os.O_WRONLY), "wb", buffering=0) as file:
        file.write(text.encode())


def create_memory_file(name: str) -> int:
    """`os.memfd_create`, which Python builds made against an old glibc lack."""
    number = _SYSCALL_NUMBERS["memfd_create"][MACHINE]
    return call_libc(libc.syscall, "memfd_create", number, name.encode(), _MFD_CLOEXEC)


def open_pidfd(pid: int) -> int:
    """`os.pidfd_open`, which Python builds made against an old glibc lack."""
    return call_libc(libc.syscall, "pidfd_open", _PIDFD_OPEN, pid, 0)


def pivot_root() -> None:
    """Make the working directory the root, and detach the old root."""
    call_libc(libc.syscall, "pivot_root", _SYSCALL_NUMBERS["pivot_root"][MACHINE], b".", b".")
    call_libc(libc.umount2, "detach the old root", b".", _MNT_DETACH)


def become_subreaper() -> None:
    call_libc(libc.prctl, "become a subreaper", _SET_SUBREAPER, 1, 0, 0, 0)


def set_parent_death_signal() -> None:
    if sys.platform == "linux":
        call_libc(libc.prctl, "set the death signal", _SET_DEATH_SIGNAL, signal.SIGKILL, 0, 0, 0)


def kill_group_on_eof(pipe: int) -> None:
    """Have this process group killed when the writer of `pipe` dies, even by SIGKILL."""
    fcntl.fcntl(pipe, fcntl.F_SETOWN, -os.getpgrp())
    fcntl.fcntl(pipe, _F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(pipe, fcntl.F_SETFL, os.O_ASYNC)
    os.set_inheritable(pipe, True)


def drop_privileges() -> None:
    """Drop every capability permanently: not even root regains one by executing a program."""
    call_libc(libc.prctl, "set no_new_privs", _SET_NO_NEW_PRIVILEGES, 1, 0, 0, 0)
    header = ctypes.create_string_buffer(struct.pack("Ii", _CAPABILITY_VERSION, 0))
    call_libc(libc.capset, "drop capabilities", header, bytes(24))
