"""Code that is written once, as a generator, and that serves sync and async callers alike.

Such a generator yields each value that may be a coroutine, and is sent the result. A sync caller
runs it with `resolve`, and an async one with `aresolve`.
"""

import types
from collections.abc import Callable, Generator
from typing import Any, TypeVar

from towpath.runtime.tasks.attempt import Attempt

T = TypeVar("T")
MaybeAsync = Generator[Any, Any, T]


def finished(result: Any, attempt: Attempt) -> Any:
    """Return a sync callable's result, awaited if it turns out to be a coroutine."""
    if type(result) is not types.CoroutineType:
        return result
    from towpath.runtime.drivers.bridge import wait_for

    return wait_for(result, attempt)


def resolve(steps: MaybeAsync[T], attempt: Attempt | None) -> T:
    """Run the generator to its end. The attempt's event loop finishes any coroutine it yields."""
    step: Callable[[Any], Any] = steps.send
    value = None
    while True:
        try:
            value, step = step(value), steps.send
        except StopIteration as stop:
            return stop.value  # type: ignore[no-any-return]
        try:
            if type(value) is types.CoroutineType and attempt is not None:
                value = finished(value, attempt)
        except BaseException as error:
            step, value = steps.throw, error


async def aresolve(steps: MaybeAsync[T]) -> T:
    """Run the generator to its end, and await each coroutine that it yields."""
    step: Callable[[Any], Any] = steps.send
    value = None
    while True:
        try:
            value, step = step(value), steps.send
        except StopIteration as stop:
            return stop.value  # type: ignore[no-any-return]
        try:
            value = await value if type(value) is types.CoroutineType else value
        except BaseException as error:
            step, value = steps.throw, error


def off_the_loop(function: Callable[[], Any], would_block_it: bool) -> MaybeAsync[Any]:
    """Call a user's function, on a thread if it would block the loop, and await what it returns."""
    if would_block_it:
        from towpath.runtime.drivers.bridge import on_own_thread

        return (yield (yield on_own_thread(function)))
    return (yield function())
