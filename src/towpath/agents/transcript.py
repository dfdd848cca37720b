"""A stored conversation in the form in which providers accept it.

A thread keeps what really happened: an empty reply, arguments that are no JSON, a call that a
cancel cut off. A provider refuses a request that holds one of those, and so it would refuse every
later turn. They are therefore repaired in each request, and the stored messages stay as they are.
"""

import json
import re
from collections.abc import Callable, Collection, Sequence
from typing import Any

from towpath.agents import chat
from towpath.agents.chat import Message, ToolCall
from towpath.agents.replies import is_empty

TOOL_NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")

_TRIAL = 32  # A model is checked for edits after each of its first so many requests.
_NO_REPLY = "(no reply)"  # Leaving it out would break the order of roles, which some check.
_CUT_OFF = "The run was stopped here. This call may have been made: check before you repeat it."


class Transcript:
    """The messages of one run's requests. Each is repaired and converted once, and not each step.

    `convert` turns messages into OpenAI's dicts, if the model wants those. With `may_be_edited`,
    the user's code can reach the state's messages, so they are checked for changes in place.
    """

    def __init__(
        self, convert: Callable[[list[Message]], list[Any]] | None, may_be_edited: bool
    ) -> None:
        self._convert = convert
        self._may_be_edited = may_be_edited
        self._requests = 0
        self._has_edited_request = False
        self._clear()

    def _clear(self) -> None:
        self._seen: list[Message] = []
        self._seen_fields: list[dict[str, Any]] = []
        self._sent: list[Any] = []
        self._as_sent: list[Any] = []  # A function may change the dicts that it is given.
        self._open: dict[str, ToolCall] = {}
        self._counted = self._characters = 0

    def of(self, history: Sequence[Message]) -> list[Any]:
        """Return the messages to send for this conversation, which has mostly just grown."""
        history = list(history)
        while history[1:] and chat.is_from_model(history[-1]) and is_empty(history[-1]):
            history.pop()
        if not self._still_holds(history):
            self._clear()
        added = history[len(self._seen) :]
        repaired = [part for message in added for part in self._repaired(message)]
        self._seen = history
        if self._may_be_edited:
            self._seen_fields += (_copied(chat.fields_of(it)) for it in added)
        self._sent += (converted := self._converted(repaired))
        if self._convert is not None:
            self._as_sent += _copied(converted)
        return self._sent + self._converted(self._missing_answers())

    def characters(self) -> int:
        """Return the size as JSON of the messages that `of` has last returned."""
        self._characters += size_of((self._as_sent or self._sent)[self._counted :])
        self._counted = len(self._sent)
        return self._characters

    def _still_holds(self, history: list[Message]) -> bool:
        """Return whether the conversation begins as it did, and what was sent is unchanged."""
        old = history[: len(self._seen)]
        try:
            if old != self._seen or self._request_was_edited():
                return False
            if not (old and self._may_be_edited):
                return True
            return (old if isinstance(old[0], dict) else [*map(vars, old)]) == self._seen_fields
        except (TypeError, ValueError):  # An artifact, such as an array, has no single truth value.
            return False

    def _request_was_edited(self) -> bool:
        """Return whether the model's function has changed the dicts that it was given.

        One that has long left them alone is checked ever more rarely, to keep the cost linear.
        """
        self._requests += 1
        is_due = self._has_edited_request or self._requests % (self._requests // _TRIAL + 1) == 0
        is_edited = self._convert is not None and is_due and self._sent != self._as_sent
        self._has_edited_request |= is_edited
        return is_edited

    def _repaired(self, message: Message) -> list[Message]:
        """Return what stands for the next message, so that each call has exactly one answer."""
        fields = chat.fields_of(message)
        is_answer = "tool_call_id" in fields
        if is_answer and self._open.pop(fields["tool_call_id"], None) is not None:
            return [sendable(message)]
        if is_answer:  # Its call has been trimmed away, or has been answered for it.
            text = f"The result of an earlier tool call: {chat.text_of(message)}"
            message = chat.messages_in([("user", text)])[0]
        elif not isinstance(message, dict):
            message = chat.with_distinct_calls(message)
        answers = self._missing_answers()
        self._open = {call.id: call for call in chat.calls_in(message)}
        return [*answers, sendable(message)]

    def _missing_answers(self) -> list[Message]:
        return [sendable(answer_to_unmade(call)) for call in self._open.values()]

    def _converted(self, messages: list[Message]) -> list[Any]:
        if self._convert is None:
            return messages
        converted: list[Any] = chat.as_unicode(self._convert(messages))
        return converted


def sendable(message: Message, tools: Collection[str] = ()) -> Message:
    """Return the message, or a copy without what providers refuse. `tools` are names to keep."""
    fields = chat.fields_of(message)
    if "tool_call_id" in fields and (name := fields.get("name")) and name != _name(name, tools):
        message = chat.with_fields(message, name=_name(name, tools))
    if isinstance(message, dict) and message.get("content") is None:
        message = message | {"content": ""}
    if not chat.is_from_model(message):
        return message
    if isinstance(message, dict) and not message.get("tool_calls", True):
        message = {key: it for key, it in message.items() if key != "tool_calls"}
    if is_empty(message):
        refusal = chat.extras_of(message).get("refusal")
        return chat.with_fields(message, content=refusal or _NO_REPLY)
    calls = chat.calls_in(message)
    good = [ToolCall(it.id, _name(it.name, tools), _arguments(it.arguments)) for it in calls]
    if not isinstance(message, dict):
        is_good = good == calls and not fields.get("invalid_tool_calls")
        return message if is_good else _with_calls(message, good)
    if not calls:
        return message
    pairs = zip(message["tool_calls"], chat.as_tool_calls(good)["tool_calls"], strict=True)
    return message | {"tool_calls": [_as_call(dict(old), new) for old, new in pairs]}


def answer_to_unmade(call: ToolCall) -> Message:
    """Return the error message that a model is sent for a call that has no stored answer."""
    if isinstance(call.arguments, dict):
        return chat.tool_message(call, _CUT_OFF, is_error=True)
    return chat.tool_message(call, f"Error: {misfit(not_an_object(call))}", is_error=True)


def not_an_object(call: ToolCall) -> str:
    """Describe malformed arguments. It quotes them, since the call is sent back without them."""
    return f"they are not a JSON object, or were cut off: {call.arguments!s:.500}"


def misfit(problem: str) -> str:
    """Return what a model is told of a call whose arguments have this problem."""
    return f"The arguments are wrong: {problem}. Correct them, and call it again."


def size_of(messages: Sequence[Message]) -> int:
    """Return how many characters the messages take as JSON."""
    return sum(len(json.dumps(it, default=str)) for it in chat.to_openai(messages))


def _as_call(old: dict[str, Any], new: dict[str, Any]) -> dict[str, Any]:
    """Return a call in OpenAI's format with its repairs, unless it is of another kind."""
    return old | new if old.get("function") else old


def _with_calls(message: Message, calls: list[ToolCall]) -> Message:
    """Return a LangChain message with these calls, and with no other copy of its old ones."""
    ids, content = {call.id for call in calls}, message.content
    if isinstance(content, list):
        content = [
            it
            for it in content
            if isinstance(it, str) or it.get("call_id", it.get("id")) not in ids
        ]
    return chat.with_fields(
        message,
        content=content,
        tool_calls=[
            {"type": "tool_call", "id": it.id, "name": it.name, "args": it.arguments}
            for it in calls
        ],
        invalid_tool_calls=[],
        additional_kwargs={
            key: it for key, it in message.additional_kwargs.items() if key != "tool_calls"
        },
    )


def _name(name: str, tools: Collection[str]) -> str:
    if name in tools or TOOL_NAME.fullmatch(name):
        return name
    return "_".join(TOOL_NAME.findall(name))[:64] or "unnamed"


def _arguments(arguments: Any) -> Any:
    try:
        json.dumps(arguments, allow_nan=False, default=str)
    except ValueError:  # Python reads NaN and Infinity, which are no JSON.
        return {}
    return arguments if isinstance(arguments, dict) else {}


def _copied(value: Any) -> Any:
    """Copy the lists and dicts in a value, at every depth."""
    if type(value) is dict:
        return {key: _copied(it) for key, it in value.items()}
    return [_copied(it) for it in value] if type(value) is list else value
