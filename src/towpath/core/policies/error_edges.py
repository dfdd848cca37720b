"""Error edges: where a graph goes when a node has failed for good, or is cancelled."""

from collections.abc import Iterable, Sequence
from typing import Any, Literal, NamedTuple, get_args

from towpath.common.exception_groups import leaves
from towpath.common.text import did_you_mean, listing
from towpath.core.errors import InvalidFlowError
from towpath.core.failure import FailureKind

FailureClass = Literal["retries_exhausted", "fatal", "timeout", "budget", "cancelled"]
Cause = FailureClass | type[Exception]
Causes = Cause | Iterable[Cause]


class ErrorEdge(NamedTuple):
    """An edge that leads to `target` when its node gives up for the cause `on`."""

    target: str
    on: Cause

    @property
    def label(self) -> str:
        return self.on if isinstance(self.on, str) else self.on.__name__


def check_causes(on: Any) -> list[Cause]:
    """Return the causes in an error edge's `on` as a list, or raise if one is not a cause."""
    causes = list(on) if isinstance(on, list | tuple | set | frozenset) else [on]
    words = get_args(FailureClass)
    for cause in causes or [on]:
        if cause not in words and not (isinstance(cause, type) and issubclass(cause, Exception)):
            raise InvalidFlowError(
                f"An error edge cannot be on {cause!r:.60}.{did_you_mean(cause, words)} Give "
                f"exception classes, or any of {listing(words)}."
            )
    return causes


def target_for(
    edges: Sequence[ErrorEdge], error: Exception, kind: FailureKind, is_fatal: bool
) -> str | None:
    """Return the node that an error edge leads to after this failure, or None if none does.

    The narrowest match counts, and among equals the first. An exception group takes the edge for a
    class inside it only if every exception in it has such an edge.
    """

    def first_of(causes: Iterable[object]) -> str | None:
        return next((it.target for on in causes for it in edges if it.on == on), None)

    inside = [first_of(_classes(leaf)) for leaf in leaves(error)]
    words: list[object] = [kind.value]
    if kind is not FailureKind.BUDGET:
        words.append("fatal" if is_fatal else "retries_exhausted")
    by_class = first_of(_classes(error)) or (inside[0] if all(inside) else None)
    return by_class or first_of([*words, Exception])


def _classes(error: Exception) -> Sequence[type]:
    classes = type(error).__mro__
    return classes[: classes.index(Exception)]


def targets_on_cancel(edges: Sequence[ErrorEdge]) -> list[str]:
    """Return the nodes that these edges lead to when the run is cancelled."""
    return [edge.target for edge in edges if edge.on == "cancelled"]
