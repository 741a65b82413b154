"""Determines a child's outcome: finds and checks its structured output, and stores its files."""

import asyncio
import json
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from osorch.contracts import limits
from osorch.contracts.errors import BackendError, InvalidRequest, OsorchError, find_cause
from osorch.contracts.execution import CapturedValue
from osorch.contracts.operations.table import Caller
from osorch.contracts.records import Outcome, Spec, build_child_result
from osorch.contracts.results import TERMINAL, Node, ResultInfo, ResultOrigin, State
from osorch.contracts.transcript import DecisionNote, Entry, MessageNote, list_cells
from osorch.formats import files
from osorch.formats.notebook_writer import build_executed_notebook, select_current_entries
from osorch.formats.programs import (
    RESULT_FILE,
    build_agent_program,
    list_artifact_ids,
    select_result_source,
)
from osorch.formats.text import truncate_middle
from osorch.guest.values import check_unicode
from osorch.rules import result_origin
from osorch.rules.cell_warnings import collect_warnings
from osorch.rules.nesting import exceeds_json_depth
from osorch.service import extracted_inputs, output_files
from osorch.service.artifact_service import ArtifactService, get_path, hide_paths
from osorch.service.lifecycle import ChildFailure, classify_error
from osorch.service.placements import Placements
from osorch.service.schemas import SchemaValidator
from osorch.service.session_kernel import Attempt
from osorch.store.artifacts import ArtifactMetadata
from osorch.store.codec import encode_json
from osorch.store.objects import StoredObject
from osorch.store.project import Store

_EXECUTED_NOTEBOOK = ArtifactMetadata("executed.ipynb", "record")
_MAX_FILE_WARNINGS = 20


@dataclass
class StructuredOutput:
    value: Any = None
    origin: ResultOrigin | None = None
    errors: list[str] = field(default_factory=list)
    """Why the value cannot be accepted."""
    warnings: list[str] = field(default_factory=list)


def build_rejection(errors: list[str]) -> BackendError:
    lines = "".join(f"\n  {error}" for error in errors)
    return BackendError(f"The structured output was rejected:{lines}", "output_schema")


def load_result(store: Store, caller: Caller, node: Node, *, payload: bool = True) -> ResultInfo:
    """Without `payload`, the result has only the cause of a failure."""
    if node.state not in TERMINAL or not (payload or node.state is State.FAILED):
        return build_child_result(node, Outcome(), [])
    outcome = store.sessions.get_outcome(node.id)
    if not payload:
        cause = outcome.error and find_cause(outcome.error)[:200]
        return build_child_result(node, Outcome(error=cause), [])
    notebook_ids = [outcome.notebook_id] if outcome.notebook_id else []
    artifacts = hide_paths(caller, store.artifacts.get_many(outcome.artifact_ids + notebook_ids))
    notebook = artifacts.pop() if notebook_ids else None
    return build_child_result(node, outcome, artifacts, notebook)


