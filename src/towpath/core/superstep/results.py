"""What a task of a state graph gives back. Plain tuples, since one is made at every step."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from towpath.core.plan import Guards, Node
from towpath.core.superstep.commands import Timed
from towpath.core.task import TaskState
from towpath.core.values import Stored

Sent = tuple[str, Any, Stored | None]
"""A Send: its node, its argument, and that argument as it is stored."""

Outcome = tuple[dict[str, Any], Sequence[str], Sequence[Sent], dict[str, Any] | None]
"""A task's result: its writes, the nodes that it chose, its Sends, and the next state.

Only a step's lone task knows the next state, and only if it made one to show to a router.
"""


class Repeating(dict[str, Any]):
    """Writes among which there may be a `Several`, which a plain dict is known not to hold."""


def load_writes(stored: dict[str, Stored]) -> Repeating:
    return Repeating({key: value.load() for key, value in stored.items()})


def load_sends(stored: Sequence[tuple[str, Stored]]) -> list[Sent]:
    return [(name, argument.load(), argument) for name, argument in stored]


def stored_sends(sends: Sequence[Sent]) -> list[tuple[str, Stored]]:
    return [(name, stored) for name, _, stored in sends if stored is not None]


def sent_task(
    node: Node, item: int, state: dict[str, Any], argument: Any, is_alone: bool
) -> TaskState:
    if type(argument) is Timed:
        guards = (node.guards or Guards())._replace(timeout=argument.timeout)
        node, argument = replace(node, guards=guards), argument.arg
    return TaskState(node, item, (state, argument, is_alone))
