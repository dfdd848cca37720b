"""Which errors of a model's provider are worth another attempt, and how soon."""

import time
from collections.abc import Callable
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any

from towpath.core.errors import NodeTimeoutError, Retryable
from towpath.core.policies.retry import retry_policy

MODEL_RETRY = retry_policy(
    3, base_delay=0.5, retry_on=(ConnectionError, TimeoutError, NodeTimeoutError)
)
"""Like every policy, it also retries `Retryable`."""

# These go by name, since OpenAI's and Anthropic's clients, httpx and httpx2 each have their own.
_BROKEN_CONNECTIONS = {"APIConnectionError", "TransportError"}
_LONGEST_SECONDS = 86_400.0


def as_retryable(error: Exception) -> Exception:
    """Return a `Retryable` for a 408, a 429, a 5xx, a time-out or a broken connection.

    Any other error is returned as it is.
    """
    response = getattr(error, "response", None)
    status = getattr(error, "status_code", None) or getattr(response, "status_code", None)
    is_passing = isinstance(status, int) and (status in (408, 429) or status >= 500)
    names = [cls.__name__ for cls in type(error).__mro__]
    # A bare APIError is one that the server sent in the middle of a stream.
    if not (is_passing or names[0] == "APIError" or _BROKEN_CONNECTIONS.intersection(names)):
        return error
    retryable = Retryable(
        f"{names[0]}: {error}", after=_retry_after(getattr(response, "headers", {}))
    )
    retryable.__cause__ = error
    return retryable


def _retry_after(headers: Any) -> float | None:
    """Return for how many seconds the response's headers ask the client to wait, if they do."""
    readings: tuple[Callable[[], float], ...] = (
        lambda: float(headers["retry-after-ms"]) / 1000,
        lambda: float(headers["retry-after"]),
        lambda: parsedate_to_datetime(headers["retry-after"]).timestamp() - time.time(),
    )
    for read in readings:
        with suppress(LookupError, TypeError, ValueError):
            return min(_LONGEST_SECONDS, max(0.0, read()))
    return None
