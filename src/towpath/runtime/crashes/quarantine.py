"""Running a run's suspect tasks one at a time, so that a crash is charged to the culprit alone."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Iterable, Sequence

from towpath.core.policies.crashes import seconds_alone
from towpath.core.status import FAILED, PENDING, RUNNING
from towpath.core.task import TaskState
from towpath.system.scheduler import scheduler

_POLL_SECONDS = 0.05


class TaskQuarantine:
    """Keeps all other tasks of a run from starting while any of its suspects is left.

    The suspect with the most crashes goes first, so that a culprit reaches its limit by itself. The
    tasks inside a suspect are part of it, and take turns among themselves in the same way.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._waiting: list[_Suspect] = []  # The last is the next.
        self._going: list[_Suspect] = []  # Each is inside the one before it.

    def add(
        self,
        tasks: Iterable[TaskState],
        enclosing: Sequence[TaskState],
        is_flow_going: Callable[[], bool],
    ) -> None:
        """Take in one flow's suspects, which are given in the order in which they last started.

        `enclosing` are the tasks around that flow.
        """
        with self._lock:
            self._waiting += (_Suspect(task, enclosing, is_flow_going) for task in tasks)
            self._waiting.sort(key=lambda it: it.crashes)

    def seconds_to_wait(self, task: TaskState, enclosing: Sequence[TaskState]) -> float:
        """Return 0 if the task may start now, and otherwise how soon to ask again."""
        if task.node.run is None and task.node.arun is None:
            return 0.0
        with self._lock:
            self._going = [it for it in self._going if it.holds_others_up]
            if any(it.task is task for it in self._going):
                return 0.0
            if any(it.task not in enclosing for it in self._going):
                return _POLL_SECONDS
            suspect = self._next_inside(self._going[-1].task if self._going else None)
            if suspect is not None and suspect.task is not task:
                return 0.0 if suspect.is_overdue() else _POLL_SECONDS
            if suspect is not None:
                self._waiting.remove(suspect)
                self._going.append(suspect.begin())
            return 0.0

    def _next_inside(self, outer: TaskState | None) -> _Suspect | None:
        while self._waiting and not self._waiting[-1].is_left:
            self._waiting.pop()
        inside = (it for it in reversed(self._waiting) if outer is None or outer in it.enclosing)
        return next((it for it in inside if it.is_left), None)


class _Suspect:
    """A task that has crashed so often that its next attempt must run alone."""

    def __init__(
        self, task: TaskState, enclosing: Sequence[TaskState], is_flow_going: Callable[[], bool]
    ) -> None:
        self.task = task
        self.crashes = task.crashes
        self.enclosing = enclosing
        self._is_flow_going = is_flow_going
        self._attempt = task.attempt
        self._deadline = math.inf

    @property
    def is_left(self) -> bool:
        """Whether its next attempt is still to come, or to end."""
        task = self.task
        is_before = task.status in (FAILED, PENDING) and task.attempt == self._attempt
        is_during = task.status is RUNNING and task.attempt == self._attempt + 1
        return self._is_flow_going() and (is_before or is_during) and task.crashes > 0

    @property
    def holds_others_up(self) -> bool:
        """Whether the run's other tasks must still wait for it."""
        return self.is_left and scheduler().monotonic() < self._deadline

    def is_overdue(self) -> bool:
        """Return whether others have waited long enough for it to start, as for a slot."""
        now = scheduler().monotonic()
        self._deadline = min(self._deadline, now + seconds_alone(0))
        return now >= self._deadline

    def begin(self) -> _Suspect:
        """Start the time for which it may run alone."""
        self._deadline = scheduler().monotonic() + seconds_alone(self.crashes)
        return self
