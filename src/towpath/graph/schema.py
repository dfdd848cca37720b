"""A state's keys and reducers, read from its TypedDict."""

import typing
from collections import abc
from collections.abc import Callable
from dataclasses import dataclass, field
from inspect import Parameter
from typing import Annotated, Any, NotRequired, Required, get_args, get_origin

from towpath.core.errors import InvalidFlowError
from towpath.core.plan import Input
from towpath.core.step_plan import Reducer
from towpath.execution.callables import parameters, scalar_type

_CONCRETE: dict[Any, type] = {
    abc.Sequence: list,
    abc.MutableSequence: list,
    abc.Set: set,
    abc.MutableSet: set,
    abc.Mapping: dict,
    abc.MutableMapping: dict,
}


@dataclass
class Schema:
    keys: dict[str, Input] = field(default_factory=dict)
    reducers: dict[str, Reducer] = field(default_factory=dict)
    empties: dict[str, Callable[[], Any]] = field(default_factory=dict)


def read_schema(cls: Any) -> Schema:
    # Not typing.is_typeddict, which does not know those of typing_extensions.
    if not (isinstance(cls, type) and issubclass(cls, dict) and hasattr(cls, "__total__")):
        raise InvalidFlowError(f"A graph's state must be a TypedDict class, not {cls!r:.80}.")
    try:
        hints = typing.get_type_hints(cls, include_extras=True)
    except NameError as error:
        raise InvalidFlowError(
            f"The annotations of {cls.__name__} cannot be read: {error}. Import or define that "
            "name at the top level of the module."
        ) from error
    schema = Schema()
    for key, hint in hints.items():
        kind, marks = _unwrap(hint)
        schema.keys[key] = Input(None, scalar_type(kind))
        if marks and callable(marks[-1]):
            _check_reducer(marks[-1], key)
            schema.reducers[key] = marks[-1]
            if (empty := _empty_of(kind)) is not None:
                schema.empties[key] = empty
    return schema


def _unwrap(hint: Any) -> tuple[Any, tuple[Any, ...]]:
    marks: tuple[Any, ...] = ()
    while get_origin(hint) in (Annotated, Required, NotRequired):
        hint, *inner = get_args(hint)
        marks = (*inner, *marks)
    return hint, marks


def _check_reducer(function: Callable[..., Any], key: str) -> None:
    accepted = parameters(function)
    positional = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
    if accepted is not None and sum(each.kind in positional for each in accepted) != 2:
        raise InvalidFlowError(
            f"Invalid reducer signature for {key!r}. Expected (a, b) -> c: a function of the "
            "current value and the update."
        )


def _empty_of(kind: Any) -> Callable[[], Any] | None:
    """What a reducer's key starts as. Without that, the first write is taken as it is."""
    origin = get_origin(kind) or kind
    empty: Callable[[], Any] = _CONCRETE.get(origin, origin)
    try:
        empty()
    except Exception:
        return None
    return empty
