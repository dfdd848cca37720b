"""One flow being run: its machine, and all that the two drivers do alike."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from random import SystemRandom
from typing import TYPE_CHECKING, Any

from towpath.core.commands import INTERRUPT, Interrupt
from towpath.core.errors import (
    GraphBubbleUp,
    GraphDrained,
    GraphInterrupt,
    RunFailedError,
)
from towpath.core.events import Asked, Pause, Place, TaskAsked
from towpath.core.machine import Machine
from towpath.core.plan import Plan
from towpath.core.rule import Setup
from towpath.core.status import RunStatus
from towpath.core.step_rule import StepRule
from towpath.core.task import TaskState
from towpath.execution.attempt import Attempt
from towpath.execution.call import Call
from towpath.execution.config import DEFAULT_STEP_LIMIT, checkpoint_metadata
from towpath.execution.desk import Desk, as_interrupts
from towpath.execution.reports import describe, warn
from towpath.execution.task_config import context_for_tasks
from towpath.journal.steps import checkpoint_id, task_id

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

    from towpath.execution.narrator import Narrator
    from towpath.execution.recorder import Recorder

# Not the shared generator: a retry must not disturb, or depend on, a seed that the user has set.
_chance = SystemRandom().random

MAIL_SECONDS = 0.1
CALL_MARK = "@"
"""Begins the part of a scope that stands for a `@task` call, which a stream does not show."""


class Abandoned(BaseException):
    """Unwinds a nested flow whose task has been cancelled. `except Exception` lets it pass."""


class Execution:
    loop: AbstractEventLoop | None = None  # The async driver's.
    inline: Attempt | None = None  # The last attempt that the driver ran by itself.
    wake: Callable[[], None] | None = None
    narrator: Narrator | None = None
    new_attempt: type[Attempt] = Attempt
    is_abandoned = False
    expects_mail = False  # It has open questions, which others may answer while it runs.
    _mail_due = 0.0

    def __init__(
        self, plan: Plan, call: Call, recorder: Recorder | None = None, run_id: str = ""
    ) -> None:
        self.call = call
        self.config = call.config
        self.parent = call.parent
        self.recorder = recorder
        self.codec = None if recorder is None else recorder.codec
        self.context = context_for_tasks()
        self._run_id = run_id
        self.machine = Machine(plan, self._setup(plan))
        if call.trace is not None:
            from towpath.execution.tracing import TracedAttempt

            self.new_attempt = TracedAttempt
        if call.taps or call.trace is not None:
            self.narrator = call.narrator(self)
        if self.parent is not None:
            self.parent.on_cancel(self.abandon)

    @property
    def run_id(self) -> str:
        if self.parent is not None:
            return self.parent.execution.run_id
        return self._run_id or str(vars(self).setdefault("_made_id", new_run_id()))

    @property
    def desk(self) -> Desk:
        if self.parent is not None:
            return self.parent.execution.desk
        desk: Desk = vars(self).get("_desk") or vars(self).setdefault("_desk", Desk(self))
        return desk

    @property
    def is_task_call(self) -> bool:
        return self.call.scope.rpartition("|")[2].startswith(CALL_MARK)

    @property
    def ns(self) -> tuple[str, ...]:
        """Its namespace in a stream."""
        if self.parent is None:
            return ()
        if self.is_task_call:
            return self.parent.execution.ns
        return tuple(it for it in self.call.scope.split("|") if not it.startswith(CALL_MARK))

    @property
    def step(self) -> int:
        """The step that its tasks belong to. A DAG has that of the task around it."""
        if isinstance(self.machine.rule, StepRule):
            return self.machine.rule.step + 1
        return 0 if self.parent is None else self.parent.execution.step

    def id_of(self, task: TaskState) -> str:
        if self.recorder is not None:
            return task_id(self.recorder.reader.thread, self.recorder.epoch, task.label)
        return task_id(self.call.scope or self.run_id, self.step, task.label)

    def places(self) -> list[Place]:
        """Where each recorded flow stands, from the run's own down to this one."""
        outer = [] if self.parent is None else self.parent.execution.places()
        recorder = self.recorder
        return outer if recorder is None else [*outer, (recorder.scope, recorder.epoch)]

    def checkpoint_map(self) -> dict[str, str]:
        thread = self.run_id if self.recorder is None else self.recorder.reader.thread
        places = self.places() or [("", self.step + 1)]
        return {scope: checkpoint_id(thread, seq) for scope, seq in places}

    def commit(self) -> None:
        assert self.recorder is not None
        self.recorder.commit(self.machine, self.call)

    def halt(self, error: Exception) -> None:
        """Stop the run at its next commit and leave it resumable, since no task is at fault."""
        assert self.recorder is not None
        self.recorder.writer.refuse(error)

    def settle(self, attempt: Attempt) -> None:
        """Tell the machine how an attempt ended."""
        attempt.is_over = True
        if attempt.error is None and attempt.asked is None:
            self.machine.complete(attempt.task, attempt.result, attempt.stored, attempt.seconds)
        elif (questions := self._questions_of(attempt)) is not None:
            self.machine.wait(attempt.task, questions, attempt.seconds)
            attempt.cancel()  # Flows that it has left running go on when it is woken.
            if self.parent is None:
                task = attempt.task
                self.desk.questions.add(TaskAsked(task.node.name, task.item, 0, questions))
                self.expects_mail = self.recorder is not None
                if not self.desk.unread.isdisjoint(id for id, _, _ in questions):
                    self._mail_due = 0.0
        else:
            self._fail(attempt)
        if self.narrator is not None:
            self.narrator.settled(attempt)

    def wake_due(self, is_resuming: bool = False) -> None:
        """Wake the tasks that have an answer or, on a resume, that wait for none."""
        machine, questions = self.machine, self.desk.questions
        wakes_all = is_resuming and self.call.asks_again and isinstance(machine.rule, StepRule)
        for task in list(machine.waiting) if machine.active else ():
            is_answered = any(questions.is_closed(id) for id, _, _ in task.questions)
            if wakes_all or is_answered or (is_resuming and not task.questions):
                machine.wake(task)
        if self.parent is None and self.recorder is not None:
            self.expects_mail = bool(machine.waiting or questions.open())

    def read_mail(self) -> None:
        if time.monotonic() >= self._mail_due:
            self._mail_due = time.monotonic() + MAIL_SECONDS / 2
            self.desk.read_mail()
            self.wake_due()

    def seconds_to_wake(self) -> float | None:
        wake_at = self.machine.wake_at
        # Waits are short, so that a laptop that slept or a clock that was set is noticed.
        longest = MAIL_SECONDS if self.expects_mail else 60.0
        if wake_at is None:
            return longest if self.expects_mail else None
        return min(max(wake_at - time.time(), 0.0), longest)

    def questions(self) -> list[Asked]:
        """Those of the waiting tasks, in the order in which a snapshot lists the tasks."""
        tasks = list(self.machine.waiting)
        if len(tasks) > 1:
            places = {name: place for place, name in enumerate(self.machine.plan.nodes)}
            tasks.sort(key=lambda it: (it.item is None, it.item, places[it.node.name]))
        return [question for task in tasks for question in task.questions]

    def ending(self) -> tuple[Any, tuple[Interrupt, ...]]:
        """The flow's result and the questions that it has stopped at, or else an exception."""
        machine = self.machine
        if machine.status is RunStatus.SUCCEEDED:
            return self._result(), ()
        if machine.status is not RunStatus.WAITING:
            raise self._error()
        questions, control = self.questions(), self.call.control
        if self.parent is not None:
            self.parent.ask(questions)
        is_drained = machine.paused_for is Pause.DRAINED or not questions
        if control is not None and control.drain_reason is not None and is_drained:
            raise GraphDrained(control.drain_reason)
        if self.parent is not None:
            raise GraphInterrupt(as_interrupts(questions))
        if self.desk.refused is not None:
            raise self.desk.refused
        return self._result(), as_interrupts(questions)

    def outcome(self) -> Any:
        """What `invoke` gives."""
        result, interrupts = self.ending()
        if not interrupts:
            return result
        return (result if isinstance(result, dict) else {}) | {INTERRUPT: list(interrupts)}

    def abandon(self) -> None:
        self.is_abandoned = True
        if self.inline is not None:
            self.inline.cancel()
        if self.wake is not None:
            self.wake()

    def _setup(self, plan: Plan) -> Setup:
        call, config, parent, control = self.call, self.config, self.parent, self.call.control
        metadata = None
        if self.codec is not None and (scalars := checkpoint_metadata(config)):
            metadata = self.codec.store(scalars, "the config")
        return Setup(
            config.get("max_concurrency", plan.max_concurrency),
            config.get("recursion_limit", DEFAULT_STEP_LIMIT),
            describe,
            warn,
            None if self.recorder is None else self.recorder.ledger,
            metadata,
            "" if parent is None else f"{parent.path}/",
            call.before,
            call.after,
            None if control is None else lambda: control.drain_requested,
            () if parent is None else parent.execution.places(),
            call.durability == "exit",
            None if "max_concurrency" in config else self.needs_no_thread,
        )

    def needs_no_thread(self, task: TaskState) -> bool:
        return task.node.run is None or (self.call.is_async and task.node.arun is not None)

    def _questions_of(self, attempt: Attempt) -> list[Asked] | None:
        """None unless the attempt has paused."""
        error = attempt.error
        if isinstance(error, BaseExceptionGroup):
            error = error.split(GraphBubbleUp)[1]
        if isinstance(error, GraphInterrupt):
            # Of several calls that have asked side by side, only the one that stopped it is heard.
            known = {asked[0]: asked for each in attempt.asked or () for asked in each}
            keep, path = self.desk.keep, attempt.path
            return [
                known.get(it.id) or (it.id, path, keep((it.value, it.response_schema, False), path))
                for it in error.args[0]
            ]
        is_caught = error is None or isinstance(error, GraphDrained)
        return list(attempt.asked[0]) if attempt.asked is not None and is_caught else None

    def _fail(self, attempt: Attempt) -> None:
        error = attempt.error
        if isinstance(error, BaseExceptionGroup):
            error = error.split(GraphInterrupt)[1]
        assert error is not None
        if not isinstance(error, Exception):
            from towpath.execution.loops import own_cancellation

            failed = None if attempt.is_cancelled else own_cancellation(error, self.loop)
            if failed is None:
                raise error  # Such as Ctrl-C: the task has not failed, the run is being stopped.
            error = failed
        nested = attempt.nested_failure
        failure = nested[1] if nested and nested[0] is error else describe(error, attempt.path)
        self.machine.fail(attempt.task, error, failure, attempt.seconds, time.time(), _chance())

    def _result(self) -> Any:
        rule, keys = self.machine.rule, self.call.output_keys
        if keys is None or not isinstance(rule, StepRule):
            return rule.result()
        return rule.plan.shown(rule.output() or rule.state, keys)

    def _error(self) -> Exception:
        machine = self.machine
        assert machine.failure is not None
        error = machine.error or RunFailedError(machine.failure)
        if self.parent is not None:
            self.parent.nested_failure = (error, machine.failure)
        if (task := machine.culprit) is not None:
            note = f"During task with name {task.node.title!r} and id {self.id_of(task)!r}"
            notes = vars(error).setdefault("__notes__", [])
            if note not in notes:
                notes.append(note)
        return error


def new_run_id() -> str:
    return os.urandom(6).hex()
