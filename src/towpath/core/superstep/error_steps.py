"""How a state graph leaves its course: along an error edge, or to clean up after a cancel."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from towpath.core.config import MachineConfig
from towpath.core.errors import RunCancelledError
from towpath.core.events import Caught, RoutedFailure
from towpath.core.policies.error_edges import targets_on_cancel
from towpath.core.status import COMPLETED, RunStatus
from towpath.core.superstep.joins import PendingJoins
from towpath.core.superstep.results import StepResult
from towpath.core.task import TaskState

if TYPE_CHECKING:
    from towpath.core.superstep.rule import SuperstepRule

CANCEL = "cancel"
"""The source of the checkpoints before and after the step that cleans up."""


def divert(task: TaskState) -> bool:
    """Whether an error edge takes over from a task that has given up. It then writes nothing."""
    if task.routed is not None:
        task.result = StepResult({}, (task.routed,))
    return task.routed is not None


def mark_handlers(tasks: Sequence[TaskState], caught: Sequence[RoutedFailure], source: str) -> None:
    """Of several failures that lead to one node, it is told of the first."""
    by_target = dict(reversed(caught))
    for task in tasks if by_target else ():
        if task.item is None and task.node.name in by_target:
            task.caught, task.cleans_up = by_target[task.node.name], source == CANCEL


def as_stored(routed: RoutedFailure, config: MachineConfig) -> RoutedFailure:
    """Return the failure with its exception encoded, as a checkpoint holds it."""
    if not isinstance(error := routed.caught.error, Exception):
        return routed
    return routed._replace(caught=routed.caught._replace(error=config.encode_error(error)))


def clean_up(rule: SuperstepRule) -> None:
    """All tasks have settled after a cancel. One more step may run, and no edge leads from it."""
    machine, tasks = rule.machine, rule.tasks
    has_cleaned = any(task.cleans_up for task in tasks)
    caught: list[RoutedFailure] = []
    for task in (task for task in tasks if task.status is not COMPLETED):
        if has_cleaned:
            machine.config.warn(f"Cleaning up after the cancel failed: {task.failure}")
            continue
        error = RunCancelledError("The run was cancelled.")
        cause = Caught(task.node.name, machine.config.describe(error, machine.path_of(task)), error)
        caught += [
            RoutedFailure(it, cause)
            for it in targets_on_cancel((task.main or task.node).error_edges)
        ]
    if caught or has_cleaned:
        _keep_writes(rule, caught)
    if not caught:
        machine.termination.end(RunStatus.CANCELLED)
    for task in rule.tasks if caught else ():
        machine.offer(task)


def _keep_writes(rule: SuperstepRule, caught: Sequence[RoutedFailure]) -> None:
    done = [(task.node.name, task.result.writes) for task in rule.tasks if task.status is COMPLETED]
    try:
        rule.state = rule.shown_state = rule.plan.merged(rule.state, done)
    except Exception as error:
        rule.machine.config.warn(
            f"The writes of the cancelled run's last step are dropped: {error}"
        )
        done = []
    written = {key: None for _, writes in done for key in writes}
    rule.pending_joins, rule.input = PendingJoins(rule.plan), None
    rule.next_step(CANCEL, written, sorted({target for target, _ in caught}), (), caught)
    for watcher in rule.machine.watchers:
        watcher.step_ended(written, rule.last_checkpoint)
