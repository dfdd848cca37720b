"""Unambiguous ways in which people write values, turned into the ones that pydantic reads."""

import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from towpath.common.duration import seconds
from towpath.core.inputs.types import InputType

_DATE = re.compile(
    r"(?P<year>\d{4})([-/.])(?P<month>\d{1,2})\2(?P<day>\d{1,2})(?:(?:T|\s+)(?P<time>.+))?",
    re.ASCII | re.IGNORECASE,
)
_TIME = re.compile(
    r"(?P<hour>\d{1,2})(?P<rest>:\d\d(?::\d\d(?:\.\d+)?)?)?\s*(?:(?P<half>[ap])\.?m\.?)?\s*"
    r"(?:(?P<utc>Z|UTC|GMT)|(?P<sign>[-+])(?P<hours>\d{1,2})(?::?(?P<minutes>\d\d))?)?",
    re.ASCII | re.IGNORECASE,
)
_WITH_BASE = re.compile(r"[-+]?0[xob]\w+", re.ASCII)


def respelled(value: Any, wanted: InputType) -> Any:
    """Return the value with each text in it, at any depth, in the standard spelling of its type.

    Text is left alone where text will do, or where a validator of the user's reads it first.
    """
    if wanted.kind == "any" or wanted.has_parser:
        return value
    if type(value) is dict:
        return {
            _key(key, wanted, value): respelled(item, wanted.value_at(key))
            for key, item in value.items()
        }
    if type(value) in (list, tuple):
        return type(value)(respelled(it, wanted.item_at(at)) for at, it in enumerate(value))
    if type(value) is not str or wanted.kinds & {"str", "path"} or value in wanted.all_choices:
        return value
    found = (read(value.strip()) for kind, read in _READERS.items() if kind in wanted.kinds)
    return next(filter(None, found), value)


def _key(key: Any, wanted: InputType, mapping: dict[Any, Any]) -> Any:
    new = respelled(key, wanted.key_type)
    return key if new in mapping else new


def _date(text: str) -> str | None:
    if (it := _DATE.fullmatch(text)) is None:
        return None
    day = f"{it['year']}-{it['month']:0>2}-{it['day']:0>2}"
    if it["time"] is None:
        return day
    return (time := _time(it["time"])) and f"{day}T{time}"


def _time(text: str) -> str | None:
    if (it := _TIME.fullmatch(text)) is None or not (it["rest"] or it["half"]):
        return None
    hour = int(it["hour"])
    if it["half"]:
        if not 1 <= hour <= 12:
            return None
        hour = hour % 12 + (12 if it["half"].lower() == "p" else 0)
    offset = f"{it['sign']}{it['hours']:0>2}:{it['minutes'] or '00'}" if it["sign"] else ""
    return f"{hour:02}{it['rest'] or ':00'}{'Z' if it['utc'] else offset}"


def _duration(text: str) -> str | None:
    with suppress(ValueError):
        days, rest = divmod(seconds(text, "duration"), 86_400)
        return f"P{days:.0f}DT{rest:.6f}S"
    return None


def _whole_number(text: str) -> str | None:
    with suppress(ValueError):
        return str(int(text, 0)) if _WITH_BASE.fullmatch(text) else None
    return None


_READERS: dict[str, Callable[[str], str | None]] = {
    "datetime": _date,
    "date": _date,
    "time": _time,
    "duration": _duration,
    "int": _whole_number,
    "float": _whole_number,
}
