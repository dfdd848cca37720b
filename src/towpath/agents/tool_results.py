"""From what tools return to a `ToolNode`'s update. With no `key`, its input was a bare list."""

from collections.abc import Sequence
from typing import Any

from langchain_core.messages import RemoveMessage, ToolMessage, convert_to_messages

from towpath.agents.chat import ToolCall
from towpath.core.superstep.commands import Command, Send
from towpath.graph.state.messages import REMOVE_ALL_MESSAGES


def checked(result: Any, call: ToolCall, key: str | None) -> Any:
    """A `Command` that writes to the conversation's own graph must answer the call."""
    parts = result if isinstance(result, list) else [result]
    if not all(isinstance(part, Command | ToolMessage) for part in parts):
        raise TypeError(f"Tool {call.name} returned unexpected type: {type(result)}")
    commands = [
        it for it in parts if isinstance(it, Command) and isinstance(it.update, dict | list)
    ]
    written = [message for it in commands for message in _messages_of(it, call, key)]
    replies = [
        it
        for it in (*written, *parts)
        if isinstance(it, ToolMessage) and it.tool_call_id == call.id
    ]
    for reply in replies:
        reply.name = call.name
    is_cleared = any(
        isinstance(it, RemoveMessage) and it.id == REMOVE_ALL_MESSAGES for it in written
    )
    if not (replies or is_cleared) and any(it.graph is None for it in commands):
        raise ValueError(
            f"Expected to have a matching ToolMessage in Command.update for tool '{call.name}', "
            f"got: {written}. Add ToolMessage(text, tool_call_id=...) to the update's messages."
        )
    return result


def combined(results: Sequence[Any], key: str | None) -> Any:
    """Sends to the parent graph are gathered, since only one `Command` can go there."""
    parts = [part for it in results for part in (it if isinstance(it, list) else [it])]
    if not any(isinstance(part, Command) for part in parts):
        return parts if key is None else {key: parts}
    updates = [
        it if isinstance(it, Command) else [it] if key is None else {key: [it]}
        for it in parts
        if not _sends_up(it)
    ]
    ups = [it for it in parts if _sends_up(it)]
    if len(ups) > 1:
        writes = [pair for it in ups for pair in (it.update or {}).items()]
        sends = [send for it in ups for send in it.goto]
        ups = [Command(graph=Command.PARENT, goto=sends, update=writes or None)]
    return [*updates, *ups]


def _sends_up(part: Any) -> bool:
    is_up = (
        isinstance(part, Command)
        and part.graph == Command.PARENT
        and isinstance(part.update, dict | None)
    )
    return (
        is_up
        and isinstance(part.goto, list)
        and bool(part.goto)
        and all(isinstance(it, Send) for it in part.goto)
    )


def _messages_of(command: Command[Any], call: ToolCall, key: str | None) -> list[Any]:
    if isinstance(command.update, dict) and key is None:
        raise ValueError(
            "Tools can provide a dict in Command.update only when using dict with 'messages' key "
            f"as ToolNode input, and tool '{call.name}' has given one."
        )
    if isinstance(command.update, list) and key is not None:
        raise ValueError(
            "Tools can provide a list of messages in Command.update only when using list of "
            f"messages as ToolNode input, and tool '{call.name}' has given one."
        )
    messages = command.update if key is None else command.update.get(key, [])
    return convert_to_messages(messages if isinstance(messages, list) else [messages])
