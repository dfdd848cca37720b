"""The `Engine` class."""

import os
import threading
from collections.abc import Iterable, Mapping
from typing import Any, Self, TypeVar

from towpath.common.duration import Duration, seconds
from towpath.common.text import did_you_mean, listing
from towpath.core.errors import InvalidInputError, UnknownRunError
from towpath.core.names import check_by, check_name, is_storable
from towpath.core.plan import DEFAULT_NAMES
from towpath.core.policies.limits import DEFAULT_LIMITS, check_count
from towpath.core.status import ENDED, RunStatus
from towpath.engine.read.view import recent_views
from towpath.engine.registry import FlowRegistry, check_flow
from towpath.engine.releases import end_canary, record_release, release_of, version_for
from towpath.engine.run import Run
from towpath.engine.schedules.handle import ScheduleHandle
from towpath.engine.schedules.schedule import CatchUp, Overlap, Schedule, declare, stored_schedules
from towpath.engine.sessions import SubmitSession
from towpath.engine.upkeep.prune import Pruned, Pruning
from towpath.engine.upkeep.transfer import import_run
from towpath.engine.upkeep.verify import damage_in
from towpath.journal.leases import DEFAULT_LEASE_SECONDS, LeaseManager
from towpath.journal.log.reader import ThreadReader
from towpath.journal.open import open_journal
from towpath.journal.protocols import RunRow
from towpath.runtime.context import new_run_id
from towpath.runtime.drivers import sync_driver
from towpath.runtime.flow import Flow, traced
from towpath.runtime.opening.paused_runs import PausedRuns
from towpath.runtime.opening.thread import ThreadSession
from towpath.runtime.options import RunOptions
from towpath.system.clock import SYSTEM_CLOCK, SystemClock

S = TypeVar("S", bound=ThreadSession)

DEFAULT_MAX_RUNS = 8
DEFAULT_GRACE_SECONDS = 25.0

_MAX_INLINE_WAIT_SECONDS = 60.0
_RUNS_BEFORE_FORGETTING = 10_000
_RUNS_TO_SUGGEST_FROM = 200


