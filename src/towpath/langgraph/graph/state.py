"""As `langgraph.graph.state`."""

from towpath.core.step_rule import END, START
from towpath.graph.builder import StateGraph
from towpath.graph.compiled import CompiledStateGraph

__all__ = ["END", "START", "CompiledStateGraph", "StateGraph"]
