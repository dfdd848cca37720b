"""When a schedule is due: a cron line in a time zone, or an interval. Times are Unix seconds."""

import math
from collections import deque
from collections.abc import Iterator
from datetime import datetime
from itertools import count, takewhile
from zoneinfo import ZoneInfo, available_timezones

from towpath.core.duration import Duration, seconds
from towpath.core.errors import InvalidInputError
from towpath.core.names import did_you_mean

_NICKNAMES = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
}
_SHORTEST_INTERVAL = 0.1


def checked_when(when: Duration) -> str | float:
    """A cron line with single spaces, or an interval's seconds."""
    from cronsim import CronSim, CronSimError

    words = when.split() if isinstance(when, str) else []
    if len(words) == 1 and words[0].lower() in _NICKNAMES:
        return words[0].lower()
    try:
        interval = seconds(when, "when")
    except ValueError:
        interval = None
    if interval is not None and interval >= _SHORTEST_INTERVAL:
        return interval
    problem = f"an interval is at least {_SHORTEST_INTERVAL} s" if interval is not None else ""
    if interval is None and len(words) == 5:
        try:
            next(CronSim(" ".join(words), datetime(2000, 1, 1)))
            return " ".join(words)
        except (CronSimError, StopIteration) as error:
            problem = str(error).lower() or "it never comes"
    raise InvalidInputError(
        f"{when!r:.60} is no schedule{problem and f' ({problem})'}. Give five cron fields (minute, "
        'hour, day, month, weekday) as in "0 2 * * *", a name such as "@daily", or an interval '
        f'such as "15m".{did_you_mean(when, _NICKNAMES)}'
    )


def checked_zone(name: str) -> str:
    try:
        return ZoneInfo(str(name)).key
    except (KeyError, ValueError, OSError):
        fix = did_you_mean(name, available_timezones()) or ' Use a name such as "Asia/Shanghai".'
        raise InvalidInputError(f"There is no time zone {name!r:.60}.{fix}") from None


def ticks_after(when: str | float, tz: str, anchor: float, after: float) -> Iterator[float]:
    """An interval counts from `anchor`."""
    from cronsim import CronSim

    if isinstance(when, str):
        start = datetime.fromtimestamp(after, ZoneInfo(tz))
        times = (at.timestamp() for at in CronSim(_NICKNAMES.get(when, when), start))
    else:
        first = max(math.floor((after - anchor) / when), 1)
        times = (round(anchor + number * when, 3) for number in count(first))
    # Asked during the second pass of a repeated hour, cronsim gives a time from the first.
    return (at for at in times if at > after)


def latest_tick(
    when: str | float, tz: str, anchor: float, after: float, now: float
) -> float | None:
    """It looks back ever further, so a long outage costs no more than a short one."""
    span = 60.0
    while True:
        start = max(after, now - span)
        if found := deque(takewhile(now.__ge__, ticks_after(when, tz, anchor, start)), maxlen=1):
            return found[0]
        if start == after:
            return None
        span *= 8