class Engine:
    """Runs flows on a journal: a SQLite file's path, a postgresql:// address, or ":memory:".

    `flows` are those that `work` and `resume` may carry on. `run`, `submit` and `schedule` add
    theirs. `lease` is how long a process that has gone silent keeps its runs. `clock` is for tests.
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
        lease_seconds = seconds(lease, "lease", InvalidInputError)
        if not lease_seconds:
            raise InvalidInputError("lease must be longer than 0 seconds.")
        self._flows = FlowRegistry(flows)
        self._flow_by_run: dict[str, Flow] = {}  # It tells flows apart that have one name.
        self._forget_at = _RUNS_BEFORE_FORGETTING
        self._is_served = False
        self._leases = LeaseManager(open_journal(db), lease_seconds)
        self._leases.journal.clock = clock or SYSTEM_CLOCK
        self._paused_runs = PausedRuns()
        self._view_of = recent_views(self._leases.journal)

    def run(
        self,
        flow: Flow | str,
        input: Any = None,
        *,
        id: str | None = None,
        thread: str | None = None,
        config: Mapping[str, Any] | None = None,
    ) -> Run:
        """Run the flow here until it ends or waits, and give the `Run` whatever its outcome.

        The same id with the same input gives the same run, and carries it on if it is due.
        """
        flow, id = self._chosen(flow, id)
        return self._run(flow, self._starting(flow, input, id, thread, config))

    async def arun(
        self,
        flow: Flow | str,
        input: Any = None,
        *,
        id: str | None = None,
        thread: str | None = None,
        config: Mapping[str, Any] | None = None,
    ) -> Run:
        """As `run`, on the event loop."""
        from towpath.runtime.drivers import async_driver
        from towpath.runtime.drivers.bridge import in_thread

        chosen, own_id = await in_thread(lambda: self._chosen(flow, id))
        session = await in_thread(lambda: self._starting(chosen, input, own_id, thread, config))
        row = await in_thread(session.existing_run)
        if row is None or self._is_due(row):
            run_id = (await async_driver.run(session)).run.id
            row = await in_thread(lambda: self._row(run_id))
        return self._handle(row, chosen)

    def submit(
        self,
        flow: Flow | str,
        input: Any = None,
        *,
        id: str | None = None,
        thread: str | None = None,
        config: Mapping[str, Any] | None = None,
        by: str | None = None,
    ) -> Run:
        """Queue a run for a worker. The same id with the same input gives the same run."""
        flow, id = self._chosen(flow, id)
        self._submit(flow, input, id, thread, config, by=by)
        return self.get(id)

    def work(
        self,
        *,
        until_idle: bool = False,
        max_runs: int = DEFAULT_MAX_RUNS,
        grace: Duration = DEFAULT_GRACE_SECONDS,
        stop: threading.Event | None = None,
    ) -> None:
        """Carry on the runs that are due, and fire schedules, until SIGTERM, Ctrl-C or `stop`.

        Tasks in flight then have `grace` to finish, and their runs are left to other workers.
        """
        from towpath.engine.workers.worker import Worker

        check_count(max_runs, "max_runs", error=InvalidInputError)
        grace_seconds = seconds(grace, "grace", InvalidInputError)
        Worker(self, max_runs, grace_seconds, stop or threading.Event()).work(until_idle)

    def schedule(
        self,
        flow: Flow,
        when: Duration,
        *,
        input: Mapping[str, Any] | None = None,
        name: str | None = None,
        tz: str = "UTC",
        catch_up: CatchUp = "latest",
        overlap: Overlap = "queue",
    ) -> ScheduleHandle:
        """Have workers run the flow at a cron line's times, or at an interval.

        Its name is the flow's, unless one is given. Declaring it again changes only what differs.
        """
        return self._declare(
            Schedule(flow, when, input=input, name=name, tz=tz, catch_up=catch_up, overlap=overlap)
        )

    def schedules(self) -> dict[str, ScheduleHandle]:
        """All that the journal has, by name."""
        return {
            it.name: ScheduleHandle(self, it.name) for it in stored_schedules(self._leases.journal)
        }

    def release(self, flow: Flow, *, share: float = 1.0) -> None:
        """Give this version the new runs that are asked for by name, or that share of them."""
        check_flow(flow)
        name, version = flow._run_name, flow._plan.version or ""
        record_release(self._leases.journal, name, version, share, self._flows.versions_of(name))
        self._flows.add(flow)

    def promote(self, flow: Flow | str) -> None:
        """Give the flow's canary all new runs."""
        end_canary(self._leases.journal, _name_of(flow), is_promoted=True)

    def withdraw(self, flow: Flow | str) -> None:
        """Give the flow's canary no more runs. Those that it has stay on it."""
        end_canary(self._leases.journal, _name_of(flow), is_promoted=False)

    def prune(
        self,
        *,
        older_than: Duration,
        status: str | Iterable[str] | None = None,
        keep_checkpoints: int | None = None,
        keys: bool = False,
        dry_run: bool = False,
    ) -> Pruned:
        """Remove the threads whose runs have all ended that long ago, with one of these statuses.

        With `keep_checkpoints`, threads are instead shortened to that many or more. `keys` also
        removes the business keys of the runs that go, so that their effects can happen again.
        """
        names = ENDED if status is None else [status] if isinstance(status, str) else status
        statuses = {_status(name) for name in names}
        if not ENDED.issuperset(statuses):
            raise InvalidInputError(
                "Only runs that have succeeded, failed or been cancelled are pruned."
            )
        if keep_checkpoints is not None:
            check_count(keep_checkpoints, "keep_checkpoints", error=InvalidInputError)
        age = seconds(older_than, "older_than", InvalidInputError)
        before = self._leases.journal.clock._timestamp() - age
        return Pruning(self._leases, before, statuses, keep_checkpoints, keys, dry_run).carry_out()

    def verify(self) -> list[str]:
        """Read the whole journal. Each text names a damaged event or row."""
        return damage_in(self._leases.journal)

    def import_run(self, exported: Mapping[str, Any]) -> Run:
        """Add a run as `Run.export` gave it. It can then be carried on here."""
        return self.get(import_run(self._leases, exported))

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
        self._paused_runs.clear()
        self._leases.journal.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _rows(self, status: str | None, flow: str | Flow | None, limit: int | None) -> list[RunRow]:
        wanted = None if status is None else _status(status)
        if limit is not None:
            check_count(limit, "limit", least=0, error=InvalidInputError)
        name = None if flow is None else _name_of(flow)
        if name is not None and not is_storable(name):
            return []
        return self._leases.journal.runs.find(status=wanted, flow=name, limit=limit)

    def _row(self, id: str) -> RunRow:
        journal = self._leases.journal
        if is_storable(str(id)) and (rows := journal.runs.find(id=str(id))):
            return rows[0]
        for run in journal.runs.find(thread=str(id), limit=1) if is_storable(str(id)) else ():
            raise UnknownRunError(f"{id!r} is a thread, not a run. Its latest run is {run.id!r}.")
        recent = (run.id for run in journal.runs.find(limit=_RUNS_TO_SUGGEST_FROM))
        raise UnknownRunError(
            f"There is no run {id!r:.80} in {journal.name}.{did_you_mean(id, recent)}"
        )

    def _chosen(self, flow: Flow | str, id: str | None) -> tuple[Flow, str]:
        """A flow that is asked for by name has the version that is released for this id."""
        id, journal = new_run_id() if id is None else id, self._leases.journal
        if not isinstance(flow, str):
            return flow, id
        check_name(id, "A run's id", DEFAULT_LIMITS, InvalidInputError)
        versions = self._flows.versions_of(flow)
        for run in journal.runs.find(id=id) if versions else ():
            if run.flow == flow:
                started = ThreadReader(journal, run.thread).start_of(run)
                return self._flows.exactly(flow, started.version or ""), id
        if versions[1:] and release_of(journal, flow) is None:
            raise InvalidInputError(
                f"{flow!r} has the versions {listing(versions)}. Say which gets new runs with "
                "engine.release(flow), or pass the flow itself."
            )
        version = version_for(journal, flow, id, versions[0]) if versions else ""
        return self._flows.exactly(flow, version), id

    def _declare(self, schedule: Schedule) -> ScheduleHandle:
        name = declare(self._leases, schedule)
        self._flows.add_scheduled(name, schedule.flow)
        return ScheduleHandle(self, name)

    def _submit(
        self,
        flow: Flow,
        input: Mapping[str, Any] | None,
        id: str,
        thread: str | None,
        config: Mapping[str, Any] | None,
        settings: Mapping[str, Any] | None = None,
        line: str | None = None,
        by: str | None = None,
    ) -> None:
        session = self._session(SubmitSession, flow, input, id, thread, config, settings)
        session.line, session.by = line, check_by(by)
        session.submit()
        self._remember(id, flow)

    def _remember(self, id: str, flow: Flow) -> None:
        """Two flows that were given no name may differ only in their code."""
        if flow._run_name in DEFAULT_NAMES:
            self._flow_by_run[id] = flow
        if len(self._flow_by_run) > self._forget_at:
            self._forget_finished()

    def _forget_finished(self) -> None:
        """Other processes may have ended them. The newest may not be in the journal yet."""
        for id in [*self._flow_by_run][: -_RUNS_BEFORE_FORGETTING // 4]:
            rows = self._leases.journal.runs.find(id=id)
            if not rows or rows[0].status in (RunStatus.SUCCEEDED, RunStatus.CANCELLED):
                self._flow_by_run.pop(id, None)
        self._forget_at = max(2 * len(self._flow_by_run), _RUNS_BEFORE_FORGETTING)

    def _starting(
        self,
        flow: Flow,
        input: Mapping[str, Any] | None,
        id: str,
        thread: str | None,
        config: Mapping[str, Any] | None,
        settings: Mapping[str, Any] | None = None,
    ) -> ThreadSession:
        session = self._session(ThreadSession, flow, input, id, thread, config, settings)
        session.existing_run()  # It raises if the id is another run's.
        self._remember(id, flow)
        traced(session, flow.name, input)
        return session

    def _session(
        self,
        kind: type[S],
        flow: Flow,
        input: Mapping[str, Any] | None,
        id: str,
        thread: str | None,
        config: Mapping[str, Any] | None,
        settings: Mapping[str, Any] | None,
    ) -> S:
        self._flows.add(flow)
        plan, options = flow._plan, self._options(flow, config, _MAX_INLINE_WAIT_SECONDS)
        checked = options.config
        values = plan.check_input({} if input is None else input)
        id = check_name(id, "A run's id", plan.limits, InvalidInputError)
        if thread is None and "thread_id" in checked["configurable"]:
            thread = str(checked["configurable"]["thread_id"])
        if thread is None:
            thread = next((run.thread for run in self._leases.journal.runs.find(id=id)), id)
        thread = check_name(thread, "A thread's id", plan.limits, InvalidInputError)
        return kind(plan, values, options, self._leases, thread, id, settings)

    def _options(
        self, flow: Flow, config: Mapping[str, Any] | None, max_inline_wait: float
    ) -> RunOptions:
        options = flow._options_in(None, config)
        options.max_inline_wait = min(max_inline_wait, self._leases.journal.clock._longest_stay)
        options.persists_stream = self._is_served
        return options

    def _is_due(self, run: RunRow) -> bool:
        return run.is_due(self._leases.journal.clock._timestamp())

    def _handle(self, row: RunRow, flow: Flow) -> Run:
        if row.status is RunStatus.SUCCEEDED:
            self._flow_by_run.pop(row.id, None)
        return Run(self, row, flow)

    def _run(self, flow: Flow, session: ThreadSession) -> Run:
        row = session.existing_run()
        if row is None or self._is_due(row):
            row = self._row(sync_driver.run(session).run.id)
        return self._handle(row, flow)

    def _resuming(
        self,
        run: RunRow,
        flow: Flow | None,
        kind: type[S],
        max_inline_wait: float = _MAX_INLINE_WAIT_SECONDS,
    ) -> S:
        flow = flow or self._flow_by_run.get(run.id)
        if flow is None:
            started = ThreadReader(self._leases.journal, run.thread).start_of(run)
            flow = self._flows.flow_of(run.id, started)
        options = self._options(flow, None, max_inline_wait)
        session = kind(flow._plan, None, options, self._leases, run.thread, run.id)
        session.paused_runs = self._paused_runs
        return session


def _name_of(flow: Flow | str) -> str:
    return flow._run_name if isinstance(flow, Flow) else flow


def _status(name: str) -> RunStatus:
    known = [status.value for status in RunStatus]
    if name not in known:
        raise InvalidInputError(
            f"{name!r} is not a run's status.{did_you_mean(name, known)} "
            f"Use one of {listing(known)}."
        )
    return RunStatus(name)
