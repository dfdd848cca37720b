"""Short ways to build graphs, for the tests that run on Towpath alone."""

from support.peers import Side

THREAD = {"configurable": {"thread_id": "t"}}

_ours = Side("towpath.langgraph")
graph_of, saved, asks = _ours.graph, _ours.saved, _ours.asks
