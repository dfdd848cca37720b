"""Questions that ask whether tools may be called, with the answers that approve and reject them.

Each library has its own form of such a question, and expects its own form of answer. A question
that has none of these forms is no approval, and gets an ordinary form.
"""

from dataclasses import dataclass
from typing import Any

from towpath.engine.records import Question
from towpath.engine.threads.messages import ToolCall


@dataclass
class Approval:
    """The calls that a question is about, and its answers. One that is not allowed is None."""

    calls: list[ToolCall]
    approve: Any
    reject: Any
    description: str = ""


def approval_in(question: Question) -> Approval | None:
    """Return the approval that a question asks for, if it is one."""
    schema = question.response_schema or {}
    match question.value:
        case {"tool": str(name), "arguments": arguments} if _is_an_agents(schema):
            return Approval([ToolCall(None, name, arguments)], True, False)
        case {"type": "tool_approval", "name": str(name), "args": arguments} as asked:
            allowed = _decisions_in(schema)
            approve, reject = ({"type": it} if it in allowed else None for it in _DECISIONS)
            description = str(asked.get("description") or "")
            return Approval([ToolCall(None, name, arguments)], approve, reject, description)
        case {"action_requests": [_, *_] as actions, "review_configs": [*configs]}:
            return _batch(actions, configs)
    return None


_DECISIONS = ("approve", "reject")


def _is_an_agents(schema: dict[str, Any]) -> bool:
    """Return whether this is the schema of the questions that `Agent(approve=...)` asks."""
    return schema.get("type") == ["boolean", "object"] and schema.get("required") == ["approve"]


def _decisions_in(schema: dict[str, Any]) -> list[Any]:
    """Return the kinds of decision that LangChain's schema for a single call allows."""
    match schema:
        case {"discriminator": {"mapping": dict(decisions)}}:
            return [*decisions]
        case {"properties": {"type": {"const": decision}}}:
            return [decision]
    return []


def _batch(actions: list[Any], configs: list[Any]) -> Approval | None:
    """Read LangChain's question about all the calls of one reply, which are answered together."""
    calls, descriptions, allowed = [], [], [*_DECISIONS]
    for pair in zip(actions, configs, strict=False):
        match pair:
            case {"name": str(name), "args": arguments} as action, {"allowed_decisions": [*own]}:
                calls.append(ToolCall(None, name, arguments))
                descriptions.append(str(action.get("description") or ""))
                allowed = [it for it in allowed if it in own]
    if len(calls) < len(actions):
        return None
    approve, reject = (
        {"decisions": [{"type": it}] * len(calls)} if it in allowed else None for it in _DECISIONS
    )
    return Approval(calls, approve, reject, "\n\n".join(filter(None, descriptions)))
