"""Forms for users' own classes.

An instance is rebuilt by setting its attributes. No `__init__`, `__post_init__` or validator runs,
so reading changes nothing about a value and does nothing else.
"""

import dataclasses
from collections.abc import Callable
from enum import Enum, Flag
from functools import cached_property
from types import MemberDescriptorType
from typing import Any

from towpath.core.packages import if_imported
from towpath.journal.codec.form import Fixed, Form, Unavailable
from towpath.journal.codec.registry import conversions, find_class


def form_of_class(cls: type, name: str) -> Form | None:
    """The form for instances of this class, if it is of a kind that has one."""
    if cls in conversions:
        encode = conversions[cls].encode
        return Form("registered", lambda value: (name, encode(value)), _join_registered, True)
    if _is_flag(cls):
        return Form("flag", lambda value: (name, value._value_), _join_flag)
    if _is_enum(cls):
        return Form("enum", lambda value: (name, value._name_), _join_enum)
    if _is_named_tuple(cls):
        return Form("namedtuple", lambda value: (name, value._asdict()), _join_named_tuple)
    if _is_model(cls):
        return _model_form(cls, name)
    if _is_dataclass(cls):
        return _dataclass_form(cls, name)
    if _is_exception(cls):
        return Form(
            "exception", lambda it: (name, _arguments_of(it), vars(it)), _join_exception, True
        )
    return None


def _is_enum(cls: type) -> bool:
    return issubclass(cls, Enum)


def _is_flag(cls: type) -> bool:
    return issubclass(cls, Flag)


def _is_exception(cls: type) -> bool:
    """Of those that are no more than their arguments and attributes, and run no code when made."""
    if not issubclass(cls, Exception) or issubclass(
        cls, SyntaxError | UnicodeError | BaseExceptionGroup
    ):
        return False
    return getattr(cls.__new__, "__self__", cls).__module__ == "builtins"


def _is_named_tuple(cls: type) -> bool:
    return issubclass(cls, tuple) and hasattr(cls, "_fields") and hasattr(cls, "_asdict")


def _is_model(cls: type) -> bool:
    return issubclass(cls, if_imported("pydantic.main", "BaseModel") or ())


def _is_dataclass(cls: type) -> bool:
    if not dataclasses.is_dataclass(cls):
        return False
    try:  # Refused for one that also extends a list or a deque, and so is more than attributes.
        object.__new__(cls)
    except TypeError:
        return False
    return True


def _arguments_of(error: Exception) -> tuple[Any, ...]:
    has_file = isinstance(error, OSError) and error.filename is not None
    return (*error.args, error.filename) if has_file else error.args  # type: ignore[attr-defined]


def _attributes_of(cls: type) -> Callable[[Any], dict[str, Any]]:
    members = {name: member for base in cls.__mro__ for name, member in vars(base).items()}
    caches = {name for name, member in members.items() if isinstance(member, cached_property)}
    if not caches:
        return vars
    return lambda value: {key: item for key, item in vars(value).items() if key not in caches}


def _dataclass_form(cls: type, name: str) -> Form:
    attributes = _attributes_of(cls) if cls.__dictoffset__ else lambda value: {}
    slots = [
        slot
        for base in cls.__mro__
        for slot, member in vars(base).items()
        if isinstance(member, MemberDescriptorType)
    ]

    def split(value: Any) -> tuple[str, dict[str, Any]]:
        state = attributes(value)
        if slots:
            state = state | {slot: getattr(value, slot) for slot in slots if hasattr(value, slot)}
        if "__orig_class__" in state:  # Left on an instance by Box[int](...), for type checkers.
            state = {key: item for key, item in state.items() if key != "__orig_class__"}
        return name, state

    is_watchable = attributes is vars and not slots and not hasattr(cls, "__parameters__")
    return Form("dataclass", split, _join_dataclass, opaque=not is_watchable)


