"""`effect`: declaring a call that changes the world."""

import types
from collections.abc import Callable
from typing import Any, Generic, ParamSpec, TypedDict, TypeVar, Unpack, overload

from towpath.core.policies.retry import Policies
from towpath.core.policies.timeout import Timeout
from towpath.runtime.effects.ambiguity import UnknownOn
from towpath.runtime.effects.definition import EffectDefinition
from towpath.runtime.tasks.attempt import current_attempt

P = ParamSpec("P")
T = TypeVar("T")


class Effect(EffectDefinition, Generic[P, T]):
    """What `effect` makes of a function. Calling it in a task records the call."""

    def __init__(self, function: Callable[P, T], **options: Any) -> None:
        super().__init__(function, current_attempt.get() is not None, **options)

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> T:
        from towpath.runtime.effects.call import call_effect

        result: T = call_effect(self, args, kwargs)
        return result

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)


class EffectOptions(TypedDict, total=False):
    """The keywords of `effect`."""

    name: str
    key: Callable[..., str | int] | None
    reconcile: Callable[..., Any] | None
    idempotent: bool
    unknown_on: UnknownOn
    compensate: Callable[..., Any] | None
    compensate_retry: Policies
    compensate_timeout: Timeout


@overload
def effect(function: Callable[P, T], /, **options: Unpack[EffectOptions]) -> Callable[P, T]: ...


@overload
def effect(**options: Unpack[EffectOptions]) -> Callable[[Callable[P, T]], Callable[P, T]]: ...


def effect(function: Any = None, /, **options: Any) -> Any:
    """Record each call's intent before it and its result after, so that it is not made twice.

    `key(*args)` gives a business key, which holds over all runs of a journal. If a call's outcome
    is unknown, `reconcile(key, *args)` gives its result or `NOT_DONE`, and `idempotent` allows
    another call. `unknown_on` names more exceptions that leave it unknown, as classes or by a
    function. `compensate(result, *args)` undoes it when the run fails or is cancelled.
    """
    return (lambda it: Effect(it, **options)) if function is None else Effect(function, **options)
