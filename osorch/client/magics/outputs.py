"""Loads the values of `-o` into the notebook."""

import sys
import unicodedata
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from keyword import iskeyword
from typing import Any

from osorch.client import text
from osorch.client.magics.output_code import LAST_VALUE
from osorch.client.results import ChildResult
from osorch.client.session import Session
from osorch.contracts.errors import Conflict, InvalidRequest

_RESULT_FILE = "result.json"


@dataclass
class OutputVariables:
    """The `-o` variables of one call.

    Until a child has a value, its result is the placeholder. So an old value never looks current,
    and a gap cannot be skipped silently, as None would be by `pandas.concat`.
    """

    namespace: dict[str, Any]
    names: Sequence[str]
    inputs: Collection[str]
    """A variable that is also an input is kept until all succeed, so the cell can run again."""
    is_sweep: bool
    is_keyed: bool = False
    """The code was extended by `output_code`, which describes its structured output."""
    results: Sequence[ChildResult] = ()

    def __post_init__(self) -> None:
        for name in self.names:
            if not name.isidentifier() or iskeyword(name):
                raise InvalidRequest(f"-o takes the name of a variable, not {name!r}.")
        # Python normalizes identifiers, so `µ` in code is the variable `μ`.
        self.names = [unicodedata.normalize("NFKC", name) for name in self.names]
        shared_names = {*self.names} & {*self.inputs} & self.namespace.keys()
        self._input_values = {name: self.namespace[name] for name in shared_names}
        self._assigned: dict[str, Any] = {}

    @property
    def is_pending(self) -> bool:
        return bool(self._assigned) and any(result.status == "running" for result in self.results)

    def record_call(self, session: Session, name: str | None) -> None:
        """Store the call with the host, for `read_recorded_calls` after a kernel restart."""
        if not session.in_child and (name or self.names):
            call: dict[str, Any] = {"name": name, "variables": self.names, "children": self.results}
            call |= {"many": self.is_sweep, "keyed": self.is_keyed}
            session.call("record_root", awaited=call)

    def assign_placeholders(self, results: Sequence[ChildResult], only: Sequence[str] = ()) -> None:
        self.results = results
        for name in only or self.names:
            if name not in self.inputs:
                self.namespace[name] = list(results) if self.is_sweep else results[0]
            self._assigned[name] = self.namespace.get(name)

    def load_values(self, collected: Sequence[ChildResult]) -> None:
        """Load the values of `collected` into the variables that the user has not reassigned."""
        updates = {result.id: result for result in collected}
        if not any(result.id in updates for result in self.results):
            return
        self.results = [updates.get(result.id, result) for result in self.results]
        loaded = [(result, self._extract_values(result)) for result in self.results]
        missing = {
            name: results
            for name in self._assigned
            if (results := [result for result, values in loaded if name not in values])
        }
        for name, previous in self._assigned.items():
            if self.namespace.get(name) is not previous or (name in self.inputs and missing):
                continue
            column = [values.get(name, result) for result, values in loaded]
            self.namespace[name] = self._assigned[name] = column if self.is_sweep else column[0]
            if name in self.inputs and all(_is_equal(previous, value) for value in column):
                print(
                    f"-o {name}: the child did not change this variable. To load another value, "
                    f"assign it: `{name} = ...`.",
                    file=sys.stderr,
                )
        if missing:
            distinct = {result.id: result for results in missing.values() for result in results}
            self._report_missing(list(missing), list(distinct.values()))

    def _extract_values(self, result: ChildResult) -> dict[str, Any]:
        """Return the variables that `result` provides."""
        if result.status != "completed" or not self.names:
            return {}
        if result.structured_output is None:
            has_agent_text = result.backend not in ("code", "notebook") and result.response
            return {self.names[0]: result.response} if has_agent_text else {}
        if self.is_keyed and _RESULT_FILE in result.artifacts:
            return {}
        value = result.value
        is_mapping = self.is_keyed and isinstance(value, dict)
        if is_mapping and [*value] == [*self.names, LAST_VALUE]:
            name, last_value, originals = self.names[0], value[LAST_VALUE], self._input_values
            is_changed = name in originals and not _is_equal(originals[name], value[name])
            return {name: value[name] if is_changed or last_value is None else last_value}
        if is_mapping and (len(self.names) > 1 or [*value] == [*self.names]):
            return dict(value)
        return {self.names[0]: value} if len(self.names) == 1 else {}

    def _report_missing(self, names: Sequence[str], results: Sequence[ChildResult]) -> None:
        first = next((result for result in results if result.status != "running"), results[0])
        cause = self._describe_cause(first)
        message = text.format_line(f"No value for {', '.join(names)}: {first.name!r} {cause}.")
        if len(results) > 1:
            message += f" {len(results):,} of {len(self.results):,} children have none."
        if retained := [name for name in self.names if name in self.inputs]:
            message += f" {', '.join(retained)} still holds the input."
            if first.status != "running":
                raise Conflict(f"{message}\n{text.escape_controls(first.error or '')}".rstrip())
        else:
            message += " The variable holds the child's result instead."
        print(message, file=sys.stderr)

    def _describe_cause(self, result: ChildResult) -> str:
        if result.status == "running":
            return "is still running (%collect loads its value)"
        if result.status != "completed":
            return "failed" if result.status == "failed" else "was stopped"
        if _RESULT_FILE in result.artifacts:
            return f"wrote a {_RESULT_FILE}, which replaces its variables. Rename that file"
        if result.structured_output is None and result.warnings:
            return f"gave none. {' '.join(result.warnings).removesuffix('.')}"
        if not self.is_keyed:
            return "gave none"
        fallback = ", and its last statement has no value" if len(self.names) == 1 else ""
        return f"has no such variable{fallback}. Assign it in the cell"


def _is_equal(left: Any, right: Any) -> bool:
    if type(left) is not type(right):
        return False
    if hasattr(left, "equals"):
        return bool(left.equals(right))
    try:
        comparison = left == right
        return bool(comparison.all() if hasattr(comparison, "all") else comparison)
    except ValueError:  # Arrays of different shapes, or arrays inside a container.
        return False


def read_recorded_calls(session: Session) -> list[dict[str, Any]]:
    """Return the run's `%delegate` calls that had a name or `-o`, the latest first."""
    entries = [] if session.in_child else session.transcript(session.id)
    return [entry.data for entry in reversed(entries) if entry.kind == "awaited"]


def restore_variables(
    session: Session, namespace: dict[str, Any], collected: Sequence[ChildResult]
) -> Iterator[OutputVariables]:
    """Yield the `-o` variables of `collected` that are not in `namespace`, as after a restart."""
    collected_ids = {result.id for result in collected}
    defined_names = set(namespace)
    for call in read_recorded_calls(session):
        lost_names = [name for name in call["variables"] if name not in defined_names]
        defined_names.update(lost_names)  # Only the latest call that names a variable assigns it.
        child_ids: list[str] = call["children"]
        if lost_names and collected_ids.intersection(child_ids):
            outputs = OutputVariables(namespace, call["variables"], (), call["many"], call["keyed"])
            outputs.assign_placeholders(session.collect(child_ids, timeout=0), only=lost_names)
            yield outputs
