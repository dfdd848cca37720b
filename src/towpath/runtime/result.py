"""What the caller of a flow gets once it has come to rest."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from towpath.common.text import listing
from towpath.core.dag.rule import DagRule
from towpath.core.errors import (
    Cancelled,
    GraphDrained,
    GraphInterrupt,
    NeedsAttentionError,
    RunCancelledError,
    RunFailedError,
)
from towpath.core.events import Asked, Pause
from towpath.core.state.questions import Interrupt
from towpath.core.status import RunStatus
from towpath.core.superstep.rule import StepRule
from towpath.runtime.interrupts.answers import as_interrupts

if TYPE_CHECKING:
    from towpath.runtime.context import Execution


def _questions(execution: Execution) -> list[Asked]:
    """Those of the waiting tasks, in the order in which a snapshot lists the tasks."""
    tasks = list(execution.machine.waiting)
    if len(tasks) > 1:
        places = execution.machine.plan.places
        tasks.sort(key=lambda it: (it.item is None, it.item, places[it.node.name]))
    return [question for task in tasks for question in task.questions]


def ending_of(execution: Execution) -> tuple[Any, tuple[Interrupt, ...]]:
    """The flow's result and the questions that it has stopped at, or else an exception."""
    machine = execution.machine
    if machine.status is RunStatus.SUCCEEDED:
        return _result(execution), ()
    if machine.status is RunStatus.CANCELLED:
        raise _cancelled(execution)
    if machine.status is RunStatus.NEEDS_ATTENTION:
        raise _needs_attention(execution)
    if machine.status is not RunStatus.WAITING:
        raise _error(execution)
    questions, control = _questions(execution), execution.call.control
    if execution.parent is not None:
        execution.parent.ask(questions, machine.wake_at)
    is_drained = machine.paused_for is Pause.DRAINED or not questions
    if control is not None and control.drain_reason is not None and is_drained:
        raise GraphDrained(control.drain_reason)
    if execution.parent is not None:
        raise GraphInterrupt(as_interrupts(questions))
    if execution.desk.refused is not None:
        raise execution.desk.refused
    return _result(execution), as_interrupts(questions)


def _result(execution: Execution) -> Any:
    rule, keys = execution.machine.rule, execution.call.output_keys
    if not isinstance(rule, StepRule):
        return rule.result()
    if keys is None:
        # A graph that has written nothing gives None, but not once it has been resumed.
        holder = execution.parent
        if holder is not None and isinstance(holder.execution.machine.rule, DagRule):
            rule.shown_state = rule.state
        return rule.result()
    return rule.plan.shown(rule.output() or rule.state, keys)


def _error(execution: Execution) -> Exception:
    machine = execution.machine
    assert machine.failure is not None
    error = machine.error or RunFailedError(machine.failure)
    if execution.parent is not None:
        execution.parent.nested_failure = (error, machine.failure)
    if (task := machine.culprit) is not None:
        note = f"During task with name {task.node.title!r} and id {execution.id_of(task)!r}"
        notes = vars(error).setdefault("__notes__", [])
        if note not in notes:
            notes.append(note)
    return error


def _cancelled(execution: Execution) -> BaseException:
    if execution.parent is not None:
        return Cancelled("The run was cancelled.")
    request = execution.clerk.book.cancellation
    who = f" by {request.by}" if request and request.by else ""
    why = f": {request.reason}" if request and request.reason else "."
    return RunCancelledError(f"Run {execution.run_id!r} was cancelled{who}{why}")


def _needs_attention(execution: Execution) -> NeedsAttentionError:
    book, ending = execution.clerk.book, execution.machine.ending
    records = book.loose_ends(ending.is_undoing)
    which = listing(f"{it.intent.name} ({it.key}): {it.status}" for it in records)
    fix = "Find out what happened, call run.resolve(key, done=...), and resume the run."
    if execution.recorder is None:
        fix = "See to that by hand. With a journal, the run could be resolved and resumed."
    error = NeedsAttentionError(f"Run {execution.run_id!r} has stopped at {which}. {fix}")
    error.__cause__ = execution.machine.error
    return error
