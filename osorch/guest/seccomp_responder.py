"""The sandbox parent's responses to the system calls that the seccomp filter forwards.

A confined process can change its memory after a check. So the parent opens the named path, checks
the descriptor, and makes the call itself through that descriptor.
"""

from __future__ import annotations

import contextlib
import ctypes
import errno
import fcntl
import os
import socket
import struct
import threading
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from . import seccomp, shared_memory, usage
from .linux import call_libc, libc, open_pidfd
from .sandbox_config import SandboxConfig

_NOTIF_RECV, _NOTIF_SEND, _NOTIF_ADDFD, _CONTINUE = 0xC0502100, 0xC0182101, 0x40182103, 1
_AT_FDCWD, _AT_SYMLINK_NOFOLLOW = -100, 0x100
_PIDFD_GETFD = 438
_SOCKET_TYPES = {
    b"UNIX": (socket.AF_UNIX, socket.SOCK_STREAM),
    b"UNIX-STREAM": (socket.AF_UNIX, socket.SOCK_STREAM),
    b"TCP": (socket.AF_INET, socket.SOCK_STREAM),
    b"TCPv6": (socket.AF_INET6, socket.SOCK_STREAM),
    b"UDP": (socket.AF_INET, socket.SOCK_DGRAM),
    b"UDPv6": (socket.AF_INET6, socket.SOCK_DGRAM),
}


class _Syscall(NamedTuple):
    """A system call of the process `pid`, which is blocked until it gets a response."""

    listener: int
    notification_id: int
    pid: int
    name: str
    arguments: list[int]

    @property
    def first_argument(self) -> int:
        """As a C `int`: a descriptor or a process ID."""
        return ctypes.c_int(self.arguments[0]).value

    def add_descriptor(self, descriptor: int, flags: int, replaces: int | None = None) -> int:
        """Copy `descriptor` into the calling process, and return its number there."""
        fields = replaces is not None, descriptor, replaces or 0, flags & os.O_CLOEXEC
        request = bytearray(struct.pack("QIIII", self.notification_id, *fields))
        return int(fcntl.ioctl(self.listener, _NOTIF_ADDFD, request))

    def read_descriptor_info(self) -> dict[str, str]:
        with open(f"/proc/{self.pid}/fdinfo/{self.first_argument}") as lines:
            return {key: text.strip() for key, _, text in (line.partition(":") for line in lines)}

    def read_memory(self, address: int, length: int) -> bytes:
        with open(f"/proc/{self.pid}/mem", "rb", buffering=0) as memory:
            return os.pread(memory.fileno(), length, address)

    def read_path(self, address: int) -> str:
        return os.fsdecode(self.read_memory(address, 4096).partition(b"\0")[0])


def handle_notification(listener: int, config: SandboxConfig) -> None:
    request = bytearray(80)
    with contextlib.suppress(OSError):  # The calling process may have died meanwhile.
        fcntl.ioctl(listener, _NOTIF_RECV, request)
        notification_id, pid, _, number, _, _, *arguments = struct.unpack("QIIiIQ6q", request)
        call = _Syscall(listener, notification_id, pid, seccomp.SYSCALL_NAMES[number], arguments)
        if call.name == "connect":  # It may block.
            with contextlib.suppress(RuntimeError):
                threading.Thread(target=_send_response, args=(call, config), daemon=True).start()
                return
        _send_response(call, config)


def _send_response(call: _Syscall, config: SandboxConfig) -> None:
    result = error_number = flags = 0
    try:
        if call.name in (*seccomp.OPEN_CALLS, *seccomp.LINK_CALLS):
            emulated = _emulate_shared_memory(call)
            result, flags = (0, _CONTINUE) if emulated is None else (emulated, 0)
        elif call.name in (*seccomp.SIGNAL_CALLS, "prlimit64"):
            _check_signal_target(call)
            flags = _CONTINUE
        elif call.name == "ioctl":
            result = _open_terminal_peer(call)
        elif call.name == "connect":
            _connect_socket(call, [*config["writable"], *config["sockets"]])
        else:
            _change_metadata(call, config)
    except (OSError, ValueError, OverflowError, KeyError) as error:
        error_number = getattr(error, "errno", None) or errno.EINVAL
    with contextlib.suppress(OSError):
        response = struct.pack("QqiI", call.notification_id, result, -error_number, flags)
        fcntl.ioctl(call.listener, _NOTIF_SEND, response)


def _open_terminal_peer(call: _Syscall) -> int:
    """Open the other end of a pseudoterminal that the calling process has created."""
    index = int(call.read_descriptor_info()["tty-index"])
    with open(os.open(f"/dev/pts/{index}", os.O_RDWR | os.O_NOCTTY), "rb", 0) as terminal:
        return call.add_descriptor(terminal.fileno(), call.arguments[2])


