"""As `langgraph.checkpoint.sqlite`."""

from towpath.graph.savers import SqliteSaver

__all__ = ["SqliteSaver"]
