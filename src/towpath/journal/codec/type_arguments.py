"""The type arguments of a generic pydantic model, as JSON text and back.

A type is described as a list that begins with its kind, so that `list[Item | None]` is
`["alias", "builtins:list", ["|", ["named", "shop:Item"], ["NoneType"]]]`.
Reading only puts together types that the program has already imported. Text never becomes a type
argument, since pydantic would evaluate it.
"""

import dataclasses
import json
import operator
import typing
from collections.abc import Callable
from contextlib import suppress
from enum import Enum
from functools import reduce
from types import GenericAlias, NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from towpath.journal.codec.form import Unavailable
from towpath.journal.codec.registry import find_class, find_in_modules, name_in_module

_JSON_SCALARS = (str, int, float, bool, NoneType)
_CONSTANTS = {"None": None, "NoneType": NoneType, "...": Ellipsis}
_NAMED_TYPES = ("TypeVar", "NewType", "TypeAliasType")


class _Indescribable(Exception):
    """The type holds code, or text that is yet to be evaluated."""


def describe_arguments(model: Any, name_of: Callable[[type], str]) -> str | None:
    """Return a model's type arguments as JSON, or None if it has none that can be described."""
    if arguments := model.__pydantic_generic_metadata__["args"]:
        with suppress(_Indescribable):
            return json.dumps([_describe(it, name_of) for it in arguments], separators=(",", ":"))
    return None


def with_arguments(origin: Any, described: str, content: Any) -> Any:
    """Return the generic model with these arguments. `content` is shown if a class is missing."""
    try:
        return origin[tuple(map(_rebuild, json.loads(described)))]
    except Unavailable as missing:
        raise Unavailable(missing.type_name, content, missing.fix, missing.local_name) from None


def _describe(hint: Any, name_of: Callable[[type], str]) -> list[Any]:
    def each(hints: Any) -> list[Any]:
        return [_describe(it, name_of) for it in hints]

    origin, arguments = get_origin(hint), get_args(hint)
    generic = getattr(hint, "__pydantic_generic_metadata__", {}) if origin is None else {}
    for word, constant in _CONSTANTS.items():
        if hint is constant:
            return [word]
    if generic.get("args"):
        return ["generic", name_of(generic["origin"]), *each(generic["args"])]
    if origin is Union or origin is UnionType:
        return ["union" if origin is Union else "|", *each(arguments)]
    if origin is Literal:
        return ["literal", *(_describe_value(it, name_of) for it in arguments)]
    if origin is Annotated:
        marks = [_describe_value(it, name_of) for it in arguments[1:]]
        return ["annotated", _describe(arguments[0], name_of), *marks]
    if isinstance(origin, type):
        if type(hint) is GenericAlias:
            return ["alias", name_of(origin), *each(arguments)]
        if issubclass(origin, typing.Generic):
            return ["generic", name_of(origin), *each(arguments)]
        if hint.__module__ == "typing":  # As `List[int]`, which is not equal to `list[int]`.
            return ["typing", hint.__name__, *each(arguments)]
    elif isinstance(hint, type):
        return ["named", name_of(hint)]
    elif type(hint).__name__ in _NAMED_TYPES and (name := name_in_module(hint)) is not None:
        return ["variable", name]
    raise _Indescribable


def _describe_value(value: Any, name_of: Callable[[type], str]) -> Any:
    """Describe a choice of a `Literal`, or a constraint such as the one in `PositiveInt`."""
    if type(value) in _JSON_SCALARS:
        return value
    if isinstance(value, Enum):
        return ["member", name_of(type(value)), value._name_]
    if _is_constraint(type(value)):
        fields = dataclasses.asdict(value)
        if all(type(it) in _JSON_SCALARS for it in fields.values()):
            return ["constraint", name_of(type(value)), fields]
    raise _Indescribable


def _rebuild(described: list[Any]) -> Any:
    subscriptable: Any
    match described:
        case [word] if word in _CONSTANTS:
            return _CONSTANTS[word]
        case ["named", name]:
            return find_class(name, lambda cls: True, None)
        case ["variable", name] if type(found := find_in_modules(name)).__name__ in _NAMED_TYPES:
            return found
        case ["variable", name]:
            raise Unavailable(name, None, "Import the module that defines it.")
        case ["literal", *values]:
            subscriptable = Literal
            return subscriptable[tuple(map(_rebuild_value, values))]
        case ["annotated", hint, *marks]:
            subscriptable = Annotated
            return subscriptable[_rebuild(hint), *map(_rebuild_value, marks)]
        case ["alias", name, *arguments]:
            return GenericAlias(_rebuild(["named", name]), tuple(map(_rebuild, arguments)))
        case ["|", *arguments]:  # Before Python 3.14, pydantic tells this from a `Union`.
            return reduce(operator.or_, map(_rebuild, arguments))
        case ["union", *arguments]:
            subscriptable = Union
        case ["generic", name, *arguments]:
            subscriptable = find_class(name, lambda cls: issubclass(cls, typing.Generic), None)
        case ["typing", name, *arguments] if isinstance(get_origin(vars(typing).get(name)), type):
            subscriptable = vars(typing)[name]
        case _:
            raise ValueError(f"{described!r:.80} describes no type")
    return subscriptable[tuple(map(_rebuild, arguments))] if arguments else subscriptable


def _rebuild_value(described: Any) -> Any:
    match described:
        case ["member", name, member]:
            return find_class(name, lambda cls: issubclass(cls, Enum), None)[member]
        case ["constraint", name, fields]:
            return find_class(name, _is_constraint, None)(**fields)
    return described


def _is_constraint(cls: type) -> bool:
    return cls.__module__ == "annotated_types" and dataclasses.is_dataclass(cls)
