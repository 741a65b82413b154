"""Finds the export that contains the running notebook, whose path a kernel does not receive."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

lazy import psutil

from osorch.contracts.errors import NotFound
from osorch.formats.exports import is_export

EXPORT_VARIABLE = "OSORCH_EXPORT"
_MAX_DIRECTORIES = 5000


def find_export(export_id: str) -> Path:
    for directory in _iter_candidates():
        if is_export(directory, export_id):
            return directory.resolve()
    raise NotFound(
        f"This notebook's export {export_id!r} was not found. Run the notebook in its directory "
        f"(`papermill --cwd DIRECTORY`), or set {EXPORT_VARIABLE} to that directory."
    )


def _iter_candidates() -> Iterator[Path]:
    variable_values = filter(None, map(os.environ.get, (EXPORT_VARIABLE, "JPY_SESSION_NAME")))
    for path in (*map(Path, variable_values), *_iter_command_line_notebooks(), Path.cwd()):
        yield from (path, *path.parents[:3])
    queue = [Path.cwd()]
    for directory in islice(queue, _MAX_DIRECTORIES):
        with suppress(OSError):
            for path in directory.iterdir():
                if path.name[0] != "." and path.is_dir():
                    yield path
                    queue.append(path)


def _iter_command_line_notebooks() -> Iterator[Path]:
    """Yield the notebook arguments of ancestor processes, such as papermill and nbconvert."""
    for process in psutil.Process().parents():
        with suppress(psutil.Error):
            for argument in process.cmdline():
                for path in re.findall(r"""[^'"]+\.ipynb""", argument[:10_000]):
                    # With --cwd, papermill has left the directory in which it was started.
                    initial_directory = process.environ().get("PWD", "")
                    yield from (Path(base, path) for base in (process.cwd(), initial_directory))
