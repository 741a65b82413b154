"""Serves operations as MCP tools. Import it in a thread, because the MCP SDK loads slowly."""

import asyncio
import logging
from typing import Any

from mcp import MCPError, types
from mcp.server import Server, ServerRequestContext
from mcp.server.streamable_http_manager import StreamableHTTPSessionManager

from osorch import __version__
from osorch.contracts import limits
from osorch.contracts.errors import OsorchError
from osorch.contracts.operations import OPERATIONS, Trait
from osorch.contracts.operations.table import Caller, Operation
from osorch.host.dispatch import Dispatcher
from osorch.host.mcp.replies import build_error_reply, build_reply
from osorch.host.mcp.schemas import get_tool_description, get_tool_schema, normalize_arguments

log = logging.getLogger(__name__)

_CALL_TIMEOUT_SECONDS = limits.MCP_WAIT_SECONDS + 4


async def handle_request(scope: Any, receive: Any, send: Any) -> None:
    """Serve one ASGI request. `scope["state"]` holds its `dispatcher` and `caller`."""
    # Requests are stateless, so each has its own manager, and no task outlives its request.
    manager = StreamableHTTPSessionManager(
        _SERVER, json_response=True, stateless=True, max_request_body_size=limits.REQUEST_BYTES
    )
    async with manager.run():
        await manager.handle_request(scope, receive, send)


def _get_state(context: ServerRequestContext[Any]) -> tuple[Dispatcher, Caller]:
    assert context.request, "every message arrives over HTTP"
    return context.request.state.dispatcher, context.request.state.caller


async def _list_tools(context: ServerRequestContext[Any], params: object) -> types.ListToolsResult:
    dispatcher, caller = _get_state(context)
    operations = dispatcher.list_operations(caller)
    return types.ListToolsResult(tools=list(map(_describe_tool, operations)))


def _describe_tool(operation: Operation) -> types.Tool:
    return types.Tool(
        name=operation.name,
        description=get_tool_description(operation),
        input_schema=get_tool_schema(operation),
        annotations=types.ToolAnnotations(read_only_hint=Trait.READ_ONLY in operation.traits),
    )


async def _call_tool(
    context: ServerRequestContext[Any], params: types.CallToolRequestParams
) -> types.CallToolResult:
    dispatcher, caller = _get_state(context)
    name = params.name
    if not (operation := OPERATIONS.get(name)):
        names = ", ".join(tool.name for tool in dispatcher.list_operations(caller))
        message = f"There is no tool {name[:100]!r}. Your tools are {names}."
        raise MCPError(types.INVALID_PARAMS, message)
    try:
        async with asyncio.timeout(_CALL_TIMEOUT_SECONDS):
            fields = normalize_arguments(get_tool_schema(operation), params.arguments or {})
            result = await dispatcher.call_operation(caller, name, fields)
        return await build_reply(name, result, fields)
    except TimeoutError:
        message = f"{name} has not answered yet. Repeat the call: it starts nothing twice."
    except OsorchError as error:
        message = str(error)
    except Exception as error:
        log.exception("The tool %s failed", name)
        message = f"osorch itself failed ({type(error).__name__}). Tell the user."
    return build_error_reply(message)


_SERVER = Server(
    "osorch",
    version=__version__,
    on_list_tools=_list_tools,
    on_call_tool=_call_tool,
    # No tool takes an argument in a header, so the SDK need not list them at each call.
    get_tool_input_schema=lambda name: None,
)
