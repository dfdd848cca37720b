"""Error edges: where a graph goes when a node has failed for good, or is cancelled."""

from collections.abc import Iterable, Sequence
from typing import Any, Literal, NamedTuple, get_args

from towpath.core.errors import InvalidFlowError
from towpath.core.failure import FailureKind
from towpath.core.names import did_you_mean, listing

FailureClass = Literal["retries_exhausted", "fatal", "timeout", "budget", "cancelled"]
Cause = FailureClass | type[Exception]
Causes = Cause | Iterable[Cause]


class ErrorEdge(NamedTuple):
    target: str
    on: Cause

    @property
    def label(self) -> str:
        return self.on if isinstance(self.on, str) else self.on.__name__


def check_causes(on: Any) -> list[Cause]:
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
    """The narrowest match counts, and among equals the first."""
    classes = type(error).__mro__
    words: list[object] = [kind.value]
    if kind is not FailureKind.BUDGET:
        words.append("fatal" if is_fatal else "retries_exhausted")
    narrowest_first = [*classes[: classes.index(Exception)], *words, Exception]
    return next((it.target for on in narrowest_first for it in edges if it.on == on), None)


def targets_on_cancel(edges: Sequence[ErrorEdge]) -> list[str]:
    return [edge.target for edge in edges if edge.on == "cancelled"]
