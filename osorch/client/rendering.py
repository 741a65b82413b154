"""Results and pending items as text (`format_*`) and HTML (`render_*`), which is always escaped."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from html import escape
from typing import Any

from osorch.client import text
from osorch.client.containers import ArtifactsByName
from osorch.contracts.errors import find_cause
from osorch.contracts.results import Item, ResultInfo
from osorch.formats import units
from osorch.formats.text import format_count, truncate_middle
from osorch.guest.values import ARTIFACT_MARKER

MAX_ROWS = 40
_MAX_SECTION_LENGTH = 6000
_MAX_TRACEBACKS = 3
_MAX_FIGURES = 4
_MARKER = re.compile(r'\{"' + re.escape(ARTIFACT_MARKER) + r'": "(?:[^"\\]|\\.)*"\}')


def format_section(title: str, body: str) -> str:
    """Indent `body`, so that a child's lines cannot be mistaken for osorch's."""
    return f"  {title}:" + ("\n" + body if "\n" in body else " " + body).replace("\n", "\n    ")


def disable_mathjax(html: str) -> str:
    """Prevent MathJax from reading a child's dollar signs and backslashes as formulas."""
    return f'<div class="tex2jax_ignore mathjax_ignore">{html}</div>'


def render_preformatted(content: str) -> str:
    return f'<pre style="white-space:pre-wrap;margin:0;text-align:left">{escape(content)}</pre>'


def render_table(rows: Iterable[Sequence[str]]) -> str:
    """Render the first row as the header. Runs of spaces are preserved, since they draw trees."""
    html = ""
    for index, row in enumerate(rows):
        tag = "td" if index else "th"
        cells = (escape(cell).replace("  ", "&nbsp; ") for cell in row)
        content = "".join(f'<{tag} style="text-align:left">{cell}</{tag}>' for cell in cells)
        html += f"<tr>{content}</tr>"
    return html and f"<table>{html}</table>"


def drop_empty_columns(rows: Sequence[Sequence[str]]) -> list[Sequence[str]]:
    """Remove the columns that have only their header, in the first row."""
    columns = [column for column in zip(*rows, strict=True) if any(column[1:])]
    return list(zip(*columns, strict=True))


def format_item(item: Item) -> str:
    """Describe a pending item: its title, the exact action, and the commands that decide it."""
    lines = [text.format_line(f"{item.session_name} waits for you ({item.kind}): {item.title}")]
    if item.action:
        lines.append("  " + text.escape_controls(json.dumps(item.action, ensure_ascii=False)))
    accept = f"answer {item.id} TEXT" if item.kind == "question" else f"approve {item.id}"
    return "\n".join([*lines, f"  Run `osorch {accept}` or `osorch deny {item.id}`."])


def format_result(
    result: ResultInfo, max_length: int | None = _MAX_SECTION_LENGTH, cells: Sequence[Any] = ()
) -> str:
    sections = _build_sections(result, max_length, cells).items()
    return "\n".join([_format_heading(result), *(format_section(*pair) for pair in sections)])


def render_result(result: ResultInfo, cells: Sequence[Any] = ()) -> str:
    """With the executed `cells`, add figures, and show a frame or array as the child did."""
    is_table = result.backend == "code" and _format_value(result).startswith("<")
    echoes = _find_outputs(cells[-1:], "text/plain", "execute_result") if is_table else []
    rows = "".join(
        f'<tr><th style="vertical-align:top">{title}</th><td>{render_preformatted(body)}</td></tr>'
        for title, body in _build_sections(result, _MAX_SECTION_LENGTH, cells, echoes).items()
    )
    heading = escape(_format_heading(result))
    return disable_mathjax(f"<b>{heading}</b><table>{rows}</table>{_render_figures(cells)}")


def format_results(results: Sequence[ResultInfo]) -> str:
    overview = f"{_format_summary(results)}\n{text.format_table(_build_rows(results))}".rstrip()
    return "\n\n".join([overview, *map(format_result, _select_notable(results))])


def render_results(results: Sequence[ResultInfo]) -> str:
    overview = f"<b>{_format_summary(results)}</b>{render_table(_build_rows(results))}"
    return disable_mathjax(overview + "".join(map(render_result, _select_notable(results))))


