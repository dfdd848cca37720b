"""Recognising the calls of `@task` functions, of which a saver keeps only the ids.

A call's id is a hash of its caller, its function's name and its position among the caller's calls.
So names and positions are tried until the ids match.
"""

import math
from collections.abc import Callable, Container, Sequence

from towpath.compat.pregel import PUSH
from towpath.core.state.questions import INTERRUPT
from towpath.importing.saved import ERROR, RETURN, path_text
from towpath.importing.steps import Step, Task

# A call that was cut off has left no writes. If ids are left over, each wider search looks past so
# many such calls in a row, and inside so many levels of them, until it has tried too many ids.
_WIDER_SEARCHES = ((64, 0), (2, 1), (4096, 0), (32, 1), (4, 2))
_MOST_TRIES = 2_000_000


def may_have_calls(step: Step) -> bool:
    """Return whether some of the step's writes look like those of a `@task`."""
    writes = (write for id in step.unexplained() for write in step.saved.writes[id])
    return any(key in (RETURN, ERROR, INTERRUPT) for key, _ in writes)


def find_calls(
    step: Step, names_in: Callable[[str], Sequence[str]], holders: Container[str], is_live: bool
) -> None:
    """Give the step's tasks their calls. The search goes furthest in a step that `is_live`.

    `names_in` gives the names that a node's calls may have. `holders` has the ids of the tasks that
    have called a graph, which may have no writes.
    """
    search = _Search(step, holders)
    callers = [it for task in step.tasks for it in (task, task.handler) if it is not None]
    names = {name: names_in(name) for name in {it.name for it in callers}}
    for gap, depth in ((1, 0), *(_WIDER_SEARCHES if is_live else ())):
        search.tries_left = math.inf if gap == 1 else _MOST_TRIES
        for caller in callers:
            search.inside(caller, names[caller.name], gap, depth)
        if not search.wanted:
            return


class _Search:
    """Keeps count of the ids in one step that have yet to be recognised."""

    tries_left = math.inf

    def __init__(self, step: Step, holders: Container[str]) -> None:
        self.wanted = step.unexplained()
        self._saved, self._holders = step.saved, holders

    def inside(self, caller: Task, names: Sequence[str], gap: int, depth: int) -> bool:
        """Look for the caller's calls at any depth, and return whether it has some."""
        position, last = 0, -1
        while position <= last + gap and self.tries_left > 0:
            if position in caller.calls or self._find(caller, position, names, gap, depth):
                last = position
            position += 1
        for call in caller.calls.values():
            if self.wanted or not call.is_finished:
                self.inside(call, names, gap, depth)
        return bool(caller.calls)

    def _find(
        self, caller: Task, position: int, names: Sequence[str], gap: int, depth: int
    ) -> bool:
        saved, ns = self._saved, caller.ns
        self.tries_left -= len(names)
        for name in names:
            id = saved.call_id(name, ns, caller.path, position)
            is_known = id in saved.writes or id in self._holders
            if is_known or (depth and self.wanted):
                path = path_text(PUSH, caller.path, position, True)
                call = Task(id, name, position, ns, path, saved.writes.get(id, []))
                if is_known or self.inside(call, names, gap, depth - 1):
                    caller.calls[position] = call
                    self.wanted.discard(id)
                    return True
        return False
