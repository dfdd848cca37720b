"""What the machine records. These, in order, are the whole truth about a run.

An event names its task by `name` and `item`; the item is the position of a `for_each` item or
of a `Send`, and None for any other task. The journal adds the run, the time and the checksum.

The journal stores an event as its position in `EVENT_TYPES` followed by its fields. So add types
at the end, and give a new field a default and the last place.
"""

from typing import Any, NamedTuple

from towpath.core.failure import Failure
from towpath.core.status import RunStatus, TaskStatus
from towpath.core.values import Stored


class RunStarted(NamedTuple):
    """A flow began: a run's own, or one nested in the task at `path`."""

    path: str
    flow: str
    version: str | None
    rule: str
    shape: Stored
    input: dict[str, Stored]
    settings: Stored


class RunResumed(NamedTuple):
    """An owner took up a run that had been left unfinished, or had been retried."""


class RunStopped(NamedTuple):
    """The owner let go knowingly, as on Ctrl-C, so the tasks in flight are not to blame."""

    reason: str


class RunRetried(NamedTuple):
    """A failed run is due again. A `TaskRenewed` follows for each task that will be tried."""


class RunEnded(NamedTuple):
    status: RunStatus
    failure: Failure | None
    blamed: list[tuple[str, int | None]]


class Checkpoint(NamedTuple):
    """A step of a state graph ended: how the state changed, and the tasks of the next step."""

    step: int
    source: str
    whole: bool  # `changes` sets every key, so a reader need look no further back.
    changes: dict[str, tuple[str, Stored]]
    next: list[str]
    sends: list[tuple[str, Stored]]
    joins: list[tuple[str, list[str], list[str]]]  # Target, sources, and those that have arrived.
    metadata: Stored | None


class TaskStarted(NamedTuple):
    name: str
    item: int | None
    attempt: int


class TaskCompleted(NamedTuple):
    name: str
    item: int | None
    seconds: float
    result: Any  # Its form is the start rule's. It holds the routing too, in a state graph.


class TaskFailed(NamedTuple):
    name: str
    item: int | None
    seconds: float | None
    failure: Failure
    retry_at: float | None
    failures: int
    crashes: int


class TaskDropped(NamedTuple):
    """A task was skipped, aborted or cancelled."""

    name: str
    item: int | None
    status: TaskStatus
    reason: str
    collateral: bool  # Only because another task failed, so any retry brings it back.


class TaskExpanded(NamedTuple):
    """A `for_each` task became `items` tasks."""

    name: str
    item: None
    items: int


class TaskRenewed(NamedTuple):
    """A new, pending task takes the place of one that has settled."""

    name: str
    item: int | None


class TaskProgressed(NamedTuple):
    """Work inside a task was recorded, so its earlier crashes are no longer in a row."""

    name: str
    item: int | None


RunEvent = RunStarted | RunResumed | RunStopped | RunRetried | RunEnded
TaskEvent = (
    TaskStarted
    | TaskCompleted
    | TaskFailed
    | TaskDropped
    | TaskExpanded
    | TaskRenewed
    | TaskProgressed
)
Event = RunEvent | Checkpoint | TaskEvent

EVENT_TYPES: tuple[type[Event], ...] = (
    RunStarted,
    RunResumed,
    RunStopped,
    RunRetried,
    RunEnded,
    Checkpoint,
    TaskStarted,
    TaskCompleted,
    TaskFailed,
    TaskDropped,
    TaskExpanded,
    TaskRenewed,
    TaskProgressed,
)


def run_status_after(event: Event) -> RunStatus | None:
    """The status that this event puts a run in, if it bears on that."""
    if isinstance(event, RunEnded):
        return event.status
    return _RUN_STATUS_AFTER.get(type(event))


_RUN_STATUS_AFTER: dict[type, RunStatus] = {
    RunStarted: RunStatus.RUNNING,
    RunResumed: RunStatus.RUNNING,
    RunRetried: RunStatus.QUEUED,
}
