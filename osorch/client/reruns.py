"""Requests a rerun of an export from a host, and formats the result."""

import os
import socket
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any, TypedDict, cast

lazy from jupyter_core.paths import jupyter_data_dir

from osorch.client import text, wire
from osorch.client.environment import capture_environment
from osorch.client.transport import create_transport
from osorch.contracts.discovery import STORE_DIRECTORY, find_project
from osorch.contracts.errors import InvalidRequest
from osorch.contracts.results import ResultOrigin
from osorch.formats.text import truncate_middle

REPRODUCED_VERDICTS = ("identical", "equivalent")
_MAX_DETAIL_LINES = 8
_MAX_ENVIRONMENT_LINES = 20


# These describe the JSON of `RerunResult`, a pydantic model that the SDK must not import.
class ArtifactComparisonData(TypedDict):
    artifact: str | None
    filename: str
    verdict: str
    differences: list[str]


class ChildComparisonData(TypedDict):
    session: str
    name: str
    executed: bool
    verdict: str
    reason: str | None
    differences: list[str]
    artifacts: list[ArtifactComparisonData]
    structured_output: Any
    structured_output_origin: ResultOrigin | None
    response_stale: bool
    unsupported_numbers: list[str]


class RerunData(TypedDict):
    of: str
    path: str
    parameters: dict[str, Any]
    inputs: dict[str, str]
    tolerance: dict[str, float]
    children: list[ChildComparisonData]
    skipped: dict[str, str]
    environment_differences: list[str]
    warnings: list[str]


def rerun(
    path: str | os.PathLike[str],
    parameters: Mapping[str, Any] | None = None,
    inputs: Mapping[str, str | os.PathLike[str]] | None = None,
    *,
    output: str | os.PathLike[str] | None = None,
    project: str | os.PathLike[str] | None = None,
    **options: Any,
) -> RerunData:
    """Execute an export again, and return each child's verdict as JSON data.

    With changed `parameters` or `inputs`, only what depends on them is executed. The `options` are
    `tolerance`, `allow_network`, `fresh_env` and `kernels`.
    """
    export = Path(wire.to_absolute_path(path)).resolve()
    if export.is_file() and export.suffix.lower() != ".zip":
        export = export.parent
    if not (export.is_file() or (export / "manifest.json").exists()):
        raise InvalidRequest(f"{path} is not an export. Pass its directory or .zip.")
    default_output = None if output else _create_output_directory(export)
    fields = {
        "path": str(export),
        "output": wire.to_absolute_path(output or default_output or ""),
        "parameters": wire.encode_value(dict(parameters or {})),
        "inputs": {name: wire.to_absolute_path(file) for name, file in (inputs or {}).items()},
        "environment": capture_environment(),
    }
    try:
        transport = create_transport(_select_project(export, project))
        return cast(RerunData, transport.call("rerun", fields | options))
    finally:
        if default_output and default_output.is_dir() and not any(default_output.iterdir()):
            default_output.rmdir()


def _create_output_directory(export: Path) -> Path:
    """Create a directory beside the export, so that a concurrent rerun selects another."""
    stem = export.stem if export.is_file() else export.name
    for parent in (export.parent, Path.cwd()):
        if os.access(parent, os.W_OK) and not parent.is_relative_to(export):
            for number in count(1):
                directory = parent / f"{stem[:200]}-rerun{f'-{number}' * (number > 1)}"
                with suppress(FileExistsError):
                    directory.mkdir()
                    return directory
    raise InvalidRequest(f"Cannot write beside {export}. Pass another path with --output.")


def _select_project(export: Path, project: str | os.PathLike[str] | None) -> Path:
    """Return the nearest project, else the user's project for reruns. Never one in the export."""
    directory = Path(project).resolve() if project else find_project(Path.cwd())
    if directory.is_relative_to(export) or not (project or (directory / STORE_DIRECTORY).is_dir()):
        directory = Path(jupyter_data_dir(), "osorch", "reruns", socket.gethostname())
        (directory / STORE_DIRECTORY).mkdir(mode=0o700, parents=True, exist_ok=True)
    return directory


def parse_assignments(arguments: Iterable[str], option: str) -> dict[str, str]:
    assignments: dict[str, str] = {}
    for argument in arguments:
        # Either side may contain "=", so prefer a split whose right side is an existing path.
        indexes = (index for index, character in enumerate(argument) if character == "=")
        splits = [(argument[:index], argument[index + 1 :]) for index in indexes]
        splits.sort(key=lambda split: not os.path.exists(os.path.expanduser(split[1])))
        name, value = splits[0] if splits else ("", "")
        if not (name and value):
            syntax = "OLD=NEW" if option == "--kernel" else "NAME=FILE"
            raise InvalidRequest(f"{option} takes {syntax}, not {argument!r}.")
        if name in assignments:
            raise InvalidRequest(f"{option} names {name!r} twice. Keep one.")
        assignments[name] = value
    return assignments


def iter_details(child: ChildComparisonData) -> Iterator[str]:
    """Yield the lines that explain a child's verdict."""
    yield from truncate_middle(child["reason"] or "", 2000).strip().splitlines()
    yield from child["differences"][:_MAX_DETAIL_LINES]
    changed = [item for item in child["artifacts"] if item["verdict"] not in ("identical", "stale")]
    for artifact in changed[:_MAX_DETAIL_LINES]:
        yield f"{artifact['filename']}: {artifact['verdict']}"
        yield from (f"  {line}" for line in artifact["differences"][:_MAX_DETAIL_LINES])
    if len(changed) > _MAX_DETAIL_LINES:
        yield f"and {len(changed) - _MAX_DETAIL_LINES} more files"
    if child["structured_output_origin"] == "typed":
        yield "Its result was typed, not computed."
    if child["response_stale"]:
        yield "Its prose is stale: the agent wrote it about other data."
    if child["unsupported_numbers"]:
        yield f"Unsupported in its prose: {', '.join(child['unsupported_numbers'])}"


def format_summary(result: RerunData, *, include_details: bool = True) -> str:
    children, rows, lines = result["children"], [], []
    for child in children:
        execution = "executed" if child["executed"] else "not executed"
        rows.append((text.format_line(child["name"], 60), child["verdict"], execution))
    for child, row in zip(children, text.format_table(rows).splitlines(), strict=True):
        lines += [row, *(f"    {line}" for line in iter_details(child) if include_details)]
    for name, reason in result["skipped"].items():
        lines.append(f"{text.format_line(name, 60)}: skipped. {reason}")
    if differences := result["environment_differences"]:
        lines += ["", "The environment differs from the recorded one:"]
        lines += [f"    {line}" for line in differences[:_MAX_ENVIRONMENT_LINES]]
        if (omitted_count := len(differences) - _MAX_ENVIRONMENT_LINES) > 0:
            lines.append(f"    and {omitted_count} more, listed by --json")
    lines += [f"Warning: {warning}" for warning in result["warnings"]]
    verdicts = Counter(child["verdict"] for child in children)
    executed_count, tolerance = sum(child["executed"] for child in children), result["tolerance"]
    counts = text.format_state_counts(verdicts)
    lines += ["", f"{executed_count} of {len(children)} executed: {counts}."]
    if not executed_count and verdicts.keys() == {"identical"}:
        lines += ["The values equal the recorded ones, so nothing was checked. Omit them to check."]
    if verdicts["equivalent"]:
        lines.append(
            f"Equivalent means equal as data, within {tolerance['relative']:g} (relative) "
            f"plus {tolerance['absolute']:g} (absolute)."
        )
    return text.escape_controls("\n".join([*lines, f"The result is an export: {result['path']}"]))
