"""As `langgraph.runtime`."""

from towpath.execution.runtime import Runtime, get_runtime

__all__ = ["Runtime", "get_runtime"]
