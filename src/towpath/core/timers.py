"""When tasks are due again: a failed one for its retry, a waiting one at its deadline."""

from collections.abc import Iterator
from heapq import heappop, heappush
from itertools import count

from towpath.core.status import FAILED, WAITING
from towpath.core.task import TaskState


class Timers(list[tuple[float, int, TaskState]]):
    """A heap. A timer whose task has moved on is left in it, and passed over."""

    _order = count()

    def set(self, task: TaskState) -> None:
        if (at := _due_at(task)) is not None:
            heappush(self, (at, next(self._order), task))

    @property
    def first(self) -> float | None:
        while self and _due_at(self[0][2]) != self[0][0]:
            heappop(self)
        return self[0][0] if self else None

    def live(self) -> Iterator[tuple[TaskState, float]]:
        return ((task, at) for at, _, task in self if _due_at(task) == at)

    def take_due(self, now: float) -> Iterator[TaskState]:
        while (due := self.first) is not None and due <= now:
            yield heappop(self)[2]


def _due_at(task: TaskState) -> float | None:
    if task.status is FAILED:
        return task.retry_at
    return task.wake_at if task.status is WAITING else None
