"""The time as runs see it. Leases never use it, so that a test's clock cannot expire them."""

import math
import time
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from itertools import repeat


class SystemClock:
    # Waits are short, so that a laptop that slept or a clock that was set is noticed.
    _longest_wait = 60.0
    _longest_stay = math.inf  # For a retry, before an engine lets the run wait in the journal.
    _is_real = True

    def _timestamp(self) -> float:
        """For the journal."""
        return time.time()

    def _stopwatch(self) -> Callable[[], float]:
        """The time for one stretch of a run: its retries, time-outs and budget."""
        return time.time

    def _ticks(self) -> float:
        """Seconds that never go back, for what the runs of a process share."""
        return time.monotonic()


SYSTEM_CLOCK = SystemClock()


def pauses() -> Iterator[float]:
    """Seconds to wait between looks at a busy thread."""
    yield from (0.002, 0.005, 0.01, 0.02)
    yield from repeat(0.05)


def moment(timestamp: float) -> datetime:
    return datetime.fromtimestamp(timestamp, UTC)
