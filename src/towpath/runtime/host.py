"""The answers to what a machine asks about the world around it."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

from towpath.core.errors import TowpathError
from towpath.core.rule import Host
from towpath.core.status import WAITING
from towpath.core.task import TaskState
from towpath.core.values import Stored
from towpath.runtime.limits.pools import Pool, Slots
from towpath.runtime.tasks.attempt import Attempt

if TYPE_CHECKING:
    from towpath.runtime.context import Execution


class ProcessHost(Host):
    seconds_to_slot = math.inf  # When to ask again for a task that a pool or a quarantine holds.

    def __init__(self, execution: Execution) -> None:
        self._execution = execution
        self.slots: dict[TaskState, Slots] = {}  # Taken, and not yet handed to an attempt.

    def now(self) -> float:
        return self._execution.now()

    def waits_for(self, task: TaskState, at: float) -> bool:
        execution = self._execution
        patience, left = execution.call.patience, at - execution.now()
        if task.status is not WAITING:
            return patience is None or execution.recorder is None or left <= patience
        # A caller of `invoke` is given a question at once, and waits out a sleep.
        is_asleep = not task.questions and (patience is None or execution.recorder is None)
        return is_asleep or left <= 0

    def take_slot(self, task: TaskState) -> bool:
        execution, guards = self._execution, task.node.guards
        assert guards is not None
        ticks, wait = execution.clock._ticks(), math.inf
        for slots in (*self._lent(guards.pool), guards.pool._slots):
            if not (wait := min(wait, slots.take(ticks, execution.poke))):
                self.slots[task] = slots
                return True
        self.seconds_to_slot = min(self.seconds_to_slot, wait)
        return False

    def is_held_back(self, task: TaskState) -> bool:
        quarantine = self._execution.clerk.quarantine
        assert quarantine is not None
        if wait := quarantine.seconds_to_wait(task, self._execution):
            self.seconds_to_slot = min(self.seconds_to_slot, wait)
        return wait > 0

    def depth_inside(self, task: TaskState) -> int:
        execution = self._execution
        assert execution.recorder is not None
        reader, own = execution.recorder.reader, Attempt(task, execution).scope
        inside = (it for it in reader.journal.scopes(reader.thread) if it.startswith(own))
        return max((1 + it.removeprefix(own).count(":") for it in inside), default=0)

    def commit(self) -> None:
        self._execution.commit()

    def is_in_doubt(self, task: TaskState) -> bool:
        execution = self._execution
        if not execution.has_clerk or not execution.clerk.book.in_doubt:
            return False
        return execution.clerk.book.is_blocked(execution.site_of(task))

    def keep(self, error: Exception) -> Stored | None:
        codec = self._execution.codec
        try:
            return None if codec is None else codec.store(error, "the error")
        except TowpathError:
            return None

    def wake_answered(self) -> bool:
        execution, waiting = self._execution, len(self._execution.machine.waiting)
        if execution.parent is not None or not execution.expects_mail or not execution.desk.unread:
            return False
        execution.wake_answered()
        execution.clerk.is_sealed &= len(execution.machine.waiting) == waiting
        return len(execution.machine.waiting) < waiting

    def seal(self) -> bool:
        execution = self._execution
        return execution.machine.ending.book is not None and execution.clerk.seal()

    def _lent(self, pool: Pool) -> Iterator[Slots]:
        """A task that has a slot, and waits for the tasks inside it, lends it to one at a time."""
        parent = self._execution.parent
        for holder in () if parent is None else parent.holders():
            guards = holder.task.node.guards
            if guards is not None and guards.pool is not None and guards.pool.name == pool.name:
                yield vars(holder).setdefault("_lent_slot", Slots())
                return
