"""An MCP server that counts. Its argument is a file for the count, or a socket on which to serve HTTP."""

import os
import pathlib
import sys
import time

try:
    from mcp.server.mcpserver import Image, MCPServer
except ImportError:  # Before mcp 2.
    from mcp.server.fastmcp import FastMCP as MCPServer
    from mcp.server.fastmcp import Image

server, amounts = MCPServer("counter"), []


@server.tool(name="add-up")
def add(amount: int) -> int:
    """Adds to the count."""
    amounts.append(amount)
    if not sys.argv[1].isdecimal():
        pathlib.Path(sys.argv[1]).write_text(str(sum(amounts)))
    return sum(amounts)


@server.tool()
def picture() -> Image:
    return Image(data=b"png", format="png")


@server.tool()
def misbehave(how: str) -> int:
    if how == "die":
        os._exit(1)
    time.sleep(600 * (how == "hang"))
    return os.getpid()


if sys.argv[1].isdecimal():
    import uvicorn

    uvicorn.run(server.streamable_http_app(), fd=int(sys.argv[1]), log_level="error")
else:
    server.run()
