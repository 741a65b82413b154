"""The `osorch` command. It exits 0 on success, 1 if the work failed, and 2 for invalid input."""

import argparse
import json
import os
import sys
from collections.abc import Sequence
from contextlib import nullcontext
from importlib import import_module

import osorch
from osorch.client import hosts, liveness, text
from osorch.client.cli.invocation import Invocation
from osorch.client.options import OptionParser
from osorch.contracts.errors import InvalidRequest, OsorchError

# Each command's summary and its `module:function` in this package, imported only when it is run.
COMMANDS = {
    "demo": ("run and export a small real study", "demo:run_demo"),
    "run": ("run a plan or a worker team from a file", "plan_runs:run_workflow"),
    "delegate": ("start children on a task, code or a notebook", "delegation:delegate_work"),
    "collect": ("wait for children and print their results", "delegation:collect_children"),
    "stop": ("stop children", "delegation:stop_children"),
    "send": ("send a message to a child", "delegation:send_message"),
    "tree": ("show the newest runs and their children", "tree:show_tree"),
    "show": ("describe one child in full", "inspection:show_session"),
    "events": ("print lifecycle events", "inspection:print_events"),
    "pending": ("list what waits for your decision", "decisions:list_pending"),
    "approve": ("approve a pending item", "decisions:decide_item"),
    "deny": ("deny a pending item", "decisions:decide_item"),
    "answer": ("answer a child's question", "decisions:answer_question"),
    "mcp": ("serve the tools to a coordinating agent that runs elsewhere", "mcp:serve_mcp"),
    "export": ("write a run as a directory that reruns without a model", "exports:export"),
    "verify": ("check every hash and link of an export", "exports:verify"),
    "rerun": ("execute an export again, and compare", "exports:rerun"),
    "why": ("trace a file back to its inputs and cells", "exports:why"),
    "doctor": ("report what this machine supports", "doctor:diagnose_machine"),
    "rm": ("delete runs", "maintenance:remove_runs"),
    "gc": ("free the stored files that no run refers to", "maintenance:collect_garbage"),
    "shutdown": ("end the project's host", "maintenance:stop_host"),
}
_INTERRUPTED_EXIT_STATUS = 130


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    try:
        exit_status = _run_command(arguments)
        sys.stdout.flush()
        return exit_status
    except BrokenPipeError:
        # The reader has closed the pipe. Python would report that again in its flush at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except KeyboardInterrupt as interrupt:
        print(f"\n{interrupt}", file=sys.stderr)
        return _INTERRUPTED_EXIT_STATUS
    except OsorchError as error:
        if "--json" in arguments:
            print(json.dumps({"error": error.to_wire()}))
        print(f"osorch: {text.escape_controls(error)}", file=sys.stderr)
        return 2 if isinstance(error, InvalidRequest) else 1


def _run_command(arguments: Sequence[str]) -> int:
    listing = text.format_table((" ", name, summary) for name, (summary, _) in COMMANDS.items())
    parser = OptionParser(
        "osorch",
        usage="osorch [--version] COMMAND [--json] [--project FOLDER] ...",
        description=osorch.__doc__,
        epilog=f"commands:\n{listing}\n\n`osorch COMMAND --help` describes one.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"osorch {osorch.__version__}")
    _add_common_options(parser)
    parser.add_argument("COMMAND", nargs=argparse.PARSER, choices=COMMANDS, help=argparse.SUPPRESS)
    if not arguments:
        parser.print_help()
        return 0
    options = parser.parse_args(arguments)
    options.command, *command_arguments = options.COMMAND
    hosts.require_posix()
    summary, target = COMMANDS[options.command]
    module, _, function = target.partition(":")
    command = getattr(import_module(f"{__name__}.{module}"), function)
    parser = OptionParser(f"osorch {options.command}", description=command.__doc__ or summary)
    for add_options in (*vars(command).get("option_groups", ()), _add_common_options):
        add_options(parser)
    options = parser.parse_args(command_arguments, options)
    is_server = options.command == "mcp"  # Each of its tool calls has its own timeout.
    with nullcontext() if is_server else liveness.apply_timeout(vars(options).get("timeout")):
        return command(Invocation(options)) or 0


def _add_common_options(parser: OptionParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument("--project", metavar="FOLDER", help="the default is the nearest project")
