"""A system call filter for the operations that Landlock, especially an old ABI, does not restrict.

A filter cannot inspect paths or processes, so it forwards such calls to `seccomp_responder`.
"""

from __future__ import annotations

import ctypes
import errno
import os
import socket
import struct

from .linux import MACHINE, call_libc, libc
from .sandbox_config import SandboxConfig

# Each call's number on x86_64 and on aarch64, or None if it need not be filtered there.
_NUMBERS = {
    "seccomp": (317, 277), "io_uring_setup": (425, 425), "truncate": (76, 45),
    "socket": (41, 198), "socketpair": (53, 199), "connect": (42, 203),
    "chmod": (90, None), "fchmod": (91, 52), "fchmodat": (268, 53), "fchmodat2": (452, 452),
    "utimensat": (280, 88), "utime": (132, None), "utimes": (235, None), "futimesat": (261, None),
    "chown": (92, None), "fchown": (93, 55), "lchown": (94, None), "fchownat": (260, 54),
    "setxattr": (188, 5), "lsetxattr": (189, 6), "fsetxattr": (190, 7), "setxattrat": (463, 463),
    "removexattr": (197, 14), "lremovexattr": (198, 15), "fremovexattr": (199, 16),
    "removexattrat": (466, 466), "file_setattr": (469, 469),
    "add_key": (248, 217), "request_key": (249, 218), "keyctl": (250, 219),
    "kill": (62, 129), "tkill": (200, 130), "tgkill": (234, 131), "rt_sigqueueinfo": (129, 138),
    "rt_tgsigqueueinfo": (297, 240), "pidfd_send_signal": (424, 424), "prlimit64": (302, 261),
    "ioctl": (16, 29), "fcntl": (72, 25), "openat2": (437, 437),
    "open": (2, None), "openat": (257, 56), "link": (86, None), "unlink": (87, None),
    "linkat": (None, 37), "unlinkat": (None, 35),
    "shmget": (29, 194), "shmat": (30, 196), "shmctl": (31, 195), "semget": (64, 190),
    "semop": (65, 193), "semtimedop": (220, 192), "semctl": (66, 191), "msgget": (68, 186),
    "msgsnd": (69, 189), "msgrcv": (70, 188), "msgctl": (71, 187), "mq_open": (240, 180),
    "mq_unlink": (241, 181),
}  # fmt: skip
_COLUMN = 1 if MACHINE == "aarch64" else 0
_ARCHITECTURE = {"x86_64": 0xC000003E, "aarch64": 0xC00000B7}.get(MACHINE, 0)
SYSCALL_NAMES = {numbers[_COLUMN]: name for name, numbers in _NUMBERS.items()}
_METADATA_CALLS = ("chmod", "fchmod", "fchmodat", "fchmodat2", "utimensat")
SIGNAL_CALLS = ("kill", "tkill", "tgkill", "rt_sigqueueinfo", "rt_tgsigqueueinfo")
OPEN_CALLS = ("open", "openat")
LINK_CALLS = ("link", "linkat", "unlink", "unlinkat")
# The session's keyring, with any Kerberos ticket in it, is inherited even across namespaces.
_ALWAYS_DENIED_CALLS = ("add_key", "request_key", "keyctl", "io_uring_setup")
_OPEN_TERMINAL = 0x5441  # TIOCGPTPEER
_SET_OWNER, _SET_OWNER_BY_IOCTL = (8, 15), (0x8901, 0x8902)
# These change a file through a read-only descriptor, and Landlock does not check them.
_SET_ATTRIBUTES_BY_IOCTL = (
    0x40086602, 0x401C5820,  # FS_IOC_SETFLAGS, FS_IOC_FSSETXATTR
    0x40087602, 0x40086604,  # FS_IOC_SETVERSION, EXT4_IOC_SETVERSION
    0x40806685, 0x800C6613,  # FS_IOC_ENABLE_VERITY, FS_IOC_SET_ENCRYPTION_POLICY
)  # fmt: skip
_SYSTEM_IPC_CALLS = [name for name in _NUMBERS if name.startswith(("shm", "sem", "msg", "mq_"))]
_OWNER_TIME_CALLS = ("chown", "fchown", "lchown", "fchownat", "utime", "utimes", "futimesat")

