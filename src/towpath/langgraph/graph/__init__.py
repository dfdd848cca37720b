"""As `langgraph.graph`."""

from towpath.core.step_rule import END, START
from towpath.graph.builder import StateGraph

__all__ = ["END", "START", "StateGraph"]
