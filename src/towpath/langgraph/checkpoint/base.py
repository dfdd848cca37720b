"""As `langgraph.checkpoint.base`."""

from towpath.graph.savers import BaseCheckpointSaver

__all__ = ["BaseCheckpointSaver"]
