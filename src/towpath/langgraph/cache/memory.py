"""As `langgraph.cache.memory`."""

from towpath.store.cache import InMemoryCache

__all__ = ["InMemoryCache"]
