"""Defensive copies, which keep one attempt's changes in place from reaching any other.

Each attempt is given its own top-level lists, dicts and sets. If it changes one and does not return
it, the change is lost, and a warning says so.
"""

from dataclasses import dataclass
from typing import Any

from towpath.core.values import CONTAINERS
from towpath.system.diagnostics import warn


@dataclass(slots=True, eq=False, repr=False)
class DefensiveCopy:
    """A container that an attempt was given in place of the original, under this name."""

    name: str
    copy: Any
    original: Any


Copies = list[DefensiveCopy]
"""All the copies that one attempt was given."""


def defensive_copy(values: dict[str, Any]) -> tuple[dict[str, Any], Copies]:
    """Return a copy of the dict in which each container is a copy too, and a list of those."""
    own, copies = values.copy(), []
    for name, value in values.items():
        if type(value) in CONTAINERS:
            copy = own[name] = value.copy()
            copies.append(DefensiveCopy(name, copy, value))
    return own, copies


def differs(copy: Any, original: Any) -> bool:
    """Return whether two values are unequal, or cannot be compared.

    This is quick for a copy that was left alone, since its items are the original's own.
    """
    try:
        return bool(copy != original)
    except Exception:  # Two different arrays, say, whose comparison has no single truth value.
        return True


def carries_change(written: Any, copy: Any, original: Any) -> bool:
    """Return whether a write through a reducer stands for what was done to the copy."""
    if type(copy) is list:
        only_grew = not differs(copy[: len(original)], original)
        return only_grew or (type(written) is list and not differs(written[: len(copy)], copy))
    if type(copy) is set:
        return bool(copy >= original)
    touched = (key for key in copy if key not in original or copy[key] is not original[key])
    return (
        copy.keys() >= original.keys()
        and isinstance(written, dict)
        and all(key in written for key in touched)
    )


def warn_of_lost_change(who: str, name: str, copy: Any) -> None:
    warn(
        f"{who} changed the {type(copy).__name__} {name!r} in place and did not return it, so the "
        "change is dropped. Return it from a task, or work on a copy."
    )
