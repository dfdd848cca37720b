"""As `langgraph.graph.message`."""

from towpath.graph.messages import REMOVE_ALL_MESSAGES, Messages, MessagesState, add_messages
from towpath.langgraph._absent import fallback_for

__all__ = ["REMOVE_ALL_MESSAGES", "Messages", "MessagesState", "add_messages"]

__getattr__ = fallback_for(__name__)
