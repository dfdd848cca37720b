"""`CircuitBreaker`: stop calling what keeps failing, and try it again later with one call."""

import threading
import time
from collections.abc import Callable
from typing import Literal

from towpath.common.duration import Duration, seconds
from towpath.core.errors import CircuitOpenError
from towpath.core.policies.limits import check_count
from towpath.runtime.limits.registry import Shared, all_shared, shared

BreakerState = Literal["closed", "open", "half_open"]
Report = Callable[[bool | None], None]
"""Tells whether a call went well. None is for one that says nothing about the other side."""


class _Circuit(Shared):
    """The state of all the circuit breakers of one name in this process."""

    failures: int
    reset_after: float

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._ticks: Callable[[], float] = time.monotonic
        self._failed = 0  # In a row.
        self._opened_at: float | None = None
        self._is_on_trial = False

    @property
    def state(self) -> BreakerState:
        if (opened_at := self._opened_at) is None:
            return "closed"
        return "open" if self._ticks() < opened_at + self.reset_after else "half_open"

    def admit(self, name: str, ticks: Callable[[], float]) -> Report:
        """Let one call through and return what to report its outcome to, or raise if it is open."""
        with self._lock:
            self._ticks = ticks
            state = self.state
            if state == "open" or self._is_on_trial:
                raise CircuitOpenError(
                    f"The circuit breaker {name!r} is open after {self.failures} failures in a "
                    f"row, so the task was not called. It lets one call through "
                    f"{self.reset_after:g} s after the last failure."
                )
            is_trial = self._is_on_trial = state == "half_open"
        return lambda went_well: self._note(went_well, is_trial)

    def _note(self, went_well: bool | None, is_trial: bool) -> None:
        with self._lock:
            self._is_on_trial &= not is_trial
            # A call that began before the circuit opened is old news.
            if went_well is None or (self._opened_at is not None and not is_trial):
                return
            self._failed = 0 if went_well else self._failed + 1
            is_open = not went_well and (is_trial or self._failed >= self.failures)
            self._opened_at = self._ticks() if is_open else None


class CircuitBreaker:
    """After `failures` in a row, attempts fail at once for `reset_after`. Shared by name."""

    def __init__(self, name: str, *, failures: int = 5, reset_after: Duration = 30) -> None:
        self.name = name
        self.failures = check_count(failures, "A breaker's failures")
        self.reset_after = seconds(reset_after, "reset_after")
        self._circuit = shared(
            _Circuit, "CircuitBreaker", name, failures=failures, reset_after=self.reset_after
        )

    @property
    def state(self) -> BreakerState:
        return self._circuit.state

    def __repr__(self) -> str:
        return f"<CircuitBreaker {self.name!r}: {self.state}>"


def breaker_states() -> dict[str, BreakerState]:
    """Return the state of each breaker in this process, by name."""
    return {name: circuit.state for name, circuit in all_shared("CircuitBreaker").items()}
