"""Forms for dateutil's time zones and relative times."""

import os
from io import BytesIO
from pathlib import Path, PurePath
from typing import Any

from dateutil import relativedelta, tz

from towpath.journal.codec.form import Form, Unavailable, Unstorable


def _split_zone_file(zone: Any) -> tuple[str] | tuple[str, bytes]:
    """Return the zone's IANA name or, if it has none, the file that it was read from."""
    path = str(zone._filename)
    # dateutil 2 keeps no name, and in no version has the machine's own zone one.
    name = getattr(zone, "key", None) or os.path.realpath(path).rpartition("zoneinfo/")[2]
    for candidate in (name, path):
        if _is_name(candidate) and ((found := tz.gettz(candidate)) is zone or found == zone):
            return (candidate,)
    if not os.path.isfile(path):
        raise Unstorable(zone, "it has neither a name nor a file, so use tz.gettz(name)")
    return path, Path(path).read_bytes()


def _join_zone_file(name: str, content: bytes | None = None) -> Any:
    if content is not None:
        return tz.tzfile(BytesIO(content), name)
    if not _is_name(name) or (zone := tz.gettz(name)) is None:
        raise Unavailable("dateutil.tzfile", name, f"Install tzdata, for the time zone {name!r}.")
    return zone


def _is_name(text: str) -> bool:
    """Return whether it is a name within the zone database. `gettz` would also open any path."""
    return (
        bool(text) and text[0] not in "/\\" and ".." not in PurePath(text).parts and ":" not in text
    )


def _by_attributes(cls: Any) -> Form:
    def join(attributes: dict[str, Any]) -> Any:
        value = cls.__new__(cls)
        vars(value).update(attributes)
        return value

    return Form(f"dateutil.{cls.__name__}", lambda value: (vars(value),), join)


FORMS: dict[type, Form] = {
    tz.tzutc: Form("dateutil.tzutc", lambda zone: (), tz.tzutc),
    tz.tzlocal: Form("dateutil.tzlocal", lambda zone: (), tz.tzlocal),
    tz.tzoffset: Form(
        "dateutil.tzoffset", lambda zone: (zone.tzname(None), zone.utcoffset(None)), tz.tzoffset
    ),
    tz.tzfile: Form("dateutil.tzfile", _split_zone_file, _join_zone_file, is_inherited=True),
    relativedelta.weekday: Form(
        "dateutil.weekday", lambda day: (day.weekday, day.n), relativedelta.weekday
    ),
    **{cls: _by_attributes(cls) for cls in (tz.tzrange, tz.tzstr, relativedelta.relativedelta)},
}
