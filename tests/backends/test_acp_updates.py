"""The ACP adapter's handling of updates and files, with no program started."""

import os
from types import SimpleNamespace

import pytest

from osorch.backends.acp.file_sync import FileSync
from osorch.backends.acp.turn import AcpTurn
from osorch.backends.agent_manifest import AgentManifest
from osorch.backends.run import get_tail


def collect_events(*updates):
    events = []

    def emit_event(kind, text, native, **data):
        events.append((kind, text or data))

    turn = AcpTurn(SimpleNamespace(manifest=AgentManifest(), emit_event=emit_event), None)
    for update in updates:
        turn.add_update(update)
    turn.flush_chunks()
    return events


def build_chunk(text, kind="agent_message_chunk", **fields):
    return {"sessionUpdate": kind, "content": {"type": "text", "text": text}, **fields}


def test_consecutive_chunks_of_one_message_become_one_event():
    events = collect_events(
        build_chunk("Hm.", "agent_thought_chunk"),
        build_chunk("sk-", messageId=1),
        build_chunk("secret", messageId=1),
        build_chunk("Next.", messageId=2),
    )

    assert events == [("reasoning", "Hm."), ("message", "sk-secret"), ("message", "Next.")]


def test_tool_call_updates_inherit_omitted_fields():
    update = {"sessionUpdate": "tool_call_update", "toolCallId": "c"}

    events = collect_events(
        {"sessionUpdate": "tool_call", "toolCallId": "c", "title": "Read"},
        update | {"title": None, "rawInput": {"path": "a"}},
        update | {"status": "completed", "rawOutput": "text"},
    )

    assert events == [
        ("tool_start", {"id": "c", "name": "Read", "input": None}),
        ("tool_update", {"id": "c", "name": "Read", "input": {"path": "a"}}),
        ("tool_end", {"id": "c", "name": "Read", "output": "text", "status": "completed"}),
    ]


@pytest.fixture
def file_sync(tmp_path):
    (directory := tmp_path / "desk").mkdir()
    (tmp_path / "outside.txt").write_text("outside")
    (directory / "link").symlink_to(tmp_path)
    return FileSync(SimpleNamespace(working_directory=directory))


@pytest.mark.parametrize(
    ("name", "expected"),
    [("a/b.md", True), ("a/.b", False), ("../b", False), ("link/b", False), ("/b", False)],
)
def test_only_visible_paths_in_the_working_directory_are_synced(file_sync, name, expected):
    assert file_sync.is_synced_path(name) == expected


def test_only_changed_visible_regular_files_are_read(file_sync, tmp_path):
    (tmp_path / "desk/old.txt").write_text("old")
    file_sync.skip_existing_files()
    for name in ("notes/new.txt", ".agent/settings.json"):
        (tmp_path / "desk" / name).parent.mkdir()
        (tmp_path / "desk" / name).write_text("new")
    os.mkfifo(tmp_path / "desk/fifo")

    assert list(file_sync._read_changed_files()) == [("notes/new.txt", b"new")]


def test_tail_never_starts_inside_a_word():
    assert get_tail("key sk-secret was rejected", 17) == "… was rejected"
