"""Passes a project's files to a confined notebook, in the project's directory layout."""

import hashlib
import json
import os
import stat
import zipfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import filterfalse, islice
from pathlib import Path
from typing import Any

from osorch.client.papermill import project
from osorch.client.papermill.project import FILES_VARIABLE
from osorch.client.papermill.selection import MAX_FILES, FileSelection
from osorch.client.papermill.write_back import WriteBack, get_database_path
from osorch.contracts.errors import LimitExceeded
from osorch.contracts.limits import MIB
from osorch.formats import sqlite_files

ARCHIVE_NAME = ".papermill-folder.zip"
"""The input that holds the writable copies. A member's comment is its hash."""
MAX_COPIED_FILE_BYTES = 32 * MIB
"""A larger file is passed by reference, and is read-only."""
_MAX_COPIED_BYTES, _MAX_UNNAMED_BYTES = 512 * MIB, 8192 * MIB
# A private extra field of 20 digits. A zip file's own times have a resolution of 2 seconds.
_MTIME_FIELD_HEADER = b"os" + (20).to_bytes(2, "little")
_DIRECTORY_MTIME_NS = 10**18
_PYTHON_SETUP = """\
def _extract_files():
    import os, sys, zipfile

    with zipfile.ZipFile("{archive}") as archive:
        for member in archive.infolist():
            if not os.path.lexists(member.filename):
                os.chmod(archive.extract(member), member.external_attr >> 16 & 0o1777 | 0o600)
                os.utime(member.filename, ns=(int(member.extra[4:]),) * 2)
    root = globals()["{root_variable}"] = os.getcwd()
    sys.path += [os.path.normpath(os.path.join(root, name)) for name in {import_directories!r}]
    os.chdir({directory!r})
    os.environ["PWD"] = os.getcwd()
    get_ipython().execution_count = 1


_extract_files()
del _extract_files"""
# A glob over a directory that was copied in part would give a wrong result with no error.
# Names are hashed, because the source is exported and they may identify participants.
_LISTING_GUARD = """\
def _guard_listings(hashes):
    import functools, hashlib, os

    def is_marked(name):
        return hashlib.sha256(os.fsencode(name)).hexdigest()[:12] in hashes

    def wrap_listing(list_directory, root=os.getcwd()):
        @functools.wraps(list_directory)
        def list_whole_directory(path=None):
            if not isinstance(path, int):
                parts = os.path.relpath(os.fsdecode(path or "."), root).split("/")
                ancestors = ("/".join(parts[:count]) + "/" for count in range(1, len(parts) + 1))
                if is_marked("/".join(parts)) or any(map(is_marked, ancestors)):
                    raise RuntimeError(
                        f"The notebook did not receive all of {{path!r}}, because its code does "
                        "not name it. Name it and the other data in {variable}."
                    )
            return list_directory(path)

        return list_whole_directory

    os.listdir, os.scandir = wrap_listing(os.listdir), wrap_listing(os.scandir)


_guard_listings({hashes!r}.split())
del _guard_listings
"""
_R_SETUP = 'invisible(suppressWarnings(unzip("{archive}", overwrite = FALSE)))\nsetwd({directory})'


def select_files(
    cells: list[Any], language: str, root: Path, input_path: str, globs: Sequence[str] | None
) -> FileSelection:
    if globs is None and FILES_VARIABLE in os.environ:
        globs = [glob for glob in os.environ[FILES_VARIABLE].split(",") if glob]
    selection = FileSelection(Path.cwd(), root, selects_data=globs is None)
    selection.add_notebook(cells, language)
    if globs is not None:
        selection.add_globs(globs)
    # Above the notebook's directory is the rest of the project, most of it unrelated.
    elif Path.cwd() not in project.find_notebook_directory(Path.cwd(), input_path)[0].parents:
        _add_working_directory(selection)
    return selection


def _add_working_directory(selection: FileSelection) -> None:
    paths = list(islice(selection.list_tree(selection.working_directory), MAX_FILES + 1))
    sizes = _measure_files(selection.paths.union(paths))
    if _exceeds_limits(sizes) or sum(sizes[path] for path in paths) > _MAX_UNNAMED_BYTES:
        selection.warnings.append(
            f"{selection.working_directory} is too large to copy, so the notebook sees only the "
            f"paths that its code names. To choose others, set {FILES_VARIABLE}='data,*.csv'."
        )
    else:
        selection.paths.update(paths)


def _measure_files(paths: Iterable[Path]) -> dict[Path, int]:
    return {path: path.stat().st_size if path.is_file() else 0 for path in paths}


def _exceeds_limits(sizes: Mapping[Path, int]) -> bool:
    copied_bytes = sum(size for size in sizes.values() if size <= MAX_COPIED_FILE_BYTES)
    return len(sizes) > MAX_FILES or copied_bytes > _MAX_COPIED_BYTES


