"""Choosing the form for a user's own class, and the forms for enums and named tuples.

An instance is rebuilt by setting its attributes. No `__init__`, `__post_init__` or validator runs,
so reading changes nothing about a value and does nothing else.
"""

from collections import namedtuple
from collections.abc import Callable
from enum import Enum, Flag
from functools import lru_cache
from typing import Any, NamedTuple

from towpath.journal.codec.attributes import attribute_reader, set_attributes
from towpath.journal.codec.exceptions import (
    ERROR_CLASS,
    exception_form,
    is_exception,
    join_exception,
)
from towpath.journal.codec.form import Form, Unavailable
from towpath.journal.codec.models import is_model, join_model, model_form
from towpath.journal.codec.records import is_record, join_record, record_form
from towpath.journal.codec.registry import (
    can_be_found_again,
    conversions,
    find_class,
    find_local_class,
    is_registered,
    name_of,
    remember,
    remembered,
)
from towpath.journal.codec.subclasses import is_subclass_of_value, join_subclass, subclass_form

_PLAIN_TUPLE = frozenset({*vars(namedtuple("Plain", "")), *vars(NamedTuple("Plain", []))})


def form_of_class(cls: type, name_for: Callable[[type], str] = name_of) -> Form | None:
    """Return the form for instances of this class, if it is of a kind that has one.

    `name_for` is asked for the name of each class that a reader will have to find.
    """
    if cls in conversions:
        name, encode = name_for(cls), conversions[cls].encode
        return Form("registered", lambda value: (name, encode(value)), _join_registered, True)
    if cls is type:
        return ERROR_CLASS
    if _is_flag(cls):
        name = name_for(cls)
        return Form("flag", lambda value: (name, value._value_), _join_flag)
    if _is_enum(cls):
        name = name_for(cls)
        return Form("enum", lambda value: (name, value._name_), _join_enum)
    if _is_named_tuple(cls):
        return _named_tuple_form(cls, name_for)
    if is_model(cls):
        return model_form(cls, name_for)
    if is_exception(cls):
        return exception_form(cls, name_for(cls))
    if is_record(cls):
        return record_form(cls, name_for(cls))
    if is_subclass_of_value(cls):
        return subclass_form(cls, name_for(cls))
    return None


def _is_enum(cls: type) -> bool:
    return issubclass(cls, Enum)


def _is_flag(cls: type) -> bool:
    return issubclass(cls, Flag)


def _is_named_tuple(cls: type) -> bool:
    return issubclass(cls, tuple) and hasattr(cls, "_fields") and hasattr(cls, "_asdict")


def _named_tuple_form(cls: Any, name_for: Callable[[type], str]) -> Form:
    def items(value: Any) -> dict[str, Any]:
        return dict(zip(cls._fields, tuple.__iter__(value), strict=True))

    if _is_row(cls):
        name = remember(cls)
        return Form("row", lambda value: (name, items(value)), _join_row)
    name = name_for(cls)
    if not cls.__dictoffset__:
        return Form("namedtuple", lambda value: (name, items(value)), _join_named_tuple)
    attributes = attribute_reader(cls)
    return Form(
        "namedtuple",
        lambda value: (name, items(value), attributes(value)),
        _join_named_tuple,
        opaque=attributes is not vars,
    )


def _is_row(cls: Any) -> bool:
    """Return whether it is a named tuple that was made on the spot, and is only its fields.

    Database drivers and pandas' `itertuples` make such a class for each result.
    """
    is_plain = cls.__bases__ == (tuple,) and vars(cls).keys() - set(cls._fields) <= _PLAIN_TUPLE
    return is_plain and not (can_be_found_again(cls) or is_registered(cls))


def _join_registered(name: str, value: Any) -> Any:
    return conversions[find_class(name, conversions.__contains__, value)].decode(value)


def _join_flag(name: str, bits: int) -> Any:
    return find_class(name, _is_flag, bits)(bits)


def _join_enum(name: str, member: str) -> Any:
    members = find_class(name, _is_enum, member).__members__
    if member not in members:
        raise Unavailable(name, member, f"Give the enum its member {member!r} back.")
    return members[member]


def _join_named_tuple(
    name: str, items: dict[str, Any], attributes: dict[str, Any] | None = None
) -> Any:
    cls = find_class(name, _is_named_tuple, items)
    known = getattr(cls, "_field_defaults", {}) | items
    if known.keys() != set(cls._fields):
        raise Unavailable(name, items, f"Give the class the fields {list(items)} back.")
    value = tuple.__new__(cls, [known[field] for field in cls._fields])
    if attributes:
        set_attributes(value, attributes)
    return value


def _join_row(name: str, items: dict[str, Any]) -> Any:
    cls: Any = remembered(name)
    if getattr(cls, "_fields", None) != tuple(items):
        cls = _row_class(name.partition("#")[0], tuple(items))
    return tuple.__new__(cls, items.values())


@lru_cache(maxsize=256)
def _row_class(name: str, fields: tuple[str, ...]) -> Any:
    """Return this process's class of that name and those fields, or else a new one like it."""
    found = find_local_class(name, lambda cls: _is_named_tuple(cls) and cls._fields == fields)
    module, _, title = name.partition(":")
    return found or namedtuple(title.rpartition(".")[2], fields, rename=True, module=module)


JOINS: dict[str, Callable[..., Any]] = {
    "registered": _join_registered,
    "flag": _join_flag,
    "enum": _join_enum,
    "namedtuple": _join_named_tuple,
    "row": _join_row,
    "exception": join_exception,
    ERROR_CLASS.tag: ERROR_CLASS.join,
    "dataclass": join_record,
    "record": join_record,
    "subclass": join_subclass,
    "pydantic": join_model,
}
