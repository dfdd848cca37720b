"""An MCP server on standard input and output."""

from mcp.server.fastmcp import FastMCP

server = FastMCP("shop", log_level="CRITICAL")


@server.tool()
def whoami(name: str) -> str:
    return f"You are {name}"


@server.tool()
def pay(cents: int) -> dict[str, str]:
    return {"receipt": f"paid {cents}"}


@server.tool()
def fail() -> str:
    raise ValueError("It is closed.")


if __name__ == "__main__":
    server.run()
