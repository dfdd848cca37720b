"""Running a store's blocking work off the event loop, without importing asyncio up front."""

from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")


async def to_thread(function: Callable[..., T], *args: Any, **kwargs: Any) -> T:
    """Do as `asyncio.to_thread` does."""
    import asyncio  # It is slow to import, and a sync program never needs it.

    return await asyncio.to_thread(function, *args, **kwargs)
