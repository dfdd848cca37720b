"""Reading and setting what an instance holds, in its `__dict__` and in its slots.

Both go around the class's own code, so no property, `__setattr__` or validator runs.
"""

from collections.abc import Callable, Mapping, MutableSequence
from contextlib import suppress
from functools import cached_property, lru_cache
from types import BuiltinFunctionType, MemberDescriptorType
from typing import Any

_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8  # CPython's flags of a class.

# Neither is part of a value. `Box[int](...)` leaves the first, and a hash differs by process.
_NOT_STATE = frozenset({"__orig_class__", "__msgspec_cached_hash__"})
_ATTRS_HASH = "_attrs_cached_hash"  # It must be there, and None stands for "not yet computed".


@lru_cache(maxsize=1024)
def attribute_reader(cls: type, managed: tuple[str, ...] = ()) -> Callable[[Any], dict[str, Any]]:
    """Return a function that gives an instance's attributes by name, without what it caches.

    The function is `vars` itself wherever that is enough, so that a caller can tell whether it
    gets the instance's own dict, in which a later change shows. `managed` names slots that the
    caller stores in some other way, or not at all.
    """
    members = {name: it for base in reversed(cls.__mro__) for name, it in vars(base).items()}
    skipped = {name for name, it in members.items() if isinstance(it, cached_property)}
    skipped |= _attrs_caches(cls)
    slots = {
        name: member
        for name, member in members.items()
        if isinstance(member, MemberDescriptorType) and name not in ("__dict__", *managed)
    }
    slots.pop("__weakref__", None)
    has_dict = bool(cls.__dictoffset__)
    is_generic = getattr(cls, "__parameters__", ()) or issubclass(cls, MutableSequence | Mapping)
    if has_dict and not (slots or skipped or is_generic or hasattr(cls, "__attrs_attrs__")):
        return vars
    skipped |= _NOT_STATE
    slots = {name: slot for name, slot in slots.items() if name not in skipped}

    def read(value: Any) -> dict[str, Any]:
        found = (
            {key: it for key, it in vars(value).items() if key not in skipped} if has_dict else {}
        )
        for name, slot in slots.items():
            with suppress(AttributeError):  # The slot is empty.
                found[name] = slot.__get__(value)
        if _ATTRS_HASH in found:
            found[_ATTRS_HASH] = None
        return found

    return read


def set_attributes(value: Any, attributes: dict[str, Any]) -> None:
    """Give a new instance its attributes. One for which its class no longer has room is dropped."""
    cls = type(value)
    for key, item in attributes.items():
        slot = getattr(cls, key, None) if type(key) is str else None
        if isinstance(slot, MemberDescriptorType):
            slot.__set__(value, item)
        elif cls.__dictoffset__:
            vars(value)[key] = item


def adds_only_attributes(cls: type, base: type) -> bool:
    """Return whether all that the class adds to this base of it is written in Python.

    An instance is then no more than its base's content and its attributes. A class that is
    written in C may hold anything.
    """
    return all(_is_written_in_python(it) for it in cls.__mro__ if it not in base.__mro__)


def _is_written_in_python(cls: type) -> bool:
    # `Generic` is written in C since Python 3.12, and holds nothing.
    if cls.__module__ == "typing":
        return True
    is_mutable_heap_type = cls.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) == _HEAP_TYPE
    return is_mutable_heap_type and not isinstance(vars(cls).get("__new__"), BuiltinFunctionType)


def _attrs_caches(cls: type) -> set[str]:
    """Return the slots into which attrs has turned a class's cached properties."""
    fields = {field.name for field in getattr(cls, "__attrs_attrs__", ())}
    slotted = (vars(base) for base in cls.__mro__ if "__attrs_attrs__" in vars(base))
    slots = {name for it in slotted if "__getattr__" in it for name in it.get("__slots__", ())}
    return slots - fields - {_ATTRS_HASH}
