"""How the async twin of a blocking method is written."""

from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")


async def to_thread(function: Callable[..., T], *args: Any, **kwargs: Any) -> T:
    import asyncio  # On use, since it is slow to import.

    return await asyncio.to_thread(function, *args, **kwargs)
