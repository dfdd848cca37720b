"""The `Run` class."""

from __future__ import annotations

import math
from collections.abc import Callable, Generator, Iterator, Mapping
from datetime import datetime
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

from towpath.common.duration import Duration, seconds
from towpath.core.errors import InvalidInputError, TowpathError
from towpath.core.failure import Failure
from towpath.core.names import check_by
from towpath.core.status import AT_REST, ENDED, RunStatus
from towpath.engine.control.answer import open_questions, record_answer
from towpath.engine.control.migrate import record_migration
from towpath.engine.control.retry import record_retry
from towpath.engine.control.signals import record_cancel, record_resolution
from towpath.engine.forks.fork import record_fork
from towpath.engine.read.effects import cancellation_of, effects_of
from towpath.engine.read.output import logs_of
from towpath.engine.read.results import failure_of, result_of, state_of
from towpath.engine.read.tail import Follower
from towpath.engine.read.view import RunView
from towpath.engine.records import Cancellation, EffectInfo, Event, LogLine, Question, TaskInfo
from towpath.engine.registry import check_flow
from towpath.engine.upkeep.transfer import export_run
from towpath.journal.log.reader import ThreadReader
from towpath.journal.protocols import RunRow
from towpath.runtime.drivers import sync_driver
from towpath.runtime.flow import Flow
from towpath.runtime.opening.thread import ThreadSession
from towpath.system.clock import moment, pauses
from towpath.system.scheduler import scheduler

if TYPE_CHECKING:
    from towpath.engine.engine import Engine


