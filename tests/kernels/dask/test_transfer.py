"""The host's copy of a workspace, and what a worker may put in it."""

import asyncio
import os
import shutil
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from osorch.contracts.errors import OsorchError
from osorch.kernels.dask.transfer import FileReceiver, batch_records
from osorch.kernels.dask.workspace_sync import WorkspaceSync

NAMES = st.lists(st.sampled_from("ab"), min_size=1, max_size=3).map("/".join)
CHANGES = st.tuples(
    NAMES, st.sampled_from(["directory", "link", "deleted"]) | st.binary(max_size=2)
)


def receive_records(root, records):
    asyncio.run(FileReceiver(root).receive_files(batch_records(records)))


def read_contents(root):
    paths = (path for path in root.rglob("*") if not path.is_symlink())
    return {path.relative_to(root): path.is_dir() or path.read_bytes() for path in paths}


def apply_change(root, name, new_state):
    path = root / name
    for parent in reversed(path.relative_to(root).parents):
        if (root / parent).is_symlink() or (root / parent).is_file():
            (root / parent).unlink()
        (root / parent).mkdir(exist_ok=True)
    if path.is_symlink():
        path.unlink()
    if path.is_dir():
        shutil.rmtree(path)
    if isinstance(new_state, bytes):
        path.write_bytes(new_state)
        return
    path.unlink(missing_ok=True)
    if new_state == "directory":
        path.mkdir()
    elif new_state == "link":
        path.symlink_to("nowhere")


@settings(max_examples=60)
@given(st.lists(st.lists(CHANGES, max_size=4), max_size=5))
def test_host_copy_follows_every_change_and_has_no_link(rounds):
    with tempfile.TemporaryDirectory() as worker_root, tempfile.TemporaryDirectory() as host_root:
        sync = WorkspaceSync(Path(worker_root), None)
        for changes in rounds:
            for name, new_state in changes:
                apply_change(Path(worker_root), name, new_state)
            receive_records(Path(host_root), sync.read_changes(lambda *_: False, (), final=False))
            assert read_contents(Path(host_root)) == read_contents(Path(worker_root))
            assert not any(path.is_symlink() for path in Path(host_root).rglob("*"))


def test_unchanged_large_file_is_sent_once(tmp_path):
    (tmp_path / "large").write_bytes(bytes(2**21))
    sync = WorkspaceSync(tmp_path, None)
    first, second = (list(sync.read_changes(lambda *_: False, (), final=False)) for _ in "12")
    assert first and not second


@pytest.mark.parametrize(
    ("name", "sha256"), [("../out", None), ("{}/out", None), ("link/out", None), ("in", "0" * 64)]
)
def test_escaping_or_corrupt_file_is_rejected(tmp_path, name, sha256):
    root = tmp_path / "root"
    root.mkdir()
    (root / "link").symlink_to(tmp_path)
    records = [
        {"kind": "file", "name": name.format(tmp_path), "size": 1},
        {"kind": "bytes", "length": 1, "data": b"x"},
        {"kind": "end", "sha256": sha256, "executable": False},
    ]
    with pytest.raises((OsorchError, OSError)):
        receive_records(root, records)
    assert (os.listdir(tmp_path), os.listdir(root)) == (["root"], ["link"])


def test_missing_workspace_is_an_error_and_not_an_empty_change_set(tmp_path):
    sync = WorkspaceSync(tmp_path / "missing", None)
    with pytest.raises(FileNotFoundError):
        list(sync.read_changes(lambda *_: False, (), final=True))
