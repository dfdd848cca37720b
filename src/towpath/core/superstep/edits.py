"""How a person changes a state graph's course: by a `Command`, an update, or a fork."""

from collections.abc import Sequence

from towpath.core.events import StepAmended, TaskReplaced
from towpath.core.status import COMPLETED
from towpath.core.superstep.results import (
    Sent,
    StepInput,
    StepResult,
    load_sends,
    sent_task,
    stored_sends,
)
from towpath.core.superstep.rule import SuperstepRule
from towpath.core.task import TaskState


def amend(rule: SuperstepRule, result: StepResult) -> None:
    """Change the state that the present step reads, and add tasks to it. Those it has stay."""
    writes, names, sends = result.writes, result.chosen, result.sends
    plan, ledger = rule.plan, rule.machine.config.ledger
    assert ledger is not None
    state = rule.state = rule.shown_state = plan.merged(rule.state, [("the Command", writes)])
    by_edge = {task.node.name: task for task in rule.tasks if task.item is None}
    sent = [task for task in rule.tasks if task.item is not None]
    added = sorted(set(names) - by_edge.keys())
    by_edge |= {name: TaskState(plan.nodes[name], None, StepInput(state, False)) for name in added}
    for send in sends:
        sent.append(sent_task(plan.nodes[send.node], len(sent), state, send.argument, False))
    rule.tasks = [*(by_edge[name] for name in sorted(by_edge)), *sent]
    for task in rule.tasks:
        task.input = StepInput(state, len(rule.tasks) == 1, task.input.argument)
    changes = ledger.differences(state, writes)
    rule.machine.record(StepAmended(rule.step, changes, added, stored_sends(sends)))


def copy_step(rule: SuperstepRule, amendments: Sequence[StepAmended] = ()) -> None:
    """A new checkpoint like the restored one, so that its tasks run afresh."""
    assert rule.last_checkpoint is not None
    rule.check_nodes(rule.unknown)
    stored = [*rule.last_checkpoint.sends, *(send for it in amendments for send in it.sends)]
    names = [task.node.name for task in rule.tasks if task.item is None]
    rule.next_step("fork", (), names, load_sends(stored), rule.last_checkpoint.caught)
    rule.last_step += 1


def write_as(rule: SuperstepRule, stand_ins: Sequence[tuple[TaskState, object]]) -> None:
    """End the step as if only these had run. Each comes with its result as it is stored."""
    pending = {(task.node.name, task.item) for task in rule.tasks if task.status is not COMPLETED}
    for task, stored in stand_ins:
        if rule.lineage is None and (task.node.name, task.item) in pending:
            rule.machine.record(TaskReplaced(task.node.name, task.item, stored))
    rule.unknown = ()
    # One that stands in for a pending task ends that task's turn, as a step would.
    rule.edits -= any((task.node.name, task.item) in pending for task, _ in stand_ins)
    rule.end_step([task for task, _ in stand_ins], "update")


def write_in_place(rule: SuperstepRule, writes: dict[str, object], sends: Sequence[Sent]) -> None:
    """Change the state, and leave what comes next as it is."""
    rule.check_nodes(rule.unknown)
    rule.state = rule.shown_state = rule.plan.merged(rule.state, [("the update", writes)])
    names = [task.node.name for task in rule.tasks if task.item is None]
    caught = rule.last_checkpoint.caught if rule.last_checkpoint else ()
    rule.next_step("update", writes, names, sends, caught)


def clear_step(rule: SuperstepRule) -> None:
    """End the step with the tasks that have finished, and drop the others."""
    done = [task for task in rule.tasks if task.status is COMPLETED]
    due = [task.node.name for task in rule.tasks if task.item is None]
    rule.pending_joins.begun(set(due))
    rule.ran, rule.tasks, rule.unknown = due or rule.ran, [], ()
    rule.end_step(done, "update")