def build_setup_source(selection: FileSelection, language: str) -> str | None:
    """Return the source of a first cell that extracts the archive, if `language` has one."""
    directory = selection.get_name(selection.working_directory)
    if language == "r":
        return _R_SETUP.format(archive=ARCHIVE_NAME, directory=json.dumps(directory))
    if language != "python":
        return None
    # The host puts user modules from outside the project at the workspace's root.
    import_directories = [*selection.import_directories, selection.root]
    names = _find_incomplete_directories(selection) if selection.selects_data else ()
    hashes = sorted(hashlib.sha256(os.fsencode(name)).hexdigest()[:12] for name in names)
    guard = _LISTING_GUARD.format(hashes=" ".join(hashes), variable=FILES_VARIABLE)
    return (guard if hashes else "") + _PYTHON_SETUP.format(
        archive=ARCHIVE_NAME,
        root_variable=project.ROOT_VARIABLE,
        directory=directory,
        import_directories=[selection.get_name(path) for path in import_directories],
    )


def _find_incomplete_directories(selection: FileSelection) -> Iterator[str]:
    """Yield paths relative to the workspace. One that is entirely absent ends in a slash."""
    present = {*selection.paths, *selection.ancestors, *selection.large_directories}
    for directory in filterfalse(selection.is_in_large_directory, filter(Path.is_dir, present)):
        absent = [path for path in selection.list_directory(directory) if path not in present]
        for path in filter(Path.is_dir, absent):
            yield os.path.relpath(path, selection.root) + "/"
        # Libraries list the ancestors to find the project's root.
        is_searched = any(map(directory.is_relative_to, selection.searched_directories))
        if absent and not is_searched and directory not in selection.ancestors:
            yield os.path.relpath(directory, selection.root)


def add_inputs(
    selection: FileSelection, write_back: WriteBack, language: str, staging: Path, is_local: bool
) -> dict[str, str]:
    """Add the selected files as artifacts, and return their ids by filename."""
    session, has_archive = write_back.session, language in ("python", "r")
    paths, directories = selection.paths, selection.large_directories
    # A database is copied as one snapshot, which includes its sidecar files.
    sidecars = {path for path in paths if path != get_database_path(path) in paths}
    sizes = _measure_files(filterfalse(selection.is_in_large_directory, paths - sidecars))
    if _exceeds_limits(sizes):
        raise LimitExceeded(
            f"The notebook refers to too much in {selection.root} to copy (over {MAX_FILES} files, "
            f"or {_MAX_COPIED_BYTES // MIB} MiB of small ones). Name what it needs, as in "
            f"{FILES_VARIABLE}='../data/raw,*.csv'."
        )
    by_reference = [path for path in directories if directories.isdisjoint(path.parents)]
    by_reference += [
        path
        for path, size in sizes.items()
        if size > MAX_COPIED_FILE_BYTES
        or not (has_archive or path.is_dir())
        or path.name == "matplotlibrc"  # The host must see it, in order not to preload matplotlib.
    ]
    inputs = {
        selection.get_name(path): session.add(path, copy=False).id for path in sorted(by_reference)
    }
    if has_archive:
        mark_links = language == "python" and is_local  # R's unzip and Dask drop the mode bits.
        copied_paths = {*sizes, selection.working_directory}.difference(by_reference)
        _write_archive(staging / ARCHIVE_NAME, copied_paths, write_back, mark_links)
        archive = session.add(staging / ARCHIVE_NAME)
        inputs[ARCHIVE_NAME], write_back.archive_path = archive.id, archive.path
    return inputs


def _write_archive(target: Path, paths: set[Path], write_back: WriteBack, mark_links: bool) -> None:
    root = write_back.root
    # Code finds its project's root by these, and needs none of their content.
    markers = {root / name for name in project.ROOT_MARKERS if name.startswith(".")}
    markers = {path for path in markers - paths if len(paths) > 1 and os.path.exists(path)}
    with zipfile.ZipFile(target, "w") as archive:
        for path in sorted((paths | markers) - {root}):
            name, is_directory = str(path.relative_to(root)), path.is_dir()
            is_empty = is_directory or path in markers
            content = b"" if is_empty else _read_content(path, target.with_name("snapshot"))
            status, sha256 = path.stat(), hashlib.sha256(content).hexdigest()
            member = zipfile.ZipInfo(name + "/" * is_directory)
            # The sticky bit marks a link's copy, so the host can tell if it was replaced.
            is_marked = mark_links and path.is_symlink()
            mode = status.st_mode & ~stat.S_ISVTX | stat.S_ISVTX * is_marked
            member.external_attr, member.comment = (mode & 0xFFFF) << 16, sha256.encode()
            # A directory's mtime would change the archive's hash after every run.
            mtime = b"%020d" % (_DIRECTORY_MTIME_NS if is_empty else status.st_mtime_ns)
            member.extra = _MTIME_FIELD_HEADER + mtime
            archive.writestr(member, content)
            write_back.sent_hashes[name] = sha256
            if content:
                write_back.sent_modes[sha256] = write_back.sent_modes.get(sha256, 0o777) & mode


def _read_content(path: Path, snapshot_path: Path) -> bytes:
    if sqlite_files.has_pending_log(open_file := sqlite_files.create_opener(path)):
        sqlite_files.write_snapshot(open_file, snapshot_path, str(path))
        return snapshot_path.read_bytes()
    return path.read_bytes()
