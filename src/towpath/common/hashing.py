"""The one hash behind checksums, ids and cache keys."""

from collections.abc import Callable
from functools import cache
from typing import Any


def digest(data: bytes, size: int) -> bytes:
    """BLAKE2b, of `size` bytes."""
    found: bytes = _blake2b()(data, digest_size=size).digest()
    return found


@cache
def _blake2b() -> Callable[..., Any]:
    from hashlib import blake2b  # It loads OpenSSL, which a run with no journal never needs.

    return blake2b