def _format_heading(result: ResultInfo) -> str:
    facts = [
        str(result.state) + (f" ({result.failure})" if result.failure else ""),
        "reused" if result.reused else "",
        f"attempt {result.attempt}" if result.attempt > 1 else "",
        result.backend,
        result.model,
        units.format_duration(result.usage.seconds) if result.status != "running" else "",
        f"seed {result.seed}" if result.seed is not None else "",
    ]
    details = ", ".join(filter(None, facts))
    return text.format_line(f"{result.name} [{result.child_session_id}]: {details}")


def _format_value(result: ResultInfo) -> str:
    if result.structured_output is None:
        return ""
    labels = {
        json.dumps({ARTIFACT_MARKER: artifact.filename}, ensure_ascii=False): f"<{artifact.format}>"
        for artifact in ArtifactsByName(result.artifacts).values()
        if artifact.format
    }
    output = json.dumps(result.structured_output, ensure_ascii=False)
    return _MARKER.sub(lambda match: labels.get(match[0], match[0]), output)


def _build_sections(
    result: ResultInfo, max_length: int | None, cells: Sequence[Any], echoes: Sequence[str] = ()
) -> dict[str, str]:
    # With `-o`, a cell displays its last expression and then the variables that are its value.
    last_expression = _find_outputs(cells[-1:], "text/plain", "execute_result")[:-1]
    is_typed = result.structured_output_origin == "typed"
    value = "".join(echoes) or _format_value(result)
    sections = {
        "value (typed, not computed)" if is_typed else "value": value,
        "last expression": "\n".join(last_expression),
        "response": result.response or "",
        "not computed": ", ".join(result.unsupported_numbers),
        "artifacts": ", ".join(ArtifactsByName(result.artifacts)),
        "warnings": "\n".join(result.warnings),
        "error": result.error or "",
    }
    return {
        title: text.escape_controls(truncate_middle(body, max_length or len(body))).rstrip()
        for title, body in sections.items()
        if body.strip()
    }


def _find_outputs(cells: Sequence[Any], media_type: str, kind: str | None = None) -> list[str]:
    return [
        "".join(output["data"][media_type])
        for cell in cells
        for output in cell.get("outputs", ())
        if media_type in output.get("data", ()) and kind in (None, output["output_type"])
    ]


def _render_figures(cells: Sequence[Any]) -> str:
    figures = _find_outputs(cells, "image/png")
    html = "".join(
        f'<img alt="Figure {number}" src="data:image/png;base64,{escape(figure.strip())}">'
        for number, figure in enumerate(figures[:_MAX_FIGURES], 1)
    )
    if omitted := figures[_MAX_FIGURES:]:
        html += f"<p>Its notebook has {format_count(len(omitted), 'more figure')}.</p>"
    return html


def _build_rows(results: Sequence[ResultInfo]) -> list[Sequence[str]]:
    rows = [("name", "state", "time", "artifacts", "outcome")]
    for result in results[:MAX_ROWS]:
        name = text.format_line(result.name, 40)
        state = str(result.state) + (" (reused)" if result.reused else "")
        duration = "" if result.status == "running" else units.format_duration(result.usage.seconds)
        outcome = find_cause(result.error or "") or _format_value(result) or result.response or ""
        artifact_count = str(len(result.artifact_ids) or "")
        rows.append((name, state, duration, artifact_count, text.format_line(outcome[:1000], 70)))
    # A listing has no payloads, and an empty column would imply that there are no artifacts.
    return drop_empty_columns(rows)


def _format_summary(results: Sequence[ResultInfo]) -> str:
    if not results:
        return "No children."
    states = text.format_state_counts(Counter(str(result.state) for result in results))
    note = f" (the first {MAX_ROWS} are shown)" if len(results) > MAX_ROWS else ""
    return f"{format_count(len(results), 'child', 'children')}: {states}{note}"


def _select_notable(results: Sequence[ResultInfo]) -> list[ResultInfo]:
    """Return a few results with failures or warnings, one per distinct message, failures first."""
    distinct: dict[object, ResultInfo] = {}
    for result in results:
        error = result.error if result.status == "failed" else None
        if error or result.warnings or result.unsupported_numbers:
            distinct.setdefault((error, *result.warnings, *result.unsupported_numbers), result)
    return sorted(distinct.values(), key=lambda result: result.status != "failed")[:_MAX_TRACEBACKS]