class Run:
    """A handle on one run. It reads the journal each time it is asked, so it is never stale."""

    def __init__(self, engine: Engine, row: RunRow, flow: Flow | None = None) -> None:
        self.id = row.id
        self.thread = row.thread
        self.flow = row.flow
        """The name of its flow."""
        self.created_at: datetime = moment(row.created_at)
        self._engine = engine
        self._journal = engine._leases.journal
        self._reader = ThreadReader(self._journal, row.thread)
        self._flow = flow

    @property
    def status(self) -> RunStatus:
        """A run whose process has died stays "running" until it is resumed."""
        return self._row().status

    @property
    def version(self) -> str | None:
        """Of its flow."""
        return self._reader.start_of(self._row()).version

    @property
    def scheduled_at(self) -> datetime | None:
        """If a schedule made it: the time that it is for."""
        at = self._reader.start_of(self._row()).settings.load().get("scheduled_at")
        return None if at is None else moment(at)

    @property
    def wakes_at(self) -> datetime | None:
        """While it waits: when a sleep, a retry's delay or a question's deadline makes it due."""
        at = self._row().wake_at
        return None if at is None else moment(at)

    @property
    def result(self) -> Any:
        """What `invoke` would have returned, or None unless the run has succeeded."""
        row = self._row()
        return result_of(self._reader, row) if row.status is RunStatus.SUCCEEDED else None

    @property
    def state(self) -> dict[str, Any]:
        """A graph's state at its last checkpoint, or the results that a DAG has so far."""
        return state_of(self._reader, self._row())

    @property
    def error(self) -> Failure | None:
        """Why it has failed. It is there as soon as its effects are being undone."""
        return failure_of(self._reader, self._row())

    @property
    def cancellation(self) -> Cancellation | None:
        """Who has cancelled it, why and when, if anybody has."""
        return cancellation_of(self._reader, self._row())

    @property
    def effects(self) -> list[EffectInfo]:
        """Oldest first, with those of nested flows."""
        return effects_of(self._reader, self._row())

    @property
    def tasks(self) -> list[TaskInfo]:
        """Every task, each followed by its items or by the tasks of the flow nested in it."""
        follower = Follower(self._journal, self._row())
        follower.skip_ahead()
        return follower.timeline.tasks()

    @property
    def questions(self) -> list[Question]:
        """Those that wait for an answer."""
        return open_questions(self._view, self._row())

    @property
    def logs(self) -> list[LogLine]:
        """The newest lines that its tasks have given to `logging`, oldest first."""
        return logs_of(self._journal, self.id)

    def events(self, after: int | None = None, *, follow: bool = False) -> Iterator[Event]:
        """What happened, in order, past the `seq` of `after`. `follow` goes on as `wait` does."""
        follower, waits = Follower(self._journal, self._row()), pauses()
        while True:
            is_last_look = not follow or self.status in AT_REST
            yield from (event for event in follower.catch_up() if event.seq > (after or 0))
            if is_last_look:
                return
            scheduler().sleep(next(waits))

    def wait(self, timeout: Duration | None = None) -> Self:
        """Wait until it has ended, or waits itself. Raises `TimeoutError` after `timeout`."""
        max_inline_wait = (
            math.inf if timeout is None else seconds(timeout, "timeout", InvalidInputError)
        )
        deadline = scheduler().monotonic() + max_inline_wait
        waits = pauses()
        while (status := self.status) not in AT_REST:
            if scheduler().monotonic() >= deadline:
                raise TimeoutError(
                    f"Run {self.id!r} is still {status}. If no process has it, start a worker or "
                    "call resume()."
                )
            scheduler().sleep(next(waits))
        return self

    def __await__(self) -> Generator[Any, None, Self]:
        return self._wait_async().__await__()

    def resume(self) -> Self:
        """Carry it on in this process. A failed run stays failed until `retry` is called."""
        row = self._row()
        if row.status not in ENDED:
            sync_driver.run(self._engine._resuming(row, self._flow, ThreadSession))
        return self

    def retry(self, task: str | None = None, *, by: str | None = None) -> Self:
        """Make the failed tasks, or just one, due again and keep all else. Then call `resume`."""
        record_retry(self._engine._leases, self._row(), task, check_by(by))
        return self

    def answer(
        self, value: Any, question: Question | str | None = None, *, by: str | None = None
    ) -> Self:
        """Record the answer, once only. Then call `resume`, unless a process still has the run.

        Of several open questions, name one: by itself, by its id, or by its task.
        """
        wanted = question.id if isinstance(question, Question) else question
        record_answer(self._engine._leases, self._view, self._row(), value, wanted, by)
        return self

    def cancel(self, *, by: str | None = None, reason: str | None = None) -> Self:
        """Record that it must stop. The process that has the run, or else `resume`, cleans up."""
        record_cancel(self._engine._leases, self._view, self._row(), by, reason)
        return self

    def resolve(
        self, key: EffectInfo | str, *, done: bool, result: Any = None, by: str | None = None
    ) -> Self:
        """Say whether an effect in doubt has happened, and with what result. Then call `resume`.

        Of a compensation that has failed, say whether it has been done by hand.
        """
        wanted = key.key if isinstance(key, EffectInfo) else str(key)
        record_resolution(self._engine._leases, self._view, self._row(), wanted, done, result, by)
        return self

    def migrate(
        self,
        flow: Flow,
        *,
        rename: Mapping[str, str] | None = None,
        state: Callable[[dict[str, Any]], Mapping[str, Any]] | None = None,
        by: str | None = None,
    ) -> Self:
        """Move it to changed code. It is recorded only if that code can then carry the run on.

        `rename` maps old names of tasks to new ones. `state` is given a graph's state, or a DAG's
        inputs and results, and returns the whole new one.
        """
        check_flow(flow)
        record_migration(self._engine._leases, self._row(), flow._plan, rename or {}, state, by)
        self._engine._flows.add(flow)
        self._flow = self._engine._flow_by_run[self.id] = flow
        return self

    def fork(
        self,
        at: str | int | None = None,
        update: Mapping[str, Any] | None = None,
        *,
        id: str | None = None,
        repeat_effects: bool = False,
        by: str | None = None,
    ) -> Run:
        """A new run, queued on a thread of its own, that goes on from an earlier point of this one.

        `at` is a task's name or, in a graph, a checkpoint's id or step. `update` is written to a
        graph's state when the run is resumed. In a DAG it replaces inputs or kept results.
        """
        engine, own = self._engine, self._row()
        flow = self._flow or engine._flow_by_run.get(self.id)
        plan = engine._flows.plan_at_hand(self._reader.start_of(own), flow) if update else None
        row = record_fork(
            engine._leases, own, at, update or {}, id, repeat_effects, check_by(by), plan
        )
        return Run(engine, row, flow)

    def export(self) -> dict[str, Any]:
        """Its events and values, without its logs, for `json.dump` and `Engine.import_run`."""
        return export_run(self._journal, self._row())

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Run):
            return NotImplemented
        return other.id == self.id and other._journal.identity == self._journal.identity

    def __hash__(self) -> int:
        return hash(self.id)

    def __repr__(self) -> str:
        try:
            return f"<Run {self.id!r} of {self.flow!r}: {self.status}>"
        except TowpathError:  # It has been pruned, or the journal is away.
            return f"<Run {self.id!r} of {self.flow!r}>"

    @cached_property
    def _view(self) -> RunView:
        return self._engine._view_of(self.thread, self.id)

    def _row(self) -> RunRow:
        return self._engine._row(self.id)

    def _origin(self) -> dict[str, str]:
        """The APP and the folder that `towpath run` had. It is shown, and is never loaded."""
        return dict(self._reader.start_of(self._row()).settings.load().get("origin", {}))

    async def _wait_async(self) -> Self:
        import asyncio

        waits = pauses()
        while await asyncio.to_thread(lambda: self.status) not in AT_REST:
            await asyncio.sleep(next(waits))
        return self
