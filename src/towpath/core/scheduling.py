"""When a task that its rule has offered really starts.

A pending task waits in a ready queue for a free slot. A failed or sleeping one first waits among
the timers. In a flow with a budget, a pool or a quarantine, it must also pass admission control.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from heapq import heapify, heappop, heappush
from itertools import count
from typing import TYPE_CHECKING, Protocol

from towpath.core.instructions import Acquire
from towpath.core.status import FAILED, PENDING, WAITING
from towpath.core.task import TaskState

if TYPE_CHECKING:
    from towpath.core.machine import Machine


class ReadyQueue(Protocol):
    """Holds the tasks that wait for a slot. A `deque` serves as one that keeps their order."""

    def append(self, task: TaskState, /) -> None: ...
    def popleft(self) -> TaskState: ...
    def __getitem__(self, first: int, /) -> TaskState: ...
    def __len__(self) -> int: ...


class PriorityQueue:
    """A ready queue that gives out the task of the highest rank, once there is no room for all.

    Until then it keeps the order of arrival, so a flow that never queues never computes ranks.
    """

    def __init__(self, ranks: Callable[[], Mapping[str, float]], room: Callable[[], int]) -> None:
        self._find_ranks = ranks
        self._room = room
        self._ranks: Mapping[str, float] | None = None
        self._heap: list[tuple[float, int, TaskState]] = []
        self._arrivals = 0

    def append(self, task: TaskState, /) -> None:
        if self._ranks is None and self._heap and len(self._heap) >= self._room():
            ranks = self._ranks = self._find_ranks()
            self._heap = [(-ranks[it.node.name], arrival, it) for _, arrival, it in self._heap]
            heapify(self._heap)
        self._arrivals += 1
        rank = 0.0 if self._ranks is None else self._ranks[task.node.name]
        heappush(self._heap, (-rank, self._arrivals, task))

    def popleft(self) -> TaskState:
        _, _, task = heappop(self._heap)
        return task

    def __getitem__(self, first: int, /) -> TaskState:
        _, _, task = self._heap[first]
        return task

    def __len__(self) -> int:
        return len(self._heap)


class Timers(list[tuple[float, int, TaskState]]):
    """A heap of the times at which failed tasks are retried, and waiting ones are woken.

    A timer whose task has moved on is not removed, which would be slow, but passed over. The
    class is a list so that the machine can ask whether it is empty without a call.
    """

    _order = count()

    def set(self, task: TaskState) -> None:
        """Add a timer for the task, if it is due at some time."""
        if (at := _due_at(task)) is not None:
            heappush(self, (at, next(self._order), task))

    @property
    def first(self) -> float | None:
        """The time of the earliest timer that still counts, or None if there is none."""
        while self:
            at, _, task = self[0]
            if _due_at(task) == at:
                return at
            heappop(self)
        return None

    def live(self) -> Iterator[tuple[TaskState, float]]:
        """Yield each task that has a timer, with its time, in no particular order."""
        return ((task, at) for at, _, task in self if _due_at(task) == at)

    def take_due(self, now: float) -> Iterator[TaskState]:
        """Remove the timers that have run out, and yield their tasks."""
        while (due := self.first) is not None and due <= now:
            _, _, task = heappop(self)
            yield task


def _due_at(task: TaskState) -> float | None:
    if task.status is FAILED:
        return task.retry_at
    return task.wake_at if task.status is WAITING else None


class Admission:
    """Admission control: it keeps a ready task back for a budget, a pool or a quarantine.

    Permits belong to the process and not to the machine, so it asks for each with an `Acquire`.
    Each pool has a queue of its own, so a task that waits for a pool holds up no other task.
    """

    def __init__(self, machine: Machine) -> None:
        self.is_closed = False  # No more tasks may start.
        self.has_quarantine = False  # Every task needs a permit, since a suspect may be running.
        self._machine = machine
        self._queues: dict[str | None, ReadyQueue] = {}  # By the names of their pools.
        self._held_back: list[TaskState] = []
        self._full_pools: set[str | None] = set()
        self._granted: TaskState | None = None
        self._awaits_answer = False

    @property
    def holds_any(self) -> bool:
        """Whether some ready task has not been admitted yet."""
        return bool(self._queues or self._held_back)

    def admit(self, ready: ReadyQueue) -> Iterator[TaskState]:
        """Yield the tasks that may start. The caller starts each one before it takes the next.

        This stops at an `Acquire`, and the call after the answer goes on from there. Any other
        call asks again for the permits that were refused.
        """
        if not self._awaits_answer:
            self._full_pools.clear()
            held_back, self._held_back = self._held_back, []
            for task in held_back:
                ready.append(task)
        self._awaits_answer = False
        while True:
            self._enqueue(ready)
            # Pools go first, or a stream of other tasks would take every slot of the run's.
            open_pools = (pool for pool in self._queues if pool not in self._full_pools)
            for pool in sorted(open_pools, key=lambda pool: pool is None):
                yield from self._admit_from(pool)
                if self._awaits_answer:
                    return
            if not ready:  # A refusal can make more tasks ready.
                return

    def grant(self, task: TaskState) -> None:
        """Answer an `Acquire`: the task has its permit."""
        self._granted = task

    def deny(self, task: TaskState) -> None:
        """Answer an `Acquire`: the task's pool is full, so all its tasks wait."""
        self._full_pools.add(_pool_of(task))

    def hold_back(self, task: TaskState) -> None:
        """Answer an `Acquire`: this task must wait for a suspect, but those behind it need not."""
        self._held_back.append(self._queues[_pool_of(task)].popleft())

    def _enqueue(self, ready: ReadyQueue) -> None:
        while ready:
            task = ready.popleft()
            if (pool := _pool_of(task)) not in self._queues:
                self._queues[pool] = self._machine.new_queue(is_pooled=pool is not None)
            self._queues[pool].append(task)

    def _admit_from(self, pool: str | None) -> Iterator[TaskState]:
        machine, queue = self._machine, self._queues[pool]
        while queue:
            task = queue[0]
            if task is self._granted:
                self._granted = None
                yield self._counted(task)
            elif task.status is not PENDING:  # It was dropped while it queued.
                pass
            elif self.is_closed or len(machine.running) >= machine.slots:
                return
            elif self._is_refused_by_budget(task):
                pass
            elif pool is not None or self.has_quarantine:
                self._awaits_answer = True
                machine.instructions.append(Acquire(task))
                return
            else:
                yield self._counted(task)
            queue.popleft()
        del self._queues[pool]

    def _counted(self, task: TaskState) -> TaskState:
        machine = self._machine
        if machine.usage is not None:
            machine.usage.steps += machine.rule.begins_step(task)
        return task

    def _is_refused_by_budget(self, task: TaskState) -> bool:
        """Fail the task if its flow's budget has no room for it, and return whether it failed."""
        machine, usage = self._machine, self._machine.usage
        if usage is None or task.ignores_budget:
            return False
        is_step = machine.rule.begins_step(task)
        usage.steps += is_step
        if (refusal := usage.refusal(machine.now)) is None:
            usage.steps -= is_step  # It is counted when it starts.
        else:
            machine.refuse(task, refusal)
        return refusal is not None


def _pool_of(task: TaskState) -> str | None:
    guards = task.node.guards
    return None if guards is None or guards.pool is None else str(guards.pool.name)
