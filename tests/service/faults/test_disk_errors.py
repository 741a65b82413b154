"""A disk that is full, read-only or failing."""

import asyncio
import errno
import os
import subprocess
import sys
from contextlib import closing

import psutil
import pytest

from osorch.contracts.errors import StoreError
from osorch.store.database import Database

FULL_DISK_SCRIPT = """
import osorch, os
session = osorch.connect()
result = session.delegate({'code': "open('kept.txt', 'w').write('kept')"})
try:
    with open('filler', 'wb', buffering=0) as filler:
        while True:
            filler.write(bytes(4096))
except OSError:
    pass
try:
    for _ in range(200):
        print(session.delegate({'code': '1'}).error)
except osorch.OsorchError as error:
    print('refused:', error)
os.remove('filler')
text = session.collect(result).artifacts['kept.txt'].load()
print(text, session.delegate({'code': '6 * 7'}).value)
session.call('shutdown', force=True)
"""


def run_on_tmpfs(directory, options, script):
    if subprocess.run(["unshare", "-Urm", "true"]).returncode:
        pytest.skip("this machine has no user namespaces")
    shell = 'mount -t tmpfs -o "$1" none "$2" && cd "$2" && exec "$3" -c "$4"'
    command = [
        "unshare",
        "-Urm",
        "sh",
        "-c",
        shell,
        "sh",
        options,
        directory,
        sys.executable,
        script,
    ]
    return subprocess.run(command, capture_output=True, text=True)


def test_full_disk_is_reported_and_work_resumes_after_space_is_freed(tmp_path):
    process = run_on_tmpfs(tmp_path, "size=8m", FULL_DISK_SCRIPT)

    assert process.stdout.endswith("kept 42\n"), process.stdout + process.stderr
    assert "disk" in process.stdout.partition("refused:")[2]


def test_read_only_project_directory_is_reported(tmp_path):
    process = run_on_tmpfs(tmp_path, "ro", "import osorch; osorch.connect()")

    assert "Read-only file system" in process.stderr
    assert "must be a writable directory" in process.stderr


@pytest.mark.parametrize("fault", ["write error", "removal"])
def test_failed_or_removed_wal_fails_the_sync(tmp_path, monkeypatch, fault):
    wal_path = tmp_path / "store.sqlite-wal"

    def inject_write_error():
        """As on Linux, a descriptor that is opened later does not report the error."""
        open_descriptors = {
            file.fd for file in psutil.Process().open_files() if file.path == str(wal_path)
        }

        def fsync(descriptor):
            if descriptor in open_descriptors:
                raise OSError(errno.EIO, os.strerror(errno.EIO))

        monkeypatch.setattr(os, "fsync", fsync)

    async def write_row():
        with closing(Database(tmp_path / "store.sqlite", was_used=False)) as database:
            database.execute_write("CREATE TABLE numbers (n)")
            await database.wait_until_synced()
            database.execute_write("INSERT INTO numbers VALUES (1)")
            await database.wait_until_committed()
            (wal_path.unlink if fault == "removal" else inject_write_error)()
            with pytest.raises(StoreError):
                await database.wait_until_synced()

    asyncio.run(write_row())
