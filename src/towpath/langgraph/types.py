"""As `langgraph.types`."""

from towpath.core.retry import RetryPolicy
from towpath.graph.compiled import Durability
from towpath.graph.types import PregelTask, Send, StateSnapshot

__all__ = ["Durability", "PregelTask", "RetryPolicy", "Send", "StateSnapshot"]
