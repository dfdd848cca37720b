"""LangGraph's words for a task: what has triggered it, and its path in the step.

They appear in streams, snapshots and traces, and nothing in a run depends on them.
"""

from typing import Any, NamedTuple

from towpath.common.imports import ancestry
from towpath.core.plan import Node
from towpath.core.task import TaskState

GRAPH_NAME = "LangGraph"
"""The name of a graph that has been given none. Journals hold it, so it must not change."""

PULL, PUSH = "__pregel_pull", "__pregel_push"
"""A task is pulled by an edge, or pushed by a `Send`, an error handler or a `@task` call."""


class PregelTraits(NamedTuple):
    """What LangGraph shows of a node. A builder leaves it in `Node.traits`."""

    triggers: tuple[str, ...] = ()
    trace_policy: Any = None
    is_traced: bool = True  # Whether callbacks hear of it. Of START they do only if it has routers.
    call_path: tuple[Any, ...] = ()  # A `@task` call has this, which holds its caller's path.


_NO_TRAITS = PregelTraits()


def traits_of(node: Node) -> PregelTraits:
    """Return the node's traits, which are empty for a task of a DAG."""
    return node.traits or _NO_TRAITS


def triggers_of(task: TaskState) -> tuple[str, ...]:
    """Return the names of the channels that would have started this task in LangGraph."""
    return traits_of(task.node).triggers if task.item is None else (PUSH,)


def pregel_path(name: str, item: int | None) -> tuple[str | int, ...]:
    """Return the path by which LangGraph tells a task from the others of its step."""
    return (PULL, name) if item is None else (PUSH, item, False)


def path_of(task: TaskState) -> tuple[Any, ...]:
    """Return the `pregel_path` of a node's task, or the path of a `@task` call."""
    return traits_of(task.node).call_path or pregel_path(task.node.name, task.item)


def taps_output(handler: Any) -> bool:
    """Return whether a callback handler serves a stream, as that of `astream_events` does."""
    return ("langchain_core", "_StreamingCallbackHandler") in ancestry(handler)
