"""The one hash behind checksums, ids and cache keys."""

from collections.abc import Callable
from functools import cache
from typing import Any


def digest(data: bytes, size: int) -> bytes:
    """Return the BLAKE2b digest of the data, which is `size` bytes long."""
    found: bytes = _blake2b()(data, digest_size=size).digest()
    return found


def hex_digest(text: str) -> str:
    """Return a digest of the text as 32 hexadecimal digits."""
    return digest(text.encode(), 16).hex()


def uuid_shaped(digits: str) -> str:
    """Return the first 32 hexadecimal digits with the hyphens of a UUID between them."""
    return f"{digits[:8]}-{digits[8:12]}-{digits[12:16]}-{digits[16:20]}-{digits[20:32]}"


@cache
def _blake2b() -> Callable[..., Any]:
    from hashlib import blake2b  # It loads OpenSSL, which a run with no journal never needs.

    return blake2b
