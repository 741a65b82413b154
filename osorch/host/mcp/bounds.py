"""The limits of a reply. Text and JSON are truncated to them, and each omission is marked."""

import json
from itertools import islice
from typing import Any

from osorch.formats.text import truncate_middle

MAX_REPLY_CHARACTERS = 24_000
"""For ordinary text, this is below the size at which agent programs truncate a reply."""
MAX_IMAGE_BYTES = 2 * 2**20
IMAGE_SIGNATURES = {
    "image/png": b"\x89PNG\r\n\x1a\n",
    "image/jpeg": b"\xff\xd8\xff",
    "image/gif": b"GIF8",
}


def truncate_text(text: str, max_length: int = MAX_REPLY_CHARACTERS) -> str:
    return truncate_middle(text, max_length, count_marker=True)


def dump_json(data: Any) -> str:
    return json.dumps(data, ensure_ascii=False, separators=(",", ":"))


def fit_json(data: Any, max_length: int) -> Any:
    """Return `data` if it fits, else the same structure with shorter strings and fewer items."""
    pruned, max_string, max_items = data, max_length, 1000
    while len(dump_json(pruned)) > max_length:
        if max_string < 50:
            return truncate_text(dump_json(data), max_length // 2)
        max_string, max_items = max_string // 2, max(max_items // 2, 3)
        pruned = _prune_json(data, max_string, max_items)
    return pruned


def _prune_json(data: Any, max_string: int, max_items: int) -> Any:
    if isinstance(data, str):
        return truncate_text(data, max(max_string, 100))
    if isinstance(data, list):
        marker = [f"[{len(data) - max_items:,} more left out]"] if len(data) > max_items else []
        return [_prune_json(item, max_string, max_items) for item in data[:max_items]] + marker
    if isinstance(data, dict):
        # A record needs all its fields, so only large mappings are truncated.
        max_keys = max(max_items, 30)
        retained = {
            name: _prune_json(data[name], max_string, max_items) for name in islice(data, max_keys)
        }
        return retained | ({"[left out]": len(data) - max_keys} if len(data) > max_keys else {})
    return data


def detect_image_type(content: bytes) -> str | None:
    matches = (name for name, magic in IMAGE_SIGNATURES.items() if content.startswith(magic))
    return next(matches, None)
