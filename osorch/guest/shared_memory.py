"""Private semaphores and shared memory in the `landlock` mode, where /dev/shm is system-wide.

Landlock denies that directory. The seccomp filter forwards the calls that `sem_open` and `shm_open`
make there, and the sandbox parent serves them from memory files, which are freed when it exits.
"""

from __future__ import annotations

import errno
import os
import re

from . import linux

_PATH_PATTERN = re.compile(r"/dev/shm/+([^/]+)")
_descriptors: dict[str, int] = {}


def parse_name(path: str) -> str | None:
    match = _PATH_PATTERN.fullmatch(path)
    return match[1] if match else None


def open_file(name: str, flags: int) -> int:
    if flags & os.O_CREAT and (flags & os.O_EXCL or name not in _descriptors):
        _require_absent(name)
        _descriptors[name] = linux.create_memory_file("shared")
    return os.open(f"/proc/self/fd/{_get_descriptor(name)}", flags & (os.O_ACCMODE | os.O_TRUNC))


def link_file(name: str, new_name: str) -> None:
    _require_absent(new_name)
    _descriptors[new_name] = os.dup(_get_descriptor(name))


def unlink_file(name: str) -> None:
    os.close(_get_descriptor(name))
    del _descriptors[name]


def count_used_bytes() -> int:
    statuses = map(os.fstat, _descriptors.values())
    return sum({status.st_ino: status.st_blocks * 512 for status in statuses}.values())


def _get_descriptor(name: str) -> int:
    if name not in _descriptors:
        raise OSError(errno.ENOENT, name)
    return _descriptors[name]


def _require_absent(name: str) -> None:
    if name in _descriptors:
        raise OSError(errno.EEXIST, name)
