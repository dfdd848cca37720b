"""An effect's function and options, checked when it is declared."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import update_wrapper
from typing import Any, cast
from weakref import WeakSet

from towpath.common.callables import is_async, parameters, signature
from towpath.core.errors import ContractError, Fatal, InvalidFlowError
from towpath.core.names import check_name
from towpath.core.policies.limits import DEFAULT_LIMITS
from towpath.core.policies.retry import Policies, check_policies
from towpath.core.policies.timeout import Timeout, in_seconds
from towpath.runtime.effects.ambiguity import UnknownOn, check_unknown_on
from towpath.runtime.effects.lookup import Declaration, declare

_MAY_BE_EMPTY = (type(None), bool, int, str, bytes, list, tuple, dict, set, frozenset)


class _NotDone:
    """The type of `NOT_DONE`, which stays the same object when it is pickled."""

    def __repr__(self) -> str:
        return "NOT_DONE"

    def __reduce__(self) -> str:
        return "NOT_DONE"


NOT_DONE: Any = _NotDone()
"""What `reconcile` returns when the effect has not happened."""


class EffectDefinition:
    """A function that changes the world, with those that reconcile and undo a call of it."""

    def __init__(
        self,
        function: Callable[..., Any],
        is_in_a_task: bool,
        /,
        *,
        name: str | None = None,
        key: Callable[..., str | int] | None = None,
        reconcile: Callable[..., Any] | None = None,
        idempotent: bool = False,
        unknown_on: UnknownOn = None,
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
        update_wrapper(cast("Any", self), function, updated=())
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
        self._unknown_on = check_unknown_on(unknown_on, self.name)
        self._retry = (
            None
            if compensate_retry is None
            else check_policies(compensate_retry, "compensate_retry")
        )
        self._timeout = in_seconds(compensate_timeout)
        self._module = str(getattr(function, "__module__", ""))
        self._declaration = Declaration(self, (function, compensate, reconcile), is_in_a_task)
        self._is_async = is_async(function)
        declare(self)

    def _check_helpers_fit(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        """Refuse now, and not when the call has to be undone, helpers that do not fit it."""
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
        """Refuse what a look-up, a search or a count gives when it finds nothing."""
        if type(found) in _MAY_BE_EMPTY and not found:
            raise Fatal(
                f"The reconcile of effect {self.name!r} has returned {found!r}, which could mean "
                "either outcome. Return the result if the effect has happened, or True if it has "
                "none, and otherwise towpath.NOT_DONE."
            )

    def __repr__(self) -> str:
        return f"<effect {self.name!r}>"


DECORATED_AS_TASKS: WeakSet[Callable[..., Any]] = WeakSet()
