"""Telling a run to its streams. A chunk about finished work waits until that work is recorded."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import asdict
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any

from towpath.core.dag.rule import DagRule
from towpath.core.plan import FALLBACK, HANDLER
from towpath.core.state.questions import INTERRUPT, Interrupt
from towpath.core.status import COMPLETED, FAILED, PENDING, WAITING
from towpath.core.task import TaskState
from towpath.core.values import loaded, own_copy
from towpath.runtime.interrupts.answers import as_interrupts
from towpath.runtime.streaming.messages import tell_new_messages

if TYPE_CHECKING:
    from towpath.runtime.context import FlowContext
    from towpath.runtime.tasks.attempt import Attempt

CACHED = {"__metadata__": {"cached": True}}
_DEBUG_MODES = {"checkpoint": "checkpoints", "task": "tasks", "task_result": "tasks"}


class StreamEmitter:
    """Tells of a DAG, and is the base of those that tell of graphs and of `@task` calls."""

    def __init__(self, flow: FlowContext) -> None:
        self.flow = flow
        self.modes = frozenset().union(
            *(subscription.modes for subscription in flow.options.subscriptions)
        )
        self.tells_tasks = not self.modes.isdisjoint({"tasks", "debug"})
        self.pending: list[Callable[[], None]] = []
        self._results: dict[str, Any] = {}
        rule = flow.machine.rule
        if isinstance(rule, DagRule):
            rule.watcher = self._finished

    def emit(self, mode: str, data: Any, interrupts: Sequence[Interrupt] = ()) -> None:
        """At once, and from any thread."""
        for subscription in self.flow.options.subscriptions:
            subscription.put(self.flow.ns, mode, data, interrupts)

    def say(self, mode: str, data: Any, interrupts: Sequence[Interrupt] = ()) -> None:
        if mode in self.modes:
            self.pending.append(lambda: self.emit(mode, data, interrupts))

    def say_detail(self, kind: str, step: int, payload: Callable[[], dict[str, Any]]) -> None:
        """The payload is made after the commit, which gives checkpoints and tasks their ids."""

        def tell() -> None:
            data, now = payload(), datetime.now(UTC).isoformat()
            self.emit(_DEBUG_MODES[kind], data)
            self.emit("debug", {"step": step, "timestamp": now, "type": kind, "payload": data})

        self.pending.append(tell)

    def flush(self, starts: Sequence[TaskState]) -> None:
        """Called after each commit, with the tasks that are about to start."""
        self._starting(starts)
        pending, self.pending = self.pending, []
        for tell in pending:
            tell()

    def settled(self, attempt: Attempt) -> None:
        task = attempt.task
        interrupts = as_interrupts(task.questions) if task.status is WAITING else ()
        if task.status is WAITING and (interrupts or task.wake_at is None):
            for subscription in self.flow.options.subscriptions:
                subscription.is_held = subscription.holds_at_questions
            self._waits(interrupts)
        elif task.status is COMPLETED:
            self._completed(attempt)
        is_handled = task.status is PENDING and task.node.role == HANDLER
        has_ended = is_handled or task.status not in (FAILED, PENDING)
        if self.tells_tasks and has_ended and not attempt.was_cached:
            own = task.successor() if is_handled or task.node.role == FALLBACK else task
            ending = {
                "id": self.flow.id_of(own),
                "name": own.node.title,
                "error": None if task.status in (COMPLETED, WAITING) else attempt.error,
                "result": self._result_of(attempt) if task.status is COMPLETED else {},
                "interrupts": [asdict(interrupt) for interrupt in interrupts],
            }
            self.say_detail("task_result", self.flow.step, lambda: ending)

    def input_of(self, task: TaskState) -> Any:
        results = task.input.results
        return dict(zip(getattr(task.node, "depends_on", ()), map(own_copy, results), strict=True))

    def output_of(self, attempt: Attempt) -> Any:
        return loaded(attempt.result)

    def announce(self, task: TaskState, **more: Any) -> None:
        start = {"name": task.node.title, "input": self.input_of(task), "triggers": task.triggers}
        flow = self.flow
        self.say_detail("task", flow.step, lambda: {"id": flow.id_of(task)} | start | more)

    def _starting(self, starts: Sequence[TaskState]) -> None:
        for task in starts if self.tells_tasks else ():
            if not task.failures:
                self.announce(task)

    def _waits(self, interrupts: Sequence[Interrupt]) -> None:
        self.say("updates", {INTERRUPT: interrupts})

    def _completed(self, attempt: Attempt) -> None:
        if "messages" in self.modes:
            tell_new_messages(attempt, (), [self.output_of(attempt)])

    def _result_of(self, attempt: Attempt) -> Any:
        return self.output_of(attempt)

    def _finished(self, task: TaskState) -> None:
        if task.status is COMPLETED and not self.modes.isdisjoint({"updates", "values"}):
            result = self._results[task.label] = own_copy(task.result)
            self.say("updates", {task.node.title: result})
            if "values" in self.modes:
                self.say("values", self._results.copy())
