"""A state's schema: its keys, and how each takes its writes, read from a class's annotations."""

import __future__

import dataclasses
import sys
from collections import abc
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from inspect import Parameter, isroutine
from types import UnionType
from typing import (
    Annotated,
    Any,
    ClassVar,
    NamedTuple,
    NotRequired,
    Required,
    Union,
    get_args,
    get_origin,
)

from towpath.common.callables import parameters, without_partials
from towpath.common.imports import if_imported
from towpath.core.errors import InvalidFlowError
from towpath.core.inputs.types import InputType
from towpath.core.plan import Input
from towpath.core.superstep.channels import (
    BaseChannel,
    BinaryOperatorAggregate,
    DeltaChannel,
    LastValue,
)
from towpath.core.superstep.commands import ROOT_KEY
from towpath.core.values import differs
from towpath.graph.state.instances import StateClass, declared_fields, default_of
from towpath.runtime.inputs.annotations import input_type, scalar_type
from towpath.runtime.inputs.type_hints import is_unknown, missing_name, type_hints, unknown_name_in
from towpath.system.diagnostics import warn

_CONCRETE: dict[Any, type] = {
    abc.Sequence: list,
    abc.MutableSequence: list,
    abc.Set: set,
    abc.MutableSet: set,
    abc.Mapping: dict,
    abc.MutableMapping: dict,
}


class Managed(NamedTuple):
    """Marks a key whose value the engine supplies. Such a key is neither written nor stored."""

    of_steps_left: Callable[[int], object]


RemainingSteps = Annotated[int, Managed(int)]
IsLastStep = Annotated[bool, Managed(lambda left: left == 1)]


@dataclass(eq=False, repr=False)
class Schema:
    """What has been read from one type that describes a state, an input or an output.

    A graph may have several, and its keys are those of them all.
    """

    source: Any  # The type that the user gave.
    is_one_value: bool  # Whether it has no fields, so that the state is kept under `ROOT_KEY`.
    channels: dict[str, BaseChannel] = field(default_factory=dict)
    managed: dict[str, Managed] = field(default_factory=dict)
    inputs: dict[str, Input] = field(default_factory=dict)
    empties: dict[str, Callable[[], Any]] = field(default_factory=dict)
    """For each key with a reducer, this makes the value that the key starts with."""

    @cached_property
    def state_class(self) -> StateClass | None:
        """The class in which its values are given to a node, or None if that is a dict."""
        is_record = is_record_class(self.source) and not self.is_one_value
        return StateClass(self.source) if is_record else None


def read_schema(source: Any) -> Schema:
    """Read a TypedDict, a dataclass or a model. Any other type is a state of one value."""
    if not isinstance(source, type) and get_origin(source) is None and source is not Any:
        raise InvalidFlowError(
            f"A state's schema must be a type, not {source!r:.80}. Use a TypedDict, a dataclass "
            "or a pydantic model."
        )
    try:
        hints = fields_of(source)
    except NameError as error:
        raise InvalidFlowError(
            f"The annotations of {source.__name__} cannot be read: {error}. Import or define that "
            "name at the top level of the module, and not only for type checking."
        ) from error
    schema, fields = Schema(source, hints is None or ROOT_KEY in hints), declared_fields(source)
    for key, hint in ({ROOT_KEY: source} if hints is None else hints).items():
        kind, marks = _unwrap(hint)
        if managed := [mark for mark in marks if isinstance(mark, Managed)]:
            schema.managed[key] = managed[0]
            continue
        channel = schema.channels[key] = _channel(key, kind, marks)
        schema.inputs[key] = Input(None, scalar_type(kind), types=_types_of(source, kind, channel))
        is_reduced = isinstance(channel, BinaryOperatorAggregate | DeltaChannel)
        if is_reduced and (empty := _empty_of(kind)) is not None:
            schema.empties[key] = empty
        if is_reduced and key in fields:
            _warn_of_lost_default(source, key, default_of(fields[key]), schema.empties.get(key))
    return schema


def _warn_of_lost_default(cls: type, key: str, default: Any, empty: Any) -> None:
    """Warn of a default that makes a difference, since a reducer never starts from one."""
    if default is None or (isinstance(default, abc.Sized) and not len(default)):
        return
    if differs(default, 0 if empty is None else empty()):
        start = "its first write" if empty is None else repr(empty())
        warn(
            f"The default of {cls.__name__}.{key}, {default!r:.60}, is ignored: a key with a "
            f"reducer starts from {start}. Remove the default, and pass it in the first input."
        )


def _types_of(source: Any, kind: Any, channel: BaseChannel) -> tuple[InputType, ...]:
    """Return the type that a key wants as an input. A reducer may take others than it holds."""
    reducer = without_partials(getattr(channel, "operator", None))
    if getattr(reducer, "__name__", "") == "add_messages":  # It reads text, dicts and tuples.
        return ()
    has_parser = type(channel) is not LastValue
    return (
        dataclasses.replace(input_type(kind), is_converted=is_model(source), has_parser=has_parser),
    )


