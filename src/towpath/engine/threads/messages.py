"""Stored chat messages in one form, whichever library or provider has made them.

A message may be one of LangChain's objects, the record that such an object reads as where its class
is missing, a dict in OpenAI's or Anthropic's format, or a pair of a role and a text. A state holds
whatever its flow has put there, so nothing here raises: what is not understood is kept as data.
"""

import json
from dataclasses import dataclass, field
from typing import Any, Literal

from towpath.journal.codec.form import InertRecord

MESSAGES = "messages"
"""The key of a graph's state that holds its conversation."""

_ROLES = {"human": "user", "ai": "assistant", "AIMessageChunk": "assistant", "function": "tool"}
_TEXT_BLOCKS = ("text", "input_text", "output_text", "refusal")
_REASONING_BLOCKS = ("reasoning", "thinking", "redacted_thinking", "reasoning_content")
_IMAGE_BLOCKS = ("image", "image_url", "input_image")
_CALL_BLOCKS = ("tool_use", "tool_call", "function_call")


@dataclass(frozen=True, slots=True)
class Block:
    """A part of a message's content. An image's value is its URL, which may be a `data:` URL."""

    kind: Literal["text", "reasoning", "image", "data"]
    value: Any


@dataclass(frozen=True, slots=True)
class ToolCall:
    """A model's request to call a tool. Arguments that are no JSON are kept as their text."""

    id: str | None
    name: str
    arguments: Any


@dataclass(slots=True, kw_only=True)
class Message:
    """One message. Its role is "user", "assistant", "tool", "system", or whatever else it names."""

    role: str
    id: str | None = None
    name: str | None = None
    content: list[Block] = field(default_factory=list)
    tool_calls: list[ToolCall] = field(default_factory=list)
    tool_call_id: str | None = None
    is_error: bool = False

    @property
    def text(self) -> str:
        """What it says, without its reasoning and its images."""
        return "".join(block.value for block in self.content if block.kind == "text")


def items_in(write: Any) -> list[Any]:
    """Return the stored messages in a state's value or in a write, which may be a lone message."""
    return write if isinstance(write, list) else [] if write is None else [write]


def read_message(stored: Any, default_role: str = "message") -> Message:
    """Return the message that a stored item stands for. Bare text gets the default role."""
    fields = _fields_of(stored)
    role = _text(fields.get("role")) or _text(fields.get("type"))
    if role is None or fields.keys().isdisjoint(("content", "tool_calls")):
        return Message(role=default_role, content=_blocks_in([stored]))
    extras = _fields_of(fields.get("additional_kwargs")) | fields
    content = items_in(fields.get("content"))
    thought = _text(extras.get("reasoning_content")) or _text(extras.get("reasoning"))
    listed = [*items_in(fields.get("tool_calls")), *items_in(fields.get("invalid_tool_calls"))]
    message = Message(
        role=_ROLES.get(role, role),
        id=_text(fields.get("id")),
        name=_text(fields.get("name")),
        content=_blocks_in([it for it in content if not _is_call(it)]),
        # LangChain lists the calls that a provider has put in the content a second time.
        tool_calls=[*map(_call_of, listed or filter(_is_call, content))],
        tool_call_id=_text(fields.get("tool_call_id")),
        is_error=_text(fields.get("status")) == "error",
    )
    if thought and not any(block.kind == "reasoning" for block in message.content):
        message.content.insert(0, Block("reasoning", thought))
    if not message.content and (refusal := _text(extras.get("refusal"))):
        message.content.append(Block("text", refusal))
    return message


def _fields_of(value: Any) -> dict[str, Any]:
    if isinstance(value, tuple | list) and len(value) == 2 and isinstance(value[0], str):
        return {"role": value[0], "content": value[1]}
    if isinstance(value, InertRecord):
        value = value.value
    fields = value if isinstance(value, dict) else getattr(value, "__dict__", None)
    return fields if isinstance(fields, dict) else {}


def _text(value: Any) -> str | None:
    return value if isinstance(value, str) and value else None


def _blocks_in(parts: list[Any]) -> list[Block]:
    blocks = map(_block_of, parts)
    return [block for block in blocks if block.kind == "data" or block.value]


def _block_of(part: Any) -> Block:
    if isinstance(part, str):
        return Block("text", part)
    fields = _fields_of(part)
    kind = _text(fields.get("type"))
    if kind in _TEXT_BLOCKS and isinstance(text := fields.get("text", fields.get(kind)), str):
        return Block("text", text)
    if kind in _REASONING_BLOCKS:
        thoughts = [fields.get(kind), fields.get("text"), *items_in(fields.get("summary"))]
        texts = (_text(it) or _text(_fields_of(it).get("text")) for it in thoughts)
        return Block("reasoning", "\n\n".join(filter(None, texts)))
    if kind in _IMAGE_BLOCKS and (url := _url_of(fields)):
        return Block("image", url)
    return Block("data", part)


def _url_of(image: dict[str, Any]) -> str | None:
    fields = image | _fields_of(image.get("source")) | _fields_of(image.get("image_url"))
    data = _text(fields.get("base64")) or _text(fields.get("data"))
    media_type = _text(fields.get("mime_type")) or _text(fields.get("media_type"))
    if data and media_type:
        return f"data:{media_type};base64,{data}"
    return _text(fields.get("url")) or _text(fields.get("image_url"))


def _is_call(part: Any) -> bool:
    return _text(_fields_of(part).get("type")) in _CALL_BLOCKS


def _call_of(stored: Any) -> ToolCall:
    call = _fields_of(stored)
    call = call | _fields_of(call.get("function"))
    arguments: Any = next((call[key] for key in ("args", "arguments", "input") if key in call), {})
    try:
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError):
        arguments = str(arguments)
    id = _text(call.get("call_id")) or _text(call.get("id"))
    return ToolCall(id, _text(call.get("name")) or "", arguments)
