"""A thread's checkpoints in LangGraph's form."""

from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any

from towpath.core.events import Checkpoint, TaskCompleted, TaskFailed, TaskRenewed
from towpath.core.names import label
from towpath.core.step_plan import StepPlan
from towpath.core.values import shallow_copy
from towpath.graph.types import PregelTask, StateSnapshot
from towpath.journal.base import END_OF_THREAD, ROOT
from towpath.journal.reader import ThreadReader
from towpath.journal.steps import History, Step, checkpoint_id, checkpoint_seq, task_id

TaskKey = tuple[str, int | None]

_PULL, _PUSH = "__pregel_pull", "__pregel_push"


def snapshots(
    plan: StepPlan, reader: ThreadReader, before: int, filter: dict[str, Any]
) -> Iterator[StateSnapshot]:
    """The checkpoints before that event, newest first."""
    history = History(reader.backwards(ROOT, 1, before - 1))
    for step in history:
        metadata = _metadata(step)
        if all(metadata.get(key) == value for key, value in filter.items()):
            yield _snapshot(plan, reader.thread, history, step)


def latest_snapshot(plan: StepPlan, reader: ThreadReader) -> StateSnapshot | None:
    """In a step that has not ended, this shows the writes of the tasks that have."""
    snapshot = next(snapshots(plan, reader, END_OF_THREAD, {}), None)
    if snapshot is None:
        return None
    values = snapshot.values
    in_order = sorted(snapshot.tasks, key=lambda task: (task.path[0] != _PULL, task.path[1]))
    for task in in_order:
        values = plan.applied(values, task.result or {}, shallow_copy)
    unfinished = tuple(task.name for task in snapshot.tasks if task.result is None)
    return snapshot._replace(values=values, next=unfinished)


def snapshot_at(plan: StepPlan, reader: ThreadReader, id: object) -> StateSnapshot | None:
    seq = checkpoint_seq(reader.thread, id)
    if seq is None:
        return None
    # What became of its tasks is told by the events up to the next checkpoint.
    later = (it.seq for it in reader.after(ROOT, seq) if isinstance(it.event, Checkpoint))
    snapshot = next(snapshots(plan, reader, next(later, END_OF_THREAD), {}), None)
    return snapshot if snapshot and snapshot.config["configurable"]["checkpoint_id"] == id else None


def _snapshot(plan: StepPlan, thread: str, history: History, step: Step) -> StateSnapshot:
    tasks, parent = _tasks(plan, thread, step), history.parent()
    return StateSnapshot(
        values=plan.in_order(history.state()),
        next=tuple(task.name for task in tasks),
        config=_config(thread, step),
        metadata=_metadata(step),
        created_at=datetime.fromtimestamp(step.at, UTC).isoformat(),
        parent_config=None if parent is None else _config(thread, parent),
        tasks=tasks,
        interrupts=(),
    )


def _tasks(plan: StepPlan, thread: str, step: Step) -> tuple[PregelTask, ...]:
    results: dict[TaskKey, dict[str, Any]] = {}
    errors: dict[TaskKey, str] = {}
    for event in step.events:
        if isinstance(event, TaskCompleted):
            results[event.name, event.item] = {k: it.load() for k, it in event.result[0].items()}
        if isinstance(event, TaskFailed) and event.retry_at is None:
            errors[event.name, event.item] = f"{event.failure.type}({event.failure.message!r})"
        elif isinstance(event, TaskRenewed):
            errors.pop((event.name, event.item), None)
    names = step.checkpoint.next
    if len(names) > 1:  # LangGraph lists them in the order in which they were added.
        places = {name: place for place, name in enumerate(plan.nodes)}
        names = sorted(names, key=lambda name: places.get(name, len(places)))
    keys: list[TaskKey] = [(name, item) for item, (name, _) in enumerate(step.checkpoint.sends)]
    keys += [(name, None) for name in names]
    return tuple(
        PregelTask(
            id=task_id(thread, step.seq, label(name, item)),
            name=name,
            path=(_PULL, name) if item is None else (_PUSH, item, False),
            error=errors.get((name, item)),
            result=results.get((name, item)),
        )
        for name, item in keys
    )


def _config(thread: str, step: Step) -> dict[str, Any]:
    id = checkpoint_id(thread, step.seq)
    return {"configurable": {"thread_id": thread, "checkpoint_ns": ROOT, "checkpoint_id": id}}


def _metadata(step: Step) -> dict[str, Any]:
    checkpoint = step.checkpoint
    own = {"source": checkpoint.source, "step": checkpoint.step, "parents": {}}
    return own if checkpoint.metadata is None else own | checkpoint.metadata.load() | own
