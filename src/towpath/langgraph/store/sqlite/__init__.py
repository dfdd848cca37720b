"""As `langgraph.store.sqlite`."""

from towpath.store.sqlite import AsyncSqliteStore, SqliteStore

__all__ = ["AsyncSqliteStore", "SqliteStore"]
