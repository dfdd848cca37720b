"""One reading of a run, which every command that describes a run starts from."""

from dataclasses import dataclass
from typing import Any

from towpath.core.dag.plan import DagPlan
from towpath.core.failure import Failure
from towpath.core.status import AT_WORK, RunStatus
from towpath.core.superstep.commands import ROOT_KEY, START
from towpath.engine.read.results import failure_of, result_of, state_of
from towpath.engine.read.tail import Follower
from towpath.engine.read.timeline import Timeline
from towpath.engine.records import AttemptInfo, Event, TaskInfo
from towpath.engine.run import Run
from towpath.journal.leases import LeaseManager
from towpath.journal.protocols import RunRow
from towpath.reports.values import public_fields
from towpath.system.clock import moment


@dataclass
class Report:
    run: Run
    row: RunRow
    timeline: Timeline
    error: Failure | None
    shown_status: str

    @classmethod
    def of(cls, run: Run, follower: Follower | None = None) -> "Report":
        row = run._row()
        follower = follower or Follower(run._journal, row)
        follower.skip_ahead()
        error = failure_of(run._reader, row)
        return cls(run, row, follower.timeline, error, shown_status(run._engine._leases, row))

    def input(self) -> dict[str, Any]:
        stored = self.run._reader.start_of(self.row).input
        return {key: value.load() for key, value in stored.items()}

    def input_as_given(self) -> Any:
        """An entrypoint, or a graph whose state is one value, takes it with no key."""
        values = self.input()
        return next((values[key] for key in (START, ROOT_KEY) if key in values), values)

    def final_values(self) -> dict[str, Any]:
        """A graph's state, or the results of a DAG's tasks that nothing depends on."""
        started = self.run._reader.start_of(self.row)
        inner: set[str] = set()
        if started.rule == DagPlan.rule_name:
            inner = {name for names in started.shape.load()["tasks"].values() for name in names}
        elif "sole_key" in started.shape.load():
            return {"value": result_of(self.run._reader, self.row)}
        elif "outputs" in started.shape.load():
            return dict(result_of(self.run._reader, self.row))
        return state_of(self.run._reader, self.row, leave_out=inner)

    def as_json(self) -> dict[str, Any]:
        has_result = self.row.status is RunStatus.SUCCEEDED
        return row_as_json(self.row, self.shown_status) | {
            "error": self.error,
            "cancellation": self.run.cancellation,
            "effects": self.run.effects,
            "input": self.input_as_given(),
            "logs": self.run.logs,
            "questions": self.run.questions,
            "result": result_of(self.run._reader, self.row) if has_result else None,
            "tasks": [_task_as_json(task) for task in self.timeline.tasks()],
        }


def shown_status(leases: LeaseManager, row: RunRow) -> str:
    """A run that is at work, and that no live process holds, is shown as "interrupted"."""
    if row.status not in AT_WORK or leases.live_ownership(row.thread) is not None:
        return row.status
    status = leases.journal.runs.find(id=row.id)[0].status  # It may have ended just now.
    return "interrupted" if status in AT_WORK else row.status


def row_as_json(row: RunRow, shown: str) -> dict[str, Any]:
    return {
        "id": row.id,
        "thread": row.thread,
        "flow": row.flow,
        "status": row.status,
        "version": row.version or None,
        "wakes_at": None if row.wake_at is None else moment(row.wake_at),
        "interrupted": shown == "interrupted",
        "created_at": moment(row.created_at),
        "updated_at": moment(row.updated_at),
    }


def event_as_json(event: Event) -> dict[str, Any]:
    return public_fields(event) | {"changes": event.changes}


def lineage(task: TaskInfo) -> list[TaskInfo]:
    """The tasks that a person's retries have replaced, oldest first, and then this one."""
    tasks = [task]
    while tasks[-1].replaces is not None:
        tasks.append(tasks[-1].replaces)
    return tasks[::-1]


def attempts_of(task: TaskInfo) -> list[AttemptInfo]:
    """With those from before a person's retry."""
    return [attempt for each in lineage(task) for attempt in each.history]


def has_had_trouble(task: TaskInfo) -> bool:
    return any(attempt.error is not None for attempt in attempts_of(task))


def _task_as_json(task: TaskInfo) -> dict[str, Any]:
    return {
        "name": task.name,
        "status": task.status,
        "attempts": task.attempts,
        "reason": task.reason,
        "error": task.error,
        "step": task.step,
        "items": task.items,
        "history": attempts_of(task),
    }
