"""Forms for records: classes whose instances are their attributes, and which declare as much.

These are dataclasses, attrs classes, msgspec structs, pydantic 1 models, and classes with one of
the methods by which libraries ask an object for its data. A class that declares nothing is not
stored, since it may stand for a connection or a lock.
"""

import dataclasses
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from typing import Any, NamedTuple

from towpath.common.imports import if_imported
from towpath.journal.codec.attributes import adds_only_attributes, attribute_reader, set_attributes
from towpath.journal.codec.form import Form, Unavailable
from towpath.journal.codec.registry import find_class

_DATA_METHODS = ("model_dump", "dict", "_asdict", "get_secret_value")


class _Field(NamedTuple):
    """A field that a class has gained since a value was stored."""

    name: str
    default: Callable[[], Any] | None
    is_required: bool = True


@lru_cache(maxsize=1024)
def is_record(cls: type) -> bool:
    """Return whether the class declares that its instances are only their attributes."""
    if _is_struct(cls):
        return True
    is_send = (cls.__module__, cls.__name__) == ("langgraph.types", "Send")
    has_method = any(callable(getattr(cls, name, None)) for name in _DATA_METHODS)
    if not (dataclasses.is_dataclass(cls) or hasattr(cls, "__attrs_attrs__") or is_send):
        return has_method and adds_only_attributes(cls, object)
    try:  # This fails for one that also extends a list, say, and so is more than its attributes.
        object.__new__(cls)
    except TypeError:
        return False
    return True


def record_form(cls: type, name: str) -> Form:
    """Return the form for a record class that is stored under this name."""
    attributes = attribute_reader(cls)
    tag = "dataclass" if dataclasses.is_dataclass(cls) else "record"
    return Form(tag, lambda it: (name, attributes(it)), join_record, attributes is not vars)


def join_record(name: str, attributes: dict[str, Any]) -> Any:
    """Rebuild a record, and give any field that its class has gained since its default."""
    cls = find_class(name, is_record, attributes)
    value = _empty_struct(cls) if _is_struct(cls) else object.__new__(cls)
    set_attributes(value, attributes)
    declared = getattr(cls, "__dataclass_fields__", None)
    if declared is not None and attributes.keys() >= declared.keys():
        return value
    for field in _fields_missing_from(value, attributes):
        if field.default is not None:
            set_attributes(value, {field.name: field.default()})
        elif field.is_required:
            raise lacks_field(name, attributes, field.name)
    return value


def lacks_field(name: str, attributes: dict[str, Any], field: str) -> Unavailable:
    """Return the error for a stored value that lacks a field which is now required."""
    fix = f"It was stored before the class had {field!r}: give that a default, or its old name."
    return Unavailable(name, attributes, fix)


def _fields_missing_from(value: Any, stored: dict[str, Any]) -> Iterator[_Field]:
    """Yield the fields that the class has gained since the value was stored."""
    cls = type(value)
    if dataclasses.is_dataclass(cls):
        for field in dataclasses.fields(cls):
            if field.name not in stored and not hasattr(value, field.name):
                default = _default(field.default, field.default_factory, dataclasses.MISSING)
                yield _Field(field.name, default, field.init)
    elif hasattr(cls, "__attrs_attrs__"):
        for it in cls.__attrs_attrs__:
            if it.name not in stored:
                yield _Field(it.name, _attrs_default(it.default, value), it.init)
    elif _is_struct(cls) and not stored.keys() >= set(cls.__struct_fields__):
        import msgspec

        for info in msgspec.structs.fields(cls):
            if info.name not in stored:
                default = _default(info.default, info.default_factory, msgspec.NODEFAULT)
                yield _Field(info.name, default)
    elif hasattr(cls, "__config__") and hasattr(cls, "__fields__"):  # A model of pydantic 1.
        for key, it in cls.__fields__.items():
            # `construct` and `copy(exclude=...)` make models that lack required fields.
            if key not in stored and not it.required:
                yield _Field(key, it.get_default)


def _default(value: Any, factory: Any, nothing: Any) -> Callable[[], Any] | None:
    if value is not nothing:
        return lambda: value
    return None if factory is nothing else factory


def _attrs_default(default: Any, instance: Any) -> Callable[[], Any] | None:
    import attr

    if not isinstance(default, attr.Factory):
        return _default(default, attr.NOTHING, attr.NOTHING)
    return partial(default.factory, *[instance] * default.takes_self)


def _is_struct(cls: type) -> bool:
    return issubclass(cls, if_imported("msgspec", "Struct") or ())


def _empty_struct(cls: Any) -> Any:
    """Return a struct whose fields are yet to be set. msgspec makes one only by calling a class."""
    maker = _without_post_init(cls) if hasattr(cls, "__post_init__") else cls
    # A struct that starts with no container in it is hidden from the garbage collector.
    struct = maker(**{field: [] for field in cls.__struct_fields__})
    vars(object)["__class__"].__set__(struct, cls)
    return struct


@lru_cache(maxsize=256)
def _without_post_init(cls: type) -> type:
    return type(cls)(cls.__name__, (cls,), {"__post_init__": lambda self: None})
