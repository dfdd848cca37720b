"""As `langgraph.errors`."""

from towpath.core.errors import EmptyInputError, GraphRecursionError, InvalidUpdateError

__all__ = ["EmptyInputError", "GraphRecursionError", "InvalidUpdateError"]
