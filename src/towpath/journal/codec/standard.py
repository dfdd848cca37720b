"""Forms for the types of the standard library."""

import os
import re
from array import array
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable
from datetime import date, datetime, time, timedelta, timezone, tzinfo
from decimal import Decimal
from fractions import Fraction
from pathlib import Path, PurePosixPath, PureWindowsPath
from time import struct_time
from types import MappingProxyType
from typing import Any
from uuid import UUID
from zoneinfo import ZoneInfo

from towpath.journal.codec.form import Form, Unstorable

_FACTORIES: dict[str | None, Any] = {
    None: None,
    **{
        cls.__name__: cls
        for cls in (list, dict, set, tuple, frozenset, int, float, str, bytes, bool)
    },
    **{cls.__name__: cls for cls in (Counter, OrderedDict, defaultdict, deque, Decimal, timedelta)},
}


def _as_text(tag: str, parse: Callable[[str], Any]) -> Form:
    return Form(tag, lambda value: (str(value),), parse)


def _as_items(cls: Any) -> Form:
    return Form(cls.__name__, lambda value: (list(value),), cls)


def _as_view(tag: str, make: Callable[[list[Any]], Any]) -> Form:
    return Form(tag, lambda view: (list(view),), make, opaque=True)


def _pairs(mapping: Any) -> tuple[list[Any], list[Any]]:
    return list(mapping), list(mapping.values())


def _dict(keys: list[Any], values: list[Any]) -> dict[Any, Any]:
    return dict(zip(keys, values, strict=True))


def _with_zone(cls: Any) -> Form:
    """Return the form for datetimes or times, which keeps the moment that they stand for.

    Another library's zone may mean something else where it is read, as dateutil's `tzlocal` does.
    So its offset is stored too, and takes the zone's place if the two no longer agree.
    """

    def split(value: Any) -> tuple[Any, ...]:
        zone = value.tzinfo
        offset = () if zone is None or type(zone) in (timezone, ZoneInfo) else (value.utcoffset(),)
        return value.replace(tzinfo=None).isoformat(), value.fold, zone, *offset

    def join(text: str, fold: int, zone: Any, offset: timedelta | None = None) -> Any:
        value = cls.fromisoformat(text).replace(fold=fold)
        if offset is None:
            return value.replace(tzinfo=zone)
        is_intact = isinstance(zone, tzinfo) and value.replace(tzinfo=zone).utcoffset() == offset
        return value.replace(tzinfo=zone if is_intact else timezone(offset))

    return Form(cls.__name__, split, join)


def split_zone(zone: ZoneInfo) -> tuple[str]:
    if zone.key is None:
        raise Unstorable(zone, "it was read from a file, and so has no name")
    return (zone.key,)


def _split_defaultdict(mapping: Any) -> tuple[Any, ...]:
    for name, factory in _FACTORIES.items():
        if mapping.default_factory is factory:
            return name, *_pairs(mapping)
    raise Unstorable(mapping, "its default_factory is code, so return dict(...) of it")


def _split_memoryview(view: memoryview) -> tuple[Any, ...]:
    if view.format != "B" or view.ndim != 1:
        raise Unstorable(view, "it is not a view of plain bytes, so return its .tolist()")
    return (bytes(view) if view.readonly else bytearray(view),)


BIG_INT = Form(
    "int",
    lambda value: (value.to_bytes(value.bit_length() // 8 + 1, signed=True),),
    lambda data: int.from_bytes(data, signed=True),
)
SURROGATE_STR = Form(
    "str",
    lambda value: (value.encode(errors="surrogatepass"),),
    lambda data: data.decode(errors="surrogatepass"),
)
KEYED_DICT = Form("dict", _pairs, _dict)

FORMS: dict[type, Form] = {
    int: BIG_INT,
    str: SURROGATE_STR,
    dict: KEYED_DICT,
    tuple: _as_items(tuple),
    set: _as_items(set),
    frozenset: _as_items(frozenset),
    bytearray: Form("bytearray", lambda value: (bytes(value),), bytearray, opaque=True),
    memoryview: Form("memoryview", _split_memoryview, memoryview, opaque=True),
    array: Form("array", lambda value: (value.typecode, value.tolist()), array, opaque=True),
    MappingProxyType: Form(
        "mappingproxy", lambda view: (view.copy(),), MappingProxyType, opaque=True
    ),
    struct_time: Form("struct_time", lambda value: value.__reduce__()[1], struct_time),
    os.stat_result: Form("stat_result", lambda value: value.__reduce__()[1], os.stat_result),
    type(date.min.isocalendar()): Form(
        "IsoCalendarDate", tuple, lambda *parts: date.fromisocalendar(*parts).isocalendar()
    ),
    type({}.keys()): _as_view("dict_keys", lambda keys: dict.fromkeys(keys).keys()),
    type({}.values()): _as_view("dict_values", lambda values: dict(enumerate(values)).values()),
    type({}.items()): _as_view("dict_items", lambda items: dict(items).items()),
    slice: Form("slice", lambda value: (value.start, value.stop, value.step), slice),
    complex: Form("complex", lambda value: (value.real, value.imag), complex),
    range: Form("range", lambda value: (value.start, value.stop, value.step), range),
    deque: Form("deque", lambda value: (list(value), value.maxlen), deque, opaque=True),
    OrderedDict: Form("OrderedDict", _pairs, lambda *p: OrderedDict(_dict(*p)), opaque=True),
    Counter: Form("Counter", _pairs, lambda *pairs: Counter(_dict(*pairs)), opaque=True),
    defaultdict: Form(
        "defaultdict",
        _split_defaultdict,
        lambda factory, *pairs: defaultdict(_FACTORIES[factory], _dict(*pairs)),
        opaque=True,
    ),
    date: _as_text("date", date.fromisoformat),
    time: _with_zone(time),
    datetime: _with_zone(datetime),
    timedelta: Form("timedelta", lambda d: (d.days, d.seconds, d.microseconds), timedelta),
    timezone: Form("timezone", lambda zone: zone.__getinitargs__(), timezone),
    ZoneInfo: Form("ZoneInfo", split_zone, ZoneInfo),
    Decimal: _as_text("Decimal", Decimal),
    Fraction: Form("Fraction", Fraction.as_integer_ratio, Fraction),
    re.Pattern: Form("Pattern", lambda pattern: (pattern.pattern, pattern.flags), re.compile),
    UUID: _as_text("UUID", UUID),
    type(Path()): _as_text("Path", Path),
    PurePosixPath: _as_text("PurePosixPath", PurePosixPath),
    PureWindowsPath: _as_text("PureWindowsPath", PureWindowsPath),
}
