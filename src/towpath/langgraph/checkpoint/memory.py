"""As `langgraph.checkpoint.memory`."""

from towpath.graph.savers import InMemorySaver

MemorySaver = InMemorySaver

__all__ = ["InMemorySaver", "MemorySaver"]
