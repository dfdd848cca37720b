"""The internal client: everything that can be done with a journal and a set of flows.

Every way into Towpath that deals in runs by id goes through one `Client`. `Engine`, `Run` and
`ScheduleHandle` are its public facades. The worker, the command line, the server and Temporal use
it directly, so a new feature is added here once and is then within the reach of all of them.

The client itself starts runs and records what people do to them. Its parts do the rest:

- `flows` has the flows that it may run, and `releases` chooses among their versions.
- `schedules` declares and changes schedules.
- `read(id)` returns a `RunReader`, which answers questions about one run.
"""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Self, TypeVar

from towpath.common.duration import Duration, seconds
from towpath.common.text import did_you_mean, listing
from towpath.compat.config import name_thread
from towpath.core.errors import InvalidInputError
from towpath.core.names import check_by, check_name, is_storable
from towpath.core.policies.limits import check_count
from towpath.core.status import ENDED, RunStatus
from towpath.engine.control.migrate import StateChange, record_migration
from towpath.engine.control.retry import record_retry
from towpath.engine.control.signals import record_answer, record_cancel, record_resolution
from towpath.engine.forks.fork import record_fork
from towpath.engine.nonblocking import off_loop
from towpath.engine.read.reader import RunReader, find_run
from towpath.engine.read.tail import RunCache
from towpath.engine.registry import FlowRegistry, UnnamedFlows, check_flow
from towpath.engine.releases import Releases
from towpath.engine.schedules.schedule import Schedules
from towpath.engine.sessions import SubmitSession
from towpath.engine.upkeep.prune import Pruned, Pruning
from towpath.engine.upkeep.transfer import export_run, import_run
from towpath.engine.upkeep.verify import damage_in
from towpath.flow import Flow, capture_logs, plan_of, watch_run
from towpath.journal.addresses import absolute_location
from towpath.journal.leases import DEFAULT_LEASE_SECONDS, LeaseManager
from towpath.journal.log.reader import ThreadReader
from towpath.journal.open import open_journal
from towpath.journal.protocols import Journal, RunRow
from towpath.runtime.drivers import sync_driver
from towpath.runtime.opening.paused_runs import PausedRuns
from towpath.runtime.opening.thread import ThreadSession
from towpath.runtime.options import RunOptions
from towpath.runtime.streaming.persist import persist_stream
from towpath.system.scheduler import SYSTEM_CLOCK, SystemClock

S = TypeVar("S", bound=ThreadSession)

_MAX_INLINE_WAIT_SECONDS = 60.0
_CACHED_RUNS = 16


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The options of an engine that hold for any journal. A command inherits those of its APP's."""

    lease: float = DEFAULT_LEASE_SECONDS
    """For how many seconds a process that has gone silent keeps its runs."""

    def __post_init__(self) -> None:
        if not self.lease:
            raise InvalidInputError("lease must be longer than 0 seconds.")


DEFAULT_SETTINGS = Settings()


