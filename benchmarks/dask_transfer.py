"""One 1 GiB input for 20 children on two workers that share no files with the host. Needs root.

The peer is Dask on its own: it scatters the bytes to both workers, and runs 20 plain tasks.
"""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

from benchmarks.big_input import MIB, write_random_file
from benchmarks.common import build_row, open_scratch_project, time_call
from tests.kernels.dask.clusters import Network

SIZE = 1024 * MIB
CHILDREN = 20
WORKERS = ("one", "two")

CHILD_SOURCE = "file = open('big.bin', 'rb'); file.seek(offset); list(file.read(8))"
PEER_SOURCE = """
import json, operator, sys, time
from distributed import Client

address, path, offsets = json.loads(sys.argv[1])
with Client(address) as client:
    start = time.perf_counter()
    data = client.scatter(open(path, "rb").read(), broadcast=True, direct=True, hash=False)
    parts = client.gather([client.submit(operator.getitem, data, slice(p, p + 8)) for p in offsets])
    print(json.dumps([time.perf_counter() - start, list(map(list, parts))]))
"""


def get_peak_memory(process):
    """Return the peak RSS in MiB. It never decreases, so measure the smaller side first."""
    return (
        int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1]) / 1024
    )


def measure_transfer(network, work):
    """Return the result of `work()`, and the maximum GiB received and MiB used by a worker."""
    before = {name: network.count_received_bytes(name) for name in WORKERS}
    value = work()
    sent = max(network.count_received_bytes(name) - start for name, start in before.items())
    return value, sent / SIZE, max(map(get_peak_memory, network.workers.values()))


def run_benchmark():
    offsets = [index * SIZE // CHILDREN for index in range(CHILDREN)]
    with open_scratch_project() as project, Network(project.path.parent) as network:
        path = project.path / "big.bin"
        write_random_file(path, SIZE // MIB)
        project.configure(dask_scheduler=network.address)
        network.start_host(project)
        network.add_workers(*WORKERS)
        session = project.connect()
        session.delegate([{"code": "1", "placement": "dask"}] * 8)
        hash_seconds, artifact = time_call(lambda: session.add(path, copy=False))
        request = {"code": CHILD_SOURCE, "placement": "dask", "artifact_ids": [artifact]}
        requests = [request | {"parameters": {"offset": offset}} for offset in offsets]

        def run_osorch():
            return time_call(lambda: [result.value for result in session.delegate(requests)])

        def run_peer():
            arguments = json.dumps([network.address, os.fspath(path), offsets])
            command = [*network.at_hub(), sys.executable, "-c", PEER_SOURCE, arguments]
            return json.loads(subprocess.check_output(command))

        (seconds, values), sent, memory = measure_transfer(network, run_osorch)
        (repeat_seconds, _), sent_again, _ = measure_transfer(network, run_osorch)
        host_memory = get_peak_memory(project.find_host())
        (peer_seconds, peer_values), peer_sent, peer_memory = measure_transfer(network, run_peer)
    assert values == peer_values
    assert 1 < sent < 1.05 and sent_again < 0.01, (sent, sent_again)
    work, peer = "1 GiB input, 20 children, 2 workers", "Dask scatter"
    return [
        build_row(f"{work}, first time", hash_seconds + seconds, peer, peer_seconds),
        build_row(f"{work}, first time: sent to a worker", sent, peer, peer_sent, "GiB"),
        build_row(f"{work}: a worker's peak memory", memory, peer, peer_memory, "MiB"),
        build_row(f"{work}, again", repeat_seconds),
        build_row(f"{work}, again: sent to a worker", sent_again, unit="GiB"),
        build_row(f"{work}: the host's peak memory", host_memory, unit="MiB"),
    ]
