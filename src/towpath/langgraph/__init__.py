"""LangGraph's module paths: change `from langgraph` to `from towpath.langgraph`.

These modules only re-export. The objects are those that `towpath` itself exports.
"""