def fields_of(source: Any) -> dict[str, Any] | None:
    """Return the annotation of each field, or None for a type such as `dict` or `list[str]`."""
    cls = source if get_origin(source) in (None, Annotated) else get_origin(source)
    if not isinstance(cls, type) or cls is Any or not _may_have_fields(cls):
        return None
    hints = type_hints(cls)
    _check_names(cls, hints)
    if is_model(cls):
        return {key: hints[key] for key in cls.model_fields}  # type: ignore[attr-defined]
    if issubclass(cls, if_imported("pydantic.v1.main", "BaseModel") or ()):
        return {key: hints.get(key, Any) for key in vars(cls)["__fields__"]}
    return {
        key: hint
        for key, hint in hints.items()
        if get_origin(hint) is not ClassVar and hint is not dataclasses.KW_ONLY
    }


def _may_have_fields(cls: type) -> bool:
    try:
        return hasattr(cls, "__annotations__")
    except NameError:  # Since Python 3.14, asking for them evaluates them.
        return True


def _check_names(source: Any, hints: dict[str, Any]) -> None:
    """Raise NameError for a missing name that may say how its key takes writes.

    A missing type is harmless. But annotations that are text cannot see a function's variables, so
    in a class that is defined in one, a missing name may well be an alias with a reducer.
    """
    module = getattr(sys.modules.get(source.__module__), "__dict__", {})
    is_blind = (
        "<locals>" in source.__qualname__ and module.get("annotations") is __future__.annotations
    )
    for hint in hints.values():
        kind, marks = _unwrap(hint)
        if is_unknown(kind) and (is_blind or kind.__name__ in ("IsLastStep", "RemainingSteps")):
            raise missing_name(kind.__name__)
        for name in filter(None, map(unknown_name_in, marks)):
            raise missing_name(name)


def is_model(cls: Any) -> bool:
    return isinstance(cls, type) and issubclass(
        cls, if_imported("pydantic.main", "BaseModel") or ()
    )


def is_record_class(cls: Any) -> bool:
    return isinstance(cls, type) and (dataclasses.is_dataclass(cls) or is_model(cls))


def are_alike(known: BaseChannel, other: BaseChannel) -> bool:
    """Return whether two schemas agree on a key. A later one may leave its reducer out."""
    if type(known) is not type(other):
        return type(other) is LastValue
    reducers = [getattr(channel, "operator", None) for channel in (known, other)]
    names = [getattr(reducer, "__name__", "") for reducer in reducers]
    return reducers[0] == reducers[1] or "<lambda>" in names


def _unwrap(hint: Any) -> tuple[Any, tuple[Any, ...]]:
    """Return the type inside `Annotated` and `Required`, and the items that mark it."""
    marks: tuple[Any, ...] = ()
    while get_origin(hint) in (Annotated, Required, NotRequired):
        hint, *inner = get_args(hint)
        marks = (*inner, *marks)
    return hint, marks


def _channel(key: str, kind: Any, marks: tuple[Any, ...]) -> BaseChannel:
    """Return the channel that a key's marks ask for, and warn of a reducer that is ignored."""
    for mark in marks:
        if isinstance(mark, BaseChannel):
            return mark
        if isinstance(mark, type) and issubclass(mark, BaseChannel):
            return mark(kind)
    if not marks or not callable(marks[-1]):
        if hidden := [it for it in marks if isroutine(it) and _takes_two_values(it)]:
            warn(
                f"The reducer of {key!r} is ignored, since only the last item of Annotated[...] "
                f"counts as one. Put {hidden[-1].__name__} last."
            )
        elif any(map(_says_how_to_write, _marks_inside(kind))):
            warn(
                f"The reducer of {key!r} is ignored, since it is inside a union or a `type` alias. "
                "Put Annotated outermost, as in Annotated[list[str] | None, operator.add], and "
                "make an alias of that with a plain assignment."
            )
        return LastValue(kind)
    if not _takes_two_values(marks[-1]):
        raise InvalidFlowError(
            f"Invalid reducer signature. Expected (a, b) -> c for {key!r}: a function of the "
            "current value and the update."
        )
    return BinaryOperatorAggregate(kind, marks[-1])


def _marks_inside(hint: Any, aliases: tuple[Any, ...] = ()) -> Iterator[Any]:
    """Yield the items of each `Annotated` that a union's option, or a `type` alias, stands for."""
    kind, marks = _unwrap(hint)
    yield from marks
    origin = get_origin(kind) or kind
    if origin is Union or origin is UnionType:
        for option in get_args(kind):
            yield from _marks_inside(option, aliases)
    elif type(origin).__name__ == "TypeAliasType" and origin not in aliases:
        with suppress(NameError):  # It names something that is imported only for type checking.
            yield from _marks_inside(origin.__value__, (*aliases, origin))


def _says_how_to_write(mark: Any) -> bool:
    """Return whether an item of `Annotated` is a channel or looks like a reducer."""
    cls = mark if isinstance(mark, type) else type(mark)
    is_function = isroutine(without_partials(mark))
    return issubclass(cls, BaseChannel) or (is_function and _takes_two_values(mark))


def _takes_two_values(function: Any) -> bool:
    accepted = parameters(function)
    positional = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
    return accepted is None or sum(each.kind in positional for each in accepted) == 2


def _empty_of(kind: Any) -> Callable[[], Any] | None:
    """Return what makes a reduced key's first value. With None, its first write is that value."""
    origin = get_origin(kind) or kind
    empty: Callable[[], Any] = _CONCRETE.get(origin, origin)
    try:
        empty()
    except Exception:
        return None
    return empty
