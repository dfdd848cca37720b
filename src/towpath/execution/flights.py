"""The attempts that a driver has handed to threads or to a loop."""

from collections.abc import Callable, Iterable
from contextvars import copy_context

from towpath.core.task import TaskState
from towpath.execution import threads
from towpath.execution.attempt import Attempt
from towpath.execution.execution import Execution

UNWIND_SECONDS = 2.0
"""How long a run that is over waits for its cancelled async tasks to run their `finally`."""


class Flights:
    """`post` tells the driver, from any thread, that an attempt has ended."""

    def __init__(self, execution: Execution, post: Callable[[Attempt], None]) -> None:
        self._execution = execution
        self._post = post
        self.flying: dict[TaskState, Attempt] = {}
        self.unwinding: set[Attempt] = set()

    def launch(self, task: TaskState) -> None:
        attempt = self.flying[task] = Attempt(task, self._execution)
        context, loop, post = copy_context(), self._execution.loop, self._post
        if not self._is_async(task):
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

    def obey_cancels(self) -> None:
        cancels = self._execution.machine.cancels
        while cancels:
            self._cancel(cancels.pop())

    def cancel_all(self) -> None:
        for task in list(self.flying):
            self._cancel(task)
        if self._execution.inline is not None and not self._execution.inline.is_over:
            self._execution.inline.cancel()

    def _cancel(self, task: TaskState) -> None:
        if (attempt := self.flying.pop(task, None)) is not None:
            attempt.cancel()
            if self._is_async(task):
                self.unwinding.add(attempt)

    def _is_async(self, task: TaskState) -> bool:
        node = task.node
        return node.run is None or (node.arun is not None and self._execution.loop is not None)
