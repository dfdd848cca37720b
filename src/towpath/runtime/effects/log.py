"""A run's book while a process has the run. All its flows and threads write through one clerk."""

from __future__ import annotations

import threading
from contextlib import suppress
from typing import TYPE_CHECKING, Any
from weakref import WeakSet

from towpath.core.errors import Fatal
from towpath.core.events import BudgetUsed, EffectLost, EffectRedeclared
from towpath.core.failure import Failure, FailureKind
from towpath.core.policies.budget import Budget, Meter
from towpath.core.state.effects import EffectRecord, EffectState, EffectStatus
from towpath.core.task import TaskState
from towpath.journal.log.effects import EffectLogWriter, read_effect_state
from towpath.runtime.crashes.quarantine import TaskQuarantine
from towpath.runtime.effects.lookup import RunEffects
from towpath.runtime.signals import read_letter

if TYPE_CHECKING:
    from towpath.runtime.context import FlowContext
    from towpath.runtime.effects.declare import Effect
    from towpath.runtime.tasks.attempt import Attempt

_NO_LIMITS = Budget()


class EffectLog(EffectLogWriter):
    def __init__(
        self, root: FlowContext, is_new: bool, effect_state: EffectState | None = None
    ) -> None:
        recorder = root.recorder
        if effect_state is None:
            effect_state = (
                EffectState()
                if is_new or recorder is None
                else read_effect_state(recorder.reader, root.run_id)
            )
        super().__init__(effect_state, root.run_id, None if recorder is None else recorder.writer)
        self.codec = root.codec
        self.lock = threading.RLock()
        self.is_sealed = False  # The run has come to rest.
        self.callers: dict[str, Attempt] = {}  # By the keys of the effects in flight.
        self.quarantine: TaskQuarantine | None = None
        self._root = root
        self._effects: RunEffects | None = None
        self._nested: WeakSet[FlowContext] | None = None
        self._meters: dict[str, Meter] = {}

    def note_crash(self) -> None:
        """The run is taken up again, so what was in flight has an unknown outcome."""
        for key, record in list(self.state.in_doubt.items()):
            if record.status is EffectStatus.STARTED:
                message = "the process stopped during the call"
                failure = Failure(FailureKind.CRASHED, record.intent.task, "Crash", message)
                self.record(EffectLost(key, failure))
            if not self.adopt_shared_outcome(record):
                with suppress(Fatal):  # Whatever needs the effect will say that it is not found.
                    self.redeclare(record, self.effects.to_be_called_for(record.intent))

    def redeclare(self, record: EffectRecord, effect: Effect[..., Any]) -> None:
        """Let today's code decide how a doubt is settled, since a deploy may have changed it."""
        intent = record.intent
        # A call that was not declared idempotent may not have given its key to the receiver.
        terms = intent.is_idempotent and effect._is_idempotent, effect._reconcile is not None
        if terms != (intent.is_idempotent, intent.can_reconcile):
            self.record(EffectRedeclared(record.key, *terms), updates_key=False)

    @property
    def effects(self) -> RunEffects:
        with self.lock:
            self._effects = self._effects or RunEffects(self._root.machine.plan)
            return self._effects

    def isolate(self, suspects: list[TaskState], flow: FlowContext) -> None:
        """Have these tasks of the flow run alone, one after the other."""
        with self.lock:
            self.quarantine = self.quarantine or TaskQuarantine()
            self.quarantine.add(suspects, flow)

    def give_up_on(self, attempt: Attempt, failure: Failure) -> None:
        """It has timed out. Other runs are not told, since its calls may still be going on."""
        with self.lock:
            for key, caller in self.callers.items():
                if self.state.effects[key].status is EffectStatus.STARTED and (
                    attempt in caller.holders()
                ):
                    self.record(EffectLost(key, failure), updates_key=False)

    def seal(self) -> bool:
        with self.lock:
            is_cancelled = self.state.cancellation is not None
            self.is_sealed = not is_cancelled
            return is_cancelled

    def enrol(self, nested: FlowContext) -> None:
        """For a flow that hears of a cancel by itself, and not through the task around it."""
        with self.lock:
            self._nested = self._nested or WeakSet()
            self._nested.add(nested)
            nested.is_poked |= self.state.cancellation is not None

    def flows(self) -> list[FlowContext]:
        with self.lock:
            return [self._root, *(self._nested or ())]

    def poke(self) -> None:
        for flow in self.flows():
            flow.poke()

    def listen(self, has_mail: bool) -> None:
        """A cancel is told again and again, since a driver may have been between two tasks."""
        if (has_mail and self._read_mail()) or self.state.cancellation is not None:
            self.poke()

    def meter(self, flow: FlowContext, name: str, budget: Budget | None) -> Meter:
        """It goes on from where this flow's last one stopped."""
        parent, now = flow.parent, flow.now()
        site = "" if parent is None else "/".join([*parent.site, flow.options.suffix])
        earlier = self._meters.get(site)
        used = self.state.used.get(site, BudgetUsed(site))
        if earlier is not None:
            used = earlier.used(now)._replace(seconds=used.seconds)
        # What cleans up is free of the budgets around it.
        is_free = parent is None or parent.task.is_unmetered
        outer = None if parent is None or is_free else parent.flow.machine.meter
        meter = Meter(name, budget or _NO_LIMITS, outer, used, now)
        if budget is not None:
            self._meters[site] = meter
        return meter

    def record_use(self, meter: Meter, now: float) -> None:
        with self.lock:
            for each in meter.chain():
                if self._meters.get(each.flow) is each:
                    self.record(each.used(now))

    def _read_mail(self) -> bool:
        assert self.writer is not None and self._root.recorder is not None
        journal, has_news = self.writer.journal, False
        for receipt, message in journal.inbox.pending(self._root.recorder.reader.thread).items():
            letter = read_letter(message)
            with self.lock:
                if self.is_sealed:  # Its sender will find the thread free.
                    return has_news
                if letter is None:  # An answer, whose sender may be blocking the driver's loop.
                    self._root.desk.read_answer(receipt, message)
                elif letter.run == self.run_id:
                    has_news |= letter.apply(self, is_idle=False)
            self.commit()
            journal.inbox.delete(receipt)
        return has_news
