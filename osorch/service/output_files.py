"""Selects the files that a child left in its workspace, and moves them into the store."""

import errno
import os
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from osorch.contracts import limits
from osorch.contracts.errors import BackendError
from osorch.contracts.transcript import Entry, list_cells
from osorch.formats.filenames import is_utf8
from osorch.guest.values import SUFFIXES
from osorch.rules.output_globs import format_skipped_output, match_glob
from osorch.store.artifacts import ArtifactMetadata
from osorch.store.objects import ObjectStore, StoredObject


@dataclass
class OutputSelection:
    filenames: list[str] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)
    """One for each glob that matches nothing."""
    warnings: list[str] = field(default_factory=list)


def select_outputs(
    workspace: Path, globs: Sequence[str] | None, required: Collection[str] = ()
) -> OutputSelection:
    """A glob without wildcards that names a directory selects it as one artifact."""
    selection, matched_globs = OutputSelection(), set[str]()
    whole_directories = {glob.removeprefix("./").rstrip("/") for glob in globs or ()}
    prefixes = [""] if workspace.is_dir() else []
    while prefixes:
        prefix = prefixes.pop()
        if prefix.count("/") > (max_depth := limits.FOLDER_DEPTH):
            raise BackendError(f"The child's directories nest over {max_depth} deep.", "limit")
        with os.scandir(workspace / prefix) as iterator:
            entries = sorted(iterator, key=lambda entry: entry.name)
        for entry in entries:
            filename, is_directory = prefix + entry.name, entry.is_dir(follow_symlinks=False)
            if is_directory and filename not in whole_directories:
                prefixes.append(filename + "/")
                continue
            matches = {glob for glob in globs or () if match_glob(glob, filename)}
            if globs is not None and not matches and filename not in required:
                continue
            if not (is_utf8(filename) and (is_directory or entry.is_file(follow_symlinks=False))):
                selection.warnings.append(format_skipped_output(filename))
                continue
            matched_globs |= matches
            selection.filenames.append(filename)
            if len(selection.filenames) > limits.ARTIFACTS_PER_CHILD:
                raise BackendError(
                    f"The child left over {limits.ARTIFACTS_PER_CHILD} files. Name their directory "
                    "in `outputs` to keep it as one artifact, or write scratch files to $TMPDIR.",
                    "limit",
                )
    unmatched = (glob for glob in globs or () if glob not in matched_globs)
    selection.errors = [f"No file matches the declared output {glob!r}." for glob in unmatched]
    return selection


def move_outputs(
    objects: ObjectStore, workspace: Path, filenames: Sequence[str]
) -> list[StoredObject]:
    """The child's processes must have ended."""
    stored = {}
    # Directories are copied, and may contain a link. They go first, to fail with nothing moved.
    for filename in sorted(filenames, key=lambda name: not (workspace / name).is_dir()):
        try:
            stored[filename] = objects.move_in(workspace / filename, filename)
        except OSError as error:
            if error.errno != errno.ELOOP:
                raise
            raise BackendError(
                f"{filename}/{error.filename} is a link, which a directory artifact cannot hold. "
                f"Copy the file there, or keep the other files with {filename + '/**'!r}.",
                "outputs",
            ) from None
    return [stored[filename] for filename in filenames]


def get_value_formats(entries: Sequence[Entry]) -> dict[str, str]:
    """Return the format of each file that holds a captured frame or array."""
    return {**(cell.formats or {}) for cell in list_cells(entries)}


def build_metadata(filenames: Sequence[str], entries: Sequence[Entry]) -> list[ArtifactMetadata]:
    """Credit each file to the entry that last wrote it, or else to the last cell."""
    formats = get_value_formats(entries)
    writers: dict[str, Entry] = {}
    last_cell: Entry | None = None
    for entry in entries:
        if entry.kind == "cell":
            last_cell = entry
            for filename in [*entry.data.files, *(entry.data.formats or ())]:
                writers[filename] = writers[filename.partition("/")[0]] = entry
        elif entry.kind == "authored":
            writers[entry.data.filename] = entry
    metadata = []
    for filename in filenames:
        writer, value_format = writers.get(filename, last_cell), formats.get(filename)
        metadata.append(
            ArtifactMetadata(
                name=filename.removesuffix(SUFFIXES[value_format]) if value_format else filename,
                origin="authored" if writer and writer.kind == "authored" else "computed",
                format=value_format,
                cell=writer.number if writer else None,
            )
        )
    return metadata
