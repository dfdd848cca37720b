"""The time as runs see it, which a test can replace with a `towpath.testing.Clock`.

Leases never use this clock, so that moving it forward cannot make them expire.
"""

import math
import time
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from itertools import repeat


class SystemClock:
    """The real time. Its members are private because the public `Clock` inherits them."""

    # Waits are short, so that a laptop that slept or a clock that was set is noticed.
    _longest_wait = 60.0
    # An engine waits this long for a retry before it lets the run wait in the journal instead.
    _longest_stay = math.inf
    _is_real = True

    def _timestamp(self) -> float:
        """Return the Unix time that the journal records."""
        return time.time()

    def _stopwatch(self) -> Callable[[], float]:
        """Return the function by which a live run times its retries, time-outs and budget."""
        return time.time

    def _ticks(self) -> float:
        """Return seconds that never go back, for the pools and breakers that runs share."""
        return time.monotonic()


SYSTEM_CLOCK = SystemClock()


def pauses() -> Iterator[float]:
    """Yield the seconds to wait between polls, which start short and level off."""
    yield from (0.002, 0.005, 0.01, 0.02)
    yield from repeat(0.05)


def moment(timestamp: float) -> datetime:
    """Return a Unix time as a datetime in UTC."""
    return datetime.fromtimestamp(timestamp, UTC)
