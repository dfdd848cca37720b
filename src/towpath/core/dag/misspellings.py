"""Finding a parameter that was meant to name a task, and is taken for an input of the run."""

from collections.abc import Callable, Collection, Iterable, Iterator
from difflib import get_close_matches
from functools import cache
from typing import NamedTuple

from towpath.core.dag.plan import DagNode, DagPlan

_SHORTEST_NAME = 4  # Among shorter ones, each is one slip away from many.
_ENDINGS = ("s", "es", "d", "ed")


class Misspelling(NamedTuple):
    """A task's parameter, and the other task whose result it seems to be meant for."""

    task: str
    parameter: str
    meant: str


def misspelt_dependencies(plan: DagPlan) -> Iterator[Misspelling]:
    """Yield each input whose name is that of a task, or nearly, that could be a dependency."""

    @cache
    def candidates(key: str) -> list[str]:
        alike = [name for name in plan.nodes if _is_slip(key, name)]
        # A task such as `users(user)` makes its result from that input, so the input is meant.
        return [it for it in alike if not _takes(plan, it, key)]

    for node in plan.nodes.values():
        for key in node.inputs:
            if plan.schema is not None and key in plan.inputs:
                continue
            if node.inner is not None and plan.taken[key].needed_by is None:
                continue  # A nested graph takes each key of its state.
            able = [it for it in candidates(key) if it not in node.depends_on]
            later = _reached(node, lambda it: it.downstream) if able else ()
            if meant := misspelling_of(key, [it for it in able if it not in later]):
                yield Misspelling(node.name, key, meant)


def misspelling_of(name: str, known: Collection[str]) -> str | None:
    """Return the known name that this one is a slip of the hand away from, if there is one."""
    alike = [it for it in known if _is_slip(name, it)]
    return next(iter(get_close_matches(name, alike, 1, 0.0)), None)


def _is_slip(one: str, other: str) -> bool:
    """Return whether two names differ by an ending or a letter, or by two letters if long."""
    short, long = sorted(("".join(filter(str.isalnum, it.lower())) for it in (one, other)), key=len)
    digits = [[*filter(str.isdigit, it)] for it in (short, long)]
    if short == long or len(long) < _SHORTEST_NAME or digits[0] != digits[1]:
        return short == long
    if any(long == short + ending for ending in _ENDINGS):
        return True
    return _is_within(short, long, 2 if len(short) >= 3 * _SHORTEST_NAME else 1)


def _is_within(one: str, other: str, edits: int) -> bool:
    """Return whether so many insertions, removals, changes or swaps make one name the other."""
    if one == other or not edits or abs(len(one) - len(other)) > edits:
        return one == other
    same = next((at for at, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), None)
    if same is None:
        return True
    one, other = one[same:], other[same:]
    rests = [(one[1:], other), (one, other[1:]), (one[1:], other[1:])]
    if one[:2] == other[1::-1]:
        rests.append((one[2:], other[2:]))
    return any(_is_within(*rest, edits - 1) for rest in rests)


def _takes(plan: DagPlan, task: str, key: str) -> bool:
    """Return whether the task, or one that it waits for, takes this input."""
    earlier = _reached(plan.nodes[task], lambda it: map(plan.nodes.__getitem__, it.upstream))
    return any(key in plan.nodes[name].inputs for name in earlier)


def _reached(start: DagNode, following: Callable[[DagNode], Iterable[DagNode]]) -> set[str]:
    pending, found = [start], {start.name}
    for node in pending:
        new = [it for it in following(node) if it.name not in found]
        found.update(it.name for it in new)
        pending += new
    return found
