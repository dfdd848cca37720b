"""As `langgraph.store.postgres`."""

from towpath.store.sql import AsyncPostgresStore, PostgresStore

__all__ = ["AsyncPostgresStore", "PostgresStore"]
