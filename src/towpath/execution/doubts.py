"""Whether an exception from an effect leaves its outcome unknown."""

import re
from collections.abc import Iterator

from towpath.core.errors import GraphBubbleUp

# By name, so that the clients of HTTP, databases and queues are covered without importing any.
_CUT_OFF = re.compile(
    "Timeout|TimedOut|Deadline|Connection|Disconnect|Transport|IncompleteRead|ChunkedEncoding|"
    "ClientPayload|EOF"
)
_NEVER_SENT = {
    "ConnectError",
    "ConnectTimeout",
    "ConnectionRefusedError",
    "NewConnectionError",
    "PoolTimeout",
    "gaierror",
}


def leaves_doubt(error: BaseException, handled_before: BaseException | None) -> bool:
    """`handled_before` is what the task was handling at the call, and so no cause of this."""
    if isinstance(error, BaseExceptionGroup):
        return any(leaves_doubt(each, handled_before) for each in error.exceptions)
    if not isinstance(error, Exception):
        return not isinstance(error, GraphBubbleUp)
    if any(map(_is_from_a_gateway, _chain(error, handled_before))):
        return True
    causes = [{cls.__name__ for cls in type(it).__mro__} for it in _chain(error, handled_before)]
    for names in reversed(causes):  # The first thing that went wrong tells most.
        if not _NEVER_SENT.isdisjoint(names):
            return False
        if any(map(_CUT_OFF.search, names)):
            return not (_is_timeout(names) and any(_NEVER_SENT & outer for outer in causes))
    return False


def _is_from_a_gateway(error: BaseException) -> bool:
    """HTTP 502 and 504 say that the connection broke further on."""
    parts = (error, vars(error).get("response"))
    return any(
        getattr(it, name, None) in (502, 504) for it in parts for name in ("status_code", "status")
    )


def _is_timeout(names: set[str]) -> bool:
    return any("Timeout" in name for name in names)


def _chain(error: BaseException, stop: BaseException | None) -> Iterator[BaseException]:
    link: BaseException | None = error
    seen: set[int] = set()
    while link is not None and link is not stop and id(link) not in seen:
        seen.add(id(link))
        yield link
        link = link.__cause__ or link.__context__
