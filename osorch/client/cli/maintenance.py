"""Commands that delete runs, free disk space and stop the host."""

from osorch.client import hosts
from osorch.client.cli.invocation import Invocation, accept_argument
from osorch.contracts.errors import InvalidRequest
from osorch.formats import units
from osorch.formats.text import format_count


@accept_argument("runs", nargs="+", metavar="RUN", help="an id in `osorch tree`")
def remove_runs(invocation: Invocation) -> None:
    """Delete runs' records. `osorch gc` then frees their files. Exports are not touched."""
    run_ids = invocation.options.runs
    for run_id in run_ids:
        if (root := invocation.get_node(run_id)["root_id"]) != run_id:
            raise InvalidRequest(f"{run_id} is not a run's id. `osorch rm {root}` deletes its run.")
    counts = invocation.call("remove_run", root_id=run_ids[0], along_with=run_ids[1:])
    sessions = format_count(counts["sessions"], "session")
    invocation.print_output(counts, f"Deleted {sessions}. `osorch gc` frees their files.")


def collect_garbage(invocation: Invocation) -> None:
    zero_counts = {"sessions": 0, "objects": 0, "bytes": 0}
    counts = invocation.call("gc") if invocation.has_store else zero_counts
    files = format_count(counts["objects"], "file")
    invocation.print_output(counts, f"Freed {files}, {units.format_size(counts['bytes'])}.")


@accept_argument("--force", action="store_true", help="stop running children")
def stop_host(invocation: Invocation) -> None:
    """End the project's host. It starts again when it is needed."""
    if host := hosts.find_host(invocation.transport.project):
        invocation.call("shutdown", force=invocation.options.force)
        hosts.wait_for_exit(host)
    message = "The host has ended." if host else "No host is running."
    invocation.print_output({"stopped": bool(host)}, message)
