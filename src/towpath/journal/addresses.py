"""Database addresses, which may hold a password."""

import re

_USER_INFO = re.compile(r"(://[^:/@]*):.*@", re.DOTALL)
_PARAMETER = re.compile(
    r"(?<![\w])(?:ssl)?password\s*=\s*('(?:\\.|[^'])*'|[^&\s]*)&?", re.IGNORECASE
)


def is_postgres(location: str) -> bool:
    return location.lower().startswith(("postgresql://", "postgres://"))


def without_password(location: str) -> str:
    """The same address for messages. A file's path is left as it is."""
    if "://" not in location:
        return location
    return _USER_INFO.sub(r"\1@", _PARAMETER.sub("", location)).rstrip("?&")
