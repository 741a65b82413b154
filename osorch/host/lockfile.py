"""The lock that gives a project one host, and the files through which clients find it."""

import fcntl
import hashlib
import json
import os
import secrets
import shutil
import socket
import tempfile
import time
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from jupyter_core.paths import jupyter_data_dir, jupyter_runtime_dir

from osorch import __version__
from osorch.contracts.discovery import (
    BUSY_FILE,
    NOTICE_FILE,
    STORE_DIRECTORY,
    HostConnectionInfo,
    HostNotice,
    reject_special_file,
)
from osorch.contracts.errors import HostUnavailable, StoreError

HEARTBEAT_SECONDS = 10
# On some NFS mounts locks are local to a machine, so a recently touched notice is a lock too.
_STALE_SECONDS = 6 * HEARTBEAT_SECONDS
# A socket's whole path must fit in about 100 bytes.
_MAX_TEMP_PATH_BYTES = 40


class HostLock:
    def __init__(self, project: Path) -> None:
        self._project, self._directory = project, project / STORE_DIRECTORY
        self._notice_path = self._directory / NOTICE_FILE
        self._project_hash = hashlib.sha256(os.fsencode(project)).hexdigest()[:20]
        self._connection_file = Path(jupyter_runtime_dir(), f"osorch-{self._project_hash}.json")
        self.key = secrets.token_urlsafe(32)
        self._is_busy: bool | None = None

    def try_acquire(self) -> bool:
        """Return False if another host on this machine holds the lock."""
        try:
            self._directory.mkdir(mode=0o700, exist_ok=True)
            self._reject_special_files()
            lock = os.open(self._directory / "lock", os.O_RDWR | os.O_CREAT | os.O_CLOEXEC, 0o600)
        except OSError as error:
            raise StoreError(
                f"{self._directory} cannot be written: {error.strerror}. Use a writable directory."
            ) from None
        self._reject_remote_host()
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        self._remove_stale_sockets()
        (self._directory / ".gitignore").write_text("*\n")
        is_short = len(tempfile.gettempdirb()) <= _MAX_TEMP_PATH_BYTES
        self.socket_directory = Path(tempfile.mkdtemp("", "osorch-", None if is_short else "/tmp"))
        return True

    def _reject_special_files(self) -> None:
        reject_special_file(self._directory)
        for pattern in ("*", "objects/*", "workspaces/*", "homes/*"):
            for path in self._directory.glob(pattern):
                reject_special_file(path)

    def _reject_remote_host(self) -> None:
        with suppress(OSError, ValueError, TypeError):
            notice = HostNotice(**json.loads(self._notice_path.read_bytes()))
            is_fresh = time.time() - self._notice_path.stat().st_mtime < _STALE_SECONDS
            is_remote = notice.machine != socket.gethostname()
            if is_fresh and is_remote and notice.project == str(self._project):
                raise HostUnavailable(
                    f"This project's host runs on {notice.machine} (process {notice.pid}). Work "
                    "there, or end it there with `osorch shutdown`."
                )

    def _remove_stale_sockets(self) -> None:
        with suppress(OSError, ValueError, KeyError):
            directory = Path(json.loads(self._connection_file.read_bytes())["socket"]).parent
            if directory.name.startswith("osorch-"):
                shutil.rmtree(directory)

    def load_install_secret(self) -> str:
        """Return the secret that ties a store to this user and path. A clone does not have it."""
        path = Path(jupyter_data_dir(), "osorch", self._project_hash)
        if not path.exists():
            _write_private_file(path, secrets.token_hex(16))
        return hashlib.sha256(path.read_bytes()).hexdigest()

    def publish_connection(self, owner_socket: Path) -> None:
        project, pid = str(self._project), os.getpid()
        connection = HostConnectionInfo(project, pid, str(owner_socket), self.key, __version__)
        _write_private_file(self._connection_file, json.dumps(asdict(connection)))
        notice = HostNotice(socket.gethostname(), pid, project, str(self._connection_file))
        _write_private_file(self._notice_path, json.dumps(asdict(notice)))

    def send_heartbeat(self) -> bool:
        """Touch the notice. Return False if the project was moved or deleted."""
        try:
            os.utime(self._notice_path)
        except FileNotFoundError:
            return False
        return True

    def set_busy(self, is_busy: bool) -> None:
        if is_busy != self._is_busy:
            with suppress(OSError):
                path = self._directory / BUSY_FILE
                path.touch() if is_busy else path.unlink(missing_ok=True)
                self._is_busy = is_busy

    def remove_connection_files(self) -> None:
        self._notice_path.unlink(missing_ok=True)
        self._connection_file.unlink(missing_ok=True)

    def remove_socket_directory(self) -> None:
        shutil.rmtree(self.socket_directory, ignore_errors=True)


def _write_private_file(path: Path, text: str) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile("w", dir=path.parent, delete=False) as file:
        file.write(text)
    os.replace(file.name, path)
