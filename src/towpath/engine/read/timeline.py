"""A run's stored events, folded into its tasks and told as public events."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import Any, NamedTuple

from towpath.core import events as stored
from towpath.core.dag.plan import DagPlan
from towpath.core.events import EffectLogEvent
from towpath.core.state.effects import EffectState
from towpath.core.status import SETTLED, RunStatus, TaskStatus
from towpath.core.superstep.commands import START
from towpath.core.task import label
from towpath.engine.read.effect_events import tell
from towpath.engine.records import AttemptInfo, Event, TaskInfo
from towpath.journal.log.entries import Recorded
from towpath.journal.protocols import ROOT, effect_log_scope, is_reserved
from towpath.journal.state.deltas import SET
from towpath.journal.state.history import checkpoint_id
from towpath.system.clock import moment


@dataclass(slots=True, eq=False)
class Branch:
    """A task with what is inside it: its items, or the tasks of the flows nested in it."""

    task: TaskInfo
    parent: "Branch | None" = None
    flow: "FlowRun | None" = None
    key: tuple[str, int | None] = ("", None)  # Its node and its item, in that flow.
    number: int = -1  # Its place in `Timeline.branches`.
    checkpoint: int = 0  # In a graph, the one that it follows.
    starts: list[int] = field(default_factory=list)  # The events that began its attempts.
    completion: int | None = None  # The event that has its result.
    children: "list[Branch]" = field(default_factory=list)
    read: tuple[int, str] | None = None  # The state version and digest of its last attempt.
    role: str | None = None  # The stand-in that has taken over.


@dataclass(slots=True, eq=False)
class FlowRun:
    """The run's own flow, or one call of a nested one."""

    holder: Branch
    prefix: str
    scope: str
    is_dag: bool
    shape: dict[str, Any]
    version: int = 0
    checkpoint: int = 0
    current: dict[tuple[str, int | None], Branch] = field(default_factory=dict)
    own: list[Branch] = field(default_factory=list)  # Of every step. Its holder may have others.


class Stop(NamedTuple):
    """A checkpoint of the run's own graph."""

    seq: int
    step: int
    source: str
    at: datetime
    next: Sequence[str]


