"""The shapes of the questions and answers of LangChain's Agent Inbox, for use with `interrupt`."""

from typing import Any, Literal, TypedDict


class ActionRequest(TypedDict):
    """An action that an agent wants to take, with its arguments."""

    action: str
    args: dict[str, Any]


class HumanInterruptConfig(TypedDict):
    """The kinds of answer that a person may give."""

    allow_ignore: bool
    allow_respond: bool
    allow_edit: bool
    allow_accept: bool


class HumanInterrupt(TypedDict):
    """A question about an action."""

    action_request: ActionRequest
    config: HumanInterruptConfig
    description: str | None


class HumanResponse(TypedDict):
    """A person's answer. `args` is the text of a "response", or the changed action of an "edit"."""

    type: Literal["accept", "ignore", "response", "edit"]
    args: str | ActionRequest | None
