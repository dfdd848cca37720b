"""Two more ways to hold a thread: to queue a run on it, and to take a run up as a worker."""

from towpath.common.text import listing
from towpath.compat.config import storable_part
from towpath.core.errors import Cancelled, LeaseLostError, ThreadBusyError
from towpath.core.events import RunStarted
from towpath.core.failure import Failure
from towpath.core.status import ENDED
from towpath.journal.leases import LeaseManager
from towpath.journal.log.reader import ThreadReader
from towpath.journal.log.writer import ThreadWriter
from towpath.journal.protocols import ROOT, RunRow
from towpath.journal.state.history import History
from towpath.runtime.context import FlowContext
from towpath.runtime.crashes.counting import give_up
from towpath.runtime.drivers import sync_driver
from towpath.runtime.opening import resuming
from towpath.runtime.opening.thread import ThreadSession
from towpath.runtime.recording import Recorder
from towpath.system.diagnostics import warn
from towpath.system.scheduler import pauses, scheduler


class SubmitSession(ThreadSession):
    line: str | None = None
    by: str | None = None

    def submit(self) -> None:
        waits, given = pauses(), self.options.config["configurable"]
        if lost := given.keys() - {
            "thread_id",
            *storable_part(self.options.config).get("configurable", ()),
        }:
            warn(
                f"A queued run keeps only text, numbers and booleans of its config, "
                f"so not {listing(sorted(lost))}."
            )
        try:
            while self.existing_run() is None:
                self._check_is_free(self._latest_run())
                if self._open_only() is not None:
                    return
                scheduler().sleep(next(waits))
        finally:
            self.close(None)

    def _open_only(self) -> FlowContext | None:
        try:
            return self.open()
        except _AlreadyThere:
            return None

    def _start(self, recorder: Recorder, latest: RunRow | None) -> FlowContext:
        if self.existing_run() is not None:
            raise _AlreadyThere
        self._check_is_free(latest)
        flow = self._new_run(recorder, latest)
        machine = flow.machine
        assert machine.events
        started = machine.events[0]
        assert isinstance(started, RunStarted)
        machine.events[0] = started._replace(is_queued=True, line=self.line, by=self.by)
        resuming.restore(flow, History(self._reader, ROOT))
        machine.rule.await_input(self._stored)
        for instrument in flow.instruments:
            instrument.run_queued(flow)
        flow.commit()
        return flow

    def _check_is_free(self, latest: RunRow | None) -> None:
        if latest is not None and latest.id != self._run_id and latest.status not in ENDED:
            raise ThreadBusyError(
                f"Thread {latest.thread!r} has run {latest.id!r}, which is {latest.status}. Wait "
                "for that or cancel it, and then submit the next."
            )


class _AlreadyThere(Exception):
    pass


class Taken(Exception):
    """Somebody else has the run, or has had it since it was seen to be due."""


class WorkerSession(ThreadSession):
    seen: RunRow
    _flow: FlowContext | None = None
    _is_suspending = False
    _loss: LeaseLostError | None = None

    def run(self) -> FlowContext:
        try:
            return sync_driver.run(self)
        except Cancelled:
            if self._loss is None:
                raise
            raise self._loss from None

    @property
    def is_open(self) -> bool:
        return self._flow is not None

    def stop_if_lost(self) -> None:
        """From another thread than the run's: stop the run if another process has taken it over."""
        if self._flow is not None and self._recorder is not None and self.holds_thread:
            try:
                self._recorder.writer.held_until()
            except LeaseLostError as error:
                self._loss = error
                self._flow.run.abandon()

    def open(self) -> FlowContext:
        if (flow := super().open()) is None:
            raise Taken
        self._flow = flow
        if self._is_suspending:
            self.suspend()
        return flow

    def suspend(self) -> None:
        self._is_suspending = True
        if (flow := self._flow) is not None:
            flow.run.suspend()

    def abandon(self, error: BaseException) -> None:
        """From another thread than the run's, which may be stuck in a task."""
        if (flow := self._flow) is not None:
            self.close(error)
            flow.run.abandon()

    def _start(self, recorder: Recorder, latest: RunRow | None) -> FlowContext:
        if latest != self.seen:
            raise Taken
        return super()._start(recorder, latest)


def record_failure(leases: LeaseManager, run: RunRow, failure: Failure) -> None:
    """Give a run up without calling its code, unless it has come to rest or has another owner."""
    journal = leases.journal
    with leases.holding_if_free(run.thread) as lease:
        for latest in journal.runs.find(id=run.id):
            if lease is not None and latest.is_due(journal.now()):
                writer = ThreadWriter(journal, lease)
                give_up(writer, ThreadReader(journal, run.thread), latest, failure)
                writer.commit()
