"""Commands that export a run, and verify, trace and rerun an export."""

import os
from dataclasses import asdict
from pathlib import Path

from osorch.client import lineage, reruns, wire
from osorch.client.cli.invocation import Invocation, accept_argument, accept_options
from osorch.client.cli.parameters import add_parameter_options, parse_parameters
from osorch.contracts.errors import InvalidRequest, NotFound
from osorch.formats.text import format_count
lazy from osorch.contracts.manifest import ArtifactRecord
lazy from osorch.formats import exports
lazy from osorch.formats.files import hash_untrusted_path

_accept_export = accept_argument("path", metavar="EXPORT", help="an export's directory or .zip")


@accept_argument("path", metavar="PATH", help="a new directory, or a .zip")
@accept_argument("children", nargs="*", metavar="CHILD", help="these and their sources")
@accept_argument("--run", metavar="ID", help="default: the newest run, or the children's")
@accept_argument("--withhold", metavar="NAME", action="append", help="export only its hash")
@accept_argument("--withhold-inputs", action="store_true", help="withhold the root's data")
def export(invocation: Invocation) -> None:
    """Write a run as a directory that anyone can verify and execute again, with no model."""
    options = invocation.options
    session = options.run or next(iter(options.children), None)
    root_id = invocation.get_node(session)["root_id"] if session else invocation.get_newest_run_id()
    fields = {
        "path": wire.to_absolute_path(options.path),
        "children": options.children or None,
        "withhold": options.withhold,
        "withhold_inputs": options.withhold_inputs,
    }
    summary = invocation.transport.call("export", fields, root_id)
    children = format_count(summary["children"], "child", "children")
    artifacts = format_count(summary["artifacts"], "artifact")
    lines = [f"Exported {children} and {artifacts} to {summary['path']}"]
    lines += [f"Withheld: {', '.join(summary['withheld'])}"] if summary["withheld"] else []
    lines += [f"Warning: {warning}" for warning in summary["warnings"]]
    invocation.print_output(summary, "\n".join(lines))


@_accept_export
def verify(invocation: Invocation) -> int:
    """Check every hash and link of an export. Nothing is executed, and no host is needed."""
    export_path = Path(wire.to_absolute_path(invocation.options.path))
    file_count, withheld = 0, []
    try:
        with exports.open_export_directory(export_path) as path:
            manifest = exports.load_manifest(path)
            violations = exports.verify_export(path, manifest)
        withheld = [artifact.name for artifact in manifest.artifacts if not artifact.path]
        file_count = 1 + len(manifest.files) + len(manifest.artifacts) - len(withheld)
    except exports.DamagedExport as error:
        violations = [exports.IntegrityViolation(error.path, error.reason)]
    lines = [*map(str, violations)] or [f"All {file_count:,} files and their links are intact."]
    lines += [f"Withheld, so not checked: {', '.join(withheld)}"] if withheld else []
    report = {"ok": not violations, "checked": file_count, "withheld": withheld}
    invocation.print_output(report | {"faults": [*map(asdict, violations)]}, "\n".join(lines))
    return 1 if violations else 0


@accept_argument("file", metavar="FILE", help="a file, or an artifact's name or id")
@accept_argument("--export", metavar="EXPORT", help="default: the export that contains FILE")
def why(invocation: Invocation) -> None:
    """Print the chain from an artifact back to the inputs, with each cell's source."""
    reference = invocation.options.file
    path = Path(wire.to_absolute_path(reference))
    exists = os.path.exists(path)
    path = path.resolve() if exists else Path(os.path.normpath(path))
    if exports.is_export(path):
        raise InvalidRequest(f"{reference} is a whole export. Name a file under its artifacts/.")
    try:
        digest = hash_untrusted_path(path) if exists else None
    except OSError as error:
        raise InvalidRequest(f"Cannot read {path}: {error}.") from None
    export_path = invocation.options.export or next(filter(exports.is_export, path.parents), None)
    if export_path:
        with exports.open_export_directory(Path(wire.to_absolute_path(export_path))) as directory:
            manifest = exports.load_manifest(directory)
        artifact = _find_artifact(manifest.artifacts, directory, path, digest, reference)
        trace = lineage.trace_lineage(manifest.model_dump(), artifact.id)
    else:
        reply = invocation.call("why", artifact=digest or reference)
        trace = lineage.trace_lineage(reply["manifest"], reply["artifact"])
    invocation.print_output({"chain": trace.chain}, trace)


def _find_artifact(
    artifacts: list[ArtifactRecord], directory: Path, path: Path, digest: str | None, reference: str
) -> ArtifactRecord:
    """Match by location in the export, else by content if `path` exists, else by `reference`."""
    by_path = {directory / artifact.path: artifact for artifact in artifacts if artifact.path}
    if digest and path in by_path and digest != by_path[path].sha256:
        raise InvalidRequest(f"{reference} has changed since it was exported, so it has no record.")
    matches = [by_path[parent] for parent in (path, *path.parents) if parent in by_path]
    if not matches and digest:
        matches = [artifact for artifact in artifacts if artifact.sha256 == digest]
    elif not matches:
        matches = [
            item
            for item in artifacts
            if reference in (item.id, item.name, item.filename, item.path)
        ]
    if not matches:
        raise NotFound(f"{reference} is not an artifact of the export. See its artifacts/.")
    if not digest and len({artifact.session_id for artifact in matches}) > 1:
        paths = ", ".join(artifact.path or artifact.id for artifact in matches[:10])
        raise InvalidRequest(f"Several artifacts are named {reference}. Choose one: {paths}.")
    return matches[-1]


@_accept_export
@accept_options(add_parameter_options)
@accept_argument("--input", metavar="NAME=FILE", action="append", help="new content for an input")
@accept_argument("-o", "--output", metavar="PATH", help="default: EXPORT-rerun, beside it")
@accept_argument("--rtol", type=float, metavar="X", help="relative tolerance (default 1e-9)")
@accept_argument("--atol", type=float, metavar="X", help="absolute tolerance (default 0)")
@accept_argument("--fresh-env", action="store_true", help="install and use recorded packages")
@accept_argument("--kernel", metavar="OLD=NEW", action="append", help="use another kernelspec")
@accept_argument("--allow-network", action="store_true", help="for the children that had it")
def rerun(invocation: Invocation) -> int:
    """Execute an export again, confined, and compare. With a change, only what depends on it."""
    options = invocation.options
    tolerance = {"relative": options.rtol, "absolute": options.atol}
    result = reruns.rerun(
        options.path,
        parse_parameters(options),
        reruns.parse_assignments(options.input, "--input"),
        output=options.output,
        project=options.project,
        tolerance={name: value for name, value in tolerance.items() if value is not None},
        allow_network=options.allow_network,
        fresh_env=options.fresh_env,
        kernels=reruns.parse_assignments(options.kernel, "--kernel"),
    )
    invocation.print_output(result, lambda: reruns.format_summary(result))
    verdicts = {child["verdict"] for child in result["children"]}
    return 0 if verdicts.issubset(reruns.REPRODUCED_VERDICTS) else 1
