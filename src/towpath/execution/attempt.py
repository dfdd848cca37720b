"""One attempt at one task."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextvars import ContextVar
from itertools import count
from time import perf_counter
from typing import TYPE_CHECKING, Any

from towpath.core.failure import Failure
from towpath.core.task import TaskState

if TYPE_CHECKING:
    from towpath.execution.execution import Execution

current_attempt: ContextVar[Attempt | None] = ContextVar("towpath_attempt", default=None)


class Attempt:
    """A node's body is called with this. It returns the result, and leaves `stored` here."""

    # Defaults live on the class, because a graph makes one of these at every step.
    result: Any = None
    stored: Any = None
    error: BaseException | None = None
    seconds = 0.0
    is_over = False
    is_cancelled = False
    nested_failure: tuple[Exception, Failure] | None = None

    def __init__(self, task: TaskState, execution: Execution) -> None:
        self.task = task
        self.execution = execution

    @property
    def path(self) -> str:
        return self.execution.machine.path_of(self.task)

    def run(self) -> None:
        """Call this in a context of its own."""
        current_attempt.set(self)
        began = perf_counter()
        try:
            self.result = self.task.node.run(self)  # type: ignore[misc]
        except BaseException as error:
            self.error = error
        self.seconds = perf_counter() - began

    async def arun(self) -> None:
        current_attempt.set(self)
        began = perf_counter()
        try:
            self.result = await self.task.node.arun(self)  # type: ignore[misc]
        except BaseException as error:
            self.error = error
        self.seconds = perf_counter() - began

    def on_cancel(self, stop: Callable[[], object]) -> None:
        """`stop` may be called from any thread, and more than once."""
        vars(self).setdefault("_stops", []).append(stop)
        if self.is_cancelled:
            stop()

    def cancel(self) -> None:
        self.is_cancelled = True
        for stop in vars(self).get("_stops", ()):
            stop()

    def number_call(self, kind: str) -> int:
        """0 for the first flow of this kind that the attempt calls, then 1, and so on."""
        counter: Iterator[int] = vars(self).setdefault("_calls", {}).setdefault(kind, count())
        return next(counter)