class Timeline:
    def __init__(self, run_id: str, thread: str) -> None:
        self.root = Branch(TaskInfo(name=""))
        self.by_name: dict[str, Branch] = {}
        self.branches: list[Branch] = []
        self.flows: dict[str, FlowRun] = {}  # By scope.
        self.stops: list[Stop] = []
        self.started_by: str | None = None
        self.settings: dict[str, Any] = {}  # Such as the schedule, or the run that it is a fork of.
        self._run_id = run_id
        self._thread = thread
        self._asked_by: dict[str, str] = {}
        self._effect_state = EffectState()

    def tasks(self) -> list[TaskInfo]:
        return [branch.task for branch in descendants(self.root) if is_shown(branch.task)]

    def add(self, recorded: Recorded) -> Event | None:
        """None for an event that is of no interest to a reader."""
        seq, entry, event = recorded
        at = moment(entry.at)
        if is_reserved(entry.scope):
            if entry.scope != effect_log_scope(self._run_id) or not isinstance(
                event, EffectLogEvent
            ):
                return None
            if (told := tell(self._effect_state, event)) is None:
                return None
            return Event(seq=seq, run=self._run_id, kind=_kind(event), at=at, **told)
        if isinstance(event, stored.RunStarted):
            self._open_flow(entry.scope, event)
        flow = self.flows.get(entry.scope)
        if flow is None:  # A subgraph of an earlier run, whose state has been edited or copied.
            return None
        kind = _kind(event)
        fields: dict[str, Any] | None
        if isinstance(event, stored.TaskEvent):
            fields = self._task_event(flow, event, seq, at, entry.checksum)
        elif isinstance(event, stored.QuestionEvent):
            fields = self._question_event(event)
        elif isinstance(event, stored.Checkpoint | stored.StepAmended):
            fields = self._step_event(flow, event, seq, at)
        else:
            fields = self._flow_event(flow, event) | {"task": flow.holder.task.name or None}
            kind = kind if entry.scope == ROOT else kind.replace("run_", "flow_")
        if fields is None:
            return None
        return Event(seq=seq, run=self._run_id, kind=kind, at=at, **fields)

    def _open_flow(self, scope: str, event: stored.RunStarted) -> None:
        holder = self.root if scope == ROOT else self.by_name.get(event.path)
        if holder is None:
            return
        if scope == ROOT:
            self.started_by, self.settings = event.by, event.settings.load()
        prefix = "" if scope == ROOT else f"{event.path}/"
        flow = self.flows[scope] = FlowRun(
            holder, prefix, scope, event.rule == DagPlan.rule_name, event.shape.load()
        )
        for name in flow.shape["tasks"] if flow.is_dag else ():
            self._branch(flow, name, None)

    def _flow_event(self, flow: FlowRun, event: stored.Event) -> dict[str, Any]:
        fields: dict[str, Any] = {"outcome": stored.run_status_after(event)}
        match event:
            case stored.RunStarted():
                fields |= {"detail": event.flow, "by": event.by}
            case stored.RunRetried():
                fields["by"] = event.by
            case stored.RunStopped() | stored.RunPaused():
                fields["detail"] = event.reason
            case stored.HistoryPruned():
                flow.holder.children.clear()
                flow.current, flow.own, self.stops = {}, [], []
            case stored.RunMigrated():
                self._migrate(flow, event)
                renamed = (f"{old} is now {new}" for old, new in event.renamed.items())
                version = [] if event.version is None else [f"to version {event.version}"]
                fields |= {"by": event.by, "detail": ", ".join([*version, *renamed])}
                fields["_changes"] = {name: (SET, it) for name, it in event.results.items()}
            case stored.RunEnded() | stored.RunCompensating():
                fields["error"] = event.failure
                # Also what a nested flow of any step has recorded while it was being stopped.
                inside = [it for branch in flow.own for it in descendants(branch)]
                why = "was cancelled" if event.failure is None else "has failed"
                if getattr(event, "status", None) is RunStatus.SUCCEEDED:
                    why = "has ended without it"
                _cut_short([*flow.current.values(), *inside], f"the run {why}")
        return fields

    def _migrate(self, flow: FlowRun, event: stored.RunMigrated) -> None:
        """Tasks that have not ended go on under their new names, and so do those inside them."""
        names, flow.shape = event.renamed, event.shape.load()
        before, flow.current, moved = flow.current, {}, set[Branch]()
        for (name, item), branch in before.items():
            branch.key = names.get(name, name), item
            flow.current[branch.key] = branch
            if name in names and (item is None or not flow.is_dag):
                old, new = flow.prefix + name, flow.prefix + names[name]
                for each in (branch, *descendants(branch)):
                    each.task.name = new + each.task.name.removeprefix(old)
                    self.by_name[each.task.name] = each
                    moved.add(each)
        for nested in (it for it in self.flows.values() if it.holder in moved):
            nested.prefix = f"{nested.holder.task.name}/"
        if flow.is_dag:
            tasks = flow.shape["tasks"]
            gone = {flow.current.pop(key) for key in list(flow.current) if key[0] not in tasks}
            flow.holder.children[:] = [it for it in flow.holder.children if it not in gone]
            for name in tasks:
                self._branch(flow, name, None)

    def _step_event(
        self, flow: FlowRun, event: stored.Checkpoint | stored.StepAmended, seq: int, at: datetime
    ) -> dict[str, Any] | None:
        fields: dict[str, Any] = {"task": flow.holder.task.name or None, "_changes": event.changes}
        if isinstance(event, stored.Checkpoint):
            if event.source != "loop":
                _cut_short(flow.current.values(), f"the {event.source} took its place")
            for branch in flow.current.values():  # One may have left by an error edge.
                _cut_short(descendants(branch), "its step ended without it")
            flow.current, flow.checkpoint = {}, seq
            if flow.scope == ROOT:
                following = dict.fromkeys([*event.next, *(name for name, _ in event.sends)])
                self.stops.append(Stop(seq, event.step, event.source, at, [*following]))
            fields["checkpoint"] = checkpoint_id(self._thread, seq)
            source = "" if event.source == "loop" else f" ({event.source})"
            fields["detail"] = f"step {event.step}{source}"
            if event.whole:
                fields["_changes"] = {
                    k: it for k, it in event.changes.items() if k in event.written
                }
        elif event.is_copied:
            return None
        flow.version, sent = event.step, sum(item is not None for _, item in flow.current)
        for name in event.next:
            self._branch(flow, name, None)
        for item, (name, _) in enumerate(event.sends, sent):
            self._branch(flow, name, item)
        return fields | {"state_version": event.step}

    def _question_event(self, event: stored.QuestionEvent) -> dict[str, Any]:
        fields = {"question": event.id, "task": self._asked_by.get(event.id)}
        if isinstance(event, stored.QuestionAnswered):
            return fields | {"by": event.by, "_changes": {"answer": (SET, event.value)}}
        return fields | {"detail": getattr(event, "reason", "")}

    def _task_event(
        self, flow: FlowRun, event: stored.TaskEvent, seq: int, at: datetime, checksum: bytes
    ) -> dict[str, Any] | None:
        branch = self._branch(flow, event.name, event.item)
        match event:
            case stored.TaskStarted():
                _start(branch.task, event.attempt, at)
                branch.task.history[-1].stand_in = branch.role
                branch.read = flow.version, checksum.hex()
                branch.starts.append(seq)
            case stored.TaskExpanded():
                _start(branch.task, 1, at)
                branch.task.items = event.items
                for item in range(event.items):
                    self._branch(flow, event.name, item)
            case stored.TaskCompleted():
                _end(branch.task, TaskStatus.COMPLETED, at, event.seconds)
                flow.version, branch.completion = flow.version + flow.is_dag, seq
                _cut_short(branch.children, f"{branch.task.name} ended without it")
            case stored.TaskFailed():
                _fail(branch.task, event, at)
                branch.role = event.role or branch.role
            case stored.TaskDropped():
                _end(branch.task, event.status, at, None)
                branch.task.reason = event.reason
                if event.status is TaskStatus.CANCELLED:
                    _cut_short(branch.children, event.reason)
            case stored.TaskRenewed():
                old = branch.task
                branch.task = TaskInfo(name=old.name, step=old.step, replaces=old)
                branch.read = branch.role = branch.completion = None
            case stored.TaskAsked():
                _end(branch.task, TaskStatus.WAITING, at, event.seconds)
                branch.task.wakes_at = moment(event.wake_at) if event.wake_at else None
                self._asked_by |= {id: path for id, path, _ in event.questions}
            case stored.TaskReplaced():
                _cut_short([branch], "an update gave its result")
            case stored.TaskProgressed():
                return None
        return _told(branch) if is_shown(branch.task) else None

    def _branch(self, flow: FlowRun, name: str, item: int | None) -> Branch:
        if (name, item) not in flow.current:
            is_item = flow.is_dag and item is not None
            parent = self._branch(flow, name, None) if is_item else flow.holder
            step = None if flow.is_dag else flow.version + 1
            task = TaskInfo(name=flow.prefix + label(name, item), step=step)
            branch = Branch(task, parent, flow, (name, item), len(self.branches), flow.checkpoint)
            self.branches.append(branch)
            parent.children.append(branch)
            if not is_item:
                flow.own.append(branch)
            flow.current[name, item] = self.by_name[branch.task.name] = branch
        return flow.current[name, item]


