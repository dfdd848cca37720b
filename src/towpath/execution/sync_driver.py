"""The driver behind `invoke`: it obeys the machine from the caller's thread."""

import time
from contextlib import suppress
from contextvars import copy_context
from queue import Empty, SimpleQueue

from towpath.execution.attempt import Attempt
from towpath.execution.execution import Abandoned, Execution
from towpath.execution.flights import UNWIND_SECONDS, Flights
from towpath.execution.session import Session, pauses

Inbox = SimpleQueue[Attempt | None]


def run(session: Session) -> Execution:
    try:
        waits = pauses()
        while True:
            while (execution := session.open()) is None:
                time.sleep(next(waits))
            _drive(execution)
            if session.is_done_with(execution):
                break
    except BaseException as error:
        session.close(error)
        raise
    session.close(None)
    return execution


def _drive(execution: Execution) -> None:
    inbox = Inbox()
    flights = Flights(execution, inbox.put)
    execution.wake = lambda: inbox.put(None)
    machine, flying, is_recorded = execution.machine, flights.flying, execution.recorder is not None
    try:
        while not execution.is_abandoned:
            starts = machine.advance()
            if is_recorded:
                execution.commit()
            if machine.cancels:
                flights.obey_cancels()
            if not machine.active:
                return
            if len(starts) == 1 and not flying and not machine.timers and starts[0].node.run:
                # Nothing else can happen meanwhile, and a thread hop costs more than a step.
                attempt = execution.inline = Attempt(starts[0], execution)
                copy_context().run(attempt.run)
                execution.settle(attempt)
                continue
            for task in starts:
                flights.launch(task)
            _collect(inbox, flights, execution.seconds_to_wake())
            if machine.timers:
                machine.tick(time.time())
        raise Abandoned
    except BaseException:
        execution.salvage()
        raise
    finally:
        if flying or flights.unwinding or machine.active:
            _unwind(inbox, flights)


def _collect(inbox: Inbox, flights: Flights, timeout: float | None) -> None:
    """Wait for one attempt, and take all that have ended, so that they share a commit."""
    try:
        arrivals = [inbox.get(timeout=timeout)]
    except Empty:
        return
    arrivals += [inbox.get() for _ in range(inbox.qsize())]
    flights.land(arrivals)


def _unwind(inbox: Inbox, flights: Flights) -> None:
    flights.cancel_all()
    deadline = time.monotonic() + UNWIND_SECONDS
    with suppress(Empty):
        while flights.unwinding:
            flights.unwinding -= {inbox.get(timeout=max(deadline - time.monotonic(), 0))}
