"""Calling a user's function, which may block, from steps that may be on an event loop."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Future
from contextvars import copy_context
from typing import Any

from towpath.execution import threads
from towpath.execution.callables import Steps


def off_the_loop(function: Callable[[], Any], would_block_it: bool) -> Steps[Any]:
    """If it gives a coroutine, that is awaited too."""
    result = yield _in_thread(function) if would_block_it else function()
    return (yield result)


async def _in_thread(function: Callable[[], Any]) -> Any:
    """A cancel leaves the thread behind. asyncio's own pool is small, and is waited for at exit."""
    context, outcome = copy_context(), Future[Any]()
    outcome.set_running_or_notify_cancel()

    def job() -> None:
        try:
            outcome.set_result(context.run(function))
        except StopIteration as error:  # A future of asyncio's cannot hold it, and would never end.
            outcome.set_exception(RuntimeError(f"The function raised {error!r}."))
        except BaseException as error:
            outcome.set_exception(error)

    threads.submit(job)
    return await asyncio.wrap_future(outcome)
