"""How a flow comes to rest: it waits, needs a person, or ends once its effects allow that.

A nested flow simply ends. The run's own flow has the book, and may first have loose ends to tie:
effects in doubt to settle and, unless it has succeeded, effects to undo. Its machine then stands
still with `is_closing` set, while the driver sees to those, and `conclude` ends it. Before a
pause it waits in the same way for the effects in flight, such as that of a race's loser.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from towpath.core.errors import IncompleteError
from towpath.core.events import Pause, RunCompensating, RunEnded, RunNeedsAttention, RunPaused
from towpath.core.state.effects import EffectState, EffectStatus
from towpath.core.status import RunStatus
from towpath.core.task import TaskState

if TYPE_CHECKING:
    from towpath.core.machine import Machine


class Termination:
    effect_state: EffectState | None = None
    verdict: RunCompensating | None = None  # How it will end.
    is_closing = False
    _pausing_for: Pause | None = None

    def __init__(self, machine: Machine) -> None:
        self._machine = machine

    @property
    def is_undoing(self) -> bool:
        return self.verdict is not None and self.verdict.status is not RunStatus.SUCCEEDED

    def pause(self, reason: Pause) -> None:
        machine = self._machine
        if machine.wake_cleared():
            return
        if self.effect_state is not None and self.effect_state.has_call_in_flight:
            self._pausing_for, self.is_closing, machine.active = reason, True, False
        elif machine.config.host.seal() and not machine.is_cancelling:
            machine.cancel()
        elif machine.config.host.wake_answered():
            return
        elif self.effect_state is not None and self.effect_state.needs_a_person:
            self._call_a_person()
        else:
            wake_at = machine.wake_at
            if wake_at is not None and not any(task.questions for task in machine.waiting):
                reason = Pause.TIMER
            machine.move(RunStatus.WAITING)
            machine.paused_for = reason
            machine.record(RunPaused(reason, wake_at))

    def finish(self) -> None:
        """Nothing is left to run. The flow has succeeded, unless its own test says otherwise."""
        machine, test = self._machine, self._machine.plan.succeeded_when
        try:
            if test is None or test(machine.rule.result()):
                problem, cause = None, None
            else:
                problem, cause = "is false of its result", None
        except Exception as error:
            problem, cause = f"raised {error!r} on its result", error
        if problem is None:
            self.end(RunStatus.SUCCEEDED)
            return
        incomplete = IncompleteError(
            f"{machine.plan.name!r} ran to its end, but its succeeded_when {problem}. Look for a "
            "task that was skipped, or a route that ended early."
        )
        incomplete.__cause__ = cause
        self.collapse(incomplete)

    def blame(self, tasks: Sequence[TaskState]) -> None:
        """Fail the run on account of these tasks. The first is reported as the cause."""
        machine, first = self._machine, tasks[0]
        machine.culprit, machine.failure, machine.error = first, first.failure, first.error
        self.end(RunStatus.FAILED, tasks)

    def collapse(self, error: Exception) -> None:
        """Fail the run on an error that is no task's."""
        machine = self._machine
        holder = machine.config.prefix.removesuffix("/") or None
        machine.failure, machine.error = machine.config.describe(error, holder), error
        self.end(RunStatus.FAILED)

    def end(self, status: RunStatus, blamed: Sequence[TaskState] = ()) -> None:
        machine = self._machine
        for task in [*machine.waiting, *(task for task, _ in machine.timers.live())]:
            machine.stop(task, f"the flow has {status}", collateral=True)
        names = [(task.node.name, task.item) for task in blamed]
        self.verdict = RunCompensating(status, machine.failure, names)
        if self.effect_state is not None and self.effect_state.unresolved(self.is_undoing):
            self.begin_closing()
        else:
            self.conclude()

    def begin_closing(self) -> None:
        machine = self._machine
        assert self.verdict is not None
        if self.is_undoing:
            if machine.status is not RunStatus.COMPENSATING:
                machine.move(RunStatus.COMPENSATING)
            machine.record(self.verdict)
        self.is_closing, machine.active = True, False

    def conclude(self) -> None:
        machine, verdict = self._machine, self.verdict
        # With no closing, an intent that has come in since is a dropped task's, and is not called.
        has_closed, self.is_closing = self.is_closing, False
        if verdict is None:
            assert self._pausing_for is not None
            machine.active = True
            self.pause(self._pausing_for)
            return
        if machine.config.host.seal() and verdict.status is not RunStatus.CANCELLED:
            machine.failure, had_undone = None, self.is_undoing
            if not had_undone:
                self.end(RunStatus.CANCELLED)
                return
            verdict = self.verdict = RunCompensating(RunStatus.CANCELLED, None, [])
        if self.effect_state is not None:
            if has_closed and self.effect_state.unresolved(self.is_undoing):
                self._call_a_person()
                return
            self._warn_of_doubts(self.effect_state)
        machine.move(verdict.status)
        machine.record(RunEnded(*verdict))

    def _call_a_person(self) -> None:
        self._machine.move(RunStatus.NEEDS_ATTENTION)
        self._machine.record(RunNeedsAttention())

    def _warn_of_doubts(self, effect_state: EffectState) -> None:
        doubts = list(effect_state.in_doubt.values())
        for record in (it for it in doubts if it.status is EffectStatus.UNKNOWN):
            self._machine.config.warn(
                f"The run has ended, and nobody knows whether the effect {record.intent.name!r} of "
                f"task {record.intent.task!r} happened. Its key is {record.key!r}. Give the effect "
                "a reconcile function, or its task more retries."
            )
