"""Matches the `delegate` and `retry` calls of a replayed kernel to its recorded children."""

from collections.abc import Iterable, Mapping
from typing import Any

from osorch.contracts.manifest import SessionRecord
from osorch.contracts.steps import DelegateStep, Step


def is_agent_request(request: Mapping[str, Any]) -> bool:
    return request.get("code") is None and request.get("notebook") is None


def list_kernel_calls(program: Iterable[Step]) -> list[DelegateStep]:
    return [step for step in program if step.kind == "delegate" and step.from_kernel]


class RecordedCalls:
    """The children that the kernel of `parent` started, in order. Each is matched at most once."""

    def __init__(self, parent: SessionRecord, sessions: Mapping[str, SessionRecord]) -> None:
        calls = list_kernel_calls(parent.steps)
        self._unmatched = {key: sessions[key] for call in calls for key in call.children}

    def match_requests(
        self, requests: Iterable[Mapping[str, Any]], *, is_retry: bool = False
    ) -> list[SessionRecord | None]:
        """Return, for each request, the first remaining child of its name and kind, or None.

        A request without a name matches any name, and a retry matches both agents and code.
        """
        remaining = dict(self._unmatched)
        matches: list[SessionRecord | None] = []
        for request in requests:
            candidates = (
                child
                for child in remaining.values()
                if request.get("name") in (None, child.name)
                and (is_retry or child.agent == is_agent_request(request))
            )
            match = next(candidates, None)
            matches.append(match and remaining.pop(match.id))
        return matches

    def consume_matches(self, children: Iterable[SessionRecord | None]) -> None:
        """Exclude `children` from later matches, once their call has been accepted."""
        for child in filter(None, children):
            self._unmatched.pop(child.id, None)
