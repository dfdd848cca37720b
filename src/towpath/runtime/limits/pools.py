"""`Pool`: a bound on how many tasks use one thing at once, over all the runs of a process."""

import math
import threading
from collections.abc import Callable

from towpath.core.errors import InvalidFlowError
from towpath.core.policies.limits import check_count
from towpath.runtime.limits.registry import Shared, shared

_ASK_AGAIN_SECONDS = 0.25  # Only the first in line is woken, and it may have left.


class Slots(Shared):
    """The permits of all the pools of one name in this process."""

    size = 1
    rate: float | None = None

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._taken = 0
        self._next_start = -math.inf
        self._waiters: dict[Callable[[], object], None] = {}

    def take(self, now: float, wake: Callable[[], object]) -> float:
        """Take a permit and return 0, or else return the seconds to wait before asking again.

        `wake` is called sooner if a permit is given back.
        """
        with self._lock:
            if self._taken >= self.size:
                self._waiters[wake] = None
                return _ASK_AGAIN_SECONDS
            if now < self._next_start:
                return self._next_start - now
            self._waiters.pop(wake, None)
            self._taken += 1
            self._next_start = now + 1 / self.rate if self.rate else -math.inf
            return 0.0

    def give_back(self) -> None:
        """Free a permit, and wake whoever has waited longest."""
        with self._lock:
            self._taken -= 1
            if (wake := next(iter(self._waiters), None)) is None:
                return
            del self._waiters[wake]
        wake()


class Pool:
    """At most `size` attempts at once, and `rate` starts a second. Shared by name in a process."""

    def __init__(self, name: str, size: int = 4, *, rate: float | None = None) -> None:
        if rate is not None and not (isinstance(rate, int | float) and rate > 0):
            raise InvalidFlowError(f"rate is starts a second, above 0, or None, not {rate!r}.")
        self.name, self.size, self.rate = name, check_count(size, "A pool's size"), rate
        self._slots = shared(Slots, "Pool", name, size=size, rate=rate)

    def __repr__(self) -> str:
        return f"Pool({self.name!r}, size={self.size}, rate={self.rate})"
