"""Telling a SQLite path from a PostgreSQL address, and both from a mistake.

An address may be in libpq's or SQLAlchemy's spelling. It may hold a password, so no message quotes
it whole. A mistyped address is refused, since SQLite would otherwise create a file of that name.
"""

import os
import re

from towpath.core.errors import JournalError

POSTGRES_SCHEME = re.compile(r"(?i)postgres(?:ql)?(?P<driver>\+\w+)?://")

_SQLITE_URL = re.compile(r"(?is)sqlite(?:\+\w+)?://(?:/(?P<path>[^?]*))?(?:\?(?P<query>.*))?")
# SQLAlchemy passes these to `sqlite3.connect`, and none of them says which database is meant.
_SQLITE_DRIVER_OPTIONS = (
    "cached_statements",
    "check_same_thread",
    "detect_types",
    "isolation_level",
    "timeout",
)
_KEYWORDS = re.compile(r"(?:^|\s)(?:host|hostaddr|dbname|user|password|service)\s*=")
_LIKE_A_URL = re.compile(r"(?i)^(?:postgres|sqlite)[\w+]*:|://")  # `Path` makes one slash of two.
_NAME = r"/[\w-]*(?:\?.*)?"  # A database's name, which unlike a file's has no extension.
_NEARBY_HOST = r"(?:localhost|\d+(?:\.\d+){3}|\[[\da-f:]+\])"
_SETTING = r"\s*(?:host|server|port|database|user(?: ?id|name)?|uid|password|pwd)\s*="
_NO_FILE_ENDING = r"(?<!\.db)(?<!\.sqlite)(?<!\.sqlite3)"
_GIVE_A_URL = "Give postgresql://user:password@host:port/name."
# Each of these forms could name a file, and almost never does.
_MISTAKES = {
    "a variable that was not expanded. Give its value.": (
        r"(?:\$[a-z_]\w*|%\w+%)(?:[/\\].*)?",
        r".*(?:\$\{\w.*\}|\$\(\w+\)|\{\{.+\}\}).*",
    ),
    "a URI of SQLite's. Give only the path, as in runs.db.": (r"file:.*",),
    'a misspelling of ":memory:".': (r"\s*(?::memory:?|memory:)\s*",),
    f"a connection string of another driver's. {_GIVE_A_URL}": (
        r"\s*data source\s*=.*",
        rf"(?=.*=.*[; ].*=)(?:.*;)?{_SETTING}[^/]*(?:[; ].*)?",
    ),
    f"an address with no scheme. {_GIVE_A_URL}": (
        # A user with a password, which a drive of Windows must not be taken for.
        rf"(?![a-z]:[/\\])[a-z_][\w.%-]*:.*@[\w.,:\[\]-]+(?:{_NAME}|{_NO_FILE_ENDING})",
        rf"(?:[\w.-]+@)?[\w.-]+:(?:\d{{4,5}}{_NAME}|[56]432)",
        rf"(?:[\w.-]+@)?{_NEARBY_HOST}(?::\d+|(?::\d+)?{_NAME})",
        r"postgres(?:ql)?\W?//.*",
    ),
}
_USER_INFO = re.compile(r"(:/+[^:/@]*):.*@", re.DOTALL)
_PARAMETER = re.compile(r"(?i)\b(?:ssl)?password\s*=\s*(?:'(?:\\.|[^'])*'|[^&\s]*)&?")


def is_postgres(location: str) -> bool:
    """Return whether this is a URL of PostgreSQL's, or libpq's list of keywords and values."""
    return bool(POSTGRES_SCHEME.match(location) or _KEYWORDS.search(location))


def is_address(location: str) -> bool:
    """Return whether this is meant as an address, valid or not, and so is no file's path."""
    return is_postgres(location) or bool(_LIKE_A_URL.search(location) or _mistake_in(location))


def _mistake_in(location: str) -> str | None:
    """Return what a location that leads to no file looks like, if that is not a file's path."""
    for mistake, forms in _MISTAKES.items():
        if location != ":memory:" and re.fullmatch("|".join(forms), location, re.I | re.S):
            return None if os.path.exists(os.path.expanduser(location)) else mistake
    return None


def path_if_sqlite(location: str) -> str:
    """Return the path that a sqlite:// URL stands for, and any other location as it is."""
    if (url := _SQLITE_URL.fullmatch(location)) is None:
        return location
    for parameter in filter(None, (url["query"] or "").split("&")):
        if (name := parameter.partition("=")[0]) not in _SQLITE_DRIVER_OPTIONS:
            raise JournalError(
                f"The database's address has the parameter {name!r}, which Towpath cannot apply "
                "to a SQLite file. Give only the path, as in sqlite:///runs.db."
            )
    return url["path"] or ":memory:"


def sqlite_path(location: str) -> str:
    """Return the path of a SQLite database, and refuse a location that can be no such thing."""
    path = path_if_sqlite(location)
    if not path:
        raise JournalError(
            "The database is empty. Give a SQLite file's path, a postgresql:// address, or "
            '":memory:".'
        )
    if not is_address(path):
        return path
    if is_postgres(path):
        raise JournalError(
            "A SQLite database is wanted, and this is an address of PostgreSQL's. Use "
            "PostgresSaver or PostgresStore."
        )
    if not _LIKE_A_URL.search(path):  # It is not quoted, since it may hold a password.
        raise JournalError(
            f"The database looks like {_mistake_in(path)} If a new SQLite file of that name is "
            "meant, create it first, empty."
        )
    scheme = path.partition(":")[0][:40]  # The rest may hold a password.
    if re.fullmatch(r"(?i)sqlite(\+\w+)?", scheme):
        fix = "Its path follows three slashes, as in sqlite:///runs.db or sqlite:////var/runs.db."
    elif POSTGRES_SCHEME.fullmatch(f"{scheme}://"):
        fix = "Two slashes follow its scheme. Give it as text, since a Path keeps only one."
    else:
        fix = f"Its scheme must be postgresql:// or sqlite://, and not {scheme!r}."
    raise JournalError(f"The database is given by an address that Towpath cannot use. {fix}")


def without_password(location: str) -> str:
    """Return the address as a message may show it. A file's path is left as it is."""
    if not is_address(location):
        return location
    return _USER_INFO.sub(r"\1@", _PARAMETER.sub("", location)).rstrip("?& ")


def absolute_location(location: str) -> str:
    """Return a location of the same database that does not depend on the working directory."""
    path = path_if_sqlite(location)
    return path if is_address(path) else os.path.abspath(os.path.expanduser(path))
