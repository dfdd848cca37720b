"""Running attempts on an event loop. Imported on use, since asyncio is slow to import."""

import asyncio
import types
from collections.abc import Callable, Generator
from typing import Any

from towpath.runtime.drivers.bridge import background_loop, call_on, note_blocked_loop
from towpath.runtime.executors.base import OnDone
from towpath.runtime.tasks.attempt import Attempt


class EventLoopExecutor:
    """Runs each attempt as an asyncio task, on the caller's loop or else on a background one."""

    stops_when_cancelled = True

    def __init__(self, callers_loop: asyncio.AbstractEventLoop | None) -> None:
        self._callers_loop = callers_loop
        self._awaiting_task: asyncio.Task[Any] | None = None
        self._has_cancelled_it = False

    def submit(self, attempt: Attempt, on_done: OnDone) -> None:
        context = attempt.flow.context.copy()
        if self._callers_loop is not None:
            context.run(_start, self._callers_loop, attempt, on_done)
        else:
            loop = background_loop()
            loop.call_soon_threadsafe(_start, loop, attempt, on_done, context=context)

    @types.coroutine
    def run_inline(self, attempt: Attempt) -> Generator[Any, Any, None]:
        """Await the attempt in the caller's own asyncio task, which saves a trip through the loop.

        It still has context variables of its own, as it would in a task of its own.
        """
        in_context, coroutine = attempt.flow.context.copy().run, attempt.arun()
        step: Callable[[Any], Any] = coroutine.send
        value: Any = None
        while True:
            try:
                awaited = in_context(step, value)
            except StopIteration:
                break
            self._awaiting_task = asyncio.current_task()
            try:
                step, value = coroutine.send, (yield awaited)
            except GeneratorExit:
                in_context(coroutine.close)
                raise
            except BaseException as error:
                step, value = coroutine.throw, error
        if self._has_cancelled_it:
            self._take_back_cancel()

    def interrupt_inline(self, attempt: Attempt) -> None:
        """Stop a cancelled attempt that `run_inline` awaits. Any thread may call this."""
        assert self._callers_loop is not None
        call_on(self._callers_loop, self._cancel_awaiting_task, attempt)

    def _cancel_awaiting_task(self, attempt: Attempt) -> None:
        if self._awaiting_task is not None and not attempt.is_over:
            self._has_cancelled_it = self._has_cancelled_it or self._awaiting_task.cancel()

    def _take_back_cancel(self) -> None:
        self._has_cancelled_it = False
        if self._awaiting_task is not None and self._awaiting_task.uncancel():
            raise asyncio.CancelledError  # The caller has cancelled it too.


def _start(loop: asyncio.AbstractEventLoop, attempt: Attempt, on_done: OnDone) -> None:
    """Call this on the loop's own thread, in the context that the task is to see."""
    note_blocked_loop(loop)
    task = loop.create_task(attempt.arun())

    def done(_: object) -> None:
        if task.cancelled():  # Before its first step, so `arun` could not note it.
            attempt.error = asyncio.CancelledError()
        on_done(attempt)

    task.add_done_callback(done)
    attempt.on_cancel(lambda: call_on(loop, task.cancel))
