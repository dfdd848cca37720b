"""The driver behind `ainvoke` and `astream`: it obeys the machine and never blocks its loop."""

import asyncio
import threading
import types
from collections.abc import AsyncIterator, Callable, Coroutine, Generator
from contextvars import Context
from functools import partial
from typing import Any, TypeVar

from towpath.core.task import TaskState
from towpath.runtime.context import FlowContext
from towpath.runtime.drivers import shared_commits
from towpath.runtime.drivers.bridge import call_on, in_thread
from towpath.runtime.drivers.maybe_async import aresolve
from towpath.runtime.executors.local import UNWIND_SECONDS, Flights
from towpath.runtime.opening.session import Session
from towpath.runtime.tasks.attempt import Attempt
from towpath.runtime.tasks.outcome import HandedBack
from towpath.system.clock import pauses
from towpath.system.scheduler import scheduler

T = TypeVar("T")

# Tasks that never really wait would otherwise keep the loop to themselves.
_SECONDS_BETWEEN_YIELDS = 0.002


async def run(session: Session) -> FlowContext:
    driver = _Driver(session)
    while await driver.go():
        pass
    return await driver.finish()


async def stream(prepare: Callable[[], Session]) -> AsyncIterator[Any]:
    """The session is made at the first read, and in the reader's context, as a generator's is."""
    session = prepare()
    driver, subscription, is_going = _Driver(session), session.options.subscription, True
    assert subscription is not None
    while is_going:
        is_going = await driver.go()
        try:
            with session.parked(asyncio.current_task(), driver.flow):
                while subscription.chunks:
                    yield subscription.chunks.popleft()
        except BaseException as error:
            await driver.stop(error)
            raise
    (await driver.finish()).ending()  # It raises if the run has failed.


class _Driver:
    flow: FlowContext
    _task: asyncio.Task[Any] | None = None
    _is_cut_short = False

    def __init__(self, session: Session) -> None:
        session.options.is_async = True
        self._session = session
        self._inbox = _Inbox()
        self._flights: Flights | None = None
        self._starts: list[TaskState] | None = None

    async def go(self) -> bool:
        session, trace = self._session, self._session.options.trace
        try:
            if trace is not None and trace.run is None:
                await aresolve(trace.start())
            while True:
                if await self._drive(self._flights or await self._open()):
                    return True
                await self._unwind()
                if session.is_done_with(self.flow):
                    break
        except GeneratorExit as error:  # Its loop is gone, so nothing can be awaited.
            session.close(error)
            raise
        except BaseException as error:
            await self.stop(error)
            raise
        if session.holds_thread:
            await self._call(lambda: session.close(None))
        return False

    async def finish(self) -> FlowContext:
        if (observer := self._session.observer) is not None:
            observer.end(None)
        if (trace := self._session.options.trace) is not None:
            await aresolve(trace.end(self.flow))
        return self.flow

    async def stop(self, error: BaseException) -> None:
        try:
            if (flights := self._flights) is not None:
                await self._call(partial(flights.salvage, self._inbox.take_now()))
            await self._unwind()
        finally:
            await self._call(lambda: self._session.close(error))
        if (observer := self._session.observer) is not None:
            observer.end(error)
        if (trace := self._session.options.trace) is not None:
            await aresolve(trace.fail(error))

    async def _call(self, function: Callable[[], T]) -> T:
        return await in_thread(function) if self._session.blocks else function()

    async def _open(self) -> Flights:
        waits = pauses()
        while (flow := await self._call(self._session.open_next)) is None:
            await asyncio.sleep(next(waits))
        self.flow, self._starts, flow.loop = flow, None, self._inbox.loop
        flow.stop_inline = partial(call_on, self._inbox.loop, self._cut_short, flow)
        self._flights = Flights(flow, self._inbox.put)
        return self._flights

    async def _drive(self, flights: Flights) -> bool:
        flow, starts, blocks = self.flow, self._starts, self._session.blocks
        machine, emitter, subscription = flow.machine, flow.emitter, flow.options.subscription
        flying, is_recorded = flights.flying, flow.recorder is not None
        may_inline = (subscription is None or not subscription.is_live) and not (
            machine.gate or flights.is_timed
        )
        yield_at = scheduler().monotonic() + _SECONDS_BETWEEN_YIELDS
        self._task = asyncio.current_task()
        while True:
            if flow.is_poked:
                starts = flow.look(starts)
            if starts is not None:
                is_alone = len(starts) == 1 and not (
                    flying or machine.timers or flow.expects_mail or starts[0].node.guards
                )
                if is_alone and may_inline and starts[0].node.arun:
                    attempt = flow.inline = flow.new_attempt(starts[0], flow)
                    await _in_context(flow.context.copy(), attempt.arun())
                    if self._is_cut_short:
                        self._take_back_cancel()
                    flow.settle(attempt)
                    if scheduler().monotonic() > yield_at and not blocks:
                        await asyncio.sleep(0)
                        yield_at = scheduler().monotonic() + _SECONDS_BETWEEN_YIELDS
                else:
                    await self._fly(flights, starts)
            starts = machine.advance()
            if blocks and machine.events and machine.active and flow.options.durability == "sync":
                await shared_commits.commit(flow)
            elif blocks and machine.events:
                await in_thread(partial(self._commit, flow))
            elif is_recorded:
                self._commit(flow)
            if machine.cancels:
                flights.obey_cancels()
            if emitter is not None:
                emitter.flush(starts)
            if not machine.active:
                return False
            if subscription is not None and subscription.chunks and not subscription.is_held:
                self._starts = flights.put_off(starts)
                return True

    def _commit(self, flow: FlowContext) -> None:
        flow.commit()
        if not (flow.machine.active or flow.machine.termination.is_closing):
            # At once, since code on the loop that sees the run at rest may wait for its thread.
            self._session.close(None)

    def _cut_short(self, flow: FlowContext) -> None:
        """An attempt that the driver awaits by itself is cancelled through the driver's task."""
        attempt = flow.inline
        if self._task and attempt and attempt.is_cancelled and not attempt.is_over:
            self._is_cut_short = self._is_cut_short or self._task.cancel()

    def _take_back_cancel(self) -> None:
        self._is_cut_short = False
        if self._task is not None and self._task.uncancel():
            raise asyncio.CancelledError  # The caller has cancelled it too.

    async def _fly(self, flights: Flights, starts: list[TaskState]) -> None:
        flow = self.flow
        for task in starts:
            flights.launch(task)
        if flow.is_handing_back and not flights.flying:
            raise HandedBack
        flights.land(await self._inbox.take(flights.seconds_to_wake()))
        flights.keep_time()
        if flow.expects_mail:
            await self._call(flow.read_mail)

    async def _unwind(self) -> None:
        flights, self._flights = self._flights, None
        if flights is None or not flights.cancel_all():
            return
        deadline = scheduler().monotonic() + UNWIND_SECONDS
        while flights.unwinding and scheduler().monotonic() < deadline:
            flights.unwinding.difference_update(
                await self._inbox.take(deadline - scheduler().monotonic())
            )


@types.coroutine
def _in_context(
    context: Context, coroutine: Coroutine[Any, Any, None]
) -> Generator[Any, Any, None]:
    """Await it with its own context variables, as in a task, but with no trip through the loop."""
    in_context = context.run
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
        return self.take_now()

    def take_now(self) -> list[Attempt | None]:
        arrivals, self._arrivals = self._arrivals, []
        return arrivals

    def _wake(self) -> None:
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_result(None)