def descendants(branch: Branch) -> Iterator[Branch]:
    for child in branch.children:
        yield child
        if child.children:
            yield from descendants(child)


def is_shown(task: TaskInfo) -> bool:
    """START is a task only in that a router may hang on it, and is of interest if that fails."""
    return task.step is None or task.name.rpartition("/")[2] != START or task.error is not None


def _start(task: TaskInfo, number: int, at: datetime) -> None:
    task.status, task.attempts, task.retry_at, task.reason = TaskStatus.RUNNING, number, None, None
    task.wakes_at = None
    task.history.append(AttemptInfo(number=number, started_at=at))


def _end(task: TaskInfo, status: TaskStatus, at: datetime | None, seconds: float | None) -> None:
    if task.status is TaskStatus.RUNNING:
        attempt = task.history[-1]
        attempt.status = status
        attempt.ended_at = attempt.started_at + timedelta(seconds=seconds) if seconds else at
    task.status, task.retry_at, task.wakes_at = status, None, None


def _fail(task: TaskInfo, event: stored.TaskFailed, at: datetime) -> None:
    has_crashed = event.seconds is None and task.items is None
    _end(task, TaskStatus.FAILED, None if has_crashed else at, event.seconds)
    if task.history:  # Else its start has been pruned.
        task.history[-1].error = event.failure
    task.retry_at = moment(event.retry_at) if event.retry_at and not event.role else None
    task.reason = f"its {event.role} takes over" if event.role else None