def _model_form(cls: Any, name: str) -> Form:
    attributes = _attributes_of(cls)

    def split(model: Any) -> tuple[Any, ...]:
        extra = getattr(model, "__pydantic_extra__", None)
        private = getattr(model, "__pydantic_private__", None)
        # A model's class fixes its keys, and the sorted names are nobody else's to change.
        given = Fixed(sorted(model.__pydantic_fields_set__))
        return name, Fixed(attributes(model)), given, extra, private

    # Validating an assignment gives the model a new __dict__.
    opaque = attributes is not vars or bool(cls.model_config.get("validate_assignment"))
    return Form("pydantic", split, _join_model, opaque)


def _join_registered(name: str, value: Any) -> Any:
    return conversions[find_class(name, conversions.__contains__, value)].decode(value)


def _join_flag(name: str, bits: int) -> Any:
    return find_class(name, _is_flag, bits)(bits)


def _join_enum(name: str, member: str) -> Any:
    members = find_class(name, _is_enum, member).__members__
    if member not in members:
        raise Unavailable(name, member, f"Give the enum its member {member!r} back.")
    return members[member]


def _join_named_tuple(name: str, items: dict[str, Any]) -> Any:
    cls = find_class(name, _is_named_tuple, items)
    known = getattr(cls, "_field_defaults", {}) | items
    if known.keys() != set(cls._fields):
        raise Unavailable(name, items, f"Give the class the fields {list(items)} back.")
    return tuple.__new__(cls, [known[field] for field in cls._fields])


def _join_dataclass(name: str, attributes: dict[str, Any]) -> Any:
    cls = find_class(name, _is_dataclass, attributes)
    value = object.__new__(cls)
    for field in dataclasses.fields(cls):
        # A field that was added to the class after the value was stored.
        if field.name not in attributes and not hasattr(value, field.name):
            if field.default is not dataclasses.MISSING:
                attributes[field.name] = field.default
            elif field.default_factory is not dataclasses.MISSING:
                attributes[field.name] = field.default_factory()
            elif field.init:
                raise _lacks_field(name, attributes, field.name)
    for key, item in attributes.items():
        slot = getattr(cls, key, None)
        if isinstance(slot, MemberDescriptorType):
            slot.__set__(value, item)
        elif cls.__dictoffset__:
            vars(value)[key] = item
    return value


def _join_model(
    name: str, attributes: dict[str, Any], fields_set: list[str], extra: Any, private: Any
) -> Any:
    cls = find_class(name, _is_model, attributes | (extra or {}))
    for key, field in cls.__pydantic_fields__.items():
        if key not in attributes and not field.is_required():
            attributes[key] = field.get_default(
                call_default_factory=True, validated_data=attributes
            )
        elif key not in attributes and not attributes.keys() <= cls.__pydantic_fields__.keys():
            raise _lacks_field(name, attributes, key)
    model = object.__new__(cls)
    object.__setattr__(model, "__dict__", attributes)
    object.__setattr__(model, "__pydantic_fields_set__", set(fields_set))
    if not cls.__pydantic_root_model__:
        object.__setattr__(model, "__pydantic_extra__", extra)
    if private is not None or not cls.__pydantic_root_model__:
        object.__setattr__(model, "__pydantic_private__", private)
    return model


def _join_exception(name: str, args: tuple[Any, ...], attributes: dict[str, Any]) -> Any:
    cls = find_class(name, _is_exception, args)
    error = cls.__new__(cls, *args)
    error.args = error.args or args
    vars(error).update(attributes)
    return error


def _lacks_field(name: str, attributes: dict[str, Any], field: str) -> Unavailable:
    fix = f"It was stored before the class had {field!r}: give that a default, or its old name."
    return Unavailable(name, attributes, fix)


JOINS: dict[str, Callable[..., Any]] = {
    "registered": _join_registered,
    "flag": _join_flag,
    "enum": _join_enum,
    "namedtuple": _join_named_tuple,
    "exception": _join_exception,
    "dataclass": _join_dataclass,
    "pydantic": _join_model,
}
