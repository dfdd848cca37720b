"""As `langgraph.graph.state`."""

from towpath.core.commands import END, START, Command
from towpath.graph.builder import StateGraph
from towpath.graph.compiled import CompiledStateGraph
from towpath.langgraph._absent import fallback_for

__all__ = ["END", "START", "Command", "CompiledStateGraph", "StateGraph"]

__getattr__ = fallback_for(__name__)
