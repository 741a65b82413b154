"""Restricts this process and its descendants with the Landlock features that Linux provides."""

import os
import stat
import struct
import sys

from .linux import call_libc, libc
from .sandbox_config import SandboxConfig

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_EXECUTE, _WRITE, _READ, _LIST = 1, 2, 4, 8
_MAKE_CHARACTER, _MAKE_BLOCK = 1 << 6, 1 << 11
_REFER, _TRUNCATE, _IOCTL, _CONNECT = 1 << 13, 1 << 14, 1 << 15, 1 << 16
_RIGHTS_BY_ABI = {1: _REFER - 1, 2: _REFER, 3: _TRUNCATE, 5: _IOCTL, 9: _CONNECT}
_FILE_RIGHTS = _EXECUTE | _WRITE | _READ | _TRUNCATE | _IOCTL | _CONNECT
_SIGNALS_AND_ABSTRACT_SOCKETS = 3
_RIGHTS_BY_ACCESS = {
    "list": _LIST,
    "read": _EXECUTE | _READ | _LIST,
    "write": (_IOCTL - 1) & ~(_MAKE_CHARACTER | _MAKE_BLOCK),
    "device": _READ | _WRITE | _TRUNCATE | _IOCTL | _LIST,
    "socket": _CONNECT,
}


def get_abi_version() -> int:
    """Return the ABI version of Landlock, or 0 if it is unavailable."""
    if sys.platform != "linux":
        return 0
    try:
        return call_libc(libc.syscall, "Landlock", _CREATE_RULESET, None, 0, 1)
    except OSError:
        return 0


def apply_rules(config: SandboxConfig) -> None:
    abi = config["landlock_abi"]
    # ABI 1 forbids moving files between directories, which is too strict for defence in depth.
    if abi < 2 and config["mode"] == "namespaces":
        return
    handled_rights = sum(rights for min_abi, rights in _RIGHTS_BY_ABI.items() if abi >= min_abi)
    scopes = _SIGNALS_AND_ABSTRACT_SOCKETS if abi >= 6 else 0
    attributes = struct.pack("QQQ", handled_rights, 0, scopes)
    ruleset = call_libc(libc.syscall, "Landlock", _CREATE_RULESET, attributes, len(attributes), 0)
    for access, path in config["rules"]:
        try:
            descriptor = os.open(path, os.O_PATH)
        except (FileNotFoundError, PermissionError):
            continue
        rights = _RIGHTS_BY_ACCESS[access] & handled_rights
        if not stat.S_ISDIR(os.fstat(descriptor).st_mode):
            rights &= _FILE_RIGHTS
        if rights:
            rule = struct.pack("=Qi", rights, descriptor)
            call_libc(libc.syscall, path, _ADD_RULE, ruleset, 1, rule, 0)
        os.close(descriptor)
    call_libc(libc.syscall, "Landlock", _RESTRICT_SELF, ruleset, 0)
    os.close(ruleset)
