"""Converts the access that a program is allowed into the config of `guest.sandbox_parent`."""

import json
import os
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from osorch.guest import landlock
from osorch.guest.sandbox_config import SandboxConfig as SandboxConfig
from osorch.sandbox import seatbelt

GUEST_MAIN_PATH = str(Path(__file__).parents[1] / "guest" / "__main__.py")
GUEST_COMMAND = (sys.executable, "-I", "-S", GUEST_MAIN_PATH)

_SYSTEM_PATHS = (
    "/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/etc", "/etc/resolv.conf",
    "/nix/store", "/gnu/store", "/var/cache/fontconfig", "/var/lib/texmf",
    "/sys/devices/system/cpu", "/sys/devices/system/node",
    "/System", "/Library", "/opt/homebrew", "/private/var/db/timezone",
)  # fmt: skip
# Only root could read these, and root keeps its ownership of them when it drops its capabilities.
_ROOT_SECRETS = (
    "/etc/shadow", "/etc/shadow-", "/etc/gshadow", "/etc/gshadow-", "/etc/ssh",
    "/etc/ssl/private", "/etc/krb5.keytab",
)  # fmt: skip
_DEVICES = ("/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom")
_DEVICE_LINKS = {
    "/dev/fd": "/proc/self/fd",
    "/dev/stdin": "/proc/self/fd/0",
    "/dev/stdout": "/proc/self/fd/1",
    "/dev/stderr": "/proc/self/fd/2",
    "/dev/ptmx": "pts/ptmx",
}
_PRIVATE_FILESYSTEMS = {"/proc": "proc", "/dev/shm": "tmpfs", "/dev/pts": "devpts"}
_MAX_LINK_DEPTH = 20


def is_within(path: str, directory: str) -> bool:
    return path == directory or path.startswith(directory.rstrip("/") + "/")


def _resolve_paths(paths: Iterable[str | Path]) -> list[str]:
    return [os.path.realpath(path) for path in paths]


def _trace_links(path: str, depth: int = 0) -> Iterator[tuple[str, str]]:
    """Yield the path and target of each symbolic link that resolving `path` follows."""
    directory = "/"
    for part in path.split("/"):
        entry = os.path.normpath(os.path.join(directory, part))
        if os.path.islink(entry) and depth < _MAX_LINK_DEPTH:
            target = os.readlink(entry)
            yield entry, target
            yield from _trace_links(os.path.join(directory, target), depth + 1)
            entry = os.path.realpath(entry)
        directory = entry


class FilesystemView:
    """The system's software and `readable`, without `hidden`. The innermost listed path decides.

    Building a view reads the disk, so all kernels of an environment share one.
    """

    def __init__(self, readable: Iterable[str | Path], hidden: Iterable[str | Path]) -> None:
        paths = list(map(os.path.abspath, filter(os.path.exists, (*_SYSTEM_PATHS, *readable))))
        secrets = _ROOT_SECRETS if os.geteuid() == 0 else ()
        self.hidden = set(_resolve_paths(filter(os.path.exists, (*hidden, *secrets))))
        self.links = dict(link for path in paths for link in _trace_links(path))
        self.roots: list[str] = []
        for path in sorted(set(_resolve_paths(paths)) - self.hidden - {"/"}):
            if not self.is_visible(path):
                self.roots.append(path)
        self.landlock_paths = [*self._exclude_hidden(root) for root in self.roots]

    def is_visible(self, path: str, extra_roots: Sequence[str] = ()) -> bool:
        candidates = (*self.roots, *extra_roots, *self.hidden)
        parents = [parent for parent in candidates if is_within(path, parent) and parent != path]
        return path in self.roots or (bool(parents) and max(parents, key=len) not in self.hidden)

    def _exclude_hidden(self, path: str) -> Iterator[str]:
        """Landlock has only allow rules, so a hidden path's parent is allowed entry by entry."""
        if not any(is_within(hidden, path) for hidden in self.hidden):
            yield path
        elif path not in self.hidden and os.access(path, os.R_OK):
            for entry in os.scandir(path):
                if not entry.is_symlink():
                    yield from self._exclude_hidden(entry.path)


