"""`%load_ext osorch`: magics over the SDK. They act as the session that was opened last."""

import functools
import os
import sys
from argparse import Namespace
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from IPython.core.magic import Magics, line_cell_magic, line_magic, magics_class, no_var_expand

from osorch.client import liveness, sweeps, text
from osorch.client.connection import get_current_session
from osorch.client.magics import arguments, inputs, output_code, plan_magics
from osorch.client.magics.outputs import OutputVariables, read_recorded_calls, restore_variables
from osorch.client.options import (
    OptionParser,
    add_request_options,
    add_stop_options,
    add_timeout_option,
    get_request_fields,
)
from osorch.client.results import ChildResult, ResultList
from osorch.contracts.errors import InvalidRequest, KernelError, OsorchError
lazy from osorch.formats.kernelspecs import read_kernelspec


def _wrap_magic(magic: Callable[..., Any]) -> Any:
    """Disable `$name` and `{name}` expansion, and display osorch's errors without a traceback."""

    @functools.wraps(magic)
    def run_magic(*args: Any, **kwargs: Any) -> Any:
        try:
            return magic(*args, **kwargs)
        except (OsorchError, KeyboardInterrupt) as error:
            lines = [text.escape_controls(f"{type(error).__name__}: {error}")]
            vars(error)["_render_traceback_"] = lambda: lines
            raise

    return no_var_expand(run_magic)


def build_delegate_parser() -> OptionParser:
    parser = OptionParser("%delegate")
    add_request_options(parser)
    parser.add_argument("-i", "--input", action="append", metavar="VARIABLE_OR_FILE")
    parser.add_argument("-o", "--output", action="append", metavar="VARIABLE")
    return parser


def _selects_agent(options: Namespace) -> bool:
    return bool(options.model or options.agent_profile or options.backend not in (None, "code"))


def _find_language(kernel: str | None) -> str | None:
    with suppress(KernelError):  # The host reports an unknown kernel.
        return read_kernelspec(kernel, sys.executable, os.environ).language if kernel else "python"
    return None


