"""`osorch.notebook.Child`: supplies a child notebook's inputs, and checks its results.

Python kernels import it. Others run `python -m osorch.notebook` once per method call.
"""

import ast
import contextlib
import json
import os
import shutil
import sys
import tempfile
import traceback
from pathlib import Path
from typing import Any

from osorch.client.exported.export_search import EXPORT_VARIABLE, find_export
from osorch.client.frontend import get_shell
from osorch.contracts.errors import InvalidRequest, OsorchError
from osorch.contracts.manifest import ArtifactRecord
from osorch.formats import files
from osorch.formats.exports import check_artifact, load_manifest
from osorch.formats.programs import RESULT_FILE, select_result_source
from osorch.guest import seeding, values
from osorch.guest.cells import CellMonitor
from osorch.kernels.capture import read_captured
from osorch.kernels.workspace import Workspace
from osorch.provenance.compare.comparison import HASH_MISMATCH_MESSAGE, compare_json, compare_paths
lazy from osorch.client.connection import install_transport
lazy from osorch.client.exported.recorded_transport import RecordedTransport

_CAPTURE_FILE, _RESULT_VALUE_FILE = ".osorch-value", ".osorch-result"


class ChildNotebookRunner:
    """Archived notebooks call the public methods, so their names and parameters never change."""

    seed_generators = staticmethod(seeding.seed_generators)
    load_value = staticmethod(values.load)

    def __init__(self, export_id: str, session_id: str, workspace: Path | None = None) -> None:
        self._directory = find_export(export_id)
        self._manifest = load_manifest(self._directory)
        self._artifacts = {artifact.id: artifact for artifact in self._manifest.artifacts}
        [self._session] = (child for child in self._manifest.children if child.id == session_id)
        self._workspace = workspace or Path(tempfile.mkdtemp(prefix="osorch-"))

    def start(self) -> None:
        """Copy the initial inputs to the workspace, and make it the working directory."""
        self._workspace.mkdir(exist_ok=True)
        for binding in self._session.inputs:
            self._copy_input(self._artifacts[binding.artifact_id], binding.filename)
        os.environ[EXPORT_VARIABLE] = str(self._directory)
        os.chdir(self._workspace)
        if shell := get_shell():
            sys.path.insert(0, str(self._workspace))
            self._monitor = CellMonitor(shell)
            shell.input_transformers_cleanup.append(self._skip_after_exit)
            shell.register_magic_function(self._run_fallible_cell, "cell", "osorch_may_fail")
            shell.register_magic_function(self._run_captured_cell, "cell", "osorch_value")
            if any(step.kind == "delegate" and step.from_kernel for step in self._session.steps):
                install_transport(RecordedTransport(self._directory, self._manifest, self._session))
            self._initial_variables = set(shell.user_ns) | {"_osorch"}

    def _skip_after_exit(self, lines: list[str]) -> list[str]:
        """`sys.exit(0)` ends the child's code, and the check must still run."""
        has_exited = self._monitor.has_exited and not self._session.agent
        return ["pass\n"] if has_exited and "_osorch" not in "".join(lines) else lines

    def _copy_input(self, artifact: ArtifactRecord, filename: str) -> None:
        if not artifact.path or check_artifact(self._directory, artifact):
            raise InvalidRequest(
                f"The export lacks the input {artifact.name!r}. Use plan.ipynb or `osorch rerun`, "
                "which compute it or take it as --input."
            )
        target = self._workspace / filename
        target.parent.mkdir(parents=True, exist_ok=True)
        copy = shutil.copytree if artifact.kind == "folder" else shutil.copy
        copy(self._directory / artifact.path, target)

    def receive(self, index: int) -> None:
        """Execute the `authored` or `input` step at `index`."""
        step = self._session.steps[index]
        if step.kind != "input" and step.kind != "authored":
            raise InvalidRequest(f"Step {index} is of kind {step.kind!r}, which receives no file.")
        files.remove_beneath(self._workspace, step.filename)
        if step.kind == "input":
            self._copy_input(self._artifacts[step.artifact_id], step.filename)
        elif step.artifact_id:
            files.write_beneath(self._workspace, step.filename, step.source.encode())

    def forget_variables(self) -> None:
        """Execute a `restart` step."""
        namespace = get_shell().user_ns
        for name in namespace.keys() - self._initial_variables:
            del namespace[name]
        os.chdir(self._workspace)

    def _run_fallible_cell(self, line: str, cell: str) -> None:
        """Keep a failing cell's side effects, without the error that would stop papermill."""
        try:
            _evaluate_cell(cell)
        except (Exception, SystemExit) as error:
            if isinstance(error, SystemExit) and not error.code:
                raise
            message = "".join(traceback.format_exception_only(error))
            print(f"This cell failed, as it may: {message}", end="")

    def _run_captured_cell(self, line: str, cell: str) -> Any:
        if (value := _evaluate_cell(cell)) is not None:
            values.write_value(value, str(self._workspace / _CAPTURE_FILE))
            self.take(int(line))
        return value

    def take(self, index: int) -> None:
        """Convert the value that the cell at `index` captured to files and a result."""
        stem, step = self._workspace / _CAPTURE_FILE, self._session.steps[index]
        if stem.exists():
            captured = read_captured(stem, Workspace(self._workspace))
            stem.unlink()
            if step.kind == "cell" and step.result:
                (self._workspace / _RESULT_VALUE_FILE).write_text(json.dumps(captured.value))

    def check(self) -> None:
        """Print a verdict per result. Raise OsorchError if one is different or missing."""
        if shell := get_shell():
            with contextlib.suppress(ValueError):  # This cell may be run twice.
                shell.input_transformers_cleanup.remove(self._skip_after_exit)
        comparison = compare_json(self._session.structured_output, self._read_result())
        checks: list[tuple[str, str, list[str]]]
        checks = [("structured output", comparison.verdict, comparison.differences)]
        for artifact in map(self._artifacts.__getitem__, self._session.artifact_ids):
            checks.append((artifact.filename, *self._compare_artifact(artifact)))
        report = "\n".join(
            "\n  ".join([f"{name}: {verdict}", *differences])
            for name, verdict, differences in checks
        )
        if any(verdict in ("different", "missing") for _, verdict, _ in checks):
            raise OsorchError(f"The results are not the recorded ones.\n{report}")
        print(report)

    def _read_result(self) -> Any:
        session = self._session
        paths = {
            "value": self._workspace / _RESULT_VALUE_FILE,
            "file": self._workspace / RESULT_FILE,
        }
        # An extracted input may contain the result file of an earlier run.
        is_input = any(
            binding.filename == RESULT_FILE
            or (binding.extracted and session.structured_output is None)
            for binding in session.inputs
        )
        source = select_result_source(
            is_agent=session.agent,
            has_value=paths["value"].exists(),
            has_result_file=paths["file"].exists() and not is_input,
        )
        return source and json.loads(paths[source].read_bytes())

    def _compare_artifact(self, artifact: ArtifactRecord) -> tuple[str, list[str]]:
        name, path = artifact.filename, self._workspace / artifact.filename
        if not path.exists():
            # SQLite leaves these beside a read-only database, and here the copy may be writable.
            is_sidecar = name.endswith("-shm") or (name.endswith("-wal") and not artifact.size)
            return "removed by SQLite" if is_sidecar else "missing", []
        if artifact.origin == "authored":
            return "copied", []
        if files.hash_untrusted_path(path) == artifact.sha256:
            return "identical", []
        if not artifact.path or check_artifact(self._directory, artifact):
            return "different", [HASH_MISMATCH_MESSAGE]
        comparison = compare_paths(self._directory / artifact.path, path, name)
        return comparison.verdict, comparison.differences


def _evaluate_cell(cell: str) -> Any:
    """Execute `cell` in the notebook's namespace, and return its last expression's value."""
    shell = get_shell()
    source = shell.transform_cell(cell)
    tree, filename = ast.parse(source), shell.compile.cache(source)
    last = tree.body[-1] if tree.body else None
    if not isinstance(last, ast.Expr):
        exec(compile(tree, filename, "exec"), shell.user_ns)
        return None
    exec(compile(ast.Module(tree.body[:-1], []), filename, "exec"), shell.user_ns)
    return eval(compile(ast.Expression(last.value), filename, "eval"), shell.user_ns)


def run_command(
    export_id: str, session_id: str, directory: str, workspace: str, method: str, *indexes: str
) -> None:
    """Call one method. The search for the export starts in `directory`."""
    os.chdir(directory)
    try:
        runner = ChildNotebookRunner(export_id, session_id, Path(workspace))
        getattr(runner, method)(*map(int, indexes))
    except OsorchError as error:
        sys.exit(str(error))
