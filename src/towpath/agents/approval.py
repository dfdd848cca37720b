"""Asking a person whether a tool may be called."""

from typing import Annotated, Any, NamedTuple

import pydantic

from towpath.agents.chat import ToolCall
from towpath.agents.tools import Tool
from towpath.runtime.interrupts.api import interrupt

_SCHEMA = {
    "type": ["boolean", "object"],
    "properties": {
        "approve": {"type": "boolean", "title": "Approve"},
        "reason": {"type": "string", "title": "Reason", "description": "The model is told it."},
        "arguments": {
            "type": "object",
            "title": "Arguments to change",
            "description": "The others stay as they are.",
        },
    },
    "required": ["approve"],
}
_FORMS = 'Answer true, false, {"approve": false, "reason": "..."} or {"arguments": {...}}'


class Decision(NamedTuple):
    """What a person has decided about a call, with the arguments that it is to be made with."""

    is_approved: bool
    reason: str | None
    arguments: dict[str, Any]


class _Answer(pydantic.BaseModel, extra="forbid", strict=True):
    """The long form of a person's answer."""

    approve: bool | None = None
    reason: str | None = None
    arguments: dict[str, Any] | None = None


def ask_about(call: ToolCall, tool: Tool) -> Decision:
    """Pause until a person has decided about the call.

    An answer that is unclear, or whose arguments do not fit, leaves the question open.
    """

    def read(given: Any) -> Decision:
        try:
            answer = _Answer.model_validate(
                {"approve": given} if isinstance(given, bool) else given
            )
        except pydantic.ValidationError:
            raise ValueError(_FORMS) from None
        if answer.approve is None and answer.arguments is None:
            raise ValueError(_FORMS)
        decision = Decision(
            answer.approve is not False, answer.reason, call.arguments | (answer.arguments or {})
        )
        if decision.is_approved and (problem := tool.problem_with(decision.arguments)):
            raise ValueError(f"The arguments do not fit {tool.name}: {problem}")
        return decision

    schema = Annotated[Any, pydantic.PlainValidator(read), pydantic.WithJsonSchema(_SCHEMA)]
    decision: Decision = interrupt(
        {"tool": call.name, "arguments": call.arguments}, response_schema=schema
    )
    return decision
