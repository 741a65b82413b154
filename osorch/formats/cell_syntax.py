"""Finds syntax errors in a plan's code before its earlier phases have run."""

import re
import sys

from osorch.contracts.execution import Environment
from osorch.formats import cells


def find_syntax_error(code: str, kernel: Environment) -> str | None:
    """Return None for another language too, and for a Python that is newer than the host's."""
    version = re.match(r"3\.(\d+)", kernel.language_version)
    if kernel.language != "python" or not version or int(version[1]) > sys.version_info.minor:
        return None
    try:
        cells.parse_cell_strictly(code)
    except SyntaxError as error:
        return f"This is not Python: {error.msg}, in {(error.text or code).strip()[:80]!r}."
    except cells.PARSE_ERRORS:
        pass  # The kernel reports these.
    return None