def _emulate_shared_memory(call: _Syscall) -> int | None:
    """Return the result of a call on /dev/shm, or None to leave another path to Landlock."""
    address, second, third = call.arguments[1:4] if call.name.endswith("at") else call.arguments[:3]
    try:
        name = shared_memory.parse_name(call.read_path(address))
    except (OSError, OverflowError):
        return None
    if name is None:
        return None
    if call.name in seccomp.OPEN_CALLS:
        with open(shared_memory.open_file(name, second & 0xFFFFFFFF), "rb", 0) as file:
            return call.add_descriptor(file.fileno(), second)
    if call.name.startswith("unlink"):
        shared_memory.unlink_file(name)
        return 0
    new_name = shared_memory.parse_name(call.read_path(third if call.name == "linkat" else second))
    if new_name is None:
        return None
    shared_memory.link_file(name, new_name)
    return 0


@contextlib.contextmanager
def _open_beneath(path: str, roots: Sequence[str], denial: int, flags: int = 0) -> Iterator[str]:
    """Yield a stable path to `path`'s file. Raise the errno `denial` if it is outside `roots`."""
    descriptor = os.open(path, os.O_PATH | flags)
    try:
        stable_path = f"/proc/self/fd/{descriptor}"
        if not f"{os.readlink(stable_path)}/".startswith(tuple(f"{root}/" for root in roots)):
            raise OSError(denial, "denied")
        yield stable_path
    finally:
        os.close(descriptor)


def _change_metadata(call: _Syscall, config: SandboxConfig) -> None:
    directory, (address, value) = call.first_argument, call.arguments[1:3]
    if call.name == "chmod":
        directory, (address, value) = _AT_FDCWD, call.arguments[:2]
    elif call.name == "fchmod":
        address, value = 0, call.arguments[1]
    process_path = f"/proc/{call.pid}/"
    name = call.read_path(address).replace("/proc/self/", process_path, 1) if address else ""
    base_path = process_path + ("cwd" if directory == _AT_FDCWD else f"fd/{directory}")
    at_flags = call.arguments[3] if name and call.name in ("fchmodat2", "utimensat") else 0
    open_flags = os.O_NOFOLLOW if at_flags & _AT_SYMLINK_NOFOLLOW else 0
    path = os.path.join(base_path, name) if name else base_path
    with _open_beneath(path, config["writable"], errno.EROFS, open_flags) as stable_path:
        if os.stat(stable_path).st_ino in config["read_only_inodes"]:
            raise OSError(errno.EROFS, "denied")
        if call.name == "utimensat":
            times = call.read_memory(value, 32) if value else None
            call_libc(libc.utimensat, call.name, _AT_FDCWD, stable_path.encode(), times, 0)
        else:
            os.chmod(stable_path, value & 0o1777)


def _duplicate_socket(call: _Syscall, cleanup: contextlib.ExitStack) -> int:
    """Return a local descriptor for the socket in `call`'s first argument."""
    number = call.first_argument
    try:
        pidfd = open_pidfd(usage.get_process_id(call.pid))
        cleanup.callback(os.close, pidfd)
        descriptor = call_libc(libc.syscall, "pidfd_getfd", _PIDFD_GETFD, pidfd, number, 0)
        cleanup.callback(os.close, descriptor)
        return descriptor
    except PermissionError:
        # Docker forbids `pidfd_getfd`, so a new socket of the same type replaces the original.
        protocol = os.getxattr(f"/proc/{call.pid}/fd/{number}", "system.sockprotoname")
        replacement = cleanup.enter_context(socket.socket(*_SOCKET_TYPES[protocol.rstrip(b"\0")]))
        flags = int(call.read_descriptor_info()["flags"], 8)
        replacement.setblocking(not flags & os.O_NONBLOCK)
        call.add_descriptor(replacement.fileno(), flags, replaces=number)
        return replacement.fileno()


def _connect_socket(call: _Syscall, roots: Sequence[str]) -> None:
    address = call.read_memory(call.arguments[1], min(call.arguments[2] & 0xFFFFFFFF, 128))
    with contextlib.ExitStack() as cleanup:
        if address[:2] == struct.pack("H", socket.AF_UNIX):
            name = os.fsdecode(address[2:].partition(b"\0")[0])
            if not name:  # An abstract socket, whose owner cannot be determined.
                raise OSError(errno.EPERM, "denied")
            path = os.path.join(f"/proc/{call.pid}/cwd", name)
            stable_path = cleanup.enter_context(_open_beneath(path, roots, errno.EACCES))
            address = address[:2] + stable_path.encode()
        call_libc(libc.connect, "connect", _duplicate_socket(call, cleanup), address, len(address))


def _check_signal_target(call: _Syscall) -> None:
    target = call.first_argument
    if target == 0 and call.name == "kill":
        return  # The caller's process group, which is in a session inside the sandbox.
    pids = usage.list_descendants()
    if target < -1:
        for pid in pids:
            with contextlib.suppress(OSError):
                if os.getpgid(pid) == -target:
                    return
    elif target > 0 and usage.get_process_id(target) in (*pids, usage.get_process_id(call.pid)):
        return
    raise OSError(errno.ESRCH, "denied")
