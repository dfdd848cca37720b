"""Messages as a state has them (LangChain's, if that is installed), and as OpenAI's dicts."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple
from uuid import uuid4

from towpath.graph.state.messages import add_messages, has_langchain

Message = Any

_NOT_SENT = ("id", "usage", "finish_reason")
_CUT_OFF = "The run was stopped here. This call may have been made: check before you repeat it."


class ToolCall(NamedTuple):
    """A model's request to call a tool."""

    id: str
    name: str
    arguments: Any  # A dict or, if the model's text is no JSON object, that text.


def messages_in(given: Any) -> list[Message]:
    """Return the messages of a state, or of anything that `add_messages` accepts."""
    is_state = isinstance(given, Mapping) and "role" not in given
    found = given.get("messages") if is_state else getattr(given, "messages", given)
    if not found or (
        not isinstance(found, str | list | tuple | Mapping) and not hasattr(found, "content")
    ):
        raise ValueError(f'There are no messages in {given!r:.80}. Give {{"messages": [...]}}.')
    return add_messages([], found)


def value_in(state: Any, key: str) -> Any:
    """Return the value of a state's key, whether the state is a dict or an object."""
    return state.get(key) if isinstance(state, dict) else getattr(state, key, None)


def text_of(message: Message) -> str:
    content = message.get("content") if isinstance(message, dict) else message.content
    if isinstance(content, list):
        return "".join(it if isinstance(it, str) else it.get("text", "") for it in content)
    return str(content or "")


def calls_in(message: Message) -> list[ToolCall]:
    """Return the message's tool calls, including those whose arguments are malformed."""
    if isinstance(message, dict):
        functions = ((it["id"], it["function"]) for it in message.get("tool_calls") or ())
        return [ToolCall(id, it["name"], parsed(it["arguments"])) for id, it in functions]
    calls = (*getattr(message, "tool_calls", ()), *getattr(message, "invalid_tool_calls", ()))
    return [ToolCall(it["id"], it["name"] or "", it["args"] or {}) for it in calls]


def assistant_message(text: Any, calls: Sequence[ToolCall] = (), id: str | None = None) -> Message:
    id = id or str(uuid4())
    if not has_langchain():
        return {"role": "assistant", "content": text, "id": id} | _as_tool_calls(calls)
    from langchain_core.messages import AIMessage

    parts = [{"id": it.id, "name": it.name, "args": it.arguments} for it in calls]
    return AIMessage(
        text or "",
        id=id,
        tool_calls=[it for it in parts if isinstance(it["args"], dict)],
        invalid_tool_calls=[
            it | {"error": None} for it in parts if not isinstance(it["args"], dict)
        ],
    )


def from_openai(reply: Mapping[str, Any]) -> Message:
    """Return a reply in OpenAI's format as a message for the state."""
    calls, ids = [], set[str]()
    for call in reply.get("tool_calls") or ():
        id, function = _distinct(call.get("id"), ids), call.get("function") or {}
        calls.append(ToolCall(id, function.get("name") or "", parsed(function.get("arguments"))))
    return assistant_message(reply.get("content") or reply.get("refusal"), calls, reply.get("id"))


def with_distinct_calls(reply: Message) -> Message:
    """Return a LangChain message in which each tool call has an id of its own."""
    ids = set[str]()
    fields = (it for it in ("tool_calls", "invalid_tool_calls") if getattr(reply, it, None))
    calls = {
        field: [call | {"id": _distinct(call["id"], ids)} for call in getattr(reply, field)]
        for field in fields
    }
    return reply.model_copy(update=calls) if calls else reply


def _distinct(id: str | None, taken: set[str]) -> str:
    """Return the id, or a new one if it is taken. Some servers repeat ids, or give none."""
    taken.add(id := id if id and id not in taken else f"call_{uuid4().hex[:24]}")
    return id


def tool_message(call: ToolCall, content: Any, is_error: bool = False) -> Message:
    if not has_langchain():
        return {"role": "tool", "content": content, "tool_call_id": call.id, "name": call.name}
    from langchain_core.messages import ToolMessage

    return ToolMessage(
        content, name=call.name, tool_call_id=call.id, status="error" if is_error else "success"
    )


def to_openai(messages: Sequence[Message]) -> list[dict[str, Any]]:
    plain: list[dict[str, Any]] = []
    for message in messages:
        if isinstance(message, dict):
            plain.append({key: it for key, it in message.items() if key not in _NOT_SENT})
            continue
        from langchain_core.messages import convert_to_openai_messages

        plain += convert_to_openai_messages([message])
        plain[-1] |= _as_tool_calls(calls_in(message))  # It leaves the malformed ones out.
    return plain


def with_every_call_answered(messages: Sequence[Message]) -> list[Message]:
    """Return the messages, with an error message for each tool call that has no answer.

    A thread may hold calls that a budget or a cancel cut off, and providers refuse those.
    """
    whole: list[Message] = []
    open: dict[str, ToolCall] = {}
    for message in messages:
        fields = message if isinstance(message, dict) else vars(message)
        if "tool_call_id" in fields:
            open.pop(fields["tool_call_id"], None)
        else:
            whole += (tool_message(call, _CUT_OFF, True) for call in open.values())
            open = {call.id: call for call in calls_in(message)}
        whole.append(message)
    return whole + [tool_message(call, _CUT_OFF, True) for call in open.values()]


def _as_tool_calls(calls: Sequence[ToolCall]) -> dict[str, Any]:
    def as_text(arguments: Any) -> str:
        return (
            arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
        )

    functions = ((it.id, {"name": it.name, "arguments": as_text(it.arguments)}) for it in calls)
    listed = [{"id": id, "type": "function", "function": function} for id, function in functions]
    return {"tool_calls": listed} if listed else {}


def parsed(arguments: Any) -> Any:
    """Return a call's arguments as a dict, or as text if they are no JSON object."""
    if isinstance(arguments, Mapping):
        return dict(arguments)
    try:
        found = json.loads(arguments or "{}")
    except (ValueError, TypeError, RecursionError):
        found = None
    return found if isinstance(found, dict) else str(arguments)
