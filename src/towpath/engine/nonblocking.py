"""Calling the client from an event loop.

The journal's methods block, so the async twins of `Engine` and `Run` do their work on a thread. A
cancel must not leave that thread behind, since it may hold a lease or have left a message in the
inbox. So the caller waits for the thread to return. Some calls poll for as long as another process
has the run. These are ended at their next pause, by an exception that makes them clean up.
"""

from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, nullcontext
from typing import Any, TypeVar
from weakref import WeakValueDictionary

from towpath.system.scheduler import before_each_pause

T = TypeVar("T")


class _CallerCancelled(BaseException):
    """Unwinds a thread that polls on behalf of an asyncio task which has been cancelled."""


async def off_loop(function: Callable[[], T]) -> T:
    """Call the function on another thread, and return its result."""
    import asyncio  # On use, since it is slow to import.

    from towpath.runtime.drivers.bridge import in_thread

    caller = asyncio.current_task()
    assert caller is not None
    earlier_cancels = caller.cancelling()  # The caller may be cleaning up after one.

    def stop_if_cancelled() -> None:
        if caller.cancelling() > earlier_cancels:
            raise _CallerCancelled

    def call() -> list[T]:
        before_each_pause.set(stop_if_cancelled)
        try:
            return [function()]
        except _CallerCancelled:  # If it reached the future, asyncio would log it as lost.
            return []

    for result in await in_thread(call):
        return result
    raise asyncio.CancelledError


class Arrivals:
    """Keeps the async calls for one thread in order while each is being checked off the loop."""

    def __init__(self) -> None:
        self._locks: WeakValueDictionary[tuple[object, str], Any] = WeakValueDictionary()

    def in_order(self, thread: str | None) -> AbstractAsyncContextManager[object]:
        """Return a context that the calls for this thread enter one at a time, as they came."""
        import asyncio

        if thread is None:
            return nullcontext()
        lock: asyncio.Lock = self._locks.setdefault(
            (asyncio.get_running_loop(), thread), asyncio.Lock()
        )
        return lock
