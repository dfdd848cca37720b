"""As `langgraph.checkpoint.postgres.aio`."""

from towpath.graph.history.savers import AsyncPostgresSaver

__all__ = ["AsyncPostgresSaver"]
