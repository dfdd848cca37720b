"""Answering a machine's `Acquire`: the permits of pools, and leave from a quarantine."""

import math
from collections.abc import Iterator

from towpath.core.task import TaskState
from towpath.runtime.context import FlowContext
from towpath.runtime.limits.pools import Pool, Slots


class Permits:
    """The permits that one flow has acquired, and that no attempt has taken over yet."""

    def __init__(self, flow: FlowContext) -> None:
        self._flow = flow
        self.held: dict[TaskState, Slots] = {}
        self._retry_in = math.inf

    def acquire(self, task: TaskState) -> None:
        """Try to get what the task needs in order to start, and tell the machine the outcome."""
        admission, guards = self._flow.machine.admission, task.node.guards
        assert admission is not None
        if admission.has_quarantine and self._is_quarantined(task):
            admission.hold_back(task)
        elif guards is None or guards.pool is None or self._take_slot(task, guards.pool):
            admission.grant(task)
        else:
            admission.deny(task)

    def give_back(self, task: TaskState) -> None:
        """Free the permit of a task that will not start after all, if it has one."""
        if (slots := self.held.pop(task, None)) is not None:
            slots.give_back()

    def take_seconds_to_retry(self) -> float:
        """Return how soon the machine should ask again for what was refused since the last call."""
        seconds, self._retry_in = self._retry_in, math.inf
        return seconds

    def _is_quarantined(self, task: TaskState) -> bool:
        quarantine, parent = self._flow.run.quarantine, self._flow.parent
        assert quarantine is not None
        enclosing = [] if parent is None else [it.task for it in parent.chain()]
        if wait := quarantine.seconds_to_wait(task, enclosing):
            self._retry_in = min(self._retry_in, wait)
        return wait > 0

    def _take_slot(self, task: TaskState, pool: Pool) -> bool:
        flow = self._flow
        ticks, wait = flow.run.clock._ticks(), math.inf
        for slots in (*self._borrowable(pool), pool._slots):
            if not (wait := min(wait, slots.take(ticks, flow.notify))):
                self.held[task] = slots
                return True
        self._retry_in = min(self._retry_in, wait)
        return False

    def _borrowable(self, pool: Pool) -> Iterator[Slots]:
        """Yield the slot of the nearest task around the flow that has one in this pool.

        That task waits for those inside it, so it lends them its slot, one at a time.
        """
        parent = self._flow.parent
        for attempt in () if parent is None else parent.chain():
            guards = attempt.task.node.guards
            if guards is not None and guards.pool is not None and guards.pool.name == pool.name:
                yield attempt.local(Slots, Slots)
                return
