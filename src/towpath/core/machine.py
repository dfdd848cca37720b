"""The machine: told what has happened, it says what to do next.

It never runs a task, reads a clock or touches the journal. A driver reports (`complete`, `fail`,
`wait`, `tick`), calls `advance`, and then obeys, in this order:

1. Record `events`, in one commit.
2. Stop the tasks in `cancels`.
3. Start the tasks that `advance` returned.
4. Call `tick` at `wake_at`.

Because recording comes first, a result is on disk before anything that depends on it starts, and
the end of one task shares a commit with the start of the next.

Attempts, retries and statuses are the machine's. Which task may start when is its rule's, and the
second half of this class is what a rule may ask of it. `replay.py` brings a new machine to where
a dead one stood, and `termination.py` brings it to rest.
"""

from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

from towpath.core.errors import LimitError
from towpath.core.events import (
    Asked,
    Event,
    Pause,
    TaskAsked,
    TaskCompleted,
    TaskDropped,
    TaskExpanded,
    TaskFailed,
    TaskStarted,
)
from towpath.core.failure import Failure, FailureKind
from towpath.core.plan import Plan
from towpath.core.policies.budget import Meter
from towpath.core.policies.crashes import CRASH_LIMIT, SUSPECT_CRASHES
from towpath.core.policies.on_failure import RetryDecision, after_failure
from towpath.core.rule import MachineConfig
from towpath.core.scheduling import Gate, RankedReady, Ready, Timers
from towpath.core.status import (
    ABORTED,
    CANCELLED,
    COMPLETED,
    ENDED,
    FAILED,
    PENDING,
    RUNNING,
    SETTLED,
    SKIPPED,
    WAITING,
    RunStatus,
    TaskStatus,
    move_run,
)
from towpath.core.task import TaskState
from towpath.core.termination import Termination
from towpath.core.values import Stored

BY_CANCEL = "the run was cancelled"
"""The stored reason for dropping a task on a cancel. A fork reads it, so it must not change."""

_HOW_TO_STOP: dict[TaskStatus, TaskStatus] = {
    PENDING: SKIPPED,
    RUNNING: CANCELLED,
    WAITING: CANCELLED,
    FAILED: ABORTED,
}


