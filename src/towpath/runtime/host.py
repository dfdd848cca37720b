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
    from towpath.runtime.context import FlowContext


class ProcessHost(Host):
    seconds_to_slot = math.inf  # When to ask again for a task that a pool or a quarantine holds.

    def __init__(self, flow: FlowContext) -> None:
        self._flow = flow
        self.slots: dict[TaskState, Slots] = {}  # Taken, and not yet handed to an attempt.

    def now(self) -> float:
        return self._flow.now()

    def waits_for(self, task: TaskState, at: float) -> bool:
        flow = self._flow
        max_inline_wait, left = flow.options.max_inline_wait, at - flow.now()
        if task.status is not WAITING:
            return max_inline_wait is None or flow.recorder is None or left <= max_inline_wait
        # A caller of `invoke` is given a question at once, and waits out a sleep.
        is_asleep = not task.questions and (max_inline_wait is None or flow.recorder is None)
        return is_asleep or left <= 0

    def take_slot(self, task: TaskState) -> bool:
        flow, guards = self._flow, task.node.guards
        assert guards is not None
        ticks, wait = flow.clock._ticks(), math.inf
        for slots in (*self._lent(guards.pool), guards.pool._slots):
            if not (wait := min(wait, slots.take(ticks, flow.poke))):
                self.slots[task] = slots
                return True
        self.seconds_to_slot = min(self.seconds_to_slot, wait)
        return False

    def is_held_back(self, task: TaskState) -> bool:
        quarantine = self._flow.effect_log.quarantine
        assert quarantine is not None
        if wait := quarantine.seconds_to_wait(task, self._flow):
            self.seconds_to_slot = min(self.seconds_to_slot, wait)
        return wait > 0

    def depth_inside(self, task: TaskState) -> int:
        flow = self._flow
        assert flow.recorder is not None
        reader, own = flow.recorder.reader, Attempt(task, flow).scope
        inside = (it for it in reader.journal.log.scopes(reader.thread) if it.startswith(own))
        return max((1 + it.removeprefix(own).count(":") for it in inside), default=0)

    def commit(self) -> None:
        self._flow.commit()

    def is_in_doubt(self, task: TaskState) -> bool:
        flow = self._flow
        if not flow.has_effect_log or not flow.effect_log.state.in_doubt:
            return False
        return flow.effect_log.state.is_blocked(flow.site_of(task))

    def keep(self, error: Exception) -> Stored | None:
        codec = self._flow.codec
        try:
            return None if codec is None else codec.store(error, "the error")
        except TowpathError:
            return None

    def wake_answered(self) -> bool:
        flow, waiting = self._flow, len(self._flow.machine.waiting)
        if flow.parent is not None or not flow.expects_mail or not flow.desk.unread:
            return False
        flow.wake_answered()
        flow.effect_log.is_sealed &= len(flow.machine.waiting) == waiting
        return len(flow.machine.waiting) < waiting

    def seal(self) -> bool:
        flow = self._flow
        return flow.machine.termination.effect_state is not None and flow.effect_log.seal()

    def _lent(self, pool: Pool) -> Iterator[Slots]:
        """A task that has a slot, and waits for the tasks inside it, lends it to one at a time."""
        parent = self._flow.parent
        for holder in () if parent is None else parent.holders():
            guards = holder.task.node.guards
            if guards is not None and guards.pool is not None and guards.pool.name == pool.name:
                yield vars(holder).setdefault("_lent_slot", Slots())
                return
