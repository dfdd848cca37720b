"""As `langgraph.checkpoint.base`."""

from towpath.graph.savers import BaseCheckpointSaver, CheckpointTuple

__all__ = ["BaseCheckpointSaver", "CheckpointTuple"]
