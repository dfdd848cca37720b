"""As `langgraph.graph.message`."""

from typing import TYPE_CHECKING

from towpath.graph.state.messages import REMOVE_ALL_MESSAGES, Messages, MessagesState, add_messages
from towpath.langgraph._absent import fallback_for

__all__ = ["REMOVE_ALL_MESSAGES", "Messages", "MessagesState", "add_messages"]

if TYPE_CHECKING:
    from langchain_core.messages import AnyMessage as AnyMessage
else:
    __getattr__ = fallback_for(__name__)
