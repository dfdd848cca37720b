"""Programs on LangChain's `create_agent`, for `support.aliased`."""

from langchain.agents import create_agent
from langchain.tools import tool
from support.scripted_model import call, scripted

ASK = {"messages": [("user", "hi")]}


@tool
def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


def a_tool_loop(side):
    agent = create_agent(scripted(call("add", a=1, b=2), "It is 3."), [add])
    yield side.invoke(agent, ASK)
