"""As `langgraph.graph`."""

from towpath.core.commands import END, START
from towpath.graph.builder import StateGraph
from towpath.graph.messages import MessagesState, add_messages

__all__ = ["END", "START", "MessagesState", "StateGraph", "add_messages"]
