"""As `langgraph.checkpoint.sqlite.aio`."""

from towpath.graph.savers import AsyncSqliteSaver

__all__ = ["AsyncSqliteSaver"]
