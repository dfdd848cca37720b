"""Reading and writing a graph's state through a task's config, and not its argument and result.

Libraries do this deep inside a tool, as deepagents does for its files. Such a *direct write* is
kept on the attempt, and becomes part of the result that the attempt gives. So it is stored with
that result, and is lost with an attempt that fails or pauses.

A `@task` call, or one of several tool calls, has a result of its own and does not run again once
that is stored. Its writes go up to the task that made the call inside that result, as `WithWrites`.
"""

from collections.abc import Iterable, Sequence
from typing import Any, cast

from towpath.core.superstep.commands import WithWrites
from towpath.runtime.tasks.api import effect_key
from towpath.runtime.tasks.attempt import Attempt, current_attempt
from towpath.system.diagnostics import warn


class StateAccess:
    """The access to a graph's state that one attempt at a node shares with the calls within it."""

    __slots__ = ("_node",)

    def __init__(self, node: Attempt) -> None:
        self._node = node

    @classmethod
    def of(cls, attempt: Attempt) -> "StateAccess | None":
        """Return the attempt's access, or None if it belongs to a DAG, which has no state."""
        node = _from_node_to(attempt)[0]
        return cls(node) if node.flow.machine.plan.takes_state else None

    def read(self, select: str | Sequence[str], fresh: bool = False) -> Any:
        """Return one key's value, or a dict of several. `fresh` includes the task's own writes."""
        node = self._node
        pairs = [*node.pairs, *(it for each in self._attempts() for it in each.direct_writes)]
        keys = [select] if isinstance(select, str) else select
        body = cast("Any", node.task.node).body  # Only a graph's node has one.
        values = body.values_after(node, keys, pairs if fresh else ())
        return values.get(select) if isinstance(select, str) else values

    def write(self, pairs: Iterable[tuple[str, Any]]) -> None:
        """Add writes, each a key and a value, to those that the task will return."""
        attempt = self._attempts()[-1]
        if effect_key.get() not in (None, self._node.flow.options.enclosing_effect):
            raise attempt.breach(
                "has written to the state inside an effect. A resumed run skips a finished effect, "
                "so it would lose the write. Return the value from the effect, and write it after."
            )
        _add(attempt, [(key, value) for key, value in pairs])

    def _attempts(self) -> list[Attempt]:
        """Return the node's attempt, and then those of the calls that the present code runs in."""
        attempts = _from_node_to(current_attempt.get() or self._node)
        return attempts if attempts[0] is self._node else [self._node]


def take_writes(attempt: Attempt) -> list[tuple[str, Any]]:
    """Remove the attempt's direct writes, and return them in their order."""
    writes: list[tuple[str, Any]] = attempt.local(StateAccess, list)
    return [writes.pop(0) for _ in range(len(writes))]  # Another thread may be adding one.


def with_writes(result: Any, attempt: Attempt) -> Any:
    """Return the result, inside a `WithWrites` if the attempt has made direct writes."""
    return WithWrites(result, take_writes(attempt)) if attempt.direct_writes else result


def adopt_writes(result: Any, attempt: Attempt | None) -> Any:
    """Undo `with_writes`: give the writes to this attempt, if any, and return the bare result."""
    if type(result) is not WithWrites:
        return result
    if attempt is not None:
        _add(attempt, result.writes)
    return result.value


def _from_node_to(attempt: Attempt) -> list[Attempt]:
    """Return the nearest attempt that is no call within a task, and those from it to this one."""
    attempts = [attempt]
    while attempt.flow.is_task_call and attempt.flow.parent is not None:
        attempts.insert(0, attempt := attempt.flow.parent)
    return attempts


def _add(attempt: Attempt, pairs: list[tuple[str, Any]]) -> None:
    if attempt.result is not None and not attempt.is_dropped:
        warn(
            f"Task {attempt.path!r} had returned when something that it began wrote to the state, "
            "so the write is dropped. Have the task wait for that work."
        )
        return
    attempt.direct_writes = writes = attempt.local(StateAccess, list)
    writes.extend(pairs)
