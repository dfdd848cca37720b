"""The order in which ready tasks start."""

from collections.abc import Callable, Mapping
from heapq import heapify, heappop, heappush
from typing import Protocol

from towpath.core.task import TaskState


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
