"""The report's Jinja filters. All return plain text, except `render_prose`, which escapes."""

import json
import re
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from typing import Any

from markdown_it import MarkdownIt
from markupsafe import Markup, escape

from osorch.formats.text import truncate_end, truncate_middle
from osorch.guest.values import ARTIFACT_MARKER

_MAX_LIST_ITEMS = 8
_MAX_FLATTEN_DEPTH = 4
# HTML, links and images are disabled, so that a text cannot load or execute anything.
_MARKDOWN = MarkdownIt("commonmark", {"html": False, "breaks": True})
_MARKDOWN.enable("table").disable(["link", "image", "autolink", "reference"])


def format_value(value: Any) -> str:
    """Floats get six significant digits; the manifest has the rest."""
    if isinstance(value, float):
        return f"{value:.0f}" if 1e5 <= abs(value) < 1e15 else f"{value:.6g}"
    if isinstance(value, dict) and isinstance(value.get(ARTIFACT_MARKER), str):
        return f"see {value[ARTIFACT_MARKER]}"
    if isinstance(value, list):
        items = [*map(format_value, value[:_MAX_LIST_ITEMS])]
        items += [f"… {len(value):,} in all"] if len(value) > _MAX_LIST_ITEMS else []
        return truncate_end(f"[{', '.join(items)}]", 400)
    if isinstance(value, dict | bool) or value is None:
        return truncate_end(json.dumps(value, ensure_ascii=False, default=str), 400)
    return truncate_middle(str(value), 1000)


def flatten_value(value: Any, name: str = "", depth: int = 0) -> Iterator[tuple[str, Any]]:
    """Yield the leaves of a structured output, with their paths."""
    can_descend = depth < _MAX_FLATTEN_DEPTH
    if can_descend and isinstance(value, dict) and value and ARTIFACT_MARKER not in value:
        for key, item in value.items():
            yield from flatten_value(item, f"{name}.{key}" if name else str(key), depth + 1)
    elif can_descend and isinstance(value, list) and value and isinstance(value[0], dict):
        for index, item in enumerate(value):
            yield from flatten_value(item, f"{name}[{index}]", depth + 1)
    else:
        yield name or "result", value


def format_time(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%d %H:%M UTC")


def format_total(amounts: Sequence[float | None], *, is_money: bool = False) -> str:
    """A sum with an unknown term is only a lower bound."""
    total = sum(amount for amount in amounts if amount is not None)
    text = f"${total:,.{4 if 0 < total < 0.1 else 2}f}" if is_money else f"{total:,.0f}"
    if None not in amounts:
        return text
    return f"at least {text}" if total else "unknown"


def render_prose(text: str, unsupported_numbers: Sequence[str] = ()) -> Markup:
    """Render an agent's Markdown, with `unsupported_numbers` marked."""
    html = _MARKDOWN.render(truncate_middle(text, 20_000))
    parts = re.split(r"(<[^<>]*>|&#?\w+;)", html)
    if numbers := sorted(unsupported_numbers, key=len, reverse=True):
        alternatives = "|".join(re.escape(escape(number)) for number in numbers)
        pattern = re.compile(rf"(?<![\w.])(?<!\d,)(?:{alternatives})(?![.,]?\d)")
        parts[::2] = [pattern.sub(r"<mark>\g<0></mark>", part) for part in parts[::2]]
    return Markup(re.sub(r"<(/?)h[1-6]>", r"<\1h5>", "".join(parts)))
