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
from towpath.core.superstep.rule import SuperstepRule
from towpath.runtime.interrupts.answers import as_interrupts

if TYPE_CHECKING:
    from towpath.runtime.context import FlowContext


def _questions(flow: FlowContext) -> list[Asked]:
    """Those of the waiting tasks, in the order in which a snapshot lists the tasks."""
    tasks = list(flow.machine.waiting)
    if len(tasks) > 1:
        places = flow.machine.plan.places
        tasks.sort(key=lambda it: (it.item is None, it.item, places[it.node.name]))
    return [question for task in tasks for question in task.questions]


def ending_of(flow: FlowContext) -> tuple[Any, tuple[Interrupt, ...]]:
    """The flow's result and the questions that it has stopped at, or else an exception."""
    machine = flow.machine
    if machine.status is RunStatus.SUCCEEDED:
        return _result(flow), ()
    if machine.status is RunStatus.CANCELLED:
        raise _cancelled(flow)
    if machine.status is RunStatus.NEEDS_ATTENTION:
        raise _needs_attention(flow)
    if machine.status is not RunStatus.WAITING:
        raise _error(flow)
    questions, control = _questions(flow), flow.options.control
    if flow.parent is not None:
        flow.parent.ask(questions, machine.wake_at)
    is_drained = machine.paused_for is Pause.DRAINED or not questions
    if control is not None and control.drain_reason is not None and is_drained:
        raise GraphDrained(control.drain_reason)
    if flow.parent is not None:
        raise GraphInterrupt(as_interrupts(questions))
    if flow.desk.refused is not None:
        raise flow.desk.refused
    return _result(flow), as_interrupts(questions)


def _result(flow: FlowContext) -> Any:
    rule, keys = flow.machine.rule, flow.options.output_keys
    if not isinstance(rule, SuperstepRule):
        return rule.result()
    if keys is None:
        # A graph that has written nothing gives None, but not once it has been resumed.
        holder = flow.parent
        if holder is not None and isinstance(holder.flow.machine.rule, DagRule):
            rule.shown_state = rule.state
        return rule.result()
    return rule.plan.shown(rule.output() or rule.state, keys)


def _error(flow: FlowContext) -> Exception:
    machine = flow.machine
    assert machine.failure is not None
    error = machine.error or RunFailedError(machine.failure)
    if flow.parent is not None:
        flow.parent.nested_failure = (error, machine.failure)
    if (task := machine.culprit) is not None:
        note = f"During task with name {task.node.title!r} and id {flow.id_of(task)!r}"
        notes = vars(error).setdefault("__notes__", [])
        if note not in notes:
            notes.append(note)
    return error


def _cancelled(flow: FlowContext) -> BaseException:
    if flow.parent is not None:
        return Cancelled("The run was cancelled.")
    request = flow.effect_log.state.cancellation
    who = f" by {request.by}" if request and request.by else ""
    why = f": {request.reason}" if request and request.reason else "."
    return RunCancelledError(f"Run {flow.run_id!r} was cancelled{who}{why}")


def _needs_attention(flow: FlowContext) -> NeedsAttentionError:
    effect_state, termination = flow.effect_log.state, flow.machine.termination
    records = effect_state.unresolved(termination.is_undoing)
    which = listing(f"{it.intent.name} ({it.key}): {it.status}" for it in records)
    fix = "Find out what happened, call run.resolve(key, done=...), and resume the run."
    if flow.recorder is None:
        fix = "See to that by hand. With a journal, the run could be resolved and resumed."
    error = NeedsAttentionError(f"Run {flow.run_id!r} has stopped at {which}. {fix}")
    error.__cause__ = flow.machine.error
    return error
