"""Names and ids: what is allowed, how a task is labelled, and "did you mean"."""

import re
from collections.abc import Iterable

from towpath.core.errors import InvalidInputError, LimitError, TowpathError
from towpath.core.limits import DEFAULT_LIMITS, Limits

# PostgreSQL's text refuses NUL, and UTF-8 has no lone surrogates.
_UNSTORABLE = re.compile("[\x00\ud800-\udfff]")
_ITEM = re.compile(r"\[\d+\](?=/|$)")


def check_name(name: object, what: str, limits: Limits, error: type[TowpathError]) -> str:
    if not isinstance(name, str) or not name:
        raise error(f"{what} must be text that is not empty, not {name!r}.")
    if len(name) > limits.name_length:
        raise LimitError(
            f"{what} has {len(name):,} characters ({name[:20]!r}…), and the limit is "
            f"{limits.name_length:,}. Shorten it, or raise Limits(name_length=...)."
        )
    if not is_storable(name):
        raise error(f"{what} may hold neither NUL nor a lone surrogate, as {name!r} does.")
    return str.__str__(name)  # The plain text of a str-based enum.


def check_by(by: str | None) -> str | None:
    return None if by is None else check_name(by, "`by`", DEFAULT_LIMITS, InvalidInputError)


def is_storable(name: str) -> bool:
    return _UNSTORABLE.search(name) is None


def label(name: str, item: int | None) -> str:
    """`fetch`, or `fetch[3]` for an item of a `for_each` or a `Send`."""
    return name if item is None else f"{name}[{item}]"


def without_items(path: str) -> str:
    """`etl/fetch` for `etl[2]/fetch[3]`."""
    return _ITEM.sub("", path)


def did_you_mean(wrong: object, known: Iterable[str]) -> str:
    """A sentence to append to an error, or "" when nothing is close."""
    by_lower = {name.lower(): name for name in known if name != wrong}
    from difflib import get_close_matches

    close = get_close_matches(str(wrong).lower()[:100], by_lower, n=1)
    return f" Did you mean {by_lower[close[0]]!r}?" if close else ""


def listing(names: Iterable[object], most: int = 8) -> str:
    shown = [repr(name) for name in names]
    more = f" and {len(shown) - most:,} more" if len(shown) > most else ""
    return ", ".join(shown[:most]) + more
