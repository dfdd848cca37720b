"""Keywords of LangGraph's that have an older spelling, or that Towpath does not act on."""

import warnings
from collections.abc import Mapping
from typing import Any

from towpath.system.diagnostics import warn

_UNSUPPORTED = {
    "transformers": 'They belong to stream v3: use stream(version="v2") or astream_events.',
}


def old_keyword(given: dict[str, Any], old: str, new: str, value: Any) -> Any:
    """The option's value, under either name. The old one is taken out of `given`."""
    if old not in given:
        return value
    warnings.warn(f"`{old}` is deprecated. Use `{new}`.", DeprecationWarning, stacklevel=3)
    legacy = given.pop(old)
    return legacy if value is None else value


def check_leftovers(function: str, given: Mapping[str, Any]) -> None:
    """LangGraph passes over a keyword that it does not know, so a program may well have one."""
    for name, value in given.items():
        if name not in _UNSUPPORTED:
            warn(f"{function} has no option {name!r}, so it has no effect.")
        elif value is not None:
            raise NotImplementedError(
                f"{function}({name}=...) is not supported. {_UNSUPPORTED[name]}"
            )
