"""Putting a DAG's tasks in order. Everything here takes linear time, and nothing recurses."""

from collections.abc import Mapping, Sequence
from graphlib import CycleError, TopologicalSorter

from towpath.core.errors import InvalidFlowError

Upstream = Mapping[str, Sequence[str]]
"""The names of the tasks that each task waits for."""

_LONGEST_CYCLE_SHOWN = 40


def levels(upstream: Upstream) -> list[list[str]]:
    """Return the tasks by level, or raise if they form a cycle.

    Each task is one level below its deepest dependency. A level keeps the order of declaration.
    """
    sorter = TopologicalSorter(upstream)
    place = {name: place for place, name in enumerate(upstream)}
    try:
        sorter.prepare()
    except CycleError as error:
        raise InvalidFlowError(
            f"The tasks form a cycle: {_path(error.args[1][:-1], place)}. Remove one of these "
            "dependencies. For a loop, use a StateGraph."
        ) from None
    found = []
    while sorter.is_active():
        found.append(sorted(sorter.get_ready(), key=place.__getitem__))
        sorter.done(*found[-1])
    return found


def longest_path(upstream: Upstream, order: Sequence[str], cost: Mapping[str, float]) -> list[str]:
    """Return the chain of tasks that costs most. `order` has each task after its dependencies."""
    finish: dict[str, float] = {}
    previous: dict[str, str | None] = {}
    for name in order:
        before = previous[name] = max(upstream[name], key=finish.__getitem__, default=None)
        finish[name] = cost[name] + (0 if before is None else finish[before])
    inner = {before for befores in upstream.values() for before in befores}
    last = max((name for name in order if name not in inner), key=finish.__getitem__, default=None)
    path = []
    while last is not None:
        path.append(last)
        last = previous[last]
    return path[::-1]


def _path(cycle: list[str], place: Mapping[str, int]) -> str:
    """Return a cycle as text, beginning at the task that was declared first."""
    first = cycle.index(min(cycle, key=place.__getitem__))
    names = [*cycle[first:], *cycle[: first + 1]]
    if len(names) > _LONGEST_CYCLE_SHOWN:
        names[10:-10] = [f"({len(names) - 20:,} more)"]
    return " → ".join(names)
