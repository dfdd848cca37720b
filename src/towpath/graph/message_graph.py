"""`MessageGraph`, which LangGraph deprecates and older tutorials use."""

from typing import Annotated, Any

from towpath.compat.deprecation import deprecated
from towpath.graph.builder import StateGraph
from towpath.graph.state.messages import add_messages

_CONVERSATION: Any = Annotated[list[Any], add_messages]


class MessageGraph(StateGraph[Any, Any, Any, Any]):
    """Builds a graph whose whole state is a list of messages, to which each node adds."""

    def __init__(self) -> None:
        deprecated("MessageGraph is deprecated in LangGraph. Write StateGraph(MessagesState).")
        super().__init__(_CONVERSATION)
