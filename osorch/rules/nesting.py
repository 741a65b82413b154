"""The limit on how deeply JSON data may nest."""

from typing import Any

from osorch.contracts import limits


def exceeds_json_depth(value: Any) -> bool:
    level = [value]
    for _ in range(limits.JSON_DEPTH + 1):
        containers = (item for item in level if isinstance(item, dict | list))
        level = [*(item.values() if isinstance(item, dict) else item) for item in containers]
        if not level:
            return False
    return True
