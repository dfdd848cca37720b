"""A failure as data: all that is left of an exception once it is in the journal."""

from dataclasses import dataclass, field
from enum import StrEnum


class FailureKind(StrEnum):
    """The cause of a failure, which an error edge can choose by."""

    ERROR = "error"
    TIMEOUT = "timeout"
    CRASHED = "crashed"
    BUDGET = "budget"
    CONTRACT = "contract"
    INCOMPLETE = "incomplete"


@dataclass(frozen=True, slots=True)
class Failure:
    """Why an attempt or a run failed. `task` is None when no single task is the cause."""

    kind: FailureKind
    task: str | None
    type: str
    message: str
    traceback: str = ""
    _repr: str = field(default="", repr=False, compare=False)  # For a graph's snapshots.

    def __str__(self) -> str:
        cause = f"{self.type}: {self.message}" if self.message else self.type
        return cause if self.task is None else f"{self.task}: {cause}"
