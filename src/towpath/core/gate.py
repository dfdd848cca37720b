"""What stands between a ready task and its start: a budget, its pool, or a quarantine."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from towpath.core.budget import Meter
from towpath.core.ready import Ready
from towpath.core.status import PENDING
from towpath.core.task import TaskState

if TYPE_CHECKING:
    from towpath.core.machine import Machine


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
                if pool_name is not None and not machine.setup.host.take_slot(task):
                    return
                if self.meter is not None:
                    self.meter.steps += machine.rule.begins_step(task)
                yield task
            queue.popleft()
        del self._queues[pool_name]

    def _must_wait(self, task: TaskState) -> bool:
        return self.has_quarantine and self._machine.setup.host.is_held_back(task)

    def _refuses(self, task: TaskState) -> bool:
        machine, meter = self._machine, self.meter
        if meter is None or task.is_unmetered:
            return False
        is_step = machine.rule.begins_step(task)
        meter.steps += is_step
        if (refusal := meter.refusal(machine.setup.host.now())) is None:
            meter.steps -= is_step  # It is counted when it starts.
        else:
            machine.refuse(task, refusal)
        return refusal is not None