class Client:
    """A journal with the flows that may run on it. Any thread may call any of its methods."""

    def __init__(
        self,
        db: str | os.PathLike[str] | Journal,
        flows: Iterable[Flow] = (),
        settings: Settings = DEFAULT_SETTINGS,
        clock: SystemClock = SYSTEM_CLOCK,
    ) -> None:
        self.settings = settings
        self.flows = FlowRegistry(flows)
        self.journal = journal = open_journal(db)
        journal.clock = clock
        self.location: str | None = None
        """The path or address by which another client can open the journal, if any can."""
        if journal.is_durable and not isinstance(db, Journal):
            self.location = absolute_location(os.fspath(db))
        self.leases = LeaseManager(journal, settings.lease)
        self.releases = Releases(journal, self.flows)
        self.schedules = Schedules(self.leases, self.flows)
        self.unnamed_flows = UnnamedFlows(journal)
        self.persists_streams = False
        """Whether its runs store their tokens and chunks, which a server's event streams need."""
        self._paused_runs = PausedRuns()
        self._cache_for = lru_cache(_CACHED_RUNS)(
            lambda thread, run_id: RunCache(ThreadReader(journal, thread))
        )

    def close(self) -> None:
        """Let go of the database. It is opened again if the client is used again."""
        self._paused_runs.clear()
        self.journal.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    # Reading runs

    def read(self, id: str) -> RunReader:
        """Return a reader of the run with this id, or raise `UnknownRunError`."""
        return self.reader_of(find_run(self.journal, id))

    def reader_of(self, row: RunRow) -> RunReader:
        return RunReader(self.leases, row, self._cache_for)

    def runs(self, status: str | None, flow: str | None, limit: int | None) -> list[RunReader]:
        """Return readers of the runs with this status and of this flow, newest first."""
        wanted = None if status is None else _status(status)
        if limit is not None:
            check_count(limit, "limit", least=0, error=InvalidInputError)
        if flow is not None and not is_storable(flow):
            return []
        return [*map(self.reader_of, self.journal.runs.find(status=wanted, flow=flow, limit=limit))]

    # Starting and resuming runs

    def submit(
        self,
        flow: Flow,
        input: Any,
        id: str,
        *,
        thread: str | None = None,
        config: Mapping[str, Any] | None = None,
        settings: Mapping[str, Any] | None = None,
        line: str | None = None,
        by: str | None = None,
    ) -> None:
        """Queue a run for a worker. `settings` are stored with its start."""
        session = self._session(SubmitSession, flow, input, id, thread, config, settings)
        session.line, session.by = line, check_by(by)
        session.submit()
        self.unnamed_flows.remember(id, flow)

    def starting(
        self,
        flow: Flow,
        input: Any,
        id: str,
        *,
        thread: str | None = None,
        config: Mapping[str, Any] | None = None,
        settings: Mapping[str, Any] | None = None,
    ) -> ThreadSession:
        """Check a request to run a flow in this process, and return its session for `run`."""
        session = self._session(ThreadSession, flow, input, id, thread, config, settings)
        session.existing_run()  # It raises if the id is another run's.
        self.unnamed_flows.remember(id, flow)
        capture_logs(session.plan, is_recorded=True)
        flow._watch_call(session.options, input)
        return session

    def resuming(
        self,
        run: RunRow,
        flow: Flow | None,
        kind: type[S],
        max_inline_wait: float = _MAX_INLINE_WAIT_SECONDS,
    ) -> S:
        """Return a session that carries the run on, with `flow` or else the one that fits it."""
        flow = flow or self.unnamed_flows.get(run.id)
        if flow is None:
            flow = self.flows.flow_of(run.id, self.reader_of(run).started())
        options = self._options(flow, None, max_inline_wait)
        name_thread(options, run.thread)
        capture_logs(plan_of(flow), is_recorded=True)
        session = kind(plan_of(flow), None, options, self.leases, run.thread, run.id)
        session.paused_runs = self._paused_runs
        return session

    def run(self, session: ThreadSession) -> RunReader:
        """Drive a new run, or one that is due, until it ends or waits. Any other is left alone."""
        row = session.existing_run()
        if row is None or row.is_due(self.journal.now()):
            row = find_run(self.journal, sync_driver.run(session).run.id)
        return self._after_running(row)

    async def arun(self, session: ThreadSession) -> RunReader:
        """Do as `run` does, on the event loop."""
        from towpath.runtime.drivers import async_driver

        row = await off_loop(session.existing_run)
        if row is None or row.is_due(self.journal.now()):
            run_id = (await async_driver.run(session)).run.id
            row = await off_loop(lambda: find_run(self.journal, run_id))
        return self._after_running(row)

    def resume(self, run: RunReader, flow: Flow | None = None) -> None:
        """Carry a run on in this process, unless it has ended."""
        if run.row.status not in ENDED:
            sync_driver.run(self.resuming(run.row, flow, ThreadSession))

    async def aresume(self, run: RunReader, flow: Flow | None = None) -> None:
        """Do as `resume` does, on the event loop."""
        from towpath.runtime.drivers import async_driver

        if run.row.status not in ENDED:
            session = await off_loop(lambda: self.resuming(run.row, flow, ThreadSession))
            await async_driver.run(session)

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
        self.flows.add(flow)
        plan, options = plan_of(flow), self._options(flow, config, _MAX_INLINE_WAIT_SECONDS)
        values = plan.check_input({} if input is None else input)
        id = check_name(id, "A run's id", plan.limits, InvalidInputError)
        if thread is None:
            thread = options.thread_id
        if thread is None:
            thread = next((run.thread for run in self.journal.runs.find(id=id)), id)
        thread = check_name(thread, "A thread's id", plan.limits, InvalidInputError)
        name_thread(options, thread)
        return kind(plan, values, options, self.leases, thread, id, settings)

    def _options(
        self, flow: Flow, config: Mapping[str, Any] | None, max_inline_wait: float
    ) -> RunOptions:
        options = flow._options_in(None, config)
        options.max_inline_wait = min(max_inline_wait, self.journal.clock._longest_stay)
        watch_run(options)
        if self.persists_streams:
            persist_stream(options)
        return options

    def _after_running(self, row: RunRow) -> RunReader:
        if row.status is RunStatus.SUCCEEDED:
            self.unnamed_flows.forget(row.id)
        return self.reader_of(row)

    # What a person may do to a run. These only record, and `Run` documents their arguments.

    def answer(self, run: RunReader, value: Any, question: str | None, by: str | None) -> None:
        record_answer(self.leases, run, value, question, by)

    def cancel(self, run: RunReader, by: str | None, reason: str | None) -> None:
        record_cancel(self.leases, run, by, reason)

    def resolve(self, run: RunReader, key: str, done: bool, result: Any, by: str | None) -> None:
        record_resolution(self.leases, run, key, done, result, by)

    def retry(self, run: RunReader, task: str | None, by: str | None) -> None:
        record_retry(self.leases, run.row, task, check_by(by))

    def migrate(
        self,
        run: RunReader,
        flow: Flow,
        rename: Mapping[str, str],
        state: StateChange | None,
        by: str | None,
    ) -> None:
        check_flow(flow)
        record_migration(self.leases, run.row, plan_of(flow), rename, state, by)
        self.flows.add(flow)
        self.unnamed_flows.remember(run.id, flow)

    def fork(
        self,
        run: RunReader,
        at: str | int | None,
        update: Mapping[str, Any],
        *,
        id: str | None,
        repeat_effects: bool,
        by: str | None,
        flow: Flow | None = None,
    ) -> RunReader:
        """Queue a fork of the run, and return its reader. `flow` is the run's, if that is known."""
        flow = flow or self.unnamed_flows.get(run.id)
        plan = self.flows.plan_at_hand(run.started(), flow) if update else None
        return self.reader_of(
            record_fork(self.leases, run, at, update, id, repeat_effects, check_by(by), plan)
        )

    # Looking after the journal. `Engine` and `Run` document these.

    def prune(
        self,
        *,
        older_than: Duration,
        status: str | Iterable[str] | None,
        keep_checkpoints: int | None,
        keys: bool,
        dry_run: bool,
    ) -> Pruned:
        names = ENDED if status is None else [status] if isinstance(status, str) else status
        statuses = {_status(name) for name in names}
        if not ENDED.issuperset(statuses):
            raise InvalidInputError(
                "Only runs that have succeeded, failed or been cancelled are pruned."
            )
        if keep_checkpoints is not None:
            check_count(keep_checkpoints, "keep_checkpoints", error=InvalidInputError)
        before = self.journal.now() - seconds(older_than, "older_than", InvalidInputError)
        return Pruning(self.leases, before, statuses, keep_checkpoints, keys, dry_run).carry_out()

    def verify(self) -> list[str]:
        return damage_in(self.journal)

    def export_run(self, run: RunReader) -> dict[str, Any]:
        return export_run(self.journal, run.row)

    def import_run(self, exported: Mapping[str, Any]) -> RunReader:
        return self.read(import_run(self.leases, exported))


def _status(name: str) -> RunStatus:
    """Return the status that a user has named, or raise an error that lists them all."""
    known = [status.value for status in RunStatus]
    if name not in known:
        raise InvalidInputError(
            f"{name!r} is not a run's status.{did_you_mean(name, known)} "
            f"Use one of {listing(known)}."
        )
    return RunStatus(name)
