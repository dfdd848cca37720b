"""Forms for the types of the standard library."""

import re
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable
from datetime import date, datetime, time, timedelta, timezone
from decimal import Decimal
from fractions import Fraction
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any
from uuid import UUID
from zoneinfo import ZoneInfo

from towpath.journal.codec.form import Form, Unstorable

_FACTORIES: dict[str | None, Any] = {
    None: None,
    **{cls.__name__: cls for cls in (list, dict, set, int, float, str, Counter, deque, Decimal)},
}


def _as_text(tag: str, parse: Callable[[str], Any]) -> Form:
    return Form(tag, lambda value: (str(value),), parse)


def _as_items(cls: Any) -> Form:
    return Form(cls.__name__, lambda value: (list(value),), cls)


def _pairs(mapping: Any) -> tuple[list[Any], list[Any]]:
    return list(mapping), list(mapping.values())


def _dict(keys: list[Any], values: list[Any]) -> dict[Any, Any]:
    return dict(zip(keys, values, strict=True))


def _with_zone(cls: Any) -> Form:
    return Form(
        cls.__name__,
        lambda value: (value.replace(tzinfo=None).isoformat(), value.fold, value.tzinfo),
        lambda text, fold, zone: cls.fromisoformat(text).replace(fold=fold, tzinfo=zone),
    )


def _split_zone(zone: ZoneInfo) -> tuple[str]:
    if zone.key is None:
        raise Unstorable(zone, "it was read from a file, and so has no name")
    return (zone.key,)


def _split_defaultdict(mapping: Any) -> tuple[Any, ...]:
    for name, factory in _FACTORIES.items():
        if mapping.default_factory is factory:
            return name, *_pairs(mapping)
    raise Unstorable(mapping, "its default_factory is code, so return dict(...) of it")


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
    ZoneInfo: Form("ZoneInfo", _split_zone, ZoneInfo),
    Decimal: _as_text("Decimal", Decimal),
    Fraction: Form("Fraction", Fraction.as_integer_ratio, Fraction),
    re.Pattern: Form("Pattern", lambda pattern: (pattern.pattern, pattern.flags), re.compile),
    UUID: _as_text("UUID", UUID),
    type(Path()): _as_text("Path", Path),
    PurePosixPath: _as_text("PurePosixPath", PurePosixPath),
    PureWindowsPath: _as_text("PureWindowsPath", PureWindowsPath),
}
