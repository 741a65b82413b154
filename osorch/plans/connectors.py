"""The user's MCP servers, which the host calls on behalf of the workers that require them."""

import asyncio
import json
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from typing import Any

lazy import httpx2
lazy from mcp.client.streamable_http import streamable_http_client

from osorch.concurrency import import_in_thread
from osorch.contracts.errors import BackendError, Forbidden, InvalidRequest
from osorch.contracts.operations.plans import UseConnector
from osorch.contracts.operations.table import Caller
from osorch.contracts.settings import Settings
from osorch.contracts.transcript import ReceivedInput
from osorch.rules.naming import bind_input, to_variable_name
from osorch.service.artifact_service import ArtifactService
from osorch.service.kernel_tools import KernelTools
from osorch.store.artifacts import ArtifactMetadata
from osorch.store.codec import encode_json
from osorch.store.project import Store

_TIMEOUT_SECONDS = 40


@dataclass
class Connectors:
    settings: Settings
    store: Store
    artifacts: ArtifactService
    kernel_tools: KernelTools

    async def describe_tools(self, server: str) -> str:
        """Return the server's tools as lines for a prompt."""
        async with self._connect_client(server) as client:
            pages = [await client.list_tools()]
            while cursor := pages[-1].next_cursor:
                pages.append(await client.list_tools(cursor=cursor))
        return "\n".join(
            f"- server {server}, tool {tool.name}: {tool.description or '':.500} "
            f"Arguments: {json.dumps(tool.input_schema):.2000}"
            for page in pages
            for tool in page.tools
        )

    async def use_connector(self, caller: Caller, request: UseConnector) -> dict[str, Any]:
        store, server = self.store, request.server
        allowed = store.sessions.get_spec(caller.session_id or "").assignment.connectors
        if server not in allowed:
            raise Forbidden(f"Your MCP servers are: {', '.join(allowed)}.")
        kernel = await self.kernel_tools.get_usable_kernel(caller)
        async with self._connect_client(server) as client:
            response = await client.call_tool(request.tool, request.arguments)
        text = store.redactor("\n".join(getattr(part, "text", "") for part in response.content))
        if response.is_error:
            raise InvalidRequest(f"{server} refused {request.tool}: {text}")
        result = text if response.structured_content is None else response.structured_content
        content = store.redactor(encode_json(request.model_dump() | {"result": result}))
        variable = f"{to_variable_name(server)}_{store.transcripts.count_entries(kernel.node.id)}"
        metadata = ArtifactMetadata(variable, "added", format="json")
        artifact = await self.artifacts.store_bytes(kernel.node, metadata, content.encode())
        kernel.record_entry(ReceivedInput(**vars(bind_input(artifact, variable)), connector=server))
        return {"variable": variable, "result": json.loads(content)["result"]}

    @asynccontextmanager
    async def _connect_client(self, server: str) -> AsyncIterator[Any]:
        """Any exception, also one in the block, is raised as BackendError."""
        config = self.settings.mcp_servers.get(server, {})
        for secrets in (config.get("env"), config.get("headers")):
            self.store.redactor.register_secrets(secrets or {})
        mcp = await import_in_thread("mcp")
        try:
            async with asyncio.timeout(_TIMEOUT_SECONDS), AsyncExitStack() as stack:
                if "url" in config:
                    http = httpx2.AsyncClient(headers=config.get("headers"), timeout=None)
                    await stack.enter_async_context(http)
                    transport = streamable_http_client(config["url"], http_client=http)
                else:
                    transport = mcp.StdioServerParameters(**config)
                yield await stack.enter_async_context(mcp.Client(transport))
        except Exception as error:
            while isinstance(error, ExceptionGroup):
                error = error.exceptions[0]
            cause = self.store.redactor(str(error) or type(error).__name__)
            raise BackendError(
                f"The MCP server {server!r} did not answer ({cause}). Check Osorch.mcp_servers."
            ) from None
