"""A thread's checkpoints in LangGraph's form."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from towpath.core.events import (
    Checkpoint,
    CheckpointRef,
    RunEnded,
    RunNeedsAttention,
    RunPaused,
    RunStopped,
    TaskAsked,
    TaskCompleted,
    TaskFailed,
    TaskRenewed,
    TaskReplaced,
)
from towpath.core.plan import HANDLER
from towpath.core.state.questions import Interrupt
from towpath.core.superstep.commands import Several
from towpath.core.superstep.plan import SuperstepPlan
from towpath.core.superstep.results import load_writes
from towpath.core.task import label, pregel_path
from towpath.core.values import shallow_copy
from towpath.graph.types import PregelTask, StateSnapshot
from towpath.journal.log.reader import ThreadReader
from towpath.journal.protocols import END_OF_THREAD
from towpath.journal.state.history import (
    CheckpointRecord,
    History,
    checkpoint_id,
    checkpoint_seq,
    task_id,
)
from towpath.runtime.interrupts.answers import as_interrupts
from towpath.runtime.tasks.attempt import scope_in

TaskKey = tuple[str, int | None]


class Metadata(dict[str, Any]):
    """It also answers for "created_at", which programs look for here."""

    created_at: str

    def __missing__(self, key: str) -> str:
        if key != "created_at":
            raise KeyError(key)
        return self.created_at


@dataclass
class Snapshots:
    """Of one scope. `inner` gives a task's `state`, from its node and its own scope."""

    reader: ThreadReader
    scope: str
    plan: SuperstepPlan | None = None
    inner: Callable[[str, str], Any] = lambda name, scope: None

    def newest_first(
        self, before: int = END_OF_THREAD, filter: Mapping[str, Any] | None = None
    ) -> Iterator[StateSnapshot]:
        history = History(self.reader, self.scope, before - 1)
        for place, step in enumerate(history):
            if not _is_listed(step) and (place or before != END_OF_THREAD):
                continue
            metadata = metadata_of(self.reader.thread, step.checkpoint)
            if all(metadata.get(key) == value for key, value in (filter or {}).items()):
                yield self._snapshot(history, step, is_latest=False)

    def latest(self) -> StateSnapshot | None:
        """In a step that has not ended, this shows the writes of the tasks that have."""
        history = History(self.reader, self.scope)
        step = history.newest()
        return None if step is None else self._snapshot(history, step, is_latest=True)

    def at(self, id: object) -> StateSnapshot | None:
        seq = checkpoint_seq(self.reader.thread, id)
        history = None if seq is None else History.back_from(self.reader, self.scope, seq)
        step = None if history is None else history.newest()
        return None if history is None or step is None else self._snapshot(history, step, False)

    def _snapshot(self, history: History, step: CheckpointRecord, is_latest: bool) -> StateSnapshot:
        thread, checkpoint, plan = self.reader.thread, step.checkpoint, self.plan
        fates = _Fates(step)
        keys = self._task_keys(step, is_latest)
        tasks = tuple(self._task(step, key, fates, is_latest) for key in keys)
        values = history.state()
        if plan is not None:
            values = {key: empty() for key, empty in plan.empties.items()} | values
            for key in sorted(
                keys if is_latest else (), key=lambda it: (it[1] is not None, it[::-1])
            ):
                values = plan.applied(values, fates.writes(key) or {}, shallow_copy)
            values = plan.shown(plan.in_order(values))
        metadata = metadata_of(thread, checkpoint)
        metadata.created_at = datetime.fromtimestamp(step.at, UTC).isoformat()
        parent = _parent_seq(history, checkpoint)
        return StateSnapshot(
            values=values,
            next=tuple(key[0] for key in keys if not (is_latest and key in fates.results)),
            config=config_of(thread, (self.scope, step.seq), checkpoint.within),
            metadata=metadata,
            created_at=metadata.created_at,
            parent_config=config_of(thread, (self.scope, parent), checkpoint.within)
            if parent
            else None,
            tasks=tasks,
            interrupts=tuple(interrupt for task in tasks for interrupt in task.interrupts),
        )

    def _task_keys(self, step: CheckpointRecord, is_latest: bool) -> list[TaskKey]:
        sources = [step.checkpoint, *(step.amendments if is_latest else ())]
        names = [name for source in sources for name in source.next]
        sends = [name for source in sources for name, _ in source.sends]
        return listed_order(self.plan, names, sends)

    def _task(
        self, step: CheckpointRecord, key: TaskKey, fates: "_Fates", is_latest: bool
    ) -> PregelTask:
        name, first = key[0], fates.first_names.get(key[0], key[0])
        id = task_id(self.reader.thread, step.seq, label(first, key[1]))
        writes = fates.writes(key)
        result = None if writes is None else shown_result(writes)
        if writes is not None and self.plan is not None and self.plan.sole_key is not None:
            result = writes.get(self.plan.sole_key)
        result = None if key in fates.handled else result
        interrupts = () if is_latest and writes is not None else fates.interrupts(key)
        state = self.inner(name, scope_in(self.scope, first, id))
        return PregelTask(
            id, name, pregel_path(*key), fates.errors.get(key), interrupts, state, result
        )


