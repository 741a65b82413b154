"""`osorch.notebook.Plan`: reruns an export from its `plan.ipynb`."""

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

lazy from IPython.display import Image, display

from osorch.client import reruns, text
from osorch.client.exported.export_search import find_export
from osorch.contracts.errors import InvalidRequest, OsorchError
from osorch.formats.exports import load_manifest
from osorch.formats.manifest_graph import get_parameters
from osorch.formats.text import truncate_middle

_NON_PARAMETER = re.compile(r"_+|_i+|_i?\d+|_exit_code|__\w+__|osorch_plan|PAPERMILL_\w+_PATH")
_FIGURE_SUFFIXES = (".png", ".jpg", ".jpeg")
_MAX_FIGURE_BYTES = 5_000_000


class PlanNotebookRunner:
    """Created at the end of the parameters cell. A variable assigned after that is a change."""

    result: reruns.RerunData
    """Set by `run`."""

    def __init__(self, export_id: str, variables: dict[str, Any], children: Sequence[str]) -> None:
        self._export_id, self._variables = export_id, variables
        self._initial_names = set(variables)
        # These namespaces make papermill's `-p CHILD.NAME VALUE` a valid assignment.
        self._namespaces = {name: SimpleNamespace() for name in children}
        variables.update(self._namespaces)

    def _find_changes(self, recorded: Mapping[str, Any]) -> dict[str, Any]:
        changes: dict[str, Any] = {}
        for name, value in list(self._variables.items()):
            if name in self._namespaces and value is self._namespaces[name]:
                changes |= {f"{name}.{key}": item for key, item in vars(value).items()}
            elif name in recorded:
                if value is not ... and repr(value) != repr(recorded[name]):
                    changes[name] = value
            elif name not in self._initial_names and not _NON_PARAMETER.fullmatch(name):
                changes[name] = value  # The host rejects it, and lists the valid parameters.
        return changes

    def run(self) -> None:
        options = self._variables
        if not isinstance(allow_network := options["osorch_network"], bool):
            raise InvalidRequest(f"osorch_network is True or False, not {allow_network!r:.200}.")
        directory = Path(options["osorch_export"] or find_export(self._export_id))
        changes = self._find_changes(get_parameters(load_manifest(directory)))
        self.result = reruns.rerun(
            directory,
            changes | _parse_mapping("osorch_parameters", options["osorch_parameters"]),
            _parse_mapping("osorch_inputs", options["osorch_inputs"]),
            output=options["osorch_output"],
            allow_network=allow_network,
        )
        manifest = load_manifest(Path(self.result["path"]))
        self._comparisons = {child["session"]: child for child in self.result["children"]}
        self._sessions = {session.id: session for session in manifest.sessions}
        self._paths = {artifact.id: artifact.path for artifact in manifest.artifacts}
        print(reruns.format_summary(self.result, include_details=False))

    def show(self, session_id: str) -> None:
        """Print one child's verdict and results, and display its figures."""
        child, session = self._comparisons[session_id], self._sessions[session_id]
        execution = "executed" if child["executed"] else "not executed"
        lines = [f"{child['name']}: {child['verdict']} ({execution})", *reruns.iter_details(child)]
        if child["structured_output"] is not None:
            lines.append(json.dumps(child["structured_output"], ensure_ascii=False))
        if session.response and (session.agent or not session.stale):
            lines.append("Stale prose: " * child["response_stale"] + session.response.rstrip())
        print(text.escape_controls("\n".join(truncate_middle(line, 10_000) for line in lines)))
        for artifact in child["artifacts"]:
            path = self._paths.get(artifact["artifact"] or "")
            if path and path.lower().endswith(_FIGURE_SUFFIXES) and artifact["verdict"] != "stale":
                figure = Path(self.result["path"], path)
                if figure.is_file() and figure.stat().st_size < _MAX_FIGURE_BYTES:
                    display(Image(figure.read_bytes()))

    def conclude(self) -> None:
        """Raise OsorchError unless every child reproduced, or differs after a requested change."""
        has_changes = bool(self.result["parameters"] or self.result["inputs"])
        accepted = (*reruns.REPRODUCED_VERDICTS, *(["different"] if has_changes else []))
        failed = [child for child in self.result["children"] if child["verdict"] not in accepted]
        if failed:
            summary = reruns.format_summary(self.result | {"children": failed}).partition("\n\n")[0]
            if "--input " in summary:
                summary += "\nWith papermill, --input NAME=FILE is -p osorch_inputs NAME=FILE."
            outcome = "is not up to date" if has_changes else "did not reproduce"
            raise OsorchError(f"The study {outcome}:\n{summary}")
        print("Every result is up to date." if has_changes else "Every result was reproduced.")


def _parse_mapping(option: str, value: Any) -> dict[str, Any]:
    """`papermill -p` passes a string, which may be a JSON object or NAME=VALUE."""
    if isinstance(value, str) and not value.lstrip().startswith("{"):
        return reruns.parse_assignments([value], option)
    try:
        return dict(json.loads(value) if isinstance(value, str) else value)
    except ValueError, TypeError:
        raise InvalidRequest(f"{option}={value!r:.200} is not a dictionary.") from None
