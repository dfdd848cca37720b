"""One task of one run, as the machine holds it."""

import re
from collections.abc import Sequence
from typing import Any

from towpath.core.events import Asked, Caught
from towpath.core.failure import Failure
from towpath.core.plan import HANDLER, Node
from towpath.core.status import PENDING, TASK_MOVES, IllegalMoveError, TaskStatus

PULL, PUSH = "__pregel_pull", "__pregel_push"


def pregel_path(name: str, item: int | None) -> tuple[str | int, ...]:
    return (PULL, name) if item is None else (PUSH, item, False)


class TaskState:
    # Defaults live on the class, because a graph makes one of these at every step.
    status: TaskStatus = PENDING
    attempt = 0
    failures = 0  # Ordinary ones, which count against its retry policy.
    crashes = 0  # In a row.
    retry_at = 0.0
    wake_at: float | None = None  # While it waits.
    deadlines: dict[str, float] | None = None
    gave_up = False  # It was aborted for its own failure, and not for another task's.
    size: int | None = None  # If it stands for the items of a `for_each`. It then takes no slot.
    was_let_go = False  # Its last owner stopped knowingly while it ran.
    was_woken = False  # In this process, from waiting.
    questions: Sequence[Asked] = ()  # The last that it asked.
    escape: Any = None  # The `Command` that it sends to the graph around its own.
    result: Any = None
    failure: Failure | None = None
    error: Exception | None = None  # Known only to the process in which it was raised.
    main: Node | None = None  # Its own node, once a stand-in has taken that one's place.
    caught: Caught | None = None  # The failure that it runs for.
    routed: str | None = None  # It has given up, and an error edge leads there.
    first_seen_at = 0.0  # When it first looked at its runtime, in this process.
    cleans_up = False  # An error edge has led to it from a cancel.

    def __init__(self, node: Node, item: int | None = None, input: Any = None) -> None:
        self.node = node
        self.item = item
        self.input = input

    @property
    def label(self) -> str:
        return label(self.node.name, self.item)

    @property
    def triggers(self) -> tuple[str, ...]:
        """What led to it, in LangGraph's words."""
        return self.node.triggers if self.item is None else (PUSH,)

    @property
    def pregel_path(self) -> tuple[str | int, ...]:
        return pregel_path(self.node.name, self.item)

    @property
    def is_shielded(self) -> bool:
        """From a cancel."""
        return self.cleans_up or self.node.is_cleanup

    @property
    def is_unmetered(self) -> bool:
        """It deals with a failure, which may be that the budget is spent."""
        if self.node.role:
            return self.is_shielded or self.node.role == HANDLER
        return self.is_shielded or (
            self.caught is not None and self.caught.failure.kind == "budget"
        )

    def hand_over(self, role: str, caught: Caught) -> None:
        """Its next attempt is the stand-in's, if the code at hand still has that."""
        self.main = self.main or self.node
        self.node = next((it for it in self.main.stand_ins if it.role == role), self.main)
        self.caught, self.failures = caught, 0

    def move(self, status: TaskStatus) -> None:
        if status not in TASK_MOVES[self.status]:
            raise IllegalMoveError(f"task {self.label!r}", self.status, status)
        self.status = status

    def successor(self) -> "TaskState":
        """The new task that a person's retry puts in this one's place."""
        task = TaskState(self.main or self.node, self.item, self.input)
        task.caught = self.caught if self.main is None else None
        return task


_ITEM = re.compile(r"\[\d+\](?=/|$)")


def label(name: str, item: int | None) -> str:
    """`fetch`, or `fetch[3]` for an item of a `for_each` or a `Send`."""
    return name if item is None else f"{name}[{item}]"


def without_items(path: str) -> str:
    """`etl/fetch` for `etl[2]/fetch[3]`."""
    return _ITEM.sub("", path)
