from towpath.agents.react import (
    AgentState,
    AgentStatePydantic,
    AgentStateWithStructuredResponse,
    create_react_agent,
)

__all__ = [
    "AgentState",
    "AgentStatePydantic",
    "AgentStateWithStructuredResponse",
    "create_react_agent",
]
