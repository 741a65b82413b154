"""Collects the errors and warnings of cells that succeeded, for the child's result."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence

from osorch.contracts.transcript import Entry, ExecutedCell, list_cells
from osorch.formats.notebook_writer import Notebook
from osorch.formats.text import strip_colors, truncate_end

MAX_WARNINGS = 20
_MAX_CHARACTERS = 600
# Reading stderr also finds the warnings of worker processes, subprocesses and other kernels.
# A message extends to the line of source that Python indents below it, or the next warning.
_LOCATION = r"(?:\.pyx?|\w>|sys):\d+: (?=[A-Z]\w*[a-z]\w*: )"
_PYTHON_WARNING = re.compile(rf"{_LOCATION}(.*(?:\n(?!  \S|.*{_LOCATION}).*){{0,8}})")
_R_WARNING = re.compile(r"^(Warning message.*:\n.*(?:\n(?!Warning message).+){0,4})", re.MULTILINE)


def collect_warnings(entries: Sequence[Entry], notebook: Notebook | None = None) -> list[str]:
    """Return each distinct warning once, in order of first appearance, up to `MAX_WARNINGS`."""
    cells = list_cells(entries)
    counts = Counter(warning for cell in cells for warning in _find_warnings(cell))
    warnings = list(_find_skipped_cells(cells[-1], notebook)) if cells and notebook else []
    warnings += [text + f" ({count} times)" * (count > 1) for text, count in counts.items()]
    if len(warnings) > MAX_WARNINGS:
        omitted_count = len(warnings) - MAX_WARNINGS
        warnings[MAX_WARNINGS:] = [f"{omitted_count} more warnings are in the cells' output."]
    return warnings


def _find_warnings(cell: ExecutedCell) -> Iterator[str]:
    for command in cell.failed_commands:
        yield f"{command}, and the code went on."
    for output in cell.outputs:
        if output["output_type"] == "error" and cell.status == "ok":  # `%run` emits these.
            error = _format_line(f"{output['ename']}: {output['evalue']}")
            yield f"A script or nested cell failed with {error}, and the code went on."
        elif output.get("name") == "stderr":
            text = strip_colors(output["text"])
            for pattern in (_PYTHON_WARNING, _R_WARNING):
                yield from map(_format_line, pattern.findall(text))


def _find_skipped_cells(last_cell: ExecutedCell, notebook: Notebook) -> Iterator[str]:
    if last_cell.exited and last_cell.origin is not None:
        later_cells = notebook["cells"][last_cell.origin + 1 :]
        count = sum(
            cell["cell_type"] == "code" and cell["source"].strip() != "" for cell in later_cells
        )
        if count:
            yield f"A cell called sys.exit(0), so {count} later code cell(s) were not executed."


def _format_line(text: str) -> str:
    line = " ".join(text[: 2 * _MAX_CHARACTERS].split())
    return truncate_end(line, _MAX_CHARACTERS)
