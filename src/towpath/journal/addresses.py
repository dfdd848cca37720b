"""Database addresses, which may hold a password."""

import re

_URL = re.compile(r"(?i)postgres(ql)?://")
_KEYWORDS = re.compile(r"(?:^|\s)(?:host|hostaddr|dbname|user|password|service)\s*=")
_LIKE_A_URL = re.compile(r"(?i)^postgres[\w+]*:|://")  # `Path` makes one slash of two.
_USER_INFO = re.compile(r"(:/+[^:/@]*):.*@", re.DOTALL)
_PARAMETER = re.compile(r"(?i)\b(?:ssl)?password\s*=\s*(?:'(?:\\.|[^'])*'|[^&\s]*)&?")


def is_postgres(location: str) -> bool:
    """In either of libpq's forms."""
    return bool(_URL.match(location) or _KEYWORDS.search(location))


def is_address(location: str) -> bool:
    """And so no file's path."""
    return is_postgres(location) or bool(_LIKE_A_URL.search(location))


def without_password(location: str) -> str:
    """The same address for messages. A file's path is left as it is."""
    if not is_address(location):
        return location
    return _USER_INFO.sub(r"\1@", _PARAMETER.sub("", location)).rstrip("?& ")
