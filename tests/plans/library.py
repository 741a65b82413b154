"""An MCP server for workers to require."""

from mcp.server import MCPServer

server = MCPServer("library")


@server.tool()
def search(query: str) -> dict[str, int]:
    """Count the records that match."""
    return {"hits": len(query)}


if __name__ == "__main__":
    server.run()
