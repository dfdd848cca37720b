"""As `langgraph.store.memory`."""

from towpath.store.memory import InMemoryStore

__all__ = ["InMemoryStore"]
