"""Artifacts' bytes over HTTP, for callers that cannot reach the store's files."""

import asyncio
import io
import os
import tarfile
from collections.abc import Iterator
from pathlib import Path

from pydantic import ValidationError
from tornado import web

from osorch.contracts import limits
from osorch.contracts.errors import InvalidRequest, LimitExceeded
from osorch.contracts.operations.artifacts import Upload
from osorch.formats import files
from osorch.formats.filenames import check_filename
from osorch.formats.files import FileSource
from osorch.formats.validation import format_errors
from osorch.host.rest import ApiHandler, parse_json
from osorch.service.artifact_service import get_path, hide_paths
from osorch.store.objects import StoredObject


@web.stream_request_body
class UploadHandler(ApiHandler):
    _file: io.BufferedWriter | None = None

    def prepare(self) -> None:
        super().prepare()
        self._staging_path = self.api.store.objects.create_staging_path()
        self._file = self._staging_path.open("xb")

    async def data_received(self, chunk: bytes) -> None:
        if self._file:
            await asyncio.to_thread(self._file.write, chunk)

    async def post(self) -> None:
        assert self._file
        self._file.close()
        try:
            upload = Upload.model_validate(parse_json(self.get_query_argument("meta", "")))
        except ValidationError as error:
            raise InvalidRequest(f"`meta` is not an Upload: {format_errors(error)}") from None
        store = self.api.store
        owner = self.api.tree.get_caller_session(self.caller)
        metadata = self.api.artifact_operations.build_metadata(owner, upload, "upload")

        def store_content() -> StoredObject:
            if upload.kind == "file":
                return store.objects.move_in(self._staging_path, metadata.filename)
            directory = store.objects.create_staging_path()
            try:
                _extract_tar(self._staging_path, directory)
                source = FileSource(directory.name, directory.parent)
                return store.objects.copy_in(source, metadata.filename)
            finally:
                files.remove_path(directory)

        artifact = await self.api.artifacts.store_object(owner, metadata, store_content)
        await store.database.wait_until_synced()
        self.send_json(hide_paths(self.caller, [artifact])[0])

    def on_finish(self) -> None:
        if self._file:
            self._file.close()
            self._file = None
            self._staging_path.unlink(missing_ok=True)

    def on_connection_close(self) -> None:
        super().on_connection_close()
        self.on_finish()


def _extract_tar(archive: Path, directory: Path) -> None:
    directory.mkdir()
    try:
        with tarfile.open(archive, "r:") as tar:
            for count, member in enumerate(tar):
                if count >= limits.FILES_PER_FOLDER:
                    raise LimitExceeded(f"The tar has over {limits.FILES_PER_FOLDER} files.")
                if member.issparse() or not (member.isfile() or member.isdir()):
                    raise InvalidRequest(f"{member.name} is not a regular file. Leave it out.")
                tar.extract(member, directory, filter="data")
    except tarfile.TarError as error:
        raise InvalidRequest(f"The upload is not a usable tar stream: {error}.") from None


class ContentHandler(ApiHandler):
    """Sends a file, a directory as a tar stream, or one `member` of a directory."""

    async def get(self, artifact_id: str) -> None:
        await self.run_while_connected(self._send_content(artifact_id))

    async def _send_content(self, artifact_id: str) -> None:
        artifact = self.api.artifacts.get_artifact(artifact_id, self.caller)
        await self.api.artifacts.verify_content(artifact)
        path, member = get_path(artifact), self.get_query_argument("member", None)
        source = FileSource(check_filename(member), path) if member else FileSource(path)
        is_directory = artifact.kind == "folder" and not member
        chunks = _stream_tar(source) if is_directory else _stream_file(source)
        self.set_header("Content-Type", "application/octet-stream")
        try:
            while chunk := await asyncio.to_thread(next, chunks, b""):
                self.write(chunk)
                await self.flush()
        except OSError as error:
            raise files.convert_os_error(error, source.path) from None


def _stream_file(source: FileSource) -> Iterator[bytes]:
    with source.open_descriptor() as descriptor:
        yield from _read_chunks(descriptor)


def _read_chunks(descriptor: int) -> Iterator[bytes]:
    while chunk := os.read(descriptor, limits.MIB):
        yield chunk


def _stream_tar(source: FileSource) -> Iterator[bytes]:
    with source.open_descriptor() as directory:
        for name, descriptor, status in files.walk_members(directory, follow=True):
            header = tarfile.TarInfo(name)
            header.mode = 0o755 if status.st_mode & 0o111 else 0o644
            if os.path.isdir(descriptor):
                header.type = tarfile.DIRTYPE
                yield header.tobuf()
            else:
                header.size = status.st_size
                yield header.tobuf()
                yield from _read_chunks(descriptor)
                if padding := -status.st_size % tarfile.BLOCKSIZE:
                    yield bytes(padding)
    yield bytes(2 * tarfile.BLOCKSIZE)
