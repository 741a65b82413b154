"""`osorch tree`. It is run often, so it imports little."""

import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from functools import partial
from itertools import groupby
from typing import Any
lazy import shutil

from osorch.client import text, text_tree
from osorch.client.cli.invocation import Invocation, accept_argument
lazy from osorch.client import rendering, wire
lazy from osorch.contracts.results import Item

_DEFAULT_RUN_COUNT = 5
_MAX_RUNS = 10_000
_FRAME_INTERVAL_SECONDS = 0.1
_CLOCK_INTERVAL_SECONDS = 1


@accept_argument("run", nargs="?", metavar="RUN", help="a run's id, or any child of it")
@accept_argument("--all", action="store_true", help=f"not only the last {_DEFAULT_RUN_COUNT}")
@accept_argument("--watch", action="store_true", help="redraw until Ctrl-C")
def show_tree(invocation: Invocation) -> None:
    snapshots = _poll_snapshots(invocation)
    with suppress(KeyboardInterrupt) if invocation.options.watch else nullcontext():
        if invocation.options.watch and sys.stdout.isatty() and not invocation.options.json:
            _draw_frames(invocation, snapshots)
            return
        for snapshot, _ in groupby(snapshots):  # Skips the unchanged ones.
            invocation.print_output(snapshot, partial(_format_snapshot, invocation, snapshot))
            sys.stdout.flush()


def _poll_snapshots(invocation: Invocation) -> Iterator[dict[str, Any]]:
    """Yield the selected runs: once, or with --watch after each change and each clock tick."""
    options = invocation.options
    nodes_by_run: dict[str, dict[str, Any]] = defaultdict(dict)
    revisions: dict[str, int] = defaultdict(int)
    while True:
        if options.run:
            root_ids, has_more = [invocation.get_node(options.run)["root_id"]], False
        else:
            limit = _MAX_RUNS - 1 if options.all else _DEFAULT_RUN_COUNT
            runs = invocation.call("runs", limit=limit + 1) if invocation.has_store else []
            root_ids, has_more = [run["root"]["id"] for run in runs[:limit]], len(runs) > limit
        snapshot: dict[str, Any] = {"nodes": [], "pending": [], "more": has_more}
        for root_id in reversed(root_ids):
            changes = invocation.call("tree", root_id=root_id, after=revisions[root_id])
            revisions[root_id] = changes["revision"]
            nodes_by_run[root_id] = text_tree.merge_nodes(nodes_by_run[root_id], changes["nodes"])
            snapshot["nodes"] += nodes_by_run[root_id].values()
            snapshot["pending"] += changes["pending"]
        yield snapshot
        if not options.watch:
            return
        time.sleep(_FRAME_INTERVAL_SECONDS if invocation.has_store else _CLOCK_INTERVAL_SECONDS)
        if invocation.has_store:
            invocation.call("events", after=None, limit=1, timeout=_CLOCK_INTERVAL_SECONDS)


def _format_snapshot(invocation: Invocation, snapshot: Any, height: int | None = None) -> str:
    if not snapshot["nodes"]:
        return f"No runs in {invocation.transport.project}."
    notes = ["", "There are older runs too: see --all."] if snapshot["more"] else []
    for record in snapshot["pending"]:
        notes += ["", *rendering.format_item(wire.decode_value(Item, record)).split("\n")]
    runs = defaultdict(list)
    for node in snapshot["nodes"]:
        runs[node["root_id"]].append(node)
    max_rows = height and height - len(notes) - 2 * len(runs)
    visible_ids = text_tree.select_visible_ids(snapshot["nodes"], max_rows)
    lines = []
    for nodes in runs.values():
        name, states = text.format_line(nodes[0]["name"], 60), text_tree.format_states(nodes)
        created = time.strftime("%Y-%m-%d %H:%M", time.localtime(nodes[0]["created"]))
        lines += ["", f"{name}  {nodes[0]['id']}  {created}  {states}"]
        lines += text.format_table(text_tree.build_rows(nodes, visible_ids)).splitlines()
    return "\n".join([*lines[1:], *notes])


def _draw_frames(invocation: Invocation, snapshots: Iterator[Any]) -> None:
    print("\x1b[?1049h\x1b[?25l", end="")  # Enters the alternate screen, and hides the cursor.
    try:
        for snapshot in snapshots:
            width, height = shutil.get_terminal_size()
            lines = _format_snapshot(invocation, snapshot, height).split("\n")[-height:]
            frame = "\x1b[K\n".join(line[: width - 1] for line in lines)
            print(f"\x1b[H{frame}\x1b[J", end="", flush=True)
    finally:
        print("\x1b[?25h\x1b[?1049l", end="", flush=True)
