"""As `langgraph.graph.state`."""

from towpath.core.commands import END, START
from towpath.graph.builder import StateGraph
from towpath.graph.compiled import CompiledStateGraph

__all__ = ["END", "START", "CompiledStateGraph", "StateGraph"]
