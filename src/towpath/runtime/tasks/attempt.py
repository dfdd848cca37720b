"""One attempt at one task."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from itertools import count
from time import perf_counter, time
from typing import TYPE_CHECKING, Any

from towpath.core.errors import Cancelled, ContractError
from towpath.core.events import Asked
from towpath.core.failure import Failure
from towpath.core.status import ABORTED, CANCELLED
from towpath.core.task import TaskState
from towpath.runtime.config import Config
from towpath.runtime.task_config import current_attempt, task_config

if TYPE_CHECKING:
    from towpath.runtime.context import FlowContext
    from towpath.runtime.tasks.futures import Futures

SCOPE_NAME_LENGTH = 64

isolated_runtime: list[Any] = []
"""In the child process of an isolated task: its `Runtime`."""


class Attempt:
    """A node's body is called with this. It returns the result, and leaves `stored` here."""

    # Defaults live on the class, because a graph makes one of these at every step.
    result: Any = None
    stored: Any = None
    error: BaseException | None = None
    seconds = 0.0
    is_async = False
    is_over = False
    is_cancelled = False
    nested_failure: tuple[Exception, Failure] | None = None
    asked: list[Sequence[Asked]] | None = None  # It pauses, even if it has caught the exception.
    futures: Futures | None = None  # Of the `@task` functions that it has called.
    returned: Any = None  # What a graph's node returned, and its writes in their order.
    pairs: Collection[tuple[str, Any]] = ()
    was_cached = False
    has_streamed = False  # A model's tokens.
    was_handed_up = False  # Its result is a `Command` that a subgraph sent to its parent.
    span: Any = None  # Its run, for LangChain's callbacks.
    began_at = 0.0  # These three are kept only if it has a time-out.
    beat_at = 0.0
    is_starting_up = False  # Its child process is, which does not count against the time-out.
    is_timed_out = False
    wake_at: float | None = None

    def __init__(self, task: TaskState, flow: FlowContext) -> None:
        self.task = task
        self.flow = flow

    @property
    def path(self) -> str:
        return self.flow.machine.path_of(self.task)

    @property
    def id(self) -> str:
        """The task's, so the same for all its attempts."""
        return self.flow.id_of(self.task)

    @property
    def scope(self) -> str:
        flow, title = self.flow, self.task.node.title
        return scope_in(flow.options.scope, flow.first_names.get(title, title), self.id)

    @property
    def site(self) -> tuple[str, ...]:
        return self.flow.site_of(self.task)

    @property
    def has_timed_out(self) -> bool:
        return any(holder.is_timed_out for holder in self.holders())

    @property
    def is_watched(self) -> bool:
        """By an idle time-out, its own or that of a task around it."""
        guards = self.task.node.guards
        return self.flow.is_watched or bool(
            guards and guards.timeout and guards.timeout.idle_timeout
        )

    @property
    def is_dropped(self) -> bool:
        """By its driver, or by that of a flow around it."""
        return any(
            # The machine drops a task before the commit, and the driver cancels it only after.
            it.is_cancelled or it.flow.is_abandoned or it.task.status in (CANCELLED, ABORTED)
            for it in self.holders()
        )

    @property
    def is_wanted(self) -> bool:
        """False once its result would be thrown away."""
        flow = self.flow
        if self.is_over or self.is_dropped:
            return False
        return self.task.is_shielded or not flow.must_cancel

    @property
    def config(self) -> Config:
        if "_config" not in vars(self):
            self._config = task_config(self)
        return self._config

    def config_to_pass(self) -> Config:
        """What the flows and runnables that it calls inherit."""
        config = self.flow.config.copy()
        for own in ("run_name", "run_id", "callbacks"):
            config.pop(own, None)
        if self.span is not None:
            config["callbacks"] = self.span.get_child("seq:step:1")
        return config

    def run(self) -> None:
        """Call this in a context of its own."""
        current_attempt.set(self)
        began = perf_counter()
        try:
            try:
                self.result = self.task.node.run(self)  # type: ignore[misc]
            except BaseException as error:
                self.error = error
            if self.futures is not None:
                self.futures.join()
        except BaseException as error:
            self.error = error
        self.seconds = perf_counter() - began

    async def arun(self) -> None:
        self.is_async = True
        current_attempt.set(self)
        began = perf_counter()
        try:
            try:
                self.result = await self.task.node.arun(self)  # type: ignore[misc]
            except BaseException as error:
                self.error = error
            if self.futures is not None:
                await self.futures.ajoin()
        except BaseException as error:
            self.error = error
        self.seconds = perf_counter() - began

    def holders(self) -> list[Attempt]:
        """Itself, and the attempts around it from the nearest outwards."""
        holders = [self]
        while (outer := holders[-1].flow.parent) is not None:
            holders.append(outer)
        return holders

    def check_wanted(self) -> None:
        if not self.is_wanted:
            why = "has timed out" if self.has_timed_out else "is no longer wanted"
            raise Cancelled(f"Task {self.path!r} {why}.")

    def beat(self, is_heartbeat: bool = False) -> None:
        """A sign of life, for the idle time-outs of this task and of those around it."""
        for holder in self.holders():
            guards = holder.task.node.guards
            if guards and guards.timeout and (is_heartbeat or guards.timeout.refresh_on == "auto"):
                holder.beat_at = self.flow.now()

    def breach(self, problem: str) -> ContractError:
        """The error to raise. The attempt fails with it even if the task catches it."""
        self.error = ContractError(f"Task {self.path!r} {problem}")
        return self.error

    def first_seen_at(self) -> float:
        """When, in any of its attempts in this process, the task first looked at its runtime."""
        return float(vars(self.task).setdefault("first_seen_at", time()))

    def ask(self, questions: Sequence[Asked], wake_at: float | None = None) -> None:
        if wake_at is not None:
            self.wake_at = wake_at if self.wake_at is None else min(wake_at, self.wake_at)
        vars(self).setdefault("asked", []).append(questions)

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
        """0 for the first call of this kind that the attempt makes, then 1, and so on."""
        counter: Iterator[int] = vars(self).setdefault("_calls", {}).setdefault(kind, count())
        return next(counter)


def scope_in(outer: str, name: str, task_id: str) -> str:
    return join_scope(outer, f"{name[:SCOPE_NAME_LENGTH]}:{task_id}")


def join_scope(*parts: str) -> str:
    return "|".join(filter(None, parts))


def running_attempt(what: str) -> Attempt:
    attempt = current_attempt.get()
    if attempt is None and isolated_runtime:
        raise ContractError(
            f'{what} cannot be used in a task with isolate="process". Return what it needs, and '
            "use it in the next task."
        )
    if attempt is None:
        raise RuntimeError(
            f"Called get_config outside of a runnable context: {what} was called outside a task. "
            "In a thread that a task starts by itself, use contextvars.copy_context().run."
        )
    return attempt