@dataclass
class Outcomes:
    store: Store
    artifacts: ArtifactService
    placements: Placements
    schemas: SchemaValidator

    async def build_outcome(
        self, attempt: Attempt, failure: ChildFailure | None, *, is_aborted: bool
    ) -> tuple[Outcome, ChildFailure | None]:
        """Store what the child produced, however it ended, and check it against its contract."""
        node, redact = attempt.node, self.store.redactor
        outcome = Outcome(warnings=attempt.warnings, kernel=attempt.kernel.record)
        if attempt.response:
            outcome.response = truncate_middle(redact(attempt.response), limits.RESPONSE_CHARACTERS)
        if not (failure or is_aborted):
            output = await self.find_output(attempt)
            outcome.warnings += output.warnings
            if output.errors:
                failure = classify_error(build_rejection(output.errors))
            else:
                outcome.structured_output = output.value
                outcome.structured_output_origin = output.origin
        if attempt.spec.request.output_schema is not None:
            outcome.structured_output_satisfied = not (failure or is_aborted)
        if not (attempt.kernel.record or attempt.workspace.exists()):
            return outcome, failure  # No kernel ever started, so there is nothing to store.
        entries = select_current_entries(node, self.store.transcripts.list_entries(node.id))
        outcome.warnings += map(redact, collect_warnings(entries, attempt.notebook))
        if node.agent:
            await self._check_response(attempt, entries, outcome)
        try:
            if not (is_aborted or attempt.lost_files):
                await self._record_directory_changes(attempt, entries)
            errors = await self._store_files(attempt, entries, outcome)
        except (OsorchError, OSError) as error:
            kind, message = classify_error(error)
            message += f" Its files are still in {attempt.workspace}."
            return outcome, failure or ChildFailure(kind, message)
        return outcome, failure or (ChildFailure("outputs", " ".join(errors)) if errors else None)

    async def _record_directory_changes(self, attempt: Attempt, entries: Sequence[Entry]) -> None:
        spec, cells = attempt.spec, list_cells(entries)
        archives = extracted_inputs.list_archives(self.artifacts, spec)
        # Otherwise a missing file may never have been extracted, or selected.
        if archives and cells and cells[0].status == "ok" and spec.request.outputs is None:
            changes = await asyncio.to_thread(
                extracted_inputs.find_directory_changes, archives, attempt.workspace, spec
            )
            if changes.removed or changes.created_directories:
                attempt.kernel.record_entry(changes)

    async def _store_files(
        self, attempt: Attempt, entries: Sequence[Entry], outcome: Outcome
    ) -> list[str]:
        """Add the artifacts to `outcome`, and return an error for each missing output."""
        node, workspace, objects = attempt.node, attempt.workspace, self.store.objects
        digest = outcome.kernel.environment if outcome.kernel else attempt.spec.environment
        environment = self.placements.get_environment(digest)
        archives = extracted_inputs.list_archives(self.artifacts, attempt.spec)

        def move_files() -> tuple[output_files.OutputSelection, list[StoredObject], StoredObject]:
            notebook = build_executed_notebook(node, entries, environment, attempt.notebook)
            for filename in extracted_inputs.find_unchanged(archives, workspace, entries):
                files.remove_beneath(workspace, filename)
            globs, values = attempt.spec.request.outputs, output_files.get_value_formats(entries)
            selection = output_files.select_outputs(workspace, globs, values)
            stored = output_files.move_outputs(objects, workspace, selection.filenames)
            text = self.store.redactor(json.dumps(notebook, ensure_ascii=False))
            stored_notebook = objects.write_bytes(text.encode(), _EXECUTED_NOTEBOOK.filename)
            files.remove_path(workspace)
            return selection, stored, stored_notebook

        async with self.artifacts.block_collection():
            selection, stored, stored_notebook = await asyncio.to_thread(move_files)
            register = self.store.artifacts.register_version
            metadata = output_files.build_metadata(selection.filenames, entries)
            for count, pair in enumerate(zip(stored, metadata, strict=True), 1):
                outcome.artifact_ids.append(register(node, *pair).id)
                if count % 200 == 0:
                    await asyncio.sleep(0)
            outcome.notebook_id = register(node, stored_notebook, _EXECUTED_NOTEBOOK).id
        outcome.warnings += selection.warnings[:_MAX_FILE_WARNINGS]
        return selection.errors

    async def check_value(self, spec: Spec, captured: CapturedValue) -> list[str]:
        """Return why `captured` cannot be the child's structured output."""
        if captured.problem:
            return [captured.problem]
        if exceeds_json_depth(captured.value):
            return [f"The result nests deeper than {limits.JSON_DEPTH} levels. Flatten it."]
        if len(encode_json(captured.value)) > (max_bytes := limits.STRUCTURED_OUTPUT_BYTES):
            return [f"The result is over {max_bytes} bytes. Return a frame or a file."]
        if (schema := spec.request.output_schema) is None:
            return []
        return await self.schemas.validate_value(schema, captured.value)

    async def find_output(self, attempt: Attempt) -> StructuredOutput:
        entries = self.store.transcripts.list_entries(attempt.node.id, "result")
        submissions = [entry.data for entry in entries if entry.kind == "result"]
        source = select_result_source(
            is_agent=bool(submissions),
            has_value=bool(submissions or attempt.captured),
            has_result_file=await self._has_result_file(attempt),
        )
        if source == "value" and submissions:  # It was checked when it was submitted.
            return StructuredOutput(submissions[-1].value, submissions[-1].origin)
        has_schema = attempt.spec.request.output_schema is not None
        origin: ResultOrigin = "computed"
        if source == "file":
            try:
                captured = await asyncio.to_thread(_read_result_file, attempt)
            except InvalidRequest as error:
                return StructuredOutput(errors=[str(error)])
            entries = self.store.transcripts.list_entries(attempt.node.id, "cell", "authored")
            [metadata] = output_files.build_metadata([RESULT_FILE], entries)
            origin = "typed" if metadata.origin == "authored" else "computed"
        elif attempt.captured:
            captured = attempt.captured
        else:
            code_hint = f"End the code in its value, or write {RESULT_FILE}."
            hint = "Call submit_result." if attempt.node.agent else code_hint
            return StructuredOutput(errors=[f"There is no structured output. {hint}"] * has_schema)
        if captured.problem and not has_schema:
            return StructuredOutput(warnings=[f"There is no structured output: {captured.problem}"])
        errors = await self.check_value(attempt.spec, captured)
        return StructuredOutput(captured.value, origin, errors)

    async def _has_result_file(self, attempt: Attempt) -> bool:
        is_input = any(binding.filename == RESULT_FILE for binding in attempt.spec.inputs)
        if is_input or not os.path.lexists(attempt.workspace / RESULT_FILE):
            return False
        if not (archives := extracted_inputs.list_archives(self.artifacts, attempt.spec)):
            return True
        entries = self.store.transcripts.list_entries(attempt.node.id, "cell")
        return not await asyncio.to_thread(
            extracted_inputs.find_unchanged, archives, attempt.workspace, entries, RESULT_FILE
        )

    async def classify_origin(
        self, expression: str, earlier_entries: Sequence[Entry], value: Any
    ) -> ResultOrigin:
        typed = await self._read_typed_texts(earlier_entries)
        classify = result_origin.classify_origin
        return await asyncio.to_thread(classify, expression, earlier_entries, value, typed)

    async def _check_response(
        self, attempt: Attempt, entries: Sequence[Entry], outcome: Outcome
    ) -> None:
        """Set the origin of a result file and the unsupported numbers in an agent's `outcome`."""
        child_ids = {entry.data.child_id for entry in entries if entry.kind == "input"}
        values = [
            child.structured_output
            for child in map(self.store.sessions.get_outcome, filter(None, child_ids))
            if child.structured_output_origin == "computed"
        ]
        has_submitted = any(entry.kind == "result" for entry in entries)
        if outcome.structured_output_origin == "computed" and not has_submitted:
            expression, value = f"open({RESULT_FILE!r})", outcome.structured_output
            origin = await self.classify_origin(expression, entries, value)
            outcome.structured_output_origin = origin
            values += [value] if origin == "computed" else []
        request = attempt.spec.request
        supplied = [request.task, request.context_summary, request.parameters]
        for entry in entries:
            if isinstance(note := entry.data, DecisionNote):
                supplied += [entry.text, note.answer]
            elif isinstance(note, MessageNote) and note.sender_id == attempt.node.parent_id:
                supplied.append(entry.text)
        outcome.unsupported_numbers = await asyncio.to_thread(
            result_origin.find_unsupported_numbers,
            outcome.response or "",
            entries,
            inputs=supplied,
            values=values,
            authored_texts=await self._read_typed_texts(entries),
        )

    async def _read_typed_texts(self, entries: Sequence[Entry]) -> dict[str, str]:
        """Return, by artifact id, the authored files and typed results that the session had."""
        program = [step for step in build_agent_program(entries) if step.kind != "keep"]
        texts = {}
        for artifact in self.store.artifacts.get_many(list_artifact_ids(program)):
            if artifact.origin == "authored" and artifact.size <= limits.MIB:
                read_text = get_path(artifact).read_text
                texts[artifact.id] = await asyncio.to_thread(read_text, "utf-8", "replace")
            elif artifact.origin == "record" and artifact.format == "json":
                outcome = self.store.sessions.get_outcome(artifact.session_id)
                if outcome.structured_output_origin == "typed":
                    texts[artifact.id] = await asyncio.to_thread(
                        json.dumps, outcome.structured_output
                    )
        return texts


def _read_result_file(attempt: Attempt) -> CapturedValue:
    try:
        source = files.FileSource(RESULT_FILE, attempt.workspace)
        value = check_unicode(json.loads(source.read_bytes(limits.STRUCTURED_OUTPUT_BYTES)))
    except OSError as error:
        raise files.convert_os_error(error, RESULT_FILE) from None
    except (ValueError, RecursionError) as error:
        raise InvalidRequest(
            f"{RESULT_FILE} is not JSON ({error}). Write it with json.dump."
        ) from None
    return CapturedValue.model_construct(value=value)
