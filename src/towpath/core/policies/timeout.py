"""Time-outs: how long one attempt may take. The runtime's `executors/deadlines.py` keeps them."""

from dataclasses import dataclass
from typing import Any, Literal

from towpath.common.duration import Duration, seconds


@dataclass(frozen=True, kw_only=True, slots=True)
class TimeoutPolicy:
    """The time-outs of one attempt.

    `run_timeout` bounds the whole attempt, and `idle_timeout` the time between signs of life. With
    `refresh_on="heartbeat"`, only `get_runtime().heartbeat()` is such a sign.
    """

    run_timeout: Duration | None = None
    idle_timeout: Duration | None = None
    refresh_on: Literal["auto", "heartbeat"] = "auto"

    @classmethod
    def coerce(cls, value: "Timeout") -> "TimeoutPolicy | None":
        return in_seconds(value)


Timeout = Duration | TimeoutPolicy | None


def in_seconds(timeout: Timeout) -> TimeoutPolicy | None:
    """Return a time-out as a checked policy in seconds, or None if it sets no limit."""
    is_policy = isinstance(timeout, TimeoutPolicy)
    policy = timeout if isinstance(timeout, TimeoutPolicy) else TimeoutPolicy(run_timeout=timeout)
    if policy.refresh_on not in ("auto", "heartbeat"):
        raise ValueError(f"refresh_on must be 'auto' or 'heartbeat', not {policy.refresh_on!r}.")
    limits: dict[str, Any] = {}
    for name in ("run_timeout", "idle_timeout"):
        if (limit := getattr(policy, name)) is None:
            continue
        is_negative = isinstance(limit, int | float) and (limit < 0 or limit is True)
        limits[name] = 0 if is_negative else seconds(limit, name if is_policy else "timeout")
        if not limits[name]:
            raise ValueError(
                f"{name} must be greater than 0. Give a duration or None, not {limit!r}."
            )
    return TimeoutPolicy(**limits, refresh_on=policy.refresh_on) if limits else None