_LOAD, _AND, _IF_EQUAL, _IF_AT_LEAST, _IF_ANY, _RETURN = 0x20, 0x54, 0x15, 0x35, 0x45, 0x06
_NUMBER_OFFSET, _ARCHITECTURE_OFFSET = 0, 4
_FIRST_ARGUMENT, _SECOND_ARGUMENT, _THIRD_ARGUMENT = 16, 24, 32
_ALLOW, _NOTIFY, _FAIL = 0x7FFF0000, 0x7FC00000, 0x50000
_SET_FILTER, _NEW_LISTENER, _WAIT_KILLABLE, _X32_CALL_BIT = 1, 8, 32, 0x40000000

Instruction = tuple[int, int, int, int]
"""BPF: opcode, jump offset if true, jump offset if false, operand."""


def _select_actions(config: SandboxConfig) -> dict[str, int]:
    """Return the action for each system call whose arguments are irrelevant."""
    is_landlock_only, abi = config["mode"] == "landlock", config["landlock_abi"]
    actions = dict.fromkeys(_ALWAYS_DENIED_CALLS, _FAIL | errno.EPERM)
    if is_landlock_only:
        actions |= dict.fromkeys((*_METADATA_CALLS, *LINK_CALLS), _NOTIFY)
        actions |= dict.fromkeys(_SYSTEM_IPC_CALLS, _FAIL | errno.ENOSYS)
        actions |= dict.fromkeys(_OWNER_TIME_CALLS, _FAIL | errno.EPERM)
        actions |= {name: _FAIL | errno.ENOTSUP for name in _NUMBERS if "attr" in name}
        if abi < 3:
            actions["truncate"] = _FAIL | errno.EPERM
            actions["openat2"] = _FAIL | errno.ENOSYS  # A filter cannot read its flags.
        if abi < 6:
            actions |= dict.fromkeys(SIGNAL_CALLS, _NOTIFY)
            actions["pidfd_send_signal"] = _FAIL | errno.ENOSYS
    # Sharing the system's network namespace also shares its abstract sockets.
    if abi < 9 if is_landlock_only else config["network"] and 0 < abi < 6:
        actions["connect"] = _NOTIFY
    return actions


def _match_call(name: str, *body: Instruction) -> list[Instruction]:
    number = _NUMBERS[name][_COLUMN]
    return [] if number is None else [(_IF_EQUAL, 0, len(body), number), *body]


def _match_argument(
    name: str, offset: int, actions: dict[int, int], default: int = _ALLOW
) -> list[Instruction]:
    body = [(_LOAD, 0, 0, offset)]
    for value, action in actions.items():
        body += [(_IF_EQUAL, 0, 1, value), (_RETURN, 0, 0, action)]
    return _match_call(name, *body, (_RETURN, 0, 0, default))


