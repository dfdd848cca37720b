from towpath.system.extras import needing

with needing("langchain-core", "towpath.langgraph.prebuilt"):
    from towpath.agents.injected import InjectedState, InjectedStore, ToolRuntime
    from towpath.agents.react import create_react_agent
    from towpath.agents.tool_node import ToolNode, tools_condition
    from towpath.agents.validation_node import ValidationNode

__all__ = [
    "InjectedState",
    "InjectedStore",
    "ToolNode",
    "ToolRuntime",
    "ValidationNode",
    "create_react_agent",
    "tools_condition",
]
