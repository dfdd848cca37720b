"""As `langgraph.checkpoint.postgres.aio`."""

from towpath.graph.savers import AsyncPostgresSaver

__all__ = ["AsyncPostgresSaver"]
