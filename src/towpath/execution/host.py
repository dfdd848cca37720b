"""The answers to what a machine asks about the world around it."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from towpath.core.errors import TowpathError
from towpath.core.rule import Host
from towpath.core.task import TaskState
from towpath.core.values import Stored

if TYPE_CHECKING:
    from towpath.execution.execution import Execution
    from towpath.execution.pools import Pool


class ProcessHost(Host):
    seconds_to_slot = math.inf  # When a pool's rate will let the next task start.

    def __init__(self, execution: Execution) -> None:
        self._execution = execution
        self.slots: dict[TaskState, Pool] = {}  # Taken, and not yet handed to an attempt.

    def now(self) -> float:
        return self._execution.now()

    def take_slot(self, task: TaskState) -> bool:
        execution, guards = self._execution, task.node.guards
        assert guards is not None
        holders = () if execution.parent is None else execution.parent.holders()
        outer = (it.task.node.guards.pool for it in holders if it.task.node.guards)
        if any(pool and pool.name == guards.pool.name for pool in outer):
            return True  # It works within the slot of a task around it, which waits for it.
        wait = guards.pool._slots.take(execution.clock._ticks(), execution.poke)
        if wait:
            self.seconds_to_slot = min(self.seconds_to_slot, wait)
        else:
            self.slots[task] = guards.pool
        return not wait

    def is_in_doubt(self, task: TaskState) -> bool:
        execution = self._execution
        if not execution.has_clerk or not execution.clerk.book.in_doubt:
            return False
        return bool(execution.clerk.book.blocking(execution.site_of(task)))

    def keep(self, error: Exception) -> Stored | None:
        codec = self._execution.codec
        try:
            return None if codec is None else codec.store(error, "the error")
        except TowpathError:
            return None

    def seal(self) -> bool:
        execution = self._execution
        return execution.machine.ending.book is not None and execution.clerk.seal()
