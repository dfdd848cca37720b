"""What the builders need to know about a user's callable."""

import inspect
import sys
import types
from collections.abc import Callable, Generator
from functools import partial
from typing import Any, TypeVar
from weakref import WeakSet

from towpath.execution.attempt import Attempt

T = TypeVar("T")
Steps = Generator[Any, Any, T]
"""Code written once for both drivers. It yields what may be a coroutine, and is sent its result."""

DECORATED_AS_TASKS: WeakSet[Callable[..., Any]] = WeakSet()


def without_partials(function: Any) -> Any:
    while isinstance(function, partial):
        function = function.func
    return function


def is_async(function: Callable[..., Any]) -> bool:
    function = without_partials(function)
    call = type(function).__call__
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(call)


def signature(function: Callable[..., Any]) -> inspect.Signature:
    """Return `inspect.signature`, even if an annotation has a name that only type checkers see.

    Python 3.14 evaluates annotations when they are read. One that cannot be evaluated is given as
    text, as it is under `from __future__ import annotations`.
    """
    if sys.version_info >= (3, 14):
        from annotationlib import Format, ForwardRef

        def readable(hint: Any) -> Any:
            return hint.evaluate(format=Format.STRING) if isinstance(hint, ForwardRef) else hint

        try:
            return inspect.signature(function)
        except (NameError, AttributeError, TypeError):
            found = inspect.signature(function, annotation_format=Format.FORWARDREF)
        return found.replace(
            parameters=[
                it.replace(annotation=readable(it.annotation)) for it in found.parameters.values()
            ],
            return_annotation=readable(found.return_annotation),
        )
    return inspect.signature(function)


def parameters(function: Callable[..., Any]) -> list[inspect.Parameter] | None:
    """None for a callable that does not tell, as some built-ins do not."""
    try:
        return list(signature(function).parameters.values())
    except (TypeError, ValueError):
        return None


def finished(result: Any, attempt: Attempt) -> Any:
    """A sync callable's result, awaited if it turns out to be a coroutine."""
    if not inspect.iscoroutine(result):
        return result
    from towpath.execution.loops import wait_for

    return wait_for(result, attempt)


def resolve(steps: Steps[T], attempt: Attempt | None) -> T:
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


async def aresolve(steps: Steps[T]) -> T:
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
