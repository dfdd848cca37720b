"""One flow being run: its machine, and all that the two drivers do alike."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Mapping
from itertools import takewhile
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

from towpath.core.errors import Cancelled
from towpath.core.events import CheckpointRef, TaskAsked, TaskCompleted
from towpath.core.machine import Machine
from towpath.core.plan import Plan
from towpath.core.policies.budget import Meter
from towpath.core.rule import MachineConfig
from towpath.core.state.questions import INTERRUPT, Interrupt
from towpath.core.superstep.rule import SuperstepRule
from towpath.core.task import TaskState, label
from towpath.journal.state.history import checkpoint_id, task_id
from towpath.runtime.config import DEFAULT_STEP_LIMIT, checkpoint_metadata
from towpath.runtime.effects.log import EffectLog
from towpath.runtime.host import ProcessHost
from towpath.runtime.interrupts.answers import Answers
from towpath.runtime.limits.priority import ranker
from towpath.runtime.options import RunOptions
from towpath.runtime.result import ending_of
from towpath.runtime.task_config import context_for_tasks
from towpath.runtime.tasks import outcome
from towpath.runtime.tasks.attempt import Attempt
from towpath.system.clock import SYSTEM_CLOCK, SystemClock
from towpath.system.diagnostics import describe, warn
from towpath.system.scheduler import scheduler

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

    from towpath.journal.log.durations import Learned
    from towpath.runtime.observer import Observer
    from towpath.runtime.recording import Recorder
    from towpath.runtime.streaming.emitter import StreamEmitter

MAIL_SECONDS = 0.1
CALL_MARK = "@"
"""Begins the part of a scope that stands for a `@task` call, which a stream does not show."""


class FlowContext:
    loop: AbstractEventLoop | None = None  # The async driver's.
    inline: Attempt | None = None  # The last attempt that the driver ran by itself.
    wake: Callable[[], None] | None = None
    emitter: StreamEmitter | None = None
    observer: Observer | None = None
    new_attempt: type[Attempt] = Attempt
    stop_inline: Callable[[], None] | None = None
    is_abandoned = False
    is_poked = False  # Another thread has news for the driver, which is to call `look`.
    is_handing_back = False
    is_closing = False  # It is not a user's flow, but ties a run's loose ends.
    is_shielded = False  # It is part of cleaning up, so a cancel does not concern it.
    is_watched = False  # A task around it has an idle time-out.
    first_names: Mapping[str, str] = MappingProxyType({})  # Of tasks that a migration has renamed.
    learned: Learned | None = None  # From earlier runs, once a DAG of this run has needed it.
    _effect_log: EffectLog | None = None
    expects_mail = False  # It has open questions, which others may answer while it runs.
    _mail_due = 0.0

    def __init__(
        self,
        plan: Plan,
        options: RunOptions,
        recorder: Recorder | None = None,
        run_id: str = "",
        is_new: bool = True,
        earlier: FlowContext | None = None,
    ) -> None:
        """`earlier` has paused in this process, and hands over its machine, book and questions."""
        self.options = options
        self.config = options.config
        self.parent = options.parent
        self.recorder = recorder
        self.codec = None if recorder is None else recorder.codec
        self.context = context_for_tasks()
        self._run_id = run_id
        self.clock: SystemClock = (
            SYSTEM_CLOCK if recorder is None else recorder.reader.journal.clock
        )
        self.now: Callable[[], float] = self.clock._stopwatch()
        if self.parent is not None:
            self._inherit(self.parent)
        elif recorder is not None:
            self._effect_log = EffectLog(
                self, is_new, None if earlier is None else earlier.effect_log.state
            )
        self.host = ProcessHost(self)
        if earlier is None:
            self.machine = Machine(plan, self._setup(plan), self._meter(plan))
        else:
            self._take_over(earlier)
        if self._effect_log is not None and not self.is_closing:
            self.machine.termination.effect_state = self._effect_log.state
            self.is_poked = self.must_cancel
        if options.trace is not None:
            from towpath.runtime.tracing import TracedAttempt

            self.new_attempt = TracedAttempt
        if options.subscriptions or options.trace is not None:
            self.emitter = options.emitter(self)
        if self.parent is not None:
            self.parent.on_cancel(self.abandon)
            if self.parent.task.node.is_flow and self.has_effect_log:
                self.effect_log.enrol(self)

    @property
    def run_id(self) -> str:
        if self.parent is not None:
            return self.parent.flow.run_id
        return self._run_id or str(vars(self).setdefault("_made_id", new_run_id()))

    @property
    def desk(self) -> Answers:
        if self.parent is not None:
            return self.parent.flow.desk
        desk: Answers = vars(self).get("_desk") or vars(self).setdefault("_desk", Answers(self))
        return desk

    @property
    def effect_log(self) -> EffectLog:
        """A run with no journal has none until it calls an effect or has a budget."""
        if self.parent is not None:
            return self.parent.flow.effect_log
        if self._effect_log is None:
            effect_log: EffectLog = vars(self).setdefault(
                "_effect_log", EffectLog(self, is_new=True)
            )
            if "machine" in vars(self):
                self.machine.termination.effect_state = effect_log.state
            return effect_log
        return self._effect_log

    @property
    def has_effect_log(self) -> bool:
        return (
            self._effect_log is not None if self.parent is None else self.parent.flow.has_effect_log
        )

    @property
    def must_cancel(self) -> bool:
        is_exposed = self.has_effect_log and not self.is_shielded
        return is_exposed and self.effect_log.state.cancellation is not None

    @property
    def is_task_call(self) -> bool:
        return self.options.scope.rpartition("|")[2].startswith(CALL_MARK)

    @property
    def ns(self) -> tuple[str, ...]:
        """Its namespace in a stream."""
        if self.parent is None:
            return ()
        if self.is_task_call:
            return self.parent.flow.ns
        return tuple(it for it in self.options.scope.split("|") if not it.startswith(CALL_MARK))

    @property
    def step(self) -> int:
        """The step that its tasks belong to. A DAG has that of the task around it."""
        if isinstance(self.machine.rule, SuperstepRule):
            return self.machine.rule.step + 1
        return 0 if self.parent is None else self.parent.flow.step

    def label_of(self, task: TaskState) -> str:
        """The same after a migration has renamed it."""
        return label(self.first_names.get(task.node.name, task.node.name), task.item)

    def id_of(self, task: TaskState) -> str:
        name = self.label_of(task) + task.node.role
        if self.recorder is not None:
            return task_id(self.recorder.reader.thread, self.recorder.epoch, name)
        return task_id(self.options.scope or self.run_id, self.step, name)

    def site_of(self, task: TaskState) -> tuple[str, ...]:
        rule = self.machine.rule
        turn = rule.step - rule.edits if isinstance(rule, SuperstepRule) else ""
        outer = () if self.parent is None else (*self.parent.site, self.options.suffix)
        return (*outer, f"{self.label_of(task)}@{turn}")

    def places(self) -> list[CheckpointRef]:
        """Where each recorded flow stands, from the run's own down to this one."""
        outer = [] if self.parent is None else self.parent.flow.places()
        recorder = self.recorder
        return outer if recorder is None else [*outer, (recorder.scope, recorder.epoch)]

    def checkpoint_map(self) -> dict[str, str]:
        thread = self.run_id if self.recorder is None else self.recorder.reader.thread
        places = self.places() or [("", self.step + 1)]
        return {scope: checkpoint_id(thread, seq) for scope, seq in places}

    def commit(self, only_stage: bool = False) -> None:
        assert self.recorder is not None
        if self.is_abandoned or (self.parent is not None and self.parent.is_dropped):
            self.keep_only_results()
        if self.machine.meter is not None and self.machine.events:
            self.effect_log.record_use(self.machine.meter, self.now())
        self.recorder.commit(self, only_stage)

    def keep_only_results(self) -> None:
        """It is being stopped, so what its machine has decided since will never be done."""
        if events := self.machine.events:
            self.machine.events = [*takewhile(lambda it: type(it) is TaskCompleted, events)]

    def halt(self, error: Exception) -> None:
        """Stop the run at its next commit and leave it resumable, since no task is at fault."""
        assert self.recorder is not None
        self.recorder.writer.refuse(error)

    def settle(self, attempt: Attempt) -> None:
        """Tell the machine how an attempt ended."""
        attempt.is_over = True
        if (self.is_poked or attempt.error is not None) and outcome.is_overtaken(attempt):
            return
        if self.is_watched:
            attempt.beat()
        if attempt.error is None and attempt.asked is None:
            self.machine.complete(attempt.task, attempt.result, attempt.stored, attempt.seconds)
        elif (questions := outcome.questions_of(attempt)) is not None:
            self.machine.wait(attempt.task, questions, attempt.seconds, attempt.wake_at)
            attempt.cancel()  # Flows that it has left running go on when it is woken.
            if self.parent is None:
                task = attempt.task
                self.desk.questions.add(TaskAsked(task.node.name, task.item, 0, questions))
                self.desk.note_asker(task)
                self.expects_mail = self.recorder is not None
                if not self.desk.unread.isdisjoint(id for id, _, _ in questions):
                    self._mail_due = 0.0
        else:
            outcome.fail(attempt)
        if self.emitter is not None:
            self.emitter.settled(attempt)
        if self.observer is not None:
            self.observer.settled(attempt)

    def wake_due(self) -> None:
        """On a resume, wake the tasks that have an answer or wait for none."""
        machine, questions = self.machine, self.desk.questions
        wakes_all = self.options.asks_again and isinstance(machine.rule, SuperstepRule)
        for task in list(machine.waiting) if machine.active else ():
            is_answered = any(questions.is_closed(id) for id, _, _ in task.questions)
            if not task.questions and self.host.is_in_doubt(task):
                machine.in_doubt[task] = None
            elif is_answered or (wakes_all if task.questions else not task.wake_at):
                machine.wake(task)
            else:
                machine.timers.set(task)
                if self.parent is None:
                    self.desk.note_asker(task)
        self._expect_mail()

    def wake_answered(self) -> None:
        """Wake the tasks whose answers have come by mail."""
        for task in self.desk.answered_tasks() if self.machine.active else ():
            if task in self.machine.waiting:
                self.machine.wake(task)
        self._expect_mail()

    def _expect_mail(self) -> None:
        if self.parent is None and self.recorder is not None:
            self.expects_mail = bool(self.machine.waiting) or self.desk.questions.has_open

    def poke(self) -> None:
        """From any thread."""
        self.is_poked, attempt = True, self.inline
        is_going = attempt is not None and not attempt.is_over and not attempt.is_cancelled
        if attempt and is_going and not (attempt.is_wanted or attempt.task.node.winds_down):
            attempt.cancel()
            if self.stop_inline is not None:
                self.stop_inline()
        if self.wake is not None:
            self.wake()

    def look(self, starts: list[TaskState] | None = None) -> list[TaskState] | None:
        """Act on a poke. Gives those of the tasks about to start that are still wanted."""
        self.is_poked = False
        if self.is_abandoned:
            raise Cancelled("The task around this flow is no longer wanted.")
        if self.must_cancel:
            self.machine.cancel()
        if self.machine.active:
            self.machine.wake_cleared()
        if self.is_handing_back:
            self.machine.start_nothing_more()
        return [task for task in starts or () if task in self.machine.running] or None

    def read_mail(self) -> None:
        if scheduler().monotonic() >= self._mail_due:
            self._mail_due = scheduler().monotonic() + MAIL_SECONDS / 2
            self.desk.read_mail()
            self.wake_answered()

    def seconds_to_wake(self, deadline: float) -> float | None:
        """`deadline` is that of the attempts in flight."""
        wake_at, host = self.machine.wake_at, self.host
        due_in = min(deadline, math.inf if wake_at is None else wake_at) - self.now()
        due_in, host.seconds_to_slot = min(due_in, host.seconds_to_slot), math.inf
        if due_in == math.inf and not self.expects_mail:
            return None
        longest = min(self.clock._longest_wait, MAIL_SECONDS if self.expects_mail else math.inf)
        return min(max(due_in, 0.0), longest)

    def ending(self) -> tuple[Any, tuple[Interrupt, ...]]:
        """The flow's result and the questions that it has stopped at, or else an exception."""
        return ending_of(self)

    def outcome(self) -> Any:
        """What `invoke` gives."""
        result, interrupts = ending_of(self)
        if not interrupts:
            return result
        return (result if isinstance(result, dict) else {}) | {INTERRUPT: list(interrupts)}

    def hand_back(self) -> None:
        """From any thread: let the tasks in flight finish, start no others, and then stop."""
        self.is_handing_back = True
        self.poke()

    def abandon(self) -> None:
        self.is_abandoned = True
        self.is_poked = True
        if self.inline is not None:
            self.inline.cancel()
        if self.wake is not None:
            self.wake()

    def _take_over(self, earlier: FlowContext) -> None:
        assert self.recorder is not None and earlier.recorder is not None
        self.machine, self.learned = earlier.machine, earlier.learned
        self.machine.config = self.machine.config._replace(host=self.host)
        self.first_names, self.recorder.epoch = earlier.first_names, earlier.recorder.epoch
        self.desk.take_over(earlier.desk)

    def _inherit(self, parent: Attempt) -> None:
        outer = parent.flow
        self.clock, self.now, self.is_closing = outer.clock, outer.now, outer.is_closing
        self.is_shielded = outer.is_shielded or parent.task.is_shielded
        self.is_watched = parent.is_watched
        self.is_poked = self.is_handing_back = outer.is_handing_back and parent.task.node.is_flow

    def _meter(self, plan: Plan) -> Meter | None:
        parent = self.parent
        is_inherited = parent is not None and parent.flow.machine.meter is not None
        if plan.budget is None and not is_inherited:
            return None
        return self.effect_log.meter(self, plan.name, plan.budget)

    def _setup(self, plan: Plan) -> MachineConfig:
        options, config, parent, control = (
            self.options,
            self.config,
            self.parent,
            self.options.control,
        )
        metadata = None
        if self.codec is not None and (scalars := checkpoint_metadata(config)):
            metadata = self.codec.store(scalars, "the config")
        slots = config.get("max_concurrency", plan.max_concurrency)
        return MachineConfig(
            slots,
            config.get("recursion_limit", DEFAULT_STEP_LIMIT),
            describe,
            warn,
            None if self.recorder is None else self.recorder.ledger,
            metadata,
            "" if parent is None else f"{parent.path}/",
            options.before,
            options.after,
            None if control is None else lambda: control.drain_requested,
            () if parent is None else parent.flow.places(),
            options.durability == "exit",
            None if "max_concurrency" in config else self.needs_no_thread,
            self.host,
            ranker(self, plan, slots),
        )

    def needs_no_thread(self, task: TaskState) -> bool:
        return task.node.run is None or (self.options.is_async and task.node.arun is not None)


def is_in_a_task_call(scope: str) -> bool:
    return f"|{CALL_MARK}" in scope


def new_run_id() -> str:
    return os.urandom(6).hex()
