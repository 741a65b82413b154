"""Builds a new root file system that contains only the mounts of a sandbox config."""

import fcntl
import os
import re
import socket
import stat
import struct

from .linux import call_libc, libc, pivot_root
from .sandbox_config import SandboxConfig

_READ_ONLY, _NO_SUID, _NO_DEVICES, _NO_EXEC = 1, 2, 4, 8
_REMOUNT, _BIND, _RECURSIVE, _PRIVATE = 32, 4096, 1 << 14, 1 << 18
_NEW_ROOT = "/sys"  # Any directory works: sources under it are opened before it is covered.
_SET_INTERFACE_FLAGS, _INTERFACE_UP = 0x8914, 1


def _call_mount(source: str, target: str, flags: int, fs_type: str = "", options: str = "") -> None:
    names = os.fsencode(source), os.fsencode(target), fs_type.encode() or None
    label = f"mount {target[len(_NEW_ROOT) :] or '/'}"
    call_libc(libc.mount, label, *names, flags, options.encode())


def _add_mount_flags(target: str, flags: int) -> None:
    # A user namespace may add restrictions to a mount, but must repeat the existing ones.
    locked_flags = os.statvfs(target).f_flag & (_READ_ONLY | _NO_SUID | _NO_DEVICES | _NO_EXEC)
    _call_mount("", target, _REMOUNT | _BIND | locked_flags | flags)


def _list_mount_points() -> list[str]:
    with open("/proc/self/mountinfo", "rb") as table:
        escaped_paths = [line.split(b" ", 5)[4] for line in table]
    return [
        os.fsdecode(re.sub(rb"\\([0-7]{3})", lambda match: bytes([int(match[1], 8)]), path))
        for path in escaped_paths
    ]


def _create_mount_point(target: str, *, is_directory: bool = True) -> None:
    if not os.access(target, os.F_OK):
        _create_mount_point(os.path.dirname(target))
        if is_directory:
            os.mkdir(target)
        else:
            os.close(os.open(target, os.O_CREAT | os.O_EXCL | os.O_WRONLY))


def _mount_overlay(source: str, upper: str, work: str) -> bool:
    """Mount `source` at `upper`, which receives new files. Return whether that succeeded."""
    os.mkdir(work)
    # Descriptors, because the options cannot hold every character of a path.
    descriptors = [os.open(path, os.O_PATH) for path in (source, upper, work)]
    # Without `volatile`, unmounting syncs the whole file system.
    options = "lowerdir={},upperdir={},workdir={},userxattr,volatile".format(
        *(f"/proc/self/fd/{descriptor}" for descriptor in descriptors)
    )
    try:
        _call_mount("overlay", _NEW_ROOT + upper, _NO_SUID | _NO_DEVICES, "overlay", options)
    except OSError:  # Linux before 5.11, or an upper directory on NFS.
        return False
    finally:
        for descriptor in descriptors:
            os.close(descriptor)
    return True


def enter_new_root(config: SandboxConfig) -> None:
    _call_mount("", "/", _RECURSIVE | _PRIVATE)
    mount_points = _list_mount_points()
    covered = {
        source: os.open(source, os.O_PATH)
        for mount_type, source, _ in config["mounts"]
        if mount_type in ("read", "input") and f"{source}/".startswith(f"{_NEW_ROOT}/")
    }
    _call_mount("tmpfs", _NEW_ROOT, _NO_SUID, "tmpfs", "mode=755")
    tmpfs_targets, overlays = [_NEW_ROOT], config["overlays"]
    for mount_type, source, path in config["mounts"]:
        target = _NEW_ROOT + path
        if mount_type == "link":
            if not os.path.lexists(target):
                _create_mount_point(os.path.dirname(target))
                os.symlink(source, target)
        elif mount_type == "hide" and os.path.isfile(target):
            _call_mount("/dev/null", target, _BIND)
            _add_mount_flags(target, _READ_ONLY | _NO_DEVICES)
        elif mount_type == "hide":
            _create_mount_point(target)
            _call_mount("tmpfs", target, _NO_SUID, "tmpfs", "mode=755")
            tmpfs_targets.append(target)
        elif mount_type == "new":
            _create_mount_point(target)
            flags = _NO_SUID | (_READ_ONLY | _NO_DEVICES | _NO_EXEC if source == "proc" else 0)
            _call_mount(source, target, flags, source, "ptmxmode=666" if source == "devpts" else "")
        elif path not in overlays or not _mount_overlay(source, path, overlays[path]):
            origin = f"/proc/self/fd/{covered[source]}" if source in covered else source
            if mount_type != "input":  # The host creates those, and a cancelled start removes them.
                _create_mount_point(target, is_directory=stat.S_ISDIR(os.stat(origin).st_mode))
            _call_mount(origin, target, _BIND | _RECURSIVE)
            if mount_type != "write":
                for mount_point in mount_points:
                    submount = target + mount_point[len(source) :]
                    if mount_point.startswith(source + "/") and os.access(submount, os.F_OK):
                        _add_mount_flags(submount, _READ_ONLY)
                _add_mount_flags(target, _READ_ONLY)
    for target in tmpfs_targets:
        _add_mount_flags(target, _READ_ONLY)
    for descriptor in covered.values():
        os.close(descriptor)
    os.chdir(_NEW_ROOT)
    pivot_root()
    if not config["network"]:
        # A private loopback, for libraries that connect to their workers over TCP.
        with socket.socket() as handle:
            fcntl.ioctl(handle, _SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", _INTERFACE_UP))
