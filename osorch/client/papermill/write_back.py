"""Applies a confined notebook's changes to its project, without losing existing content."""

import hashlib
import os
import shutil
import stat
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from papermill.log import logger

from osorch.client.artifacts import Artifact
from osorch.client.session import Session
from osorch.formats.sqlite_files import SIDECAR_SUFFIXES


class WriteBack:
    def __init__(self, session: Session, root: Path) -> None:
        self.session, self.root = session, root
        self.sent_hashes: dict[str, str] = {}
        """The hash of each copy that the notebook received, by name."""
        self.sent_modes: dict[str, int] = {}
        """The permissions that all sent files with a hash have in common, by that hash."""
        self.archive_path: Path | None = None
        self.errors: list[str] = []

    def apply_changes(
        self,
        artifacts: Iterable[Artifact],
        removed: Sequence[str] = (),
        created_directories: Sequence[str] = (),
    ) -> None:
        sources = {**_list_files(artifact) for artifact in artifacts}
        databases = {name: get_database_path(self.root / name) for name in sources}
        open_databases = set(filter(_has_sidecar_files, databases.values()))
        self._remove_paths(removed)
        for name in created_directories:
            with suppress(OSError):  # Writing a file into it reports the error.
                (self.root / name).mkdir(parents=True, exist_ok=True)
        for name, source in sources.items():
            target, sha256 = self.root / name, _hash_file(source)
            has_rows = not name.endswith("-shm") and source.stat().st_size > 0
            if databases[name] not in open_databases:
                try:
                    self._write_file(name, source, sha256)
                except OSError as error:
                    message = f"Cannot write {target}: {error.strerror}. Copy it from {source}."
                    self.errors.append(message)
            elif has_rows and sha256 != self.sent_hashes.get(name):
                self.errors.append(
                    f"The notebook changed the SQLite database {databases[name]}, which "
                    f"another process has open. Close that, and copy {target} from {source}."
                )

    def _write_file(self, name: str, source: Path, sha256: str) -> None:
        target, sent_hash = self.root / name, self.sent_hashes.get(name)
        if sha256 == sent_hash:
            with suppress(OSError):  # It was touched, or written again with the same content.
                os.utime(target)
            return
        if target.is_file() and _hash_file(target) not in (sent_hash, sha256):
            previous = self.session.add(target, name=name)
            logger.warning(f"{name} was replaced. Its old content is at {previous.path}.")
        target.parent.mkdir(parents=True, exist_ok=True)
        is_executable = source.stat().st_mode & stat.S_IXUSR
        if not target.exists():  # A renamed or copied private file must stay private.
            mode = self.sent_modes.get(sha256, 0o777 if is_executable else 0o666)
            target.touch(mode | stat.S_IWUSR)
        shutil.copyfile(source, target)
        if is_executable:
            target.chmod(target.stat().st_mode | stat.S_IXUSR)

    def _remove_paths(self, names: Sequence[str]) -> None:
        """Remove only those of `names` whose content is in the store."""
        removed = self.sent_hashes.keys() & names
        # Removing, renaming or replacing a link does not remove the files under its target.
        links = {name for name in removed if (self.root / name).is_symlink()}
        for name in [*self.sent_hashes] if links else ():
            if not links.isdisjoint(map(str, Path(name).parents)):
                removed.discard(name)
                del self.sent_hashes[name]
        for name in sorted(removed, reverse=True):
            target, sent_hash = self.root / name, self.sent_hashes.pop(name)
            with suppress(OSError):
                if name in links:
                    target.unlink()
                elif target.is_dir():
                    target.rmdir()
                elif _hash_file(target) == sent_hash and not _has_sidecar_files(target):
                    target.unlink()
            if os.path.lexists(target):
                logger.warning(
                    f"The notebook removed {name}, but {target} stays: it has content that the "
                    "notebook did not receive, or it is protected. Remove it yourself."
                )
        if removed:
            logger.warning(
                f"The notebook removed or renamed {len(removed)} path(s), such as {min(removed)}. "
                f"Their old content is in the zip file {self.archive_path}."
            )


def get_database_path(path: Path) -> Path:
    """Return `path` without the suffix of a SQLite sidecar file."""
    suffix = next((suffix for suffix in SIDECAR_SUFFIXES if path.name.endswith(suffix)), "")
    return Path(str(path).removesuffix(suffix))


def _has_sidecar_files(path: Path) -> bool:
    """A SQLite database has them while another process has it open."""
    return any(os.path.exists(os.path.realpath(path) + suffix) for suffix in SIDECAR_SUFFIXES)


def _hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _list_files(artifact: Artifact) -> dict[str, Path]:
    if artifact.kind == "file":
        return {artifact.filename: artifact.path}
    paths = filter(Path.is_file, sorted(artifact.path.rglob("*")))
    return {f"{artifact.filename}/{path.relative_to(artifact.path)}": path for path in paths}