class Machine:
    is_cancelling = False
    has_untimed_wait = False  # A task has waited with neither a question nor a timer to wake it.

    def __init__(self, plan: Plan, config: MachineConfig, meter: Meter | None = None) -> None:
        self.plan = plan
        self.config = config
        self.status = RunStatus.QUEUED
        self.active = False
        self.failure: Failure | None = None
        self.error: Exception | None = None
        self.culprit: TaskState | None = None
        self.events: list[Event] | None = None if config.ledger is None else []
        self.cancels: list[TaskState] = []
        self.running: dict[TaskState, None] = {}
        self.waiting: dict[TaskState, None] = {}
        self.in_doubt: dict[TaskState, None] = {}  # They have waited for an effect's outcome.
        self.crashed: list[TaskState] = []  # A task each time that a crash has cut it off.
        self.paused_for: Pause | None = None
        self.timers = Timers()
        self.tasks_left = plan.limits.tasks
        self.slots = config.max_concurrency
        self._ranks: Mapping[str, float] | None = None
        self._ready = self.new_queue()
        self.meter = meter
        self.gate = Gate(self, meter) if meter is not None or plan.has_pools else None
        self.termination = Termination(self)
        self.rule = plan.rule(self)

    def begin(self, input: dict[str, Any], stored: dict[str, Stored] | None = None) -> None:
        self.move(RunStatus.RUNNING)
        self.rule.begin(input, stored)

    def advance(self) -> list[TaskState]:
        """The tasks to start now. If the run has ended, `active` turns false."""
        if self.gate is not None:
            return self._advance_through(self.gate)
        starts: list[TaskState] = []
        ready, running, events = self._ready, self.running, self.events
        while self.active:
            while ready and len(running) < self.slots:
                task = ready.popleft()
                if task.status is PENDING:  # Else it was dropped while it queued.
                    task.move(RUNNING)
                    task.attempt += 1
                    running[task] = None
                    starts.append(task)
                    if events is not None:
                        events.append(TaskStarted(task.node.name, task.item, task.attempt))
            if running or (self.timers and self._stays()):
                break
            self.rule.idle()
        return starts

    def complete(self, task: TaskState, result: Any, stored: Any, seconds: float) -> None:
        del self.running[task]
        task.move(COMPLETED)
        task.result = result
        if self.events is not None:
            self.events.append(TaskCompleted(task.node.name, task.item, seconds, stored))
            if task.crashes >= SUSPECT_CRASHES:  # The culprit may be a condition or a reducer.
                self.config.host.commit()
        self.rule.settled(task)

    def fail(
        self,
        task: TaskState,
        error: Exception,
        failure: Failure,
        seconds: float,
        now: float,
        chance: float,
    ) -> None:
        """An attempt raised. `chance`, drawn from [0, 1), is for the jitter."""
        if self.is_cancelling and not task.is_shielded:
            self.wound_down(task)
            return
        if self.config.host.is_in_doubt(task):
            self.wait(task, (), seconds)
            return
        del self.running[task]
        task.failures += 1
        task.crashes = 0
        task.error, task.failure = error, failure
        decision = after_failure(task, self.config, self.meter, now, chance)
        self._note_failure(task, task.failure, seconds, decision)
        if decision.retry_at is None:
            self.rule.settled(task)
            return
        if decision.role:
            task.move(PENDING)
        self.offer(task)

    def refuse(self, task: TaskState, error: Exception) -> None:
        """Fail an attempt that may not begin."""
        self._start_unseen(task)
        self.running[task] = None
        failure = self.config.describe(error, self.path_of(task))
        self.fail(task, error, failure, 0.0, self.config.host.now(), 0.0)

    def cancel(self) -> None:
        """Stop all work but the cleaning up. The flow then ends as cancelled."""
        if self.active and not self.is_cancelling:
            self.is_cancelling = True
            self.rule.cancel()

    def wound_down(self, task: TaskState) -> None:
        """A nested flow, which a cancel had left running, has done its cleaning up."""
        del self.running[task]
        self.drop(task, CANCELLED, BY_CANCEL)
        self.rule.settled(task)

    def wait(
        self,
        task: TaskState,
        questions: Sequence[Asked],
        seconds: float,
        wake_at: float | None = None,
    ) -> None:
        del self.running[task]
        task.move(WAITING)
        task.questions, task.crashes, task.was_woken = questions, 0, False
        self.has_untimed_wait |= not questions and not wake_at
        self.in_doubt.pop(task, None)
        if not questions and self.config.host.is_in_doubt(task):
            self.in_doubt[task] = None
        self.waiting[task] = None
        task.wake_at = wake_at
        self.timers.set(task)
        deadlines = task.deadlines and task.deadlines.copy()
        self.record(TaskAsked(task.node.name, task.item, seconds, questions, wake_at, deadlines))

    def wake(self, task: TaskState) -> None:
        """Run a waiting task again, from its first line."""
        del self.waiting[task]
        task.move(PENDING)
        task.was_woken = True
        self._ready.append(task)

    def wake_cleared(self) -> bool:
        """Wake the tasks whose effects are no longer in doubt. Gives whether there were any."""
        is_in_doubt = self.config.host.is_in_doubt
        cleared = [task for task in self.in_doubt if task in self.waiting and not is_in_doubt(task)]
        for task in cleared:
            del self.in_doubt[task]
            self.wake(task)
        return bool(cleared)

    def crash(self, task: TaskState) -> None:
        """A replay has left this task running: its process went away under it."""
        if self.config.host.is_in_doubt(task):
            self.wait(task, (), 0.0)
            return
        del self.running[task]
        task.crashes += not task.was_let_go
        self.crashed.append(task)
        beyond = task.crashes - CRASH_LIMIT
        # One that holds flows outlives their tasks, whose failure it may be able to bear.
        is_last = beyond >= 0 and beyond >= self.config.host.depth_inside(task)
        if is_last:
            message = f"the process died {task.crashes} times in a row while this task was running"
        elif task.was_let_go:
            message = "the run was stopped while this task was running"
        else:
            message = "the process died while this task was running"
        failure = Failure(FailureKind.CRASHED, self.path_of(task), "Crash", message)
        self._note_failure(task, failure, None, RetryDecision(None if is_last else 0.0))

    @property
    def wake_at(self) -> float | None:
        return self.timers.first

    @property
    def is_held(self) -> bool:
        """Some task waits for a person or for a timer."""
        return bool(self.waiting) or (bool(self.timers) and self.timers.first is not None)

    def tick(self, now: float) -> None:
        for task in self.timers.take_due(now):
            self.waiting.pop(task, None)
            task.move(PENDING)
            self._ready.append(task)

    def start_nothing_more(self) -> None:
        self.need_gate().is_shut = True

    def need_gate(self) -> Gate:
        self.gate = self.gate or Gate(self, self.meter)
        return self.gate

    def move(self, status: RunStatus) -> None:
        self.status = move_run(self.status, status)
        self.active = status is RunStatus.RUNNING

    @property
    def ended(self) -> bool:
        return self.status in ENDED

    def path_of(self, task: TaskState) -> str:
        return self.config.prefix + task.label

    def record(self, event: Event) -> None:
        if self.events is not None:
            self.events.append(event)

    def new_queue(self, is_pooled: bool = False) -> Ready:
        if self.config.rank is None:
            return deque()
        return RankedReady(self._rank, lambda: 0 if is_pooled else self.slots - len(self.running))

    def _rank(self) -> Mapping[str, float]:
        assert self.config.rank is not None
        self._ranks = self._ranks or self.config.rank()
        return self._ranks

    def _stays(self) -> bool:
        host = self.config.host
        return any(host.waits_for(task, at) for task, at in self.timers.live())

    def _advance_through(self, gate: Gate) -> list[TaskState]:
        starts: list[TaskState] = []
        while self.active:
            for task in gate.admit(self._ready):
                self._start_unseen(task)
                self.running[task] = None
                starts.append(task)
            if self.running or gate.holds_any or self._stays():
                break
            self.rule.idle()
        return [task for task in starts if task in self.running]  # A refusal may have stopped some.

    def _note_failure(
        self, task: TaskState, failure: Failure, seconds: float | None, decision: RetryDecision
    ) -> None:
        task.move(FAILED)
        task.failure = failure
        (retry_at, role, routed), name, kept = decision, task.node.name, None
        if role or routed:
            assert task.error is not None
            kept, caught = self.config.host.keep(task.error), (name, failure, task.error)
            if role:
                task.hand_over(role, caught)
            task.routed, task.caught = routed, caught
        counts = task.failures, task.crashes
        self.record(
            TaskFailed(name, task.item, seconds, failure, retry_at, *counts, role, routed, kept)
        )
        if retry_at is None:
            task.gave_up = True
            attempts = "" if task.attempt == 1 else f" after {task.attempt} attempts"
            onwards = f", and its error edge leads to {routed}" if routed else ""
            self.drop(task, ABORTED, f"failed{attempts}{onwards}")
        else:
            task.retry_at = retry_at

    # What a rule may ask for.

    def offer(self, task: TaskState) -> None:
        """Start this task when a slot is free and, if it has failed, when its retry is due."""
        if task.status is PENDING:
            self._ready.append(task)
        elif task.status is FAILED:
            self.timers.set(task)

    def drop(
        self, task: TaskState, status: TaskStatus, reason: str, collateral: bool = False
    ) -> None:
        task.move(status)
        self.record(TaskDropped(task.node.name, task.item, status, reason, collateral))

    def stop(self, task: TaskState, reason: str, collateral: bool = False) -> None:
        """Drop a task, wherever it stands, unless it has settled."""
        if task in self.running:
            del self.running[task]
            self.cancels.append(task)
        self.waiting.pop(task, None)
        if task.status in _HOW_TO_STOP:
            is_no_skip = task.status is PENDING and (collateral or task.attempt > 0)
            status = ABORTED if is_no_skip else _HOW_TO_STOP[task.status]
            self.drop(task, status, reason, collateral)

    def wind_down(self, task: TaskState) -> None:
        """Stop a task for a cancel. A nested flow that has begun gets to do its own cleaning up."""
        if task.status in SETTLED or not (task.attempt and task.node.winds_down):
            self.stop(task, BY_CANCEL)
        elif task.status is WAITING:
            self.wake(task)
        elif task.status is FAILED:
            task.move(PENDING)
            self._ready.append(task)

    def reject(self, task: TaskState, error: Exception) -> None:
        """Fail a task for good without running it, because its own set-up raised."""
        self._start_unseen(task)
        task.failures += 1
        task.error = error
        self._note_failure(
            task, self.config.describe(error, self.path_of(task)), 0.0, RetryDecision()
        )

    def pass_through(self, task: TaskState, result: Any, stored: Any) -> None:
        """Complete a task that has no code to run."""
        self._start_unseen(task)
        self.running[task] = None
        self.complete(task, result, stored, 0.0)

    def _start_unseen(self, task: TaskState) -> None:
        if task.status is FAILED:
            task.move(PENDING)
        if task.status is PENDING:
            task.move(RUNNING)
            task.attempt += 1
            self.record(TaskStarted(task.node.name, task.item, task.attempt))

    def open_group(self, group: TaskState, items: int) -> None:
        group.move(RUNNING)
        group.size = items
        self.record(TaskExpanded(group.node.name, None, items))

    def close_group(self, group: TaskState, failure: Failure | None) -> None:
        if failure is None:
            group.move(COMPLETED)
            self.record(TaskCompleted(group.node.name, None, 0.0, None))
        else:
            group.move(FAILED)
            self.record(TaskFailed(group.node.name, None, None, failure, None, 0, 0))
            self.drop(group, ABORTED, f"{failure.task} failed", collateral=True)

    def spend(self, tasks: int) -> None:
        """Count new tasks against the run's limit."""
        if tasks > self.tasks_left:
            raise LimitError(
                f"This run would have more than {self.plan.limits.tasks:,} tasks. "
                "Give each task more to do, or raise Limits(tasks=...)."
            )
        self.tasks_left -= tasks
