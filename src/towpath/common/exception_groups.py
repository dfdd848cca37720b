"""Looking inside an `ExceptionGroup`, such as the one that `asyncio.TaskGroup` raises."""

from typing import Any, TypeVar

E = TypeVar("E", bound=BaseException)


def leaves(error: E) -> list[E]:
    """Return the exceptions in a group and in the groups inside it, or else the error itself."""
    parts: Any = error.exceptions if isinstance(error, BaseExceptionGroup) else ()
    return [leaf for part in parts for leaf in leaves(part)] or [error]
