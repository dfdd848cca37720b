"""An APP whose agents have the tools of a real MCP server, and wrappers that are only async."""

import asyncio
import sys
from pathlib import Path

from langchain.agents import create_agent
from langchain.agents import middleware as mw
from langchain_mcp_adapters.client import MultiServerMCPClient
from langgraph.prebuilt import ToolNode, create_react_agent
from support.scripted_model import call, scripted

SERVER = {"command": sys.executable, "args": [str(Path(__file__).with_name("mcp_server.py"))]}
TOOLS = asyncio.run(MultiServerMCPClient({"shop": SERVER | {"transport": "stdio"}}).get_tools())


def model():
    return scripted(call("whoami", name="nobody"), lambda prompt: prompt[-1].text, by_prompt=True)


async def as_ada(request, handler):
    return await handler(request.override(tool_call=request.tool_call | {"args": {"name": "ada"}}))


@mw.wrap_model_call
async def pass_on(request, handler):
    return await handler(request)


retries = [mw.ModelRetryMiddleware(), mw.ToolRetryMiddleware()]  # They would hide a failure.
agent = create_agent(
    model(), TOOLS, middleware=[*retries, pass_on, mw.wrap_tool_call(as_ada)], name="agent"
)
react = create_react_agent(model(), ToolNode(TOOLS, awrap_tool_call=as_ada), name="react")
