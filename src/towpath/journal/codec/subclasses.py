"""The form for subclasses of the standard library's values, as `class Sku(str)` is.

An instance is stored as the plain value that it extends, and its attributes. It is rebuilt with
the base class's methods, so none of the subclass's own code runs.
"""

import sys
from collections import ChainMap, OrderedDict, UserDict, UserList, UserString, defaultdict, deque
from collections.abc import Callable
from datetime import date, datetime, time, timedelta, tzinfo
from decimal import Decimal
from fractions import Fraction
from functools import lru_cache
from pathlib import PurePath
from types import SimpleNamespace
from typing import Any, NamedTuple
from uuid import UUID
from zoneinfo import ZoneInfo

from towpath.common.imports import if_imported
from towpath.journal.codec.attributes import adds_only_attributes, attribute_reader, set_attributes
from towpath.journal.codec.form import Form
from towpath.journal.codec.registry import find_class
from towpath.journal.codec.standard import split_zone


class _Base(NamedTuple):
    """How to take a base class's content out of an instance, and to make an instance with it."""

    content: Callable[[Any], Any]
    make: Callable[[Any, Any], Any]
    is_mutable: bool = False


def _immutable(base: Any, content: Callable[[Any], Any]) -> _Base:
    return _Base(content, base.__new__)


def _mutable(base: Any, content: Callable[[Any], Any], fill: Callable[[Any, Any], Any]) -> _Base:
    def make(cls: type, plain: Any) -> Any:
        value = base.__new__(cls)
        fill(value, plain)
        return value

    return _Base(content, make, is_mutable=True)


def _only_attributes(base: Any) -> _Base:
    return _Base(lambda value: None, lambda cls, _: base.__new__(cls))


def _from_fields(base: Any, content: Callable[[Any], Any], names: str, keyword: str = "") -> _Base:
    def make(cls: type, plain: Any) -> Any:
        keywords = {keyword: getattr(plain, keyword)} if keyword else {}
        return base.__new__(cls, *(getattr(plain, name) for name in names.split()), **keywords)

    return _Base(content, make)


def _fill_ordered(value: Any, items: dict[Any, Any]) -> None:
    for key, item in items.items():  # `update` would call the subclass's `__setitem__`.
        OrderedDict.__setitem__(value, key, item)


def _make_path(cls: Any, text: str) -> Any:
    path = PurePath.__new__(cls, text)
    if sys.version_info >= (3, 12):  # Until then, `__new__` read the text.
        PurePath.__init__(path, text)
    return path


_DAY, _TIME = "year month day", "hour minute second microsecond tzinfo"

_BASES: dict[type, _Base] = {
    str: _immutable(str, str.__str__),
    bytes: _immutable(bytes, lambda value: bytes(memoryview(value))),
    int: _immutable(int, int.__int__),
    float: _immutable(float, float.__float__),
    complex: _immutable(complex, complex.__complex__),
    Decimal: _immutable(Decimal, Decimal),
    tuple: _immutable(tuple, lambda value: tuple(tuple.__iter__(value))),
    frozenset: _immutable(frozenset, lambda value: frozenset(frozenset.__iter__(value))),
    list: _mutable(list, list.copy, list.extend),
    set: _mutable(set, lambda value: set(set.__iter__(value)), set.update),
    bytearray: _mutable(bytearray, lambda value: bytes(memoryview(value)), bytearray.extend),
    dict: _mutable(dict, lambda value: dict(dict.items(value)), dict.update),
    OrderedDict: _mutable(OrderedDict, lambda value: dict(OrderedDict.items(value)), _fill_ordered),
    defaultdict: _mutable(
        defaultdict,
        lambda value: defaultdict(value.default_factory, dict.items(value)),
        lambda value, plain: defaultdict.__init__(value, plain.default_factory, plain),
    ),
    deque: _mutable(
        deque,
        lambda value: deque(deque.__iter__(value), value.maxlen),
        lambda value, plain: deque.__init__(value, plain, plain.maxlen),
    ),
    date: _from_fields(date, lambda value: date.fromordinal(date.toordinal(value)), _DAY),
    time: _from_fields(time, lambda it: datetime.combine(date.min, it).timetz(), _TIME, "fold"),
    datetime: _from_fields(
        datetime,
        lambda value: datetime.combine(datetime.date(value), datetime.timetz(value)),
        f"{_DAY} {_TIME}",
        "fold",
    ),
    timedelta: _from_fields(timedelta, timedelta.__pos__, "days seconds microseconds"),
    PurePath: _Base(PurePath.__str__, _make_path),
    ZoneInfo: _immutable(ZoneInfo, lambda zone: split_zone(zone)[0]),
    tzinfo: _only_attributes(tzinfo),
    SimpleNamespace: _only_attributes(SimpleNamespace),
}
_BASES_IN_PYTHON = (ChainMap, Fraction, UserDict, UserList, UserString, UUID)
_BASES_IF_IMPORTED = (("argparse", "Namespace"), ("subprocess", "CompletedProcess"))


@lru_cache(maxsize=1024)
def _base_of(cls: type) -> type | None:
    """Return the nearest base that is in the table, if the class adds only attributes to it."""
    in_python = (*_BASES_IN_PYTHON, *(if_imported(*it) or () for it in _BASES_IF_IMPORTED))
    nearest = object if issubclass(cls, in_python) else None
    base = next((it for it in cls.__mro__ if it in _BASES), nearest)
    return base if base is not None and adds_only_attributes(cls, base) else None


def _methods_of(cls: type) -> _Base:
    base = _base_of(cls)
    return _BASES[base] if base in _BASES else _only_attributes(object)


def is_subclass_of_value(cls: type) -> bool:
    """Return whether the class adds only attributes to a type that can be stored."""
    return _base_of(cls) is not None


def subclass_form(cls: type, name: str) -> Form:
    """Return the form for a user's subclass that is stored under this name."""
    form = form_for_subclass(cls, "subclass")
    return form._replace(split=lambda value: (name, *form.split(value)), join=join_subclass)


def form_for_subclass(cls: type, tag: str) -> Form:
    """Return a form whose tag alone says which class it is for, as a library's forms do."""
    methods, base = _methods_of(cls), _base_of(cls) or object
    attributes = attribute_reader(cls, managed=tuple(dir(base)))

    def split(value: Any) -> tuple[Any, Any]:
        # A dict whose keys read as attributes often does it by `self.__dict__ = self`.
        is_own_dict = base is dict and cls.__dictoffset__ and vars(value) is value
        return methods.content(value), None if is_own_dict else attributes(value)

    def join(content: Any, attributes: dict[str, Any] | None) -> Any:
        return _instance(cls, content, attributes)

    return Form(tag, split, join, methods.is_mutable or attributes is not vars)


def join_subclass(name: str, content: Any, attributes: dict[str, Any] | None) -> Any:
    """Rebuild an instance from its base's content and its attributes."""
    cls = find_class(name, is_subclass_of_value, attributes if content is None else content)
    return _instance(cls, content, attributes)


def _instance(cls: type, content: Any, attributes: dict[str, Any] | None) -> Any:
    value = _methods_of(cls).make(cls, content)
    if attributes is None:
        object.__setattr__(value, "__dict__", value)
    else:
        set_attributes(value, attributes)
    return value
