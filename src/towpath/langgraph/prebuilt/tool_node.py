from towpath.agents.injected import InjectedState, InjectedStore, ToolRuntime
from towpath.agents.tool_errors import ToolInvocationError
from towpath.agents.tool_node import ToolCallRequest, ToolNode, tools_condition

__all__ = [
    "InjectedState",
    "InjectedStore",
    "ToolCallRequest",
    "ToolInvocationError",
    "ToolNode",
    "ToolRuntime",
    "tools_condition",
]
