"""The time as runs see it, which a test can replace with a `towpath.testing.Clock`.

Leases never use this clock, so that moving it forward cannot make them expire.
"""

import math
import time
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from datetime import UTC, datetime
from itertools import chain, repeat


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


before_each_pause: ContextVar[Callable[[], None]] = ContextVar(
    "towpath_before_each_pause", default=lambda: None
)
"""A function that `pauses` calls, and that may raise to end a wait which is no longer wanted."""


def pauses() -> Iterator[float]:
    """Yield the seconds to wait between polls, which start short and level off."""
    for seconds in chain((0.002, 0.005, 0.01, 0.02), repeat(0.05)):
        before_each_pause.get()()
        yield seconds


def moment(timestamp: float) -> datetime:
    """Return a Unix time as a datetime in UTC."""
    return datetime.fromtimestamp(timestamp, UTC)
