"""The driver behind `ainvoke`: it obeys the machine without ever blocking the caller's loop."""

import asyncio
import threading
import time
import types
from collections.abc import Callable, Coroutine, Generator
from contextvars import copy_context
from typing import Any, TypeVar

from towpath.execution.attempt import Attempt
from towpath.execution.execution import Abandoned, Execution
from towpath.execution.flights import UNWIND_SECONDS, Flights
from towpath.execution.loops import call_on, in_thread
from towpath.execution.session import Session, pauses

T = TypeVar("T")

# Tasks that never really wait would otherwise keep the loop to themselves.
_SECONDS_BETWEEN_YIELDS = 0.002


async def run(session: Session) -> Execution:
    async def call(function: Callable[[], T]) -> T:
        return await in_thread(function) if session.blocks else function()

    stopped_by: BaseException | None = None
    try:
        waits = pauses()
        while True:
            while (execution := await call(session.open)) is None:
                await asyncio.sleep(next(waits))
            await _drive(execution, session.blocks)
            if session.is_done_with(execution):
                break
    except BaseException as error:
        stopped_by = error
        raise
    finally:
        if isinstance(stopped_by, GeneratorExit):  # Its loop is gone, so nothing can be awaited.
            session.close(stopped_by)
        else:
            await call(lambda: session.close(stopped_by))
    return execution


async def _drive(execution: Execution, blocks: bool) -> None:
    inbox = _Inbox()
    flights = Flights(execution, inbox.put)
    execution.loop, execution.wake = inbox.loop, lambda: inbox.put(None)
    machine, flying, is_recorded = execution.machine, flights.flying, execution.recorder is not None
    yield_at = time.monotonic() + _SECONDS_BETWEEN_YIELDS
    try:
        while not execution.is_abandoned:
            starts = machine.advance()
            if blocks and machine.events:
                await in_thread(execution.commit)
            elif is_recorded:
                execution.commit()
            if machine.cancels:
                flights.obey_cancels()
            if not machine.active:
                return
            if len(starts) == 1 and not flying and not machine.timers and starts[0].node.arun:
                attempt = execution.inline = Attempt(starts[0], execution)
                await _in_own_context(attempt.arun())
                execution.settle(attempt)
                if time.monotonic() > yield_at and not blocks:
                    await asyncio.sleep(0)
                    yield_at = time.monotonic() + _SECONDS_BETWEEN_YIELDS
                continue
            for task in starts:
                flights.launch(task)
            flights.land(await inbox.take(execution.seconds_to_wake()))
            if machine.timers:
                machine.tick(time.time())
        raise Abandoned
    except GeneratorExit:
        flying.clear()
        flights.unwinding.clear()
        raise
    finally:
        flights.cancel_all()
        deadline = time.monotonic() + UNWIND_SECONDS
        while flights.unwinding and time.monotonic() < deadline:
            flights.unwinding.difference_update(await inbox.take(deadline - time.monotonic()))


@types.coroutine
def _in_own_context(coroutine: Coroutine[Any, Any, None]) -> Generator[Any, Any, None]:
    """Await it with its own context variables, as in a task, but with no trip through the loop."""
    in_context = copy_context().run
    step: Callable[[Any], Any] = coroutine.send
    value: Any = None
    while True:
        try:
            awaited = in_context(step, value)
        except StopIteration:
            return
        try:
            step, value = coroutine.send, (yield awaited)
        except GeneratorExit:
            in_context(coroutine.close)
            raise
        except BaseException as error:
            step, value = coroutine.throw, error


class _Inbox:
    """Filled from any thread, and emptied on the loop."""

    def __init__(self) -> None:
        self.loop = asyncio.get_running_loop()
        self._thread = threading.get_ident()
        self._arrivals: list[Attempt | None] = []
        self._waiter: asyncio.Future[None] | None = None

    def put(self, attempt: Attempt | None) -> None:
        if threading.get_ident() == self._thread:
            self._arrivals.append(attempt)
            self._wake()
        else:
            call_on(self.loop, self.put, attempt)

    async def take(self, timeout: float | None) -> list[Attempt | None]:
        if not self._arrivals:
            self._waiter = self.loop.create_future()
            timer = None if timeout is None else self.loop.call_later(timeout, self._wake)
            try:
                await self._waiter
            finally:
                if timer is not None:
                    timer.cancel()
        arrivals, self._arrivals = self._arrivals, []
        return arrivals

    def _wake(self) -> None:
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_result(None)
