"""Tells the files that a child extracted from its .zip inputs apart from its outputs."""

import hashlib
import stat
import zipfile
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import cast

from osorch.contracts.errors import InvalidRequest
from osorch.contracts.records import Spec
from osorch.contracts.transcript import DirectoryChanges, Entry, list_cells
from osorch.formats import files
from osorch.formats.filenames import is_utf8
from osorch.kernels.file_changes import walk_subtree
from osorch.service.artifact_service import ArtifactService, get_path

_ARCHIVE_ERRORS = (zipfile.BadZipFile, zlib.error, OSError, ValueError, RuntimeError, EOFError)


def list_archives(artifacts: ArtifactService, spec: Spec) -> list[Path]:
    bindings = (binding for binding in spec.inputs if binding.extracted)
    return [get_path(artifacts.get_artifact(binding.artifact_id)) for binding in bindings]


def iterate_members(archives: Sequence[Path]) -> Iterator[tuple[zipfile.ZipFile, zipfile.ZipInfo]]:
    """A damaged archive has no members."""
    for path in archives:
        with suppress(*_ARCHIVE_ERRORS), zipfile.ZipFile(path) as archive:
            yield from ((archive, member) for member in archive.infolist())


def find_unchanged(
    archives: Sequence[Path], workspace: Path, entries: Sequence[Entry], only: str | None = None
) -> list[str]:
    """Return the extracted files that no cell wrote again and that equal their members."""
    write_counts = Counter([*cell.files for cell in list_cells(entries)])
    unchanged = []
    for archive, member in iterate_members(archives):
        name = member.filename
        # The other methods decompress a block whole, however large the result is.
        is_bounded = member.compress_type in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
        if is_bounded and write_counts[name] < 2 and only in (None, name) and not member.is_dir():
            with suppress(InvalidRequest, *_ARCHIVE_ERRORS):
                content = files.hash_content(files.FileSource(name, workspace))
                if content.size == member.file_size:
                    with cast(zipfile.ZipExtFile, archive.open(member)) as file:
                        if hashlib.file_digest(file, "sha256").hexdigest() == content.sha256:
                            unchanged.append(name)
    return unchanged


def find_directory_changes(
    archives: Sequence[Path], workspace: Path, spec: Spec
) -> DirectoryChanges:
    member_kinds = {
        member.filename.rstrip("/"): _get_kind(member.external_attr >> 16)
        for _, member in iterate_members(archives)
    }
    kinds = {name: _get_kind(status.st_mode) for name, _, status in walk_subtree(workspace, "")}
    # Closing the kernel removed the inputs, and their directories if that left them empty.
    input_paths = [Path(binding.filename) for binding in spec.inputs]
    staged = {*map(str, (path, *path.parents)) for path in input_paths}
    removed = {
        name
        for name, (is_directory, is_sticky) in member_kinds.items()
        if name not in staged
        and kinds.get(name) not in ((is_directory, is_sticky), (is_directory, True))
    }
    created = (kinds.keys() - member_kinds) | (kinds.keys() & removed)
    return DirectoryChanges(
        removed=sorted(removed),
        created_directories=sorted(name for name in created if kinds[name][0] and is_utf8(name)),
    )


def _get_kind(mode: int) -> tuple[bool, bool]:
    """A file that has lost its member's sticky bit was removed and then created again."""
    return stat.S_ISDIR(mode), bool(mode & stat.S_ISVTX)
