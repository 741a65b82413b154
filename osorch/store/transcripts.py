"""Sessions' transcripts. Secrets are masked on writing, so no reader can leak them."""

import json
import time
from dataclasses import dataclass
from typing import Any

from osorch.contracts import transcript
from osorch.contracts.results import KernelRecord, TaggedEntry
from osorch.contracts.transcript import Entry, EntryData, EventKind
from osorch.rules.redaction import Redactor
from osorch.store.codec import decode_json, encode_json
from osorch.store.database import Database

_ENTRY_TYPE: Any = Entry
_KINDS: dict[type[EntryData], str] = {
    KernelRecord: "kernel",
    transcript.ExecutedCell: "cell",
    transcript.AuthoredFile: "authored",
    transcript.AddedFile: "added",
    transcript.ReceivedInput: "input",
    transcript.StartedChildren: "delegated",
    transcript.AwaitedChildren: "awaited",
    transcript.SubmittedResult: "result",
    transcript.DirectoryChanges: "directory_changes",
    transcript.PromptReason: "prompt",
    transcript.MessageNote: "note",
    transcript.DecisionNote: "note",
}


@dataclass
class Transcripts:
    database: Database
    redactor: Redactor

    def append_entry(self, session_id: str, data: EntryData, text: str | None = None) -> int:
        """Return the number of the new entry, whose kind follows from the type of `data`."""
        return self._insert_entry(session_id, _KINDS[type(data)], text, data, None)

    def append_event(
        self,
        session_id: str,
        kind: EventKind,
        text: str | None,
        data: dict[str, Any] | None = None,
        native: Any = None,
    ) -> None:
        self._insert_entry(session_id, kind, text, data or {}, native)

    def _insert_entry(
        self, session_id: str, kind: str, text: str | None, data: object, native: Any
    ) -> int:
        number = self.count_entries(session_id)
        entry = TaggedEntry(number=number, kind=kind, time=time.time(), text=text, data=data)
        body = self.redactor(encode_json(entry))
        payload = None if native is None else self.redactor(encode_json(native))
        self.database.insert_row("entries", session_id, number, kind, body, payload)
        return number

    def count_entries(self, session_id: str) -> int:
        last_number = self.find_last_number(session_id)
        return 0 if last_number is None else last_number + 1

    def find_last_number(self, session_id: str, kind: str | None = None) -> int | None:
        number: int | None = self.database.fetch_value(
            "SELECT number FROM entries WHERE session_id = ?1 AND (?2 IS NULL OR kind = ?2) "
            "ORDER BY number DESC LIMIT 1",
            *(session_id, kind),
        )
        return number

    def list_entries(self, session_id: str, *kinds: str) -> list[Entry]:
        """Return the entries of `kinds`, or else all entries, without native payloads."""
        condition = f"AND kind IN ({', '.join('?' * len(kinds))})" if kinds else ""
        return self.database.fetch_records(
            _ENTRY_TYPE,
            f"SELECT body FROM entries WHERE session_id = ? {condition} ORDER BY number",
            *(session_id, *kinds),
        )

    def find_last_kernel(self, session_id: str) -> KernelRecord | None:
        entries = reversed(self.list_entries(session_id, "kernel"))
        return next((entry.data for entry in entries if entry.kind == "kernel"), None)

    def read_page(
        self, session_id: str, start: int, limit: int, max_bytes: int, *, native: bool
    ) -> list[Entry]:
        """Return up to `limit` entries, ending with the one that exceeds `max_bytes`."""
        entries: list[Entry] = []
        for number in range(start, min(start + limit, self.count_entries(session_id))):
            [(body, payload)] = self.database.fetch_rows(
                "SELECT body, CASE WHEN ? THEN native END FROM entries "
                "WHERE session_id = ? AND number = ?",
                *(native, session_id, number),
            )
            entries.append(decode_json(_ENTRY_TYPE, body))
            entries[-1].native = json.loads(payload) if payload else None
            max_bytes -= len(body) + len(payload or "")
            if max_bytes <= 0:
                break
        return entries
