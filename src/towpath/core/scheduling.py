"""The order in which ready tasks start.

When tasks are due again: a failed one for its retry, a waiting one at its deadline.

What stands between a ready task and its start: a budget, its pool, or a quarantine.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from heapq import heapify, heappop, heappush
from itertools import count
from typing import TYPE_CHECKING, Protocol

from towpath.core.policies.budget import Meter
from towpath.core.status import FAILED, PENDING, WAITING
from towpath.core.task import TaskState

if TYPE_CHECKING:
    from towpath.core.machine import Machine


class Ready(Protocol):
    """What is used of a `deque`, which serves for first come, first started."""

    def append(self, task: TaskState, /) -> None: ...

    def popleft(self) -> TaskState: ...

    def __getitem__(self, first: int, /) -> TaskState: ...

    def __len__(self) -> int: ...


class RankedReady:
    """First come, first started, until there is no room for all. Then the highest rank first."""

    def __init__(self, ranks: Callable[[], Mapping[str, float]], room: Callable[[], int]) -> None:
        self._find_ranks = ranks
        self._room = room
        self._ranks: Mapping[str, float] | None = None
        self._heap: list[tuple[float, int, TaskState]] = []
        self._arrivals = 0

    def append(self, task: TaskState, /) -> None:
        if self._ranks is None and self._heap and len(self._heap) >= self._room():
            ranks = self._ranks = self._find_ranks()
            self._heap = [(-ranks[it.node.name], place, it) for _, place, it in self._heap]
            heapify(self._heap)
        self._arrivals += 1
        rank = 0.0 if self._ranks is None else self._ranks[task.node.name]
        heappush(self._heap, (-rank, self._arrivals, task))

    def popleft(self) -> TaskState:
        return heappop(self._heap)[2]

    def __getitem__(self, first: int, /) -> TaskState:
        return self._heap[first][2]

    def __len__(self) -> int:
        return len(self._heap)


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


class Gate:
    """A task that waits for its pool stays pending, and so keeps no other task from starting."""

    is_shut = False
    has_quarantine = False

    def __init__(self, machine: Machine, meter: Meter | None) -> None:
        self.meter = meter
        self._machine = machine
        self._queues: dict[str | None, Ready] = {}
        self._held_back: list[TaskState] = []

    @property
    def holds_any(self) -> bool:
        return bool(self._queues or self._held_back)

    def admit(self, ready: Ready) -> Iterator[TaskState]:
        """Start each task before taking the next."""
        is_first_round = True
        held_back, self._held_back = self._held_back, []
        for task in held_back:
            ready.append(task)
        while ready or is_first_round:  # A refusal can make more tasks ready.
            is_first_round = False
            while ready:
                task = ready.popleft()
                pool = task.node.guards and task.node.guards.pool
                name = pool.name if pool else None
                if name not in self._queues:
                    self._queues[name] = self._machine.new_queue(is_pooled=name is not None)
                self._queues[name].append(task)
            # Pools go first, or a stream of other tasks would take every slot of the run's.
            for pool_name in sorted(self._queues, key=lambda name: name is None):
                yield from self._from_queue(pool_name)

    def _from_queue(self, pool_name: str | None) -> Iterator[TaskState]:
        machine, queue = self._machine, self._queues[pool_name]
        while queue:
            task = queue[0]
            if task.status is PENDING and (self.is_shut or len(machine.running) >= machine.slots):
                return
            if task.status is PENDING and self._must_wait(task):
                self._held_back.append(task)
            elif task.status is PENDING and not self._refuses(task):
                if pool_name is not None and not machine.config.host.take_slot(task):
                    return
                if self.meter is not None:
                    self.meter.steps += machine.rule.begins_step(task)
                yield task
            queue.popleft()
        del self._queues[pool_name]

    def _must_wait(self, task: TaskState) -> bool:
        return self.has_quarantine and self._machine.config.host.is_held_back(task)

    def _refuses(self, task: TaskState) -> bool:
        machine, meter = self._machine, self.meter
        if meter is None or task.is_unmetered:
            return False
        is_step = machine.rule.begins_step(task)
        meter.steps += is_step
        if (refusal := meter.refusal(machine.config.host.now())) is None:
            meter.steps -= is_step  # It is counted when it starts.
        else:
            machine.refuse(task, refusal)
        return refusal is not None