@dataclass(frozen=True)
class SandboxPolicy:
    """Everything that a confined program may access."""

    view: FilesystemView
    writable: Sequence[Path] = ()
    readable: Sequence[Path] = ()
    """Readable in addition to `view`. These contain no hidden path."""
    network: bool = False
    sockets: Sequence[Path] = ()
    inputs: Mapping[Path, Path] = frozendict()
    """For each path in a workspace, the file or directory that is visible there, read-only."""
    overlays: Mapping[Path, Path] = frozendict()
    """With namespaces: the `inputs` that accept new files, each with its overlayfs workdir."""
    read_only_inodes: Sequence[int] = ()
    """With Landlock alone: copies of inputs, whose mode and times cannot be changed."""
    aliases: Mapping[str, Path] = frozendict()
    """With namespaces: additional mount points, such as /tmp, of writable directories."""
    devices: Sequence[str] = ()
    memory: int | None = None
    directory: Path | None = None
    """The initial working directory. The default is the launcher's."""

    def build_config(self, mode: str) -> SandboxConfig:
        writable, readable = _resolve_paths(self.writable), _resolve_paths(self.readable)
        sockets, sources = _resolve_paths(self.sockets), _resolve_paths(self.inputs.values())
        rules = [("read", path) for path in readable]
        rules += [("socket", path) for path in sockets]
        rules += [("device", path) for path in (*_DEVICES, *self.devices, "/dev/ptmx")]
        rules += [("read", "/proc")]
        if mode == "namespaces":
            mounts = self._list_mounts(writable, [*readable, *sockets], sources)
            writable = [*writable, *self.aliases, "/dev/shm"]
            rules += [("list", "/"), ("device", "/dev/pts")]
            rules += [("read", root) for root in self.view.roots]
        else:
            mounts = []
            # joblib reads the CPU quota in /sys.
            rules += [("read", path) for path in ("/sys", *self.view.landlock_paths, *sources)]
        rules += [("write", path) for path in writable]
        is_seatbelt = mode == "seatbelt"
        return SandboxConfig(
            mode=mode,
            landlock_abi=landlock.get_abi_version(),
            network=self.network,
            memory_limit=self.memory,
            directory=os.path.realpath(self.directory) if self.directory else None,
            writable=writable,
            sockets=sockets,
            read_only_inodes=list(self.read_only_inodes),
            rules=[] if is_seatbelt or mode == "off" else rules,
            mounts=mounts,
            overlays={str(path): str(workdir) for path, workdir in self.overlays.items()},
            seatbelt_profile=seatbelt.build_profile(rules, self.network) if is_seatbelt else "",
        )

    def _list_mounts(
        self, writable: list[str], readable: list[str], sources: list[str]
    ) -> list[tuple[str, str, str]]:
        links = self.view.links | _DEVICE_LINKS
        for path in (*self.writable, *self.readable, *self.sockets):
            if str(path) not in (*writable, *readable):
                links.update(_trace_links(os.path.abspath(path)))
        view, visible = self.view, [*writable, *readable, *self.aliases]
        mounts = [("write", str(source), alias) for alias, source in self.aliases.items()]
        mounts += [("hide", "", path) for path in view.hidden if view.is_visible(path, visible)]
        mounts += [("new", fs_type, path) for path, fs_type in _PRIVATE_FILESYSTEMS.items()]
        mounts += [("read", path, path) for path in (*view.roots, *readable)]
        mounts += [("write", path, path) for path in (*writable, *_DEVICES, *self.devices)]
        mounts += [("link", target, path) for path, target in links.items()]
        for path, source in zip(self.inputs, sources, strict=True):
            mounts.append(("input", source, os.path.join(os.path.realpath(path.parent), path.name)))
        return sorted(mounts, key=lambda mount: mount[2].count("/"))


def build_command_prefix(config: SandboxConfig, control_descriptor: int | None = None) -> list[str]:
    """Return the prefix that confines a command, and kills its tree when it or the host exits.

    With `control_descriptor`, an inherited socket, the host itself controls the sandbox parent.
    """
    config_json = json.dumps(config, separators=(",", ":"))
    descriptor = "" if control_descriptor is None else str(control_descriptor)
    return [*GUEST_COMMAND, "launcher", config_json, str(os.getpid()), descriptor]
