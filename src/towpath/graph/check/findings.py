"""What the checks of a graph have in common."""

from collections.abc import Callable, Iterable
from typing import NamedTuple, TypeVar

T = TypeVar("T")


class Finding(NamedTuple):
    kind: str
    nodes: list[str]
    message: str
    fix: str
    within: str = ""  # The path of the task that holds the graph, if it is nested.
    run: str | None = None  # If it is about one.


def reachable(starts: Iterable[T], following: Callable[[T], Iterable[T]]) -> set[T]:
    pending = list(starts)
    found = set(pending)
    while pending:
        new = set(following(pending.pop())) - found
        found |= new
        pending += new
    return found
