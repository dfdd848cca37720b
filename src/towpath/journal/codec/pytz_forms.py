"""Forms for pytz's time zones, by the arguments that pytz itself pickles them with."""

from typing import Any

import pytz

from towpath.journal.codec.form import Form


def _arguments(zone: Any) -> Any:
    return zone.__reduce__()[1]


FORMS: dict[type, Form] = {
    type(pytz.utc): Form("pytz.utc", _arguments, lambda: pytz.utc),
    type(pytz.FixedOffset(60)): Form("pytz.FixedOffset", _arguments, pytz.FixedOffset),
    # pytz makes a class for each zone, and an instance for each offset that the zone has had.
    pytz.BaseTzInfo: Form("pytz.timezone", _arguments, pytz.tzinfo.unpickler, is_inherited=True),
}
