"""The process count and memory usage of a sandbox, read from /proc."""

from __future__ import annotations

import os

from . import shared_memory
from .sandbox_config import SandboxConfig

MAX_PROCESSES = 2048
_PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")
_PHYSICAL_BYTES = os.sysconf("SC_PHYS_PAGES") * _PAGE_BYTES


def _read_proc_file(name: str) -> bytes:
    try:
        with open(f"/proc/{name}", "rb", buffering=0) as file:
            return file.readall()
    except OSError:
        return b""


def _read_field(name: str, field: bytes, multiplier: int = 1024) -> int | None:
    """Return the number after `field` in /proc/`name`, by default converted from KiB to bytes."""
    words = _read_proc_file(name).partition(b"\n" + field + b":")[2].split(None, 1)
    return int(words[0]) * multiplier if words else None


def get_process_id(thread_id: int) -> int:
    """Return the ID of the thread's process, or 0 if the thread does not exist."""
    return _read_field(f"{thread_id}/status", b"Tgid", multiplier=1) or 0


def list_children(pid: int) -> list[int]:
    try:
        thread_ids = os.listdir(f"/proc/{pid}/task")
    except OSError:
        return []
    listings = (_read_proc_file(f"{pid}/task/{thread_id}/children") for thread_id in thread_ids)
    return [int(child_pid) for listing in listings for child_pid in listing.split()]


def list_descendants() -> list[int]:
    pids = list_children(os.getpid())
    for pid in pids:
        if len(pids) > MAX_PROCESSES:
            break
        pids.extend(list_children(pid))
    return pids


def find_exceeded_limit(config: SandboxConfig) -> dict[str, int] | None:
    """Return the exit report for a limit that this process's descendants exceed, if any."""
    pids, limit = list_descendants(), config["memory_limit"]
    if len(pids) > MAX_PROCESSES:
        return {"processes": MAX_PROCESSES}
    page_counts = {pid: int((_read_proc_file(f"{pid}/statm") or b"0 0").split()[1]) for pid in pids}
    shared_bytes = shared_memory.count_used_bytes()
    if config["mode"] == "namespaces":
        tmpfs = os.statvfs("/dev/shm")
        shared_bytes = (tmpfs.f_blocks - tmpfs.f_bfree) * tmpfs.f_frsize
    used_bytes = sum(page_counts.values()) * _PAGE_BYTES + shared_bytes
    if limit is None:
        # Without a limit, only a large child is killed, and only when system memory is low.
        if used_bytes < _PHYSICAL_BYTES // 10:
            return None
        available = _read_field("meminfo", b"MemAvailable")
        is_low = available is not None and available < min(_PHYSICAL_BYTES // 25, 2 << 30)
        return {"exhausted": used_bytes} if is_low else None
    if used_bytes <= limit:
        return None
    # Forks share pages, so the sum of RSS is an upper bound. PSS is exact, but slower to read.
    used_bytes = shared_bytes
    for pid, page_count in page_counts.items():
        proportional_bytes = _read_field(f"{pid}/smaps_rollup", b"Pss")
        used_bytes += page_count * _PAGE_BYTES if proportional_bytes is None else proportional_bytes
        if shared_bytes:
            used_bytes -= min(shared_bytes, _read_field(f"{pid}/smaps_rollup", b"Pss_Shmem") or 0)
    return {"memory": limit} if used_bytes > limit else None
