"""The attempts that a driver has handed to threads or to a loop."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import takewhile

from towpath.core.errors import TowpathError
from towpath.core.events import TaskCompleted
from towpath.core.task import TaskState
from towpath.execution import threads
from towpath.execution.attempt import Attempt
from towpath.execution.execution import Execution

UNWIND_SECONDS = 2.0
"""How long a run that is over waits for its cancelled async tasks to run their `finally`."""


class Flights:
    """`post` tells the driver, from any thread, that an attempt has ended."""

    def __init__(self, execution: Execution, post: Callable[[Attempt | None], None]) -> None:
        self._execution = execution
        self._post = post
        self.flying: dict[TaskState, Attempt] = {}
        self.unwinding: set[Attempt] = set()
        execution.wake = lambda: post(None)
        if execution.call.tap is not None:
            execution.call.tap.wake = execution.wake

    def launch(self, task: TaskState) -> None:
        execution = self._execution
        attempt = self.flying[task] = execution.new_attempt(task, execution)
        context, loop, post = execution.context.copy(), execution.loop, self._post
        if not execution.needs_no_thread(task):
            threads.submit(lambda: (context.run(attempt.run), post(attempt)))
            return
        from towpath.execution.loops import background_loop, start_on

        if loop is None:
            loop = background_loop()
            loop.call_soon_threadsafe(start_on, loop, attempt, post, context=context)
        else:
            context.run(start_on, loop, attempt, post)

    def land(self, arrivals: Iterable[Attempt | None]) -> None:
        """None among them is a mere wake-up."""
        # Results go first, so that a failure beside them does not cancel work that is done.
        for attempt in sorted(filter(None, arrivals), key=lambda it: it.error is not None):
            self.flying.pop(attempt.task, None)
            if attempt.task in self._execution.machine.running:
                self._execution.settle(attempt)
            else:  # The machine has dropped the task, so this result is too late.
                self.unwinding.discard(attempt)

    def salvage(self, arrivals: Iterable[Attempt | None]) -> None:
        """The run is being stopped: keep the results that have come in since the last commit."""
        execution, machine = self._execution, self._execution.machine
        for attempt in filter(None, arrivals):
            self.flying.pop(attempt.task, None)
            self.unwinding.discard(attempt)
            if attempt.error is None and attempt.asked is None and attempt.task in machine.running:
                execution.settle(attempt)
        if machine.events:
            machine.events = [*takewhile(lambda it: type(it) is TaskCompleted, machine.events)]
            with suppress(TowpathError):
                execution.commit()

    def obey_cancels(self) -> None:
        cancels = self._execution.machine.cancels
        while cancels:
            self._cancel(cancels.pop())

    def cancel_all(self) -> bool:
        """Gives whether there are any to wait for."""
        for task in list(self.flying):
            self._cancel(task)
        if self._execution.inline is not None and not self._execution.inline.is_over:
            self._execution.inline.cancel()
        return bool(self.unwinding)

    def _cancel(self, task: TaskState) -> None:
        if (attempt := self.flying.pop(task, None)) is not None:
            attempt.cancel()
            if self._execution.needs_no_thread(task):
                self.unwinding.add(attempt)
