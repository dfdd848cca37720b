"""What the builders need to know about a user's callable."""

import inspect
import types
from collections.abc import Callable, Generator
from typing import Any, TypeVar

from towpath.runtime.tasks.attempt import Attempt

T = TypeVar("T")
MaybeAsync = Generator[Any, Any, T]
"""Code written once for both drivers. It yields what may be a coroutine, and is sent its result."""


def finished(result: Any, attempt: Attempt) -> Any:
    """A sync callable's result, awaited if it turns out to be a coroutine."""
    if not inspect.iscoroutine(result):
        return result
    from towpath.runtime.drivers.bridge import wait_for

    return wait_for(result, attempt)


def resolve(steps: MaybeAsync[T], attempt: Attempt | None) -> T:
    step: Callable[[Any], Any] = steps.send
    value = None
    while True:
        try:
            value, step = step(value), steps.send
        except StopIteration as stop:
            return stop.value  # type: ignore[no-any-return]
        try:
            value = value if attempt is None else finished(value, attempt)
        except BaseException as error:
            step, value = steps.throw, error


async def aresolve(steps: MaybeAsync[T]) -> T:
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
