"""The conversation of an agent that is a node of a graph with `messages`.

The graph has stored those messages already. If they were the agent's input, each turn of a long
chat would store them all again. So such an agent begins with no messages, and reads the earlier
ones from the state of the task around it, which is restored with that task after a crash.
"""

from dataclasses import replace
from operator import attrgetter, itemgetter
from typing import Any

from towpath.agents import chat
from towpath.agents.chat import Message
from towpath.core.plan import Plan
from towpath.core.superstep.commands import Command, Overwrite
from towpath.core.superstep.plan import SuperstepPlan
from towpath.core.values import NOTHING
from towpath.graph.state.messages import (
    REMOVE_ALL_MESSAGES,
    add_messages,
    holds_messages,
    with_ids,
)
from towpath.runtime.tasks.attempt import Attempt

# These keys of an agent's state are stored.
CONTINUES = "agent_continues"  # Whether its messages follow those of the graph around it.
REMOVED = "agent_removed"  # The ids of those of the graph's messages that its tools have removed.


def outer_messages(parent: Attempt | None, agent: Plan) -> list[Message]:
    """Return the conversation of the graph in which this agent is a node, if there is one."""
    if parent is None or not isinstance(outer := parent.flow.machine.plan, SuperstepPlan):
        return []
    inner, given = parent.task.node.inner, parent.task.input
    if inner is None or inner() is not agent or given.argument is not NOTHING:
        return []
    channel = outer.channels.get("messages")
    is_conversation = channel is not None and holds_messages(channel)
    return given.state.get("messages", []) if is_conversation else []


def conversation_of(attempt: Attempt) -> list[Message]:
    """Return all the messages that an agent's task sees."""
    state = attempt.task.input.state
    own: list[Message] = state["messages"]
    if not (earlier := _earlier(attempt)):
        return own
    id_of: Any = itemgetter("id") if isinstance(earlier[0], dict) else attrgetter("id")
    if removed := set(state.get(REMOVED, ())):
        is_cleared = REMOVE_ALL_MESSAGES in removed
        earlier = [] if is_cleared else [it for it in earlier if id_of(it) not in removed]
    is_replacing = not set(map(id_of, own)).isdisjoint(map(id_of, earlier))
    return add_messages(earlier, own) if is_replacing else earlier + own


def with_removals_noted(command: Command[Any], attempt: Attempt) -> Command[Any]:
    """Return a tool's command, with its removals of the outer graph's messages under `REMOVED`."""
    update = command.update
    if command.graph is not None or not isinstance(update, dict) or not _earlier(attempt):
        return command
    if isinstance(given := update.get("messages", []), Overwrite):
        return replace(command, update=update | {REMOVED: [REMOVE_ALL_MESSAGES]})
    written = with_ids(given if isinstance(given, list) else [given])
    own = {_id(it) for it in attempt.task.input.state["messages"]} | {REMOVE_ALL_MESSAGES}
    if not (removed := [_id(it) for it in written if _is_removal(it)]):
        return command
    kept = [it for it in written if not _is_removal(it) or _id(it) in own]
    return replace(command, update=update | {"messages": kept, REMOVED: removed})


def _earlier(attempt: Attempt) -> list[Message]:
    flow = attempt.flow
    is_continuing = attempt.task.input.state.get(CONTINUES)
    return outer_messages(flow.parent, flow.machine.plan) if is_continuing else []


def _id(message: Message) -> Any:
    return chat.fields_of(message)["id"]


def _is_removal(message: Message) -> bool:
    return "remove" in map(chat.fields_of(message).get, ("type", "role"))
