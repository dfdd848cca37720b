"""Messages as a state has them (LangChain's, if that is installed), and as OpenAI's dicts.

Providers add fields of their own to a reply and to its calls, such as `reasoning_content`. One that
has added them may refuse a request without them, and others refuse a request with them. So a reply
that has such *extras* also has an `origin`, which names its model and its server, and holds the
extras of its calls. In a LangChain message, both are in `additional_kwargs`.
"""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple
from uuid import uuid4

from pydantic_core import to_jsonable_python

from towpath.graph.state.messages import add_messages, has_langchain

Message = Any
Origin = Mapping[str, Any]

_NOT_SENT = frozenset({"id", "usage", "finish_reason", "origin"})
_STANDARD = _NOT_SENT | {"role", "name", "content", "tool_calls", "refusal", "parsed"}
_STANDARD_IN_CALL = frozenset({"id", "index", "type", "function"})
# These are sent even from a message that the user has made, which has no origin.
_KNOWN_EXTRAS = ("reasoning_content", "reasoning_details", "extra_content")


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


def fields_of(message: Message) -> dict[str, Any]:
    """Return a message's fields, whether it is a dict or an object."""
    return message if isinstance(message, dict) else getattr(message, "__dict__", {})


def extras_of(message: Message) -> dict[str, Any]:
    """Return the dict in which a message has the fields that are not common to all providers."""
    extras: dict[str, Any] = fields_of(message).get("additional_kwargs", fields_of(message))
    return extras


def with_fields(message: Message, **changes: Any) -> Message:
    """Return a copy of the message with these fields changed."""
    return message | changes if isinstance(message, dict) else message.model_copy(update=changes)


def is_from_model(message: Message) -> bool:
    fields = fields_of(message)
    return fields.get("role") == "assistant" or fields.get("type") in ("ai", "AIMessageChunk")


def text_of(message: Message) -> str:
    content = message.get("content") if isinstance(message, dict) else message.content
    if isinstance(content, list):
        return "".join(it if isinstance(it, str) else it.get("text", "") for it in content)
    return str(content or "")


def calls_in(message: Message) -> list[ToolCall]:
    """Return the message's tool calls, including those whose arguments are malformed."""
    fields = fields_of(message)
    if isinstance(message, dict):
        functions = ((it.get("id"), it.get("function") or {}) for it in _listed_calls(message))
        return [
            ToolCall(id or "", it.get("name") or "", parsed(it.get("arguments")))
            for id, it in functions
        ]
    calls = [(it, it["args"] or {}) for it in fields.get("tool_calls", ())]
    calls += ((it, str(it["args"] or "")) for it in fields.get("invalid_tool_calls", ()))
    return [ToolCall(it["id"], it["name"] or "", arguments) for it, arguments in calls]


def _listed_calls(message: Mapping[str, Any]) -> list[Any]:
    """Return the calls of a message in OpenAI's format, with the client's own objects as dicts."""
    calls = message.get("tool_calls") or ()
    return [it if isinstance(it, Mapping) else it.model_dump() for it in calls]


def assistant_message(text: Any, calls: Sequence[ToolCall] = (), id: str | None = None) -> Message:
    id = id or str(uuid4())
    if not has_langchain():
        return {"role": "assistant", "content": text or "", "id": id} | as_tool_calls(calls)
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
    reply = as_unicode(with_origin(reply, reply.get("origin") or {}))
    text = reply.get("content") or reply.get("refusal")
    message = assistant_message(text, calls_in(reply), reply.get("id"))
    if "origin" in reply:
        extras = _extras_in(reply, _STANDARD) | {"origin": reply["origin"]}
        extras_of(message).update(to_jsonable_python(extras, serialize_unknown=True))
    return message


def with_origin(reply: Mapping[str, Any], origin: Origin) -> dict[str, Any]:
    """Return a reply in OpenAI's format with an id on each call, and an origin if it needs one."""
    ids = set[str]()
    calls = [{**it, "id": distinct_id(it.get("id"), ids)} for it in _listed_calls(reply)]
    extras = {it["id"]: found for it in calls if (found := _extras_in(it, _STANDARD_IN_CALL))}
    whole = {**reply, "tool_calls": calls} if calls else {**reply}
    if extras or _extras_in(reply, _STANDARD) or isinstance(reply.get("content"), list):
        whole["origin"] = {**origin, "calls": extras}
    return whole


