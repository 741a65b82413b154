"""Run benchmarks, each in a process of its own, and print one Markdown table."""

import argparse
import compileall
import json
import multiprocessing
import os
import platform
from concurrent.futures import ProcessPoolExecutor

from benchmarks.common import run_named_benchmark

SPEED_BENCHMARKS = [
    "fanout",
    "notebooks",
    "reruns",
    "mcp_cell",
    "bookkeeping",
    "big_input",
    "startup",
    "first_request",
    "scale",
    "panel",
]
ALL_BENCHMARKS = [*SPEED_BENCHMARKS, "crashes", "soak", "dask_transfer"]


def format_value(value, unit):
    if value is None:
        return ""
    if unit == "s" and value < 1:
        value, unit = value * 1000, "ms"
    if unit == "GiB" and value < 0.001:
        value, unit = value * 2**20, "KiB"
    return f"{value:,.0f} {unit}" if value >= 100 else f"{value:.3g} {unit}"


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "names",
        nargs="*",
        help=f"of {ALL_BENCHMARKS}; the default is {SPEED_BENCHMARKS}",
    )
    parser.add_argument("--json", action="store_true", help="one JSON object a row")
    options = parser.parse_args()
    if unknown := sorted(set(options.names) - set(ALL_BENCHMARKS)):
        parser.error(f"There is no benchmark {unknown[0]!r}. Choose from {ALL_BENCHMARKS}.")
    compileall.compile_dir("osorch", quiet=1)  # As pip did for the peers.
    if not options.json:
        print(
            f"{platform.platform()}, {os.cpu_count()} cores, Python {platform.python_version()}\n"
        )
        print("| Work | osorch | Peer | Peer's figure | Peer / osorch |\n" + "| --- " * 5 + "|")
    for name in options.names or SPEED_BENCHMARKS:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            rows = pool.submit(run_named_benchmark, name).result()
        for row in rows:
            osorch_value, peer_value, unit = row["osorch"], row["peer_value"], row["unit"]
            ratio = f"{peer_value / osorch_value:.2f}" if peer_value and osorch_value else ""
            cells = [
                row["work"],
                format_value(osorch_value, unit),
                row["peer"] or "",
                format_value(peer_value, unit),
                ratio,
            ]
            print(json.dumps(row) if options.json else f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