def _cut_short(branches: Iterable[Branch], reason: str) -> None:
    """A flow whose task has ended is left where it stands, and records nothing more."""
    for branch in branches:
        if branch.task.status not in SETTLED:
            _cut_short(branch.children, reason)
            has_run = branch.task.status in (TaskStatus.RUNNING, TaskStatus.WAITING)
            _end(branch.task, TaskStatus.CANCELLED if has_run else TaskStatus.SKIPPED, None, None)
            branch.task.reason = reason


def _told(branch: Branch) -> dict[str, Any]:
    task = branch.task
    fields: dict[str, Any] = {
        "task": task.name,
        "outcome": task.status,
        "detail": task.reason or "",
    }
    if task.history:
        attempt = task.history[-1]
        fields |= {"attempt": attempt.number, "error": attempt.error}
        fields |= {"started_at": attempt.started_at, "ended_at": attempt.ended_at}
    if branch.read is not None:
        fields["state_version"], fields["input_digest"] = branch.read
    if task.wakes_at is not None:
        fields["detail"] = f"until {task.wakes_at.isoformat(' ', 'seconds')}"
    elif task.retry_at is not None and task.history and attempt.ended_at is not None:
        wait = (task.retry_at - attempt.ended_at).total_seconds()
        fields["detail"] = f"retry in {max(wait, 0):.1f} s"
    elif task.items is not None and task.status is TaskStatus.RUNNING:
        fields["detail"] = f"{task.items:,} items"
    return fields


def _kind(event: stored.Event) -> str:
    kind = EVENT_KINDS[type(event)]
    if isinstance(event, stored.TaskDropped | stored.RunEnded):
        return kind.format(status=event.status)
    return kind


EVENT_KINDS: dict[type[stored.Event], str] = {
    stored.RunStarted: "run_started",
    stored.RunResumed: "run_resumed",
    stored.RunStopped: "run_stopped",
    stored.RunRetried: "run_retried",
    stored.RunEnded: "run_{status}",
    stored.Checkpoint: "checkpoint",
    stored.TaskStarted: "task_started",
    stored.TaskCompleted: "task_completed",
    stored.TaskFailed: "task_failed",
    stored.TaskDropped: "task_{status}",
    stored.TaskExpanded: "task_expanded",
    stored.TaskRenewed: "task_renewed",
    stored.TaskProgressed: "task_progressed",
    stored.RunPaused: "run_waiting",
    stored.RunQueued: "run_queued",
    stored.StepAmended: "step_amended",
    stored.TaskAsked: "task_waiting",
    stored.TaskReplaced: "task_replaced",
    stored.QuestionAnswered: "question_answered",
    stored.AnswerRefused: "answer_refused",
    stored.QuestionWithdrawn: "question_withdrawn",
    stored.RunCompensating: "run_compensating",
    stored.RunNeedsAttention: "run_needs_attention",
    stored.RunMigrated: "run_migrated",
    stored.CancelRequested: "cancel_requested",
    stored.BudgetUsed: "budget_used",
    stored.EffectStarted: "effect_started",
    stored.EffectCompleted: "effect_completed",
    stored.EffectFailed: "effect_failed",
    stored.EffectLost: "effect_unknown",
    stored.CompensationStarted: "compensation_started",
    stored.CompensationFailed: "compensation_failed",
    stored.CompensationCompleted: "compensation_completed",
    stored.QuestionLapsed: "question_expired",
    stored.RunCrashed: "run_crashed",
    stored.CrashesForgiven: "crashes_forgiven",
    stored.EffectRedeclared: "effect_redeclared",
    stored.HistoryPruned: "history_pruned",
}
"""The public `Event.kind` of each stored event. Users' programs compare with these."""
