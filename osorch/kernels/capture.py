"""Reads the value that a kernel wrote to its scratch directory, and moves its tables.

The kernel writes the JSON file STEM, with either `value` and `tables` (each with its `keys` and
`format`) or `problem`. It writes the tables to STEM.0, STEM.1 and so on.
"""

import contextlib
import itertools
import json
import os
import re
import shutil
from pathlib import Path
from typing import Any

from osorch.contracts.errors import InvalidRequest
from osorch.contracts.execution import CapturedValue
from osorch.formats.files import open_regular_file
from osorch.guest.values import SUFFIXES, check_unicode
from osorch.kernels.workspace import Workspace

_MAX_VALUE_BYTES = 64 << 20


def _move_table(source: str, keys: list[Any], suffix: str, workspace: Workspace) -> str:
    """Move `source` into `workspace` under an unused filename, and return that filename."""
    stem = ".".join(["result", *(re.sub(r"[^\w-]+", "_", str(key)) or "_" for key in keys)])
    stem = stem.encode()[:200].decode(errors="ignore")
    with open_regular_file(source) as table:
        for attempt in itertools.count(1):
            filename = f"{stem}{f'-{attempt}' if attempt > 1 else ''}{suffix}"
            with contextlib.suppress(FileExistsError), workspace.create_file(filename) as target:
                shutil.copyfileobj(table, target)
                break
    os.unlink(source)
    return filename


def read_captured(stem: Path, workspace: Workspace) -> CapturedValue:
    try:
        with open_regular_file(stem) as file:
            if os.fstat(file.fileno()).st_size > _MAX_VALUE_BYTES:
                return CapturedValue(
                    problem=f"The value is over {_MAX_VALUE_BYTES >> 20} MiB as JSON. "
                    "Return a frame or an array, or write a file."
                )
            document = check_unicode(json.loads(file.read(_MAX_VALUE_BYTES)))
        if "problem" in document:
            return CapturedValue(problem=str(document["problem"]))
        formats = {}
        for index, table in enumerate(document["tables"]):
            suffix = SUFFIXES[table["format"]]
            filename = _move_table(f"{stem}.{index}", table["keys"], suffix, workspace)
            formats[filename] = table["format"]
            container, key = document, "value"
            for next_key in table["keys"]:
                container = container[key]
                key = int(next_key) if isinstance(container, list) else next_key  # type: ignore[assignment]
            container[key] = {"$artifact": filename}
        return CapturedValue(value=document["value"], formats=formats)
    except InvalidRequest as error:
        return CapturedValue(problem=str(error))
    except (OSError, ValueError, LookupError, TypeError, RecursionError) as error:
        return CapturedValue(problem=f"The value could not be read back: {error}")