def _extras_in(fields: Mapping[str, Any], standard: frozenset[str]) -> dict[str, Any]:
    """Return the other fields that have a value. Empty text is one, which DeepSeek wants back."""
    return {key: it for key, it in fields.items() if key not in standard and it not in (None, [])}


def with_distinct_calls(reply: Message) -> Message:
    """Return a LangChain message in which each tool call has an id of its own."""
    given = [call.id for call in calls_in(reply)]
    if all(given) and len(set(given)) == len(given):
        return reply
    ids = set[str]()
    calls = {
        field: [call | {"id": distinct_id(call["id"], ids)} for call in getattr(reply, field)]
        for field in ("tool_calls", "invalid_tool_calls")
    }
    return reply.model_copy(update=calls)


def distinct_id(id: Any, taken: set[str]) -> str:
    """Return a call's id, or a new one if it is taken. Some servers repeat ids, or give none."""
    # Mistral takes only ids of nine letters and digits.
    taken.add(own := str(id) if id and str(id) not in taken else uuid4().hex[:9])
    return own


def tool_message(call: ToolCall, content: Any, is_error: bool = False) -> Message:
    if not has_langchain():
        return {"role": "tool", "content": content, "tool_call_id": call.id, "name": call.name}
    from langchain_core.messages import ToolMessage

    return ToolMessage(
        content, name=call.name, tool_call_id=call.id, status="error" if is_error else "success"
    )


def to_openai(messages: Sequence[Message], to: Origin | None = None) -> list[dict[str, Any]]:
    """Return the messages as OpenAI's dicts, without the extras of other providers than `to`."""
    plain: list[dict[str, Any]] = []
    for message in messages:
        if isinstance(message, dict):
            plain.append({key: it for key, it in message.items() if key not in _NOT_SENT})
        else:
            from langchain_core.messages import convert_to_openai_messages

            plain += convert_to_openai_messages([message])
            plain[-1] |= as_tool_calls(calls_in(message))  # It leaves the malformed ones out.
        if is_from_model(message):
            plain[-1] = _with_extras(plain[-1], message, to)
    return plain


def _with_extras(plain: dict[str, Any], message: Message, to: Origin | None) -> dict[str, Any]:
    """Return a reply's dict with its extras if it goes back to its provider, and else without."""
    extras, fields = extras_of(message), fields_of(message)
    if not isinstance(origin := extras.get("origin"), dict):
        known = () if fields.get("response_metadata") else _KNOWN_EXTRAS
        return plain | {key: extras[key] for key in known if key in extras}
    if to and "model" in origin and all(origin.get(key) != it for key, it in to.items()):
        bare = {"role": "assistant", "content": text_of(message)}
        return bare | as_tool_calls(calls_in(message))
    plain |= _extras_in(extras, _STANDARD) | {"content": fields.get("content") or ""}
    if isinstance(audio := plain.get("audio"), dict) and "id" in audio:
        plain["audio"] = {"id": audio["id"]}  # OpenAI takes no more of it back.
    if calls := _listed_calls(plain):
        plain["tool_calls"] = [it | origin.get("calls", {}).get(it["id"], {}) for it in calls]
    return plain


def as_tool_calls(calls: Sequence[ToolCall]) -> dict[str, Any]:
    """Return the `tool_calls` field of a message in OpenAI's format, or nothing if it has none."""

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
    if not arguments or str(arguments).strip() in ("", "null"):
        return {}
    try:
        found = as_unicode(json.loads(arguments))
    except (ValueError, TypeError, RecursionError):
        found = None
    return found if isinstance(found, dict) else str(arguments)


def as_unicode(value: Any) -> Any:
    """Return a copy of JSON data in which no text has half a surrogate pair, as UTF-8 has none."""
    if isinstance(value, str) and not value.isascii():
        return value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    if type(value) is dict:
        return {key: as_unicode(it) for key, it in value.items()}
    return [as_unicode(it) for it in value] if type(value) is list else value
