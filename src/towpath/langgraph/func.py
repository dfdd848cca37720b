"""As `langgraph.func`."""

from towpath.graph.functional import entrypoint, task

__all__ = ["entrypoint", "task"]
