"""One large file passed to 16 children, compared with hashing it once and copying it once."""

import hashlib
import os
import shutil
import threading
from pathlib import Path

from benchmarks.common import build_row, open_scratch_project, time_call

MIB, CHILDREN, ROUNDS = 2**20, 16, 5
LAST_BYTES = "f = open('big.bin', 'rb'); f.seek(-8, 2); f.read().hex()"


def hash_and_copy(path):
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    shutil.copyfile(path, "copy.bin")
    return digest


def measure_max_latency(project, work):
    """Return the result of `work()`, and another client's maximum latency during it."""
    session, latencies, done = project.connect(), [], threading.Event()

    def poll_host():
        while not done.wait(0.005):
            latencies.append(time_call(lambda: session.call("open_session"))[0])

    thread = threading.Thread(target=poll_host)
    thread.start()
    try:
        value = work()
    finally:
        done.set()
        thread.join()
    return value, max(latencies)


def write_random_file(path, mebibytes):
    with path.open("wb") as file:
        for _ in range(mebibytes):
            file.write(block := os.urandom(MIB))
        file.flush()
        os.fsync(file.fileno())
    return block[-8:].hex()


def time_with_warm_memory(path, work):
    """Time `work()`. A virtual machine is slow to allocate pages that it has not used recently."""
    for _ in range(2):
        os.remove(shutil.copyfile(path, "warmup.bin"))
    return time_call(work)


def measure_round(session, path, mebibytes):
    last_bytes = write_random_file(path, mebibytes)

    def add_and_delegate():
        artifact = session.add(path)
        return artifact, session.delegate(
            [{"code": LAST_BYTES, "artifact_ids": [artifact]}] * CHILDREN
        )

    osorch_seconds, (artifact, results) = time_with_warm_memory(path, add_and_delegate)
    os.sync()
    peer_seconds, digest = time_with_warm_memory(path, lambda: hash_and_copy(path))
    os.remove("copy.bin")
    assert [result.structured_output for result in results] == [last_bytes] * CHILDREN
    assert digest == artifact.sha256
    return osorch_seconds, peer_seconds


def measure_size(mebibytes):
    with open_scratch_project() as project:
        session, path = project.connect(), Path("big.bin")
        session.delegate({"code": "1"})
        memory_before = project.find_host().memory_info().rss
        rounds = [measure_round(session, path, mebibytes) for _ in range(ROUNDS)]
        # Cold pages can still double either time, so the minimum is reported.
        osorch_seconds, peer_seconds = map(min, zip(*rounds, strict=True))
        memory_growth = project.find_host().memory_info().rss - memory_before
        stored_bytes = sum(
            file.stat().st_size for file in Path(".osorch").rglob("*") if file.is_file()
        )
        write_random_file(path, mebibytes)
        _, max_latency = measure_max_latency(project, lambda: session.add(path))
    work = f"{mebibytes:,} MiB handed to {CHILDREN} children"
    return [
        build_row(
            f"{work}, warm, best of {ROUNDS}", osorch_seconds, "hash once, copy once", peer_seconds
        ),
        build_row(f"{work}: copies on disk", stored_bytes / (ROUNDS * mebibytes * MIB), unit="x"),
        build_row(f"{work}: the host's growth", max(0, memory_growth) / MIB, unit="MiB"),
        build_row(f"{work}: slowest other call", max_latency),
    ]


def run_benchmark():
    return measure_size(100) + measure_size(1024)
