"""The state graph builder, with LangGraph's API."""
