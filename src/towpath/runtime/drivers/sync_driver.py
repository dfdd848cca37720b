"""The driver behind `invoke` and `stream`: it obeys the machine from the caller's thread."""

import threading
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any

from towpath.core.task import TaskState
from towpath.runtime.context import FlowContext
from towpath.runtime.drivers.maybe_async import resolve
from towpath.runtime.executors.local import UNWIND_SECONDS, Flights
from towpath.runtime.opening.session import Session
from towpath.runtime.tasks.attempt import Attempt
from towpath.runtime.tasks.outcome import HandedBack
from towpath.system.clock import pauses
from towpath.system.finalizers import outside_collector, watch_collector
from towpath.system.scheduler import scheduler


def run(session: Session) -> FlowContext:
    driver = _Driver(session)
    while driver.go():
        pass
    return driver.finish()


def stream(session: Session) -> Iterator[Any]:
    driver, subscription, is_going = _Driver(session), session.options.subscription, True
    assert subscription is not None
    watch_collector()
    while is_going:
        is_going = driver.go()
        try:
            with session.parked(threading.current_thread(), driver.flow):
                while subscription.chunks:
                    yield subscription.chunks.popleft()
        except BaseException as error:
            outside_collector(partial(driver.stop, error))
            raise
    driver.finish().ending()  # It raises if the run has failed.


class _Driver:
    flow: FlowContext

    def __init__(self, session: Session) -> None:
        self._session = session
        self._inbox: SimpleQueue[Attempt | None] = scheduler().new_queue()
        self._flights: Flights | None = None
        self._starts: list[TaskState] | None = None  # Recorded as started, and not yet launched.

    def go(self) -> bool:
        """Drive until a stream has chunks to hand over, and give True, or until the call ends."""
        session, trace = self._session, self._session.options.trace
        try:
            if trace is not None and trace.run is None:
                resolve(trace.start(), None)
            while True:
                if self._drive(self._flights or self._open()):
                    return True
                self._unwind()
                if session.is_done_with(self.flow):
                    break
        except BaseException as error:
            self.stop(error)
            raise
        session.close(None)
        return False

    def finish(self) -> FlowContext:
        if (observer := self._session.observer) is not None:
            observer.end(None)
        if (trace := self._session.options.trace) is not None:
            resolve(trace.end(self.flow), None)
        return self.flow

    def stop(self, error: BaseException) -> None:
        try:
            if self._flights is not None:
                self._flights.salvage(self._inbox.get() for _ in range(self._inbox.qsize()))
                self._unwind()
        finally:
            self._session.close(error)
        if (observer := self._session.observer) is not None:
            observer.end(error)
        if (trace := self._session.options.trace) is not None:
            resolve(trace.fail(error), None)

    def _open(self) -> Flights:
        waits = pauses()
        while (flow := self._session.open_next()) is None:
            scheduler().sleep(next(waits))
        self.flow, self._starts = flow, None
        self._flights = Flights(flow, self._inbox.put)
        return self._flights

    def _drive(self, flights: Flights) -> bool:
        flow, starts = self.flow, self._starts
        machine, emitter, subscription = flow.machine, flow.emitter, flow.options.subscription
        flying, is_recorded = flights.flying, flow.recorder is not None
        may_inline = (subscription is None or not subscription.is_live) and not (
            machine.gate or flights.is_timed
        )
        # A worker must be able to walk away from a task that hangs after it has been cancelled.
        may_inline = may_inline and not flow.options.is_unattended
        while True:
            if flow.is_poked:
                starts = flow.look(starts)
            if starts is not None:
                is_alone = len(starts) == 1 and not (
                    flying or machine.timers or flow.expects_mail or starts[0].node.guards
                )
                if is_alone and may_inline and starts[0].node.run:
                    # Nothing else can happen meanwhile, and a thread hop costs more than a step.
                    attempt = flow.inline = flow.new_attempt(starts[0], flow)
                    flow.context.copy().run(attempt.run)
                    flow.settle(attempt)
                else:
                    self._fly(flights, starts)
            starts = machine.advance()
            if is_recorded:
                flow.commit()
            if machine.cancels:
                flights.obey_cancels()
            if emitter is not None:
                emitter.flush(starts)
            if not machine.active:
                return False
            if subscription is not None and subscription.chunks and not subscription.is_held:
                self._starts = flights.put_off(starts)
                return True

    def _fly(self, flights: Flights, starts: list[TaskState]) -> None:
        """Wait for one attempt, and take all that have ended, so that they share a commit."""
        flow, inbox = self.flow, self._inbox
        for task in starts:
            flights.launch(task)
        if flow.is_handing_back and not flights.flying:
            raise HandedBack
        with suppress(Empty):
            arrivals = [inbox.get(timeout=flights.seconds_to_wake())]
            flights.land(arrivals + [inbox.get() for _ in range(inbox.qsize())])
        flights.keep_time()
        if flow.expects_mail:
            flow.read_mail()

    def _unwind(self) -> None:
        flights, self._flights = self._flights, None
        if flights is None or not flights.cancel_all():
            return
        deadline = scheduler().monotonic() + UNWIND_SECONDS
        with suppress(Empty):
            while flights.unwinding:
                flights.unwinding -= {
                    self._inbox.get(timeout=max(deadline - scheduler().monotonic(), 0))
                }