def _build_argument_checks(abi: int) -> list[Instruction]:
    """Return the `landlock` mode's instructions for calls whose action depends on an argument."""
    # A zero CPU or memory limit, set on another process, would terminate it as a signal does.
    program = _match_argument("prlimit64", _FIRST_ARGUMENT, {0: _ALLOW}, default=_NOTIFY)
    # Landlock denies /dev/pts, which also holds the user's terminals, but `!command` needs one.
    ioctl_actions = {_OPEN_TERMINAL: _NOTIFY}
    ioctl_actions |= dict.fromkeys(_SET_ATTRIBUTES_BY_IOCTL, _FAIL | errno.ENOTSUP)
    if abi < 6:  # A descriptor's owner receives signals.
        denial = _FAIL | errno.EPERM
        ioctl_actions |= dict.fromkeys(_SET_OWNER_BY_IOCTL, denial)
        program += _match_argument("fcntl", _SECOND_ARGUMENT, dict.fromkeys(_SET_OWNER, denial))
    program += _match_argument("ioctl", _SECOND_ARGUMENT, ioctl_actions)
    for name, flags_offset in (("open", _SECOND_ARGUMENT), ("openat", _THIRD_ARGUMENT)):
        # Before ABI 3, O_TRUNC truncates a file even if the call requests no write access.
        truncation_check = [
            (_LOAD, 0, 0, flags_offset),
            (_AND, 0, 0, os.O_TRUNC | os.O_ACCMODE),
            (_IF_EQUAL, 1, 0, os.O_TRUNC | os.O_RDONLY),
            (_IF_EQUAL, 0, 1, os.O_TRUNC | os.O_ACCMODE),
            (_RETURN, 0, 0, _FAIL | errno.EACCES),
        ]
        program += _match_call(
            name,
            *(truncation_check if abi < 3 else ()),
            (_LOAD, 0, 0, flags_offset),
            (_IF_ANY, 2, 0, os.O_DIRECTORY | os.O_PATH),
            (_IF_ANY, 0, 1, os.O_EXCL | os.O_NOFOLLOW),  # `sem_open` and `shm_open` pass these.
            (_RETURN, 0, 0, _NOTIFY),
            (_RETURN, 0, 0, _ALLOW),
        )
    return program


def install_filter(config: SandboxConfig) -> int | None:
    """Install the filter, and return its notification descriptor if it forwards any call."""
    if not _ARCHITECTURE:
        return None  # The self-test then detects the gaps.
    actions = _select_actions(config)
    program = [
        (_LOAD, 0, 0, _ARCHITECTURE_OFFSET),
        (_IF_EQUAL, 0, 2, _ARCHITECTURE),
        (_LOAD, 0, 0, _NUMBER_OFFSET),
        (_IF_AT_LEAST, 0, 1, _X32_CALL_BIT),
        (_RETURN, 0, 0, _FAIL | errno.ENOSYS),
    ]
    for name, action in actions.items():
        program += _match_call(name, (_RETURN, 0, 0, action))
    if config["mode"] == "landlock":
        program += _build_argument_checks(config["landlock_abi"])
    denies_network = config["mode"] == "landlock" and not config["network"]
    for name in ("socket", "socketpair"):
        program += _match_call(
            name,
            (_LOAD, 0, 0, _FIRST_ARGUMENT),
            (_IF_EQUAL, 1, 0, socket.AF_UNIX),
            (_RETURN, 0, 0, _FAIL | errno.ENETUNREACH if denies_network else _ALLOW),
            (_LOAD, 0, 0, _SECOND_ARGUMENT),
            (_AND, 0, 0, 0xF),
            (_IF_EQUAL, 2, 0, socket.SOCK_STREAM),
            (_IF_EQUAL, 1, 0, socket.SOCK_SEQPACKET),
            # A datagram reaches any socket without `connect`.
            (_RETURN, 0, 0, _FAIL | errno.EACCES if "connect" in actions else _ALLOW),
            (_RETURN, 0, 0, _ALLOW),
        )
    program.append((_RETURN, 0, 0, _ALLOW))
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *fields) for fields in program))
    header = struct.pack("HP", len(program), ctypes.addressof(code))
    flags = _NEW_LISTENER if _NOTIFY in actions.values() else 0
    if flags and config["landlock_abi"] >= 2:  # Linux 5.19 added both.
        flags |= _WAIT_KILLABLE
    number = _NUMBERS["seccomp"][_COLUMN]
    listener = call_libc(libc.syscall, "seccomp", number, _SET_FILTER, flags, header)
    return listener if flags else None
