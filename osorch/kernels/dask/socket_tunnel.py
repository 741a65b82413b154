"""Forwards a child's connections from a socket on its worker to its own socket on the host."""

import asyncio
import secrets
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, asynccontextmanager, closing, suppress
from pathlib import Path

from osorch.contracts.errors import OsorchError
from osorch.contracts.limits import MIB
from osorch.kernels.dask.rpc import Payload, RpcConnection

_MAX_CONNECTIONS = 128


@asynccontextmanager
async def listen_on_worker(connection: RpcConnection, key: str, path: Path) -> AsyncIterator[None]:
    """Forward each connection to `path` to the host's `open_stream` method of the child `key`."""
    slots = asyncio.Semaphore(_MAX_CONNECTIONS)

    async def forward_stream(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        replies = connection.stream_method(key, "open_stream")

        async def forward_requests(stream_id: str) -> None:
            while data := await reader.read(MIB):
                # If the host has closed the socket, its last response must still be delivered.
                with suppress(OsorchError):
                    await connection.call_method(stream_id, "write_stream", data=data)

        async def forward_replies() -> None:
            async for reply in replies:
                writer.write(reply["data"])
                await writer.drain()

        # These errors mean that the child or the host has exited.
        with closing(writer), suppress(OsorchError, OSError):
            if slots.locked():
                return
            async with slots, aclosing(replies), asyncio.TaskGroup() as group:
                stream_id = (await anext(replies))["stream_id"]
                for coroutine in (forward_requests(stream_id), forward_replies()):
                    group.create_task(coroutine).add_done_callback(lambda _: group.cancel())

    server = await asyncio.start_unix_server(forward_stream, path, limit=MIB)
    try:
        yield
    finally:
        server.close()  # This also removes the socket file.
        server.abort_clients()


async def connect_on_host(connection: RpcConnection, path: Path) -> AsyncGenerator[Payload]:
    """Connect to `path`. Yield the RPC target that writes to it, and then the bytes received."""
    reader, writer = await asyncio.open_unix_connection(path, limit=MIB)
    stream_id = secrets.token_hex(8)

    async def write_stream(data: bytes) -> None:
        writer.write(data)
        await writer.drain()

    with closing(writer), connection.expose_methods(stream_id, write_stream):
        yield {"stream_id": stream_id}
        while data := await reader.read(MIB):
            yield {"data": data}
