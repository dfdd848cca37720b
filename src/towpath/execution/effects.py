"""`effect`: declaring a call that changes the world, and finding it again after a crash."""

import gc
import inspect
import types
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import update_wrapper
from itertools import count
from typing import Any, Generic, ParamSpec, TypedDict, TypeVar, Unpack, overload
from weakref import WeakSet

from towpath.core.book_events import EffectStarted
from towpath.core.errors import ContractError, Fatal, InvalidFlowError
from towpath.core.limits import DEFAULT_LIMITS
from towpath.core.names import check_name
from towpath.core.retry import Policies, check_policies
from towpath.core.timeouts import Timeout, in_seconds
from towpath.execution.callables import DECORATED_AS_TASKS, is_async, parameters, signature

P = ParamSpec("P")
T = TypeVar("T")

_MOST_OBJECTS_SEARCHED = 100_000


class _NotDone:
    def __repr__(self) -> str:
        return "NOT_DONE"

    def __reduce__(self) -> str:
        return "NOT_DONE"


NOT_DONE: Any = _NotDone()
"""What `reconcile` returns when the effect has not happened."""

_declared: dict[str, WeakSet["Effect[..., Any]"]] = {}
_order = count()


class EffectOptions(TypedDict, total=False):
    name: str
    key: Callable[..., str | int] | None
    reconcile: Callable[..., Any] | None
    idempotent: bool
    compensate: Callable[..., Any] | None
    compensate_retry: Policies
    compensate_timeout: Timeout


class Effect(Generic[P, T]):
    def __init__(
        self,
        function: Callable[P, T],
        *,
        name: str | None = None,
        key: Callable[..., str | int] | None = None,
        reconcile: Callable[..., Any] | None = None,
        idempotent: bool = False,
        compensate: Callable[..., Any] | None = None,
        compensate_retry: Policies = None,
        compensate_timeout: Timeout = None,
    ) -> None:
        if not callable(function):
            raise InvalidFlowError(
                f"An effect is a function. To name it, write name={function!r:.40}."
            )
        if inspect.isfunction(function) and function in DECORATED_AS_TASKS:
            raise InvalidFlowError(
                "The flow has this function as it is, so it would not be an effect there. Put "
                "@effect below @flow.task."
            )
        update_wrapper(self, function, updated=())
        own_name = getattr(function, "__name__", type(function).__name__)
        self.name = check_name(
            name or own_name, "An effect's name", DEFAULT_LIMITS, InvalidFlowError
        )
        for option, given in {"key": key, "reconcile": reconcile, "compensate": compensate}.items():
            if given is not None and not callable(given):
                raise InvalidFlowError(
                    f"The {option} of effect {self.name!r} must be a function, not {given!r:.60}."
                )
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise InvalidFlowError(f"Effect {self.name!r} is a generator. Return a list instead.")
        self._function: Callable[..., Any] = function
        self._key, self._reconcile, self._compensate = key, reconcile, compensate
        self._is_idempotent = bool(idempotent)
        self._retry = (
            None
            if compensate_retry is None
            else check_policies(compensate_retry, "compensate_retry")
        )
        self._timeout = in_seconds(compensate_timeout)
        self._module = str(getattr(function, "__module__", ""))
        self._number = next(_order)
        _declared.setdefault(self.name, WeakSet()).add(self)
        self._is_async = is_async(function)

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> T:
        from towpath.execution.effect_calls import call_effect

        result: T = call_effect(self, args, kwargs)
        return result

    def _check_helpers_fit(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        """Before the call, and not first when it has to be undone."""
        helpers = {"reconcile(key": self._reconcile, "compensate(result": self._compensate}
        for usage, helper in helpers.items():
            try:
                if helper is not None and parameters(helper) is not None:
                    signature(helper).bind(None, *args, **kwargs)
            except TypeError as error:
                raise ContractError(
                    f"The effect {self.name!r} will call {usage}, ...) with its own arguments, "
                    f"which do not fit: {error}."
                ) from None

    def _check_found(self, found: object) -> None:
        """`store.get(key)` and `key in store` are easy slips, and would pass for a result."""
        code = getattr(self._reconcile, "__code__", None)
        if (found is None or found is False) and code and "NOT_DONE" not in code.co_names:
            raise Fatal(
                f"The reconcile of effect {self.name!r} has returned {found}. Return the result "
                "if the effect has happened, and otherwise towpath.NOT_DONE."
            )

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __repr__(self) -> str:
        return f"<effect {self.name!r}>"


@overload
def effect(function: Callable[P, T], /, **options: Unpack[EffectOptions]) -> Callable[P, T]: ...


@overload
def effect(**options: Unpack[EffectOptions]) -> Callable[[Callable[P, T]], Callable[P, T]]: ...


def effect(function: Any = None, /, **options: Any) -> Any:
    """Record each call's intent before it and its result after, so that it is not made twice.

    `key(*args)` gives a business key, which holds over all runs of a journal. If a call's outcome
    is unknown, `reconcile(key, *args)` gives its result or `NOT_DONE`, and `idempotent` allows
    another call. `compensate(result, *args)` undoes it when the run fails or is cancelled.
    """
    return (lambda it: Effect(it, **options)) if function is None else Effect(function, **options)


def declared_effect(intent: EffectStarted, code: Iterable[object]) -> Effect[..., Any]:
    """The effect that made this call in another process. `code` is that of the run's flow.

    The journal only picks among the effects that the program has declared by itself.
    """
    found = sorted(_declared.get(intent.name, ()), key=lambda it: it._number)
    if len(found) > 1:
        found = _reached_from(code, found) or found
        found = [it for it in found if it._module == intent.module] or found
    if not found:
        raise Fatal(
            f"This program declares no effect {intent.name!r}. Declare it where it is imported "
            f"with the flow. If it was renamed, give it name={intent.name!r}."
        )
    places = {getattr(it, "__qualname__", "") + it._module for it in found}
    if len(places) > 1:
        raise Fatal(
            f"This program declares several effects called {intent.name!r}. Give all but the one "
            "that this run used another name=..."
        )
    return found[-1]


def _reached_from(code: Iterable[object], wanted: list[Effect[..., Any]]) -> list[Effect[..., Any]]:
    """A function that builds a flow declares its effects anew each time that it is called."""
    pending, seen = list(code), set[int]()
    for value in pending:
        if id(value) in seen or isinstance(value, types.ModuleType | type):
            continue
        seen.add(id(value))
        if isinstance(value, types.FunctionType):
            used = (value.__globals__.get(name) for name in value.__code__.co_names)
            is_own = value.__module__ and value.__module__.startswith("towpath.")
            pending += [*(value.__closure__ or ()), value.__defaults__, *(() if is_own else used)]
        elif len(pending) < _MOST_OBJECTS_SEARCHED and not isinstance(value, Effect):
            pending += gc.get_referents(value)
    return [it for it in wanted if id(it) in seen]
