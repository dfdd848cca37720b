"""Agents: a bounded, durable loop, a router, and adapters for other libraries' loops."""

from towpath.system.extras import needing

with needing("pydantic docstring-parser openai", "An agent", "agents"):
    from towpath.agents.agent import Agent
    from towpath.agents.openai_agents import OpenAIAgentsNode
    from towpath.agents.openai_chat import OpenAIChat
    from towpath.agents.router import Router
    from towpath.agents.smolagents import SmolagentsNode
    from towpath.agents.usage import Price

__all__ = ["Agent", "OpenAIAgentsNode", "OpenAIChat", "Price", "Router", "SmolagentsNode"]
