"""As `langgraph.store.sqlite.aio`."""

from towpath.store.sqlite import AsyncSqliteStore

__all__ = ["AsyncSqliteStore"]
