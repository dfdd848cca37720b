"""Putting a streamed message together from its deltas.

In OpenAI's own streams, each fragment of a tool call has the call's `index`, and the first one also
its id and name. Other servers leave out the index or the id, number every call 0, repeat the name,
or send it in pieces. So a fragment is placed by whichever of these it has, and by whether the
arguments so far are whole.
"""

import json
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

from towpath.agents.chat import parsed

_LABELS = frozenset({"role", "type", "id", "format", "name"})  # Of these, the last value counts.
# These always come in pieces. Any other field that is the same in each delta is being repeated.
_TEXTS = frozenset(
    {"content", "refusal", "text", "summary", "thinking", "transcript"}
    | {"reasoning", "reasoning_content", "reasoning_details"}
)
_TEXT_BLOCKS = ("text", "thinking", "reasoning.text", "reasoning.summary")


@dataclass
class _Call:
    """A tool call, as far as it has come."""

    index: Any
    id: Any = None
    name: str = ""
    arguments: str = ""
    extras: list[dict[str, Any]] = field(default_factory=list)

    @property
    def is_whole(self) -> bool:
        return self.arguments.rstrip().endswith("}") and isinstance(parsed(self.arguments), dict)


class StreamedMessage:
    """Gathers the deltas of one message. `tools` has the names that the model was offered."""

    def __init__(self, tools: Collection[str]) -> None:
        self._tools = tools
        self._deltas: list[dict[str, Any]] = []
        self._calls: list[_Call] = []

    @property
    def has_whole_calls(self) -> bool:
        return bool(self._calls) and all(call.is_whole for call in self._calls)

    def add(self, delta: dict[str, Any]) -> None:
        self._deltas.append({key: it for key, it in delta.items() if key != "tool_calls"})
        for fragment in delta.get("tool_calls") or ():
            self._add_fragment(fragment)

    def message(self) -> dict[str, Any]:
        """Return the message as it would have come if it had not been streamed."""
        calls = [
            _joined_dicts(it.extras)
            | {"id": it.id, "function": {"name": it.name, "arguments": it.arguments}}
            for it in self._calls
            if it.name or it.arguments
        ]
        return _joined_dicts(self._deltas) | {"tool_calls": calls}

    def _add_fragment(self, fragment: dict[str, Any]) -> None:
        extras = dict(fragment)
        index, id = extras.pop("index", None), extras.pop("id", None)
        function = extras.pop("function", None) or {}
        name, text = function.get("name") or "", function.get("arguments")
        text = "" if text is None else text if isinstance(text, str) else json.dumps(text)
        call = self._latest_call(index, id, name)
        if call is None or self._is_another(call, id, name, text):
            self._calls.append(call := _Call(index, name=name or (call.name if call else "")))
        elif text.lstrip().startswith("{") and call.is_whole:
            call.arguments = ""  # The call is sent once more, or its "{}" was a placeholder.
        call.id = call.id or id
        call.name = name if name.startswith(call.name) else call.name + name
        call.arguments += text
        call.extras.append(extras)

    def _latest_call(self, index: Any, id: Any, name: str) -> _Call | None:
        """Return the call that a fragment continues, unless it turns out to begin another."""
        alike = [it for it in self._calls if index is None or it.index in (index, None)]
        if same := [it for it in alike if id and it.id == id] or alike:
            return same[-1]
        last = self._calls[-1] if self._calls else None  # Some number the fragments instead.
        is_unfinished = last is not None and not last.is_whole and (not id or id == last.id)
        return last if is_unfinished and not name else None

    def _is_another(self, call: _Call, id: Any, name: str, text: str) -> bool:
        opens = text.lstrip().startswith("{")
        if name and call.name and name != call.name:
            are_tools = name in self._tools and call.name in self._tools
            return bool(call.arguments or are_tools or (id and call.id and id != call.id))
        if id and call.id and id != call.id:  # Some give each fragment an id of its own.
            return call.is_whole if not name else opens or not text
        if not (opens and call.is_whole):
            return False
        is_placeholder = not name and not parsed(call.arguments)
        return not (is_placeholder or (id and parsed(call.arguments) in ({}, parsed(text))))


def _joined_dicts(parts: Sequence[dict[str, Any]]) -> dict[str, Any]:
    values: dict[str, list[Any]] = {}
    for part in parts:
        for key, value in part.items():
            if value is not None:
                values.setdefault(key, []).append(value)
    return {key: _joined(key, it) for key, it in values.items()}


def _joined(key: str, given: list[Any]) -> Any:
    """Return the value of a field, from those that it had in each delta."""
    values = [it for it in given if it != ""] or given
    if key in _LABELS or (key not in _TEXTS and all(it == values[0] for it in values)):
        return values[-1]
    if all(isinstance(it, str) for it in values):
        return "".join(values)
    if all(isinstance(it, dict) for it in values):
        return _joined_dicts(values)
    if not any(isinstance(it, list) for it in values):
        return values[-1]
    groups: list[list[Any]] = []
    for value in values:  # Mistral's content is blocks while it reasons, and text after that.
        for item in value if isinstance(value, list) else [{"type": "text", "text": value}]:
            if groups and _continues(groups[-1][-1], item):
                groups[-1].append(item)
            else:
                groups.append([item])
    return [_joined_dicts(it) if it[1:] else it[0] for it in groups]


def _continues(last: Any, item: Any) -> bool:
    """Return whether a list's item is more of the block before it, which is signed as a whole."""
    if not (isinstance(last, dict) and isinstance(item, dict)):
        return False
    is_alike = all(last.get(key) == item.get(key) for key in ("type", "index"))
    is_closed = bool(last.get("signature")) and last["signature"] != item.get("signature")
    return is_alike and not is_closed and item.get("type") in _TEXT_BLOCKS
