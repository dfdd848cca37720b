"""As `langgraph.checkpoint.postgres`."""

from towpath.graph.savers import PostgresSaver

__all__ = ["PostgresSaver"]
