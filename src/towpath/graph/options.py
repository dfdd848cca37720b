"""The handling of LangGraph's keywords that have an older spelling or that Towpath ignores."""

from collections.abc import Mapping
from typing import Any

from towpath.compat import alias
from towpath.compat.deprecation import (
    LangGraphDeprecatedSinceV05,
    LangGraphDeprecatedSinceV10,
    deprecated,
)
from towpath.system.diagnostics import warn

_OLDEST = ("input", "output", "retry")
_UNSUPPORTED = {
    "transformers": 'They belong to stream v3: use stream(version="v2") or astream_events.',
}


def old_keyword(given: dict[str, Any], old: str, new: str, value: Any) -> Any:
    """Return an option's value under either of its names, and take the old one out of `given`."""
    if old not in given:
        return value
    deprecated(
        f"`{old}` is deprecated and will be removed. Its name is now `{new}`.",
        LangGraphDeprecatedSinceV05 if old in _OLDEST else LangGraphDeprecatedSinceV10,
    )
    legacy = given.pop(old)
    return legacy if value is None else value


def check_leftovers(function: str, given: Mapping[str, Any]) -> None:
    """Warn of unknown keywords. LangGraph ignores them, so a working program may well have one."""
    for name, value in given.items():
        if name not in _UNSUPPORTED:
            warn(f"{function} has no option {name!r}, so it has no effect.")
        elif value is not None and not alias.is_in_use():  # `create_agent` always gives some.
            raise NotImplementedError(
                f"{function}({name}=...) is not supported. {_UNSUPPORTED[name]}"
            )
