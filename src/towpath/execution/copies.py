"""Each attempt has its own top-level lists, dicts and sets, and is told if it wastes a change."""

from collections.abc import Iterable
from typing import Any

from towpath.core.values import CONTAINERS
from towpath.execution.attempt import Attempt
from towpath.execution.reports import warn

Lent = list[tuple[str, Any, int]]
"""The containers that an attempt was given: the name of each, the copy, and its length then."""


def lend(values: dict[str, Any]) -> tuple[dict[str, Any], Lent]:
    copies, lent = values.copy(), []
    for name, value in values.items():
        if type(value) in CONTAINERS:
            copy = copies[name] = value.copy()
            lent.append((name, copy, len(copy)))
    return copies, lent


def warn_of_lost_changes(attempt: Attempt, lent: Lent, returned: Iterable[Any]) -> None:
    for name, copy, length in lent:
        if len(copy) != length and not any(value is copy for value in returned):
            warn(
                f"Task {attempt.path!r} changed the {type(copy).__name__} {name!r} in place and "
                "did not return it, so the change is dropped. Return it, or work on a copy."
            )
