"""Validates messages, which travel only between a parent and its direct children."""

from osorch.contracts.errors import Forbidden, InvalidRequest
from osorch.contracts.results import TERMINAL, Node

DOWNWARD = ("steer", "clarify", "resume")
UPWARD = ("report", "question", "coordinate")
NO_EDGE = (
    "A message goes only to a direct child or to the parent. `children` lists ids and names. "
    "Ask the parent to relay it to any other."
)


def resolve_message_kind(sender: Node, recipient: Node, kind: str | None, *, by_user: bool) -> str:
    """Return `kind` or its default, or raise if not permitted. The user may address any child."""
    if recipient.id == sender.parent_id:
        allowed, default = UPWARD, "report"
    elif recipient.parent_id == sender.id or (by_user and recipient.parent_id):
        allowed, default = DOWNWARD, "resume" if recipient.state in TERMINAL else "steer"
    else:
        raise Forbidden(NO_EDGE)
    if kind and kind not in allowed:
        raise InvalidRequest(f"A {kind!r} cannot go that way. Use one of: {', '.join(allowed)}.")
    return kind or default
