"""LangGraph's module paths: change `from langgraph` to `from towpath.langgraph`, or call `install`.

The modules only re-export. The objects are those that `towpath` itself exports.
"""

from towpath.langgraph._alias import install

__all__ = ["install"]