@magics_class
class OsorchMagics(Magics):
    shell: Any

    def __init__(self, shell: Any) -> None:
        super().__init__(shell)
        self._pending_outputs: list[OutputVariables] = []

    @line_cell_magic
    @_wrap_magic
    def delegate(self, line: str, cell: str | None = None) -> ChildResult | ResultList:
        """Delegate a task to an agent, or a cell of code to a confined kernel.

        `%delegate [OPTIONS] TASK` or `%%delegate [OPTIONS]`. With --backend, --model or --profile
        the cell is an agent's task.

        -i VARIABLE_OR_FILE  pass a value, a file, or earlier results' artifacts
        -o VARIABLE          load the child's variable, else its last expression's value
        --each NAME=LIST     one child per value; several give every combination
        --name, --seed, --kernel, --permission, --timeout SECONDS, --reuse, --no-wait
        """
        namespace = self.shell.user_ns
        options, task = arguments.parse_with_text(
            build_delegate_parser(),
            line,
            namespace,
            is_description=lambda parsed: cell is not None and not _selects_agent(parsed),
        )
        input_names, output_names = map(inputs.split_names, (options.input, options.output))
        grid = inputs.evaluate_grid(options.each, namespace)
        outputs = OutputVariables(namespace, output_names, input_names, is_sweep=bool(grid))
        request = get_request_fields(options) | self._build_work(options, task, cell, outputs)
        with liveness.apply_timeout(options.timeout):
            session = get_current_session()
            request |= inputs.build_input_fields(session, input_names, namespace)
            requests = sweeps.expand_request(request, grid)
            results = session.delegate(
                requests, wait=False, timeout=options.timeout, reuse=options.reuse
            )
            outputs.assign_placeholders(results)
            self._pending_outputs.append(outputs)
            outputs.record_call(session, request.get("name"))
            if options.wait or not any(result.status == "running" for result in results):
                results = session.collect(results, options.timeout)
                self._load_outputs(results)
        return results if grid else results[0]

    @line_magic
    @_wrap_magic
    def collect(self, line: str) -> ChildResult | ResultList:
        """`%collect [CHILD ...] [--timeout SECONDS]`: wait for children, and load their -o values.

        A child is a name, an id or a variable that holds results. The default is every child.
        """
        parser = OptionParser("%collect")
        parser.add_argument("children", nargs="*", metavar="CHILD")
        add_timeout_option(parser)
        options = arguments.parse_line(parser, line)
        with liveness.apply_timeout(options.timeout):
            children, is_single = self._resolve_children(options.children)
            session = get_current_session()
            results = session.collect(children or None, options.timeout)
            self._pending_outputs += restore_variables(session, self.shell.user_ns, results)
            self._load_outputs(results)
        return results[0] if is_single else results

    @line_magic
    @_wrap_magic
    def children(self, line: str) -> ResultList:
        """`%children`: list this notebook's children."""
        arguments.parse_line(OptionParser("%children"), line)
        return get_current_session().children()

    @line_magic
    @_wrap_magic
    def stop_child(self, line: str) -> ChildResult | ResultList:
        """`%stop_child CHILD ... [--reason TEXT] [--descendants stop|finish|keep]`"""
        parser = OptionParser("%stop_child")
        parser.add_argument("children", nargs="+", metavar="CHILD")
        add_stop_options(parser)
        options = arguments.parse_line(parser, line)
        children, is_single = self._resolve_children(options.children)
        session = get_current_session()
        results = session.stop_child(children, options.reason, descendants=options.descendants)
        return results[0] if is_single else results

    @line_magic
    @_wrap_magic
    def export_run(self, line: str) -> Path:
        """`%export_run PATH [CHILD ...]`: export the run, or these children and their sources."""
        parser = OptionParser("%export_run")
        parser.add_argument("path")
        parser.add_argument("children", nargs="*", default=[], metavar="CHILD")
        options = arguments.parse_line(parser, line)
        children, _ = self._resolve_children(options.children)
        return get_current_session().export(options.path, children or None)

    @line_cell_magic
    @_wrap_magic
    def plan(self, line: str, cell: str | None = None) -> object:
        """`%plan [-i VARIABLE_OR_FILE] QUESTION`: have an agent propose a plan, or a revision.

        `%plan` shows the plan. `%%plan` proposes the cell's YAML, and --file FILE a file's.
        --approve, --run, --retry and --stop act on it, and --off leaves Plan Mode. The planner
        takes --backend, --model and --profile.
        """
        return plan_magics.run_plan_magic(get_current_session(), self.shell.user_ns, line, cell)

    @line_cell_magic
    @_wrap_magic
    def run_workers(self, line: str, cell: str | None = None) -> object:
        """`%run_workers FILE_OR_PRESET [OPTIONS]`: run a team. `%%run_workers` runs the cell's.

        -i VARIABLE_OR_FILE, --topic, --worker-mode, --worker-adapter, --max-workers,
        --strict-adapter, --timeout SECONDS, --no-wait
        """
        return plan_magics.run_team_magic(self.shell.user_ns, line, cell)

    def _build_work(
        self, options: Namespace, task: str, cell: str | None, outputs: OutputVariables
    ) -> dict[str, str]:
        """Return the request's `code` and `task` fields."""
        if cell is not None and not _selects_agent(options):
            language = _find_language(options.kernel) if outputs.names else None
            outputs.is_keyed = language in ("python", "r")
            if language == "python":
                transform = self.shell.transform_cell
                cell = output_code.build_python_code(cell, outputs.names, transform, outputs.inputs)
            elif language == "r":
                cell = output_code.build_r_code(cell, outputs.names, outputs.inputs)
            return {"code": cell} | ({"task": task} if task else {})
        task = "\n\n".join(filter(None, [task, (cell or "").strip("\n")]))
        if not task:
            raise InvalidRequest("Pass a task, as in `%delegate Check the model's assumptions`.")
        if len(outputs.names) > 1:
            raise InvalidRequest(f"An agent has one result, so pass one -o, not {outputs.names}.")
        return {"task": task}

    def _resolve_children(self, words: list[str]) -> tuple[list[ChildResult | str], bool]:
        """Return the children that `words` refer to, and whether that is a single child, no list.

        A word is a variable that holds results, else a sweep's name, else a child's name or id.
        """
        calls = read_recorded_calls(get_current_session()) if words else []
        latest_calls = {call["name"]: call for call in reversed(calls)}
        sweep_ids = {name: call["children"] for name, call in latest_calls.items() if call["many"]}
        children: list[ChildResult | str] = []
        for word in words:
            value = self.shell.user_ns.get(word)
            elements = value if isinstance(value, list) else [value]
            results = [element for element in elements if isinstance(element, ChildResult)]
            children += results or sweep_ids.get(word, [word])
        is_one = len(words) == len(children) == 1
        return children, is_one and not (isinstance(value, list) or word in sweep_ids)

    def _load_outputs(self, results: ResultList) -> None:
        try:
            for outputs in self._pending_outputs:
                outputs.load_values(results)
        finally:
            self._pending_outputs = [other for other in self._pending_outputs if other.is_pending]


def load_ipython_extension(shell: Any) -> None:
    shell.register_magics(OsorchMagics)
    if arguments.escape_questions not in shell.input_transformers_cleanup:
        shell.input_transformers_cleanup.append(arguments.escape_questions)
