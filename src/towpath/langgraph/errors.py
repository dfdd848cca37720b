"""As `langgraph.errors`."""

from towpath.core.errors import (
    EmptyInputError,
    GraphBubbleUp,
    GraphDrained,
    GraphInterrupt,
    GraphRecursionError,
    InvalidUpdateError,
    ParentCommand,
    UnknownInterruptError,
)
from towpath.langgraph._absent import fallback_for

__all__ = [
    "EmptyInputError",
    "GraphBubbleUp",
    "GraphDrained",
    "GraphInterrupt",
    "GraphRecursionError",
    "InvalidUpdateError",
    "ParentCommand",
    "UnknownInterruptError",
]

__getattr__ = fallback_for(__name__)
