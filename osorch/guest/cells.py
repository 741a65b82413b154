"""Observes the cells of any IPython shell: their last value, failed commands and exits."""

import functools
import sys
import warnings
from typing import Any

from . import values
from .imports import install_finder
from .seeding import seed_generators
from .workers import install_process_hooks

_MAX_FAILED_COMMANDS = 10


def _is_successful_exit(error: object) -> bool:
    return isinstance(error, SystemExit) and error.code in (None, 0)


class CellMonitor:
    """Patches the shell instance, because libraries compare the name of the shell's class.

    Exits and failed commands reach the host as a payload of the cell's reply.
    """

    # Generated source calls these, so that it imports nothing.
    seed_generators = staticmethod(seed_generators)
    load_value = staticmethod(values.load)

    def __init__(self, shell: Any) -> None:
        self.value: Any = None
        """The value of the last cell, also where a semicolon kept it from being displayed."""
        self.has_exited = False
        self._previous_value: Any = None
        self._shell = shell
        self._depth = 0
        self._failed_commands: list[str] = []
        shell.display_trap.hook = functools.partial(self._record_value, shell.display_trap.hook)
        shell.run_ast_nodes = functools.partial(self._run_statements, shell.run_ast_nodes)
        shell.showtraceback = functools.partial(self._show_traceback, shell.showtraceback)
        shell.ask_exit = self._raise_exit
        if zmqshell := sys.modules.get("ipykernel.zmqshell"):
            vars(zmqshell)["system"] = functools.partial(self._run_command, zmqshell.system)
        warnings.filterwarnings("ignore", "To exit: use", module="IPython")
        install_process_hooks()

    def write_previous_value(self, stem: str) -> None:
        """Write the previous cell's value. A kernel that is not forked calls this in a new cell."""
        if self._previous_value is not None:
            values.write_value(self._previous_value, stem)

    def _record_value(self, displayhook: Any, value: Any = None) -> None:
        if self._depth == 1:  # Deeper values belong to cells that a magic runs.
            self.value = value
        displayhook(value)

    async def _run_statements(self, run: Any, *arguments: Any, **keywords: Any) -> Any:
        if not self._depth:
            self._previous_value, self.value = self.value, None
        self._depth += 1
        try:
            has_raised = await run(*arguments, **keywords)
        finally:
            self._depth -= 1
        if self._depth:
            return has_raised
        result = keywords.get("result")
        has_exited = _is_successful_exit(result and result.error_in_exec)
        if result and has_exited:
            self.has_exited, result.error_in_exec, has_raised = True, None, False
        if has_exited or self._failed_commands:
            commands, self._failed_commands = self._failed_commands[:_MAX_FAILED_COMMANDS], []
            payload = {"source": "osorch", "exited": has_exited, "failed_commands": commands}
            self._shell.payload_manager.write_payload(payload)
        return has_raised

    def _show_traceback(self, show: Any, *arguments: Any, **keywords: Any) -> None:
        if not _is_successful_exit(sys.exc_info()[1]):
            show(*arguments, **keywords)

    def _raise_exit(self) -> None:
        """IPython takes the argument of `exit(1)` for its `keep_kernel` flag."""
        raise SystemExit(self._shell.keepkernel_on_exit or 0)

    def _run_command(self, system: Any, command: str) -> Any:
        """IPython continues silently after a `!command` fails."""
        if status := system(command):
            self._failed_commands.append(f"`{command:.200}` exited with {status}")
        return status


def monitor_running_kernel() -> None:
    """Bind `_osorch` to a monitor, in a kernel that a kernelspec's command has started."""
    install_finder()
    shell = sys.modules["IPython"].get_ipython()
    shell.push({"_osorch": CellMonitor(shell)}, interactive=False)
