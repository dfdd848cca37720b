"""Agents: a bounded, durable loop, a router, and adapters for other libraries' loops."""

try:
    from towpath.agents.agent import Agent
except ModuleNotFoundError as error:
    raise ImportError(
        f"Agents need Towpath's extra `agents` ({error.name} is missing): run "
        "`pip install pydantic docstring-parser openai`."
    ) from error
from towpath.agents.openai_agents import OpenAIAgentsNode
from towpath.agents.openai_chat import OpenAIChat
from towpath.agents.router import Router
from towpath.agents.smolagents import SmolagentsNode
from towpath.agents.usage import Price

__all__ = ["Agent", "OpenAIAgentsNode", "OpenAIChat", "Price", "Router", "SmolagentsNode"]
