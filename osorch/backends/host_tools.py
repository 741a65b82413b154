"""The host's MCP endpoint, for the adapters that call it themselves."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import httpx2
from mcp import Client
from mcp.client.streamable_http import streamable_http_client

from osorch.backends.port import ToolAccess


@asynccontextmanager
async def connect_host_tools(access: ToolAccess) -> AsyncIterator[Client]:
    headers = {"Authorization": f"Bearer {access.key}"}
    # The endpoint is plain HTTP on loopback: no proxy applies, and loading certificates is slow.
    http = httpx2.AsyncClient(headers=headers, timeout=None, trust_env=False, verify=False)
    async with http, Client(streamable_http_client(access.url, http_client=http)) as client:
        yield client
