"""The `Engine` class."""

import os
from collections.abc import Iterable, Mapping
from typing import Any, Self

from towpath.core.duration import Duration, seconds
from towpath.core.errors import InvalidInputError, UnknownRunError
from towpath.core.names import check_name, did_you_mean, is_storable, listing
from towpath.core.status import AT_REST, RunStatus
from towpath.engine.catalogue import Catalogue
from towpath.engine.run import Run
from towpath.execution import sync_driver
from towpath.execution.execution import new_run_id
from towpath.execution.flow import Flow, traced
from towpath.execution.thread_session import ThreadSession
from towpath.journal.base import RunRow
from towpath.journal.clock import SYSTEM_CLOCK, SystemClock
from towpath.journal.leases import DEFAULT_LEASE_SECONDS, Keeper
from towpath.journal.location import open_journal
from towpath.journal.reader import ThreadReader

_RUNS_TO_SUGGEST_FROM = 200


class Engine:
    """Runs flows on a journal: a SQLite file's path, or ":memory:".

    `flows` are those that `resume` may carry on, and `run` adds its own. `lease` is how long a
    process that has gone silent keeps its runs. `clock` is for tests.
    """

    def __init__(
        self,
        db: str | os.PathLike[str],
        *,
        flows: Iterable[Flow] = (),
        lease: Duration = DEFAULT_LEASE_SECONDS,
        clock: SystemClock | None = None,
    ) -> None:
        if not isinstance(clock, SystemClock | None):
            raise InvalidInputError(f"clock must be a towpath.testing.Clock, not {clock!r:.60}.")
        lease_seconds = seconds(lease, "lease")
        if not lease_seconds:
            raise InvalidInputError("lease must be longer than 0 seconds.")
        self._flows = Catalogue(flows)
        self._unfinished: dict[str, Flow] = {}  # By run, of those that were run here.
        self._keeper = Keeper(open_journal(db), lease_seconds)
        self._keeper.journal.clock = clock or SYSTEM_CLOCK

    def run(
        self,
        flow: Flow,
        input: Mapping[str, Any] | None = None,
        *,
        id: str | None = None,
        thread: str | None = None,
        config: Mapping[str, Any] | None = None,
    ) -> Run:
        """Run the flow here until it ends or waits, and give the `Run` whatever its outcome.

        The same id with the same input gives the same run, and carries it on if it is due.
        """
        return self._run(flow, self._starting(flow, input, id, thread, config))

    async def arun(
        self,
        flow: Flow,
        input: Mapping[str, Any] | None = None,
        *,
        id: str | None = None,
        thread: str | None = None,
        config: Mapping[str, Any] | None = None,
    ) -> Run:
        from towpath.execution import async_driver
        from towpath.execution.loops import in_thread

        session = await in_thread(lambda: self._starting(flow, input, id, thread, config))
        row = await in_thread(session.existing_run)
        if row is None or row.status not in AT_REST:
            run_id = (await async_driver.run(session)).run_id
            row = await in_thread(lambda: self._row(run_id))
        return self._handle(row, flow)

    def get(self, id: str) -> Run:
        """The run with this id. Reading it needs no flow."""
        return Run(self, self._row(id))

    def runs(
        self, *, status: str | None = None, flow: str | Flow | None = None, limit: int | None = 50
    ) -> list[Run]:
        """The runs that match, newest first. `limit=None` gives them all."""
        return [Run(self, row) for row in self._rows(status, flow, limit)]

    def close(self) -> None:
        """Let go of the database. A `Run` that is read afterwards opens it again."""
        self._keeper.journal.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _rows(self, status: str | None, flow: str | Flow | None, limit: int | None) -> list[RunRow]:
        if status is not None and status not in list(RunStatus):
            known = [status.value for status in RunStatus]
            raise InvalidInputError(
                f"{status!r} is not a run's status.{did_you_mean(status, known)} "
                f"Use one of {listing(known)}."
            )
        if limit is not None and (not isinstance(limit, int) or limit < 0):
            raise InvalidInputError(f"limit must be None or a whole number, not {limit!r}.")
        name = flow.name if isinstance(flow, Flow) else flow
        if name is not None and not is_storable(name):
            return []
        wanted = None if status is None else RunStatus(status)
        return self._keeper.journal.runs(status=wanted, flow=name, limit=limit)

    def _row(self, id: str) -> RunRow:
        journal = self._keeper.journal
        if is_storable(str(id)) and (rows := journal.runs(id=str(id))):
            return rows[0]
        for run in journal.runs(thread=str(id), limit=1) if is_storable(str(id)) else ():
            raise UnknownRunError(f"{id!r} is a thread, not a run. Its latest run is {run.id!r}.")
        recent = (run.id for run in journal.runs(limit=_RUNS_TO_SUGGEST_FROM))
        raise UnknownRunError(
            f"There is no run {id!r:.80} in {journal.name}.{did_you_mean(id, recent)}"
        )

    def _starting(
        self,
        flow: Flow,
        input: Mapping[str, Any] | None,
        id: str | None,
        thread: str | None,
        config: Mapping[str, Any] | None,
        origin: Mapping[str, str] | None = None,
    ) -> ThreadSession:
        self._flows.add(flow)
        plan, call = flow._plan, flow._call_in(None, config)
        checked = call.config
        values = plan.check_input({} if input is None else input)
        id = check_name(
            new_run_id() if id is None else id, "A run's id", plan.limits, InvalidInputError
        )
        if thread is None and "thread_id" in checked["configurable"]:
            thread = str(checked["configurable"]["thread_id"])
        if thread is None:
            thread = next((run.thread for run in self._keeper.journal.runs(id=id)), id)
        thread = check_name(thread, "A thread's id", plan.limits, InvalidInputError)
        session = ThreadSession(plan, values, call, self._keeper, thread, id, origin)
        session.existing_run()  # It raises if the id is another run's.
        self._unfinished[id] = flow
        traced(session, flow.name, input)
        return session

    def _handle(self, row: RunRow, flow: Flow) -> Run:
        if row.status is RunStatus.SUCCEEDED:
            self._unfinished.pop(row.id, None)
        return Run(self, row, flow)

    def _run(self, flow: Flow, session: ThreadSession) -> Run:
        row = session.existing_run()
        if row is None or row.status not in AT_REST:
            row = self._row(sync_driver.run(session).run_id)
        return self._handle(row, flow)

    def _resuming(self, run: RunRow, flow: Flow | None) -> ThreadSession:
        flow = flow or self._unfinished.get(run.id)
        if flow is None:
            started = ThreadReader(self._keeper.journal, run.thread).start_of(run)
            flow = self._flows.flow_of(run.id, started)
        call = flow._call_in(None, None)
        return ThreadSession(flow._plan, None, call, self._keeper, run.thread, run.id)