class _Fates:
    """What has become of a step's tasks."""

    def __init__(self, step: CheckpointRecord) -> None:
        self.results: dict[TaskKey, Any] = {}
        self.errors: dict[TaskKey, str] = {}
        self.handled: set[TaskKey] = set()  # Their error stands, and their writes are a handler's.
        self.first_names = step.first_names
        self._asked: dict[TaskKey, TaskAsked] = {}
        for event in step.events:
            if isinstance(event, TaskCompleted | TaskReplaced):
                self.results[event.name, event.item] = event.result
            elif isinstance(event, TaskRenewed):
                self.handled.discard((event.name, event.item))
            elif isinstance(event, TaskAsked):
                self._asked[event.name, event.item] = event
                if (event.name, event.item) not in self.handled:
                    self.errors.pop((event.name, event.item), None)
            elif isinstance(event, TaskFailed) and (
                event.retry_at is None or event.role == HANDLER
            ):
                if (event.name, event.item) in self.handled:
                    continue
                if event.role:
                    self.handled.add((event.name, event.item))
                self.errors[event.name, event.item] = event.failure._repr or str(event.failure)

    def writes(self, key: TaskKey) -> dict[str, Any] | None:
        return load_writes(self.results[key][0]) if key in self.results else None

    def interrupts(self, key: TaskKey) -> tuple[Interrupt, ...]:
        return as_interrupts(self._asked[key].questions) if key in self._asked else ()


def listed_order(
    plan: SuperstepPlan | None, names: Sequence[str], sends: Sequence[str]
) -> list[TaskKey]:
    """As LangGraph lists tasks: Sends, and then nodes in the order in which they were added."""
    if plan is not None and len(names) > 1:
        names = sorted(names, key=lambda name: plan.places.get(name, len(plan.places)))
    return [*((name, item) for item, name in enumerate(sends)), *((name, None) for name in names)]


def shown_result(writes: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: {"$writes": it.values} if type(it) is Several else it for key, it in writes.items()
    }


def config_of(
    thread: str, place: CheckpointRef, within: Sequence[CheckpointRef] = ()
) -> dict[str, Any]:
    scope, seq = place
    id = checkpoint_id(thread, seq)
    configurable: dict[str, Any] = {
        "thread_id": thread,
        "checkpoint_ns": scope,
        "checkpoint_id": id,
    }
    if within:
        configurable["checkpoint_map"] = _ids(thread, [*within, place])
    return {"configurable": configurable}


def metadata_of(thread: str, checkpoint: Checkpoint) -> Metadata:
    parents = _ids(thread, checkpoint.within)
    own = {"source": checkpoint.source, "step": checkpoint.step, "parents": parents}
    return Metadata(own if checkpoint.metadata is None else own | checkpoint.metadata.load() | own)


def _ids(thread: str, places: Sequence[CheckpointRef]) -> dict[str, str]:
    return {scope: checkpoint_id(thread, seq) for scope, seq in places}


def _is_listed(step: CheckpointRecord) -> bool:
    endings = (RunEnded, RunNeedsAttention, RunPaused, RunStopped)
    return not step.checkpoint.is_transient or any(type(it) in endings for it in step.events)


def _parent_seq(history: History, checkpoint: Checkpoint) -> int:
    if checkpoint.parent is not None:
        return checkpoint.parent
    for step in history.older():
        if _is_listed(step):
            return step.seq
        if step.checkpoint.parent is not None:
            return step.checkpoint.parent
    return 0
