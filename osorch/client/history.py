"""Reads transcripts and the event log page by page, as JSON data."""

from collections.abc import Iterator
from typing import Any

from osorch.client import liveness
from osorch.client.transport import Transport

PAGE_SIZE = 1000
_FOLLOW_TIMEOUT_SECONDS = 30


def read_transcript(
    transport: Transport, child: str, native: bool, session_id: str | None = None
) -> Iterator[Any]:
    page: dict[str, Any] = {"next": 0, "more": True}
    while page["more"]:
        fields = {"session": child, "start": page["next"], "limit": PAGE_SIZE, "native": native}
        page = transport.call("transcript", fields, session_id)
        yield from page["entries"]


def read_events(
    transport: Transport, root_id: str | None, after: int, *, follow: bool = False
) -> Iterator[Any]:
    while True:
        timeout = _FOLLOW_TIMEOUT_SECONDS if follow else 0
        fields = {"root_id": root_id, "after": after, "limit": PAGE_SIZE, "timeout": timeout}
        with liveness.apply_timeout(None):
            page = transport.call("events", fields)
        yield from page["events"]
        if not follow and len(page["events"]) < PAGE_SIZE:
            return
        after = page["cursor"]
