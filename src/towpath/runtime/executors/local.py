"""The attempts that a driver has handed to threads or to a loop."""

import math
from collections.abc import Callable, Iterable
from contextlib import suppress

from towpath.common.exception_groups import leaves
from towpath.core.errors import (
    BudgetExceededError,
    Cancelled,
    CircuitOpenError,
    ContractError,
    Fatal,
    GraphBubbleUp,
    SerializationError,
    TowpathError,
)
from towpath.core.superstep.rule import SuperstepRule
from towpath.core.task import TaskState
from towpath.runtime.context import FlowContext
from towpath.runtime.executors.deadlines import Deadlines
from towpath.runtime.limits.breakers import Report
from towpath.runtime.tasks.attempt import Attempt
from towpath.system.diagnostics import describe
from towpath.system.scheduler import scheduler

UNWIND_SECONDS = 2.0
"""How long a run that is over waits for its cancelled async tasks to run their `finally`."""

_NOT_THEIR_FAULT = (BudgetExceededError, ContractError, Fatal, GraphBubbleUp, SerializationError)
"""A breaker does not hold these against the service behind it."""


class Flights:
    """`post` tells the driver, from any thread, that an attempt has ended."""

    def __init__(self, flow: FlowContext, post: Callable[[Attempt | None], None]) -> None:
        self._flow = flow
        self._post = post
        self.flying: dict[TaskState, Attempt] = {}
        self.unwinding: set[Attempt] = set()
        self._deadlines: Deadlines | None = None
        self._reports: dict[Attempt, Report] = {}  # To breakers.
        self.is_timed = flow.machine.meter is not None or bool(flow.options.step_timeout)
        """Even tasks that have no guards of their own."""
        flow.wake = lambda: post(None)
        if flow.options.subscription is not None:
            flow.options.subscription.wake = flow.wake

    def launch(self, task: TaskState) -> None:
        flow = self._flow
        attempt = self.flying[task] = flow.new_attempt(task, flow)
        context, loop, post = flow.context.copy(), flow.loop, self._post
        if task.node.guards is not None or self.is_timed:
            post = self._guard(attempt)
            if attempt.error is not None:
                post(attempt)
                return
        if not flow.needs_no_thread(task):
            scheduler().submit(lambda: (context.run(attempt.run), post(attempt)))
            return
        from towpath.runtime.drivers.bridge import background_loop, start_on

        if loop is None:
            loop = background_loop()
            loop.call_soon_threadsafe(start_on, loop, attempt, post, context=context)
        else:
            context.run(start_on, loop, attempt, post)

    def put_off(self, starts: list[TaskState]) -> list[TaskState]:
        """Those that can wait for a stream's reader. One with a slot in a pool starts now."""
        with_slots = self._flow.host.slots.keys() & starts if self._flow.host.slots else ()
        for task in with_slots:
            self.launch(task)
        return [task for task in starts if task not in with_slots]

    def land(self, arrivals: Iterable[Attempt | None]) -> None:
        """None among them is a mere wake-up."""
        # Results go first, so that a failure beside them does not cancel work that is done.
        for attempt in sorted(filter(None, arrivals), key=lambda it: it.error is not None):
            if self._reports:
                self._report(attempt, attempt.error)
            if self._lands(attempt):
                self._flow.settle(attempt)

    def seconds_to_wake(self) -> float | None:
        deadline = math.inf if self._deadlines is None else self._deadlines.next
        return self._flow.seconds_to_wake(deadline)

    def keep_time(self) -> None:
        """Fail the attempts that are overdue, and make the retries ready that are due."""
        flow, deadlines = self._flow, self._deadlines
        machine = flow.machine
        if flow.is_poked:
            flow.look()
        if deadlines is not None:
            now = flow.now()
            for attempt, error in deadlines.overdue(now):
                if attempt.task in machine.running:
                    self._time_out(attempt, error, now)
            is_going = machine.active and not machine.is_cancelling
            if (late := deadlines.step_error(now)) is not None and is_going:
                self._time_out_step(late)
        if machine.timers:
            machine.tick(flow.now())

    def salvage(self, arrivals: Iterable[Attempt | None]) -> None:
        """The run is being stopped: keep the results that have come in since the last commit."""
        flow, machine = self._flow, self._flow.machine
        for attempt in filter(None, arrivals):
            self._report(attempt, attempt.error)
            if self._lands(attempt) and attempt.error is None and attempt.asked is None:
                flow.settle(attempt)
        if machine.events:
            flow.keep_only_results()
            with suppress(TowpathError):
                flow.commit()

    def obey_cancels(self) -> None:
        cancels = self._flow.machine.cancels
        while cancels:
            self._cancel(cancels.pop())

    def cancel_all(self) -> bool:
        """Gives whether there are any to wait for."""
        for task in [*self.flying, *self._flow.host.slots]:
            self._cancel(task)
        if self._flow.inline is not None and not self._flow.inline.is_over:
            self._flow.inline.cancel()
        return bool(self.unwinding)

    def _lands(self, attempt: Attempt) -> bool:
        """False if it is too late: it has timed out, or the machine has dropped its task."""
        self.unwinding.discard(attempt)
        if self.flying.get(attempt.task) is not attempt:
            return False
        del self.flying[attempt.task]
        return attempt.task in self._flow.machine.running

    def _guard(self, attempt: Attempt) -> Callable[[Attempt | None], None]:
        """Gives what to call when it has ended. Only then is its slot in a pool free again."""
        flow, guards = self._flow, attempt.task.node.guards
        self._deadlines = self._deadlines or Deadlines(flow)
        self._deadlines.watch(attempt)
        if guards is not None and (breaker := guards.breaker) is not None:
            try:
                self._reports[attempt] = breaker._circuit.admit(breaker.name, flow.clock._ticks)
            except CircuitOpenError as error:
                attempt.error = error
        pool, post = flow.host.slots.pop(attempt.task, None), self._post
        if pool is None:
            return post

        def free_and_post(ended: Attempt | None) -> None:
            pool.give_back()
            post(ended)

        return free_and_post

    def _report(self, attempt: Attempt, error: BaseException | None) -> None:
        if (report := self._reports.pop(attempt, None)) is not None:
            errors = leaves(error) if isinstance(error, Exception) else ()
            is_telling = any(not isinstance(it, _NOT_THEIR_FAULT) for it in errors)
            report(True if error is None else False if is_telling else None)

    def _time_out(self, attempt: Attempt, error: Exception, now: float) -> None:
        flow = self._flow
        self._report(attempt, error)
        self._give_up_on(attempt, error)
        verdict = Attempt(attempt.task, flow)  # Its thread may yet write to the real one.
        verdict.error, verdict.seconds = error, now - attempt.began_at
        flow.settle(verdict)

    def _time_out_step(self, error: Exception) -> None:
        machine = self._flow.machine
        assert isinstance(machine.rule, SuperstepRule)
        for attempt in list(self.flying.values()):
            self._give_up_on(attempt, error)
        for task in machine.rule.tasks:
            machine.stop(task, "its step timed out", collateral=True)
        machine.termination.collapse(error)

    def _give_up_on(self, attempt: Attempt, error: Exception) -> None:
        attempt.is_timed_out = True
        self._cancel(attempt.task)
        if self._flow.has_effect_log:
            self._flow.effect_log.give_up_on(attempt, describe(error, attempt.path))

    def _cancel(self, task: TaskState) -> None:
        if (pool := self._flow.host.slots.pop(task, None)) is not None:
            pool.give_back()
        if (attempt := self.flying.pop(task, None)) is not None:
            self._report(attempt, Cancelled())
            attempt.cancel()
            if self._flow.needs_no_thread(task):
                self.unwinding.add(attempt)
