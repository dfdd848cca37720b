"""Proof that nothing inside a stored value has been changed in place.

"It is the same object" does not prove "it is unchanged": a node or a reducer may have altered
something deep inside it. Encoding the whole value again would prove it, but at a cost that grows
with the value. So each stored value has a detector, which notes every list, dict and set in it, and
what each held when it was stored. Checking that they still hold the very same objects takes
nanoseconds an item. Where that fails, or cannot be known (as for an array), the bytes are compared.
"""

from itertools import chain, filterfalse
from operator import is_
from typing import Any, NamedTuple

from towpath.common import shortcuts
from towpath.journal.codec.encoding import Footprint


class Mark(NamedTuple):
    """The lengths of a detector's lists at one moment."""

    empty: int
    parts: int
    contents: int


START = Mark(0, 0, 0)


class MutationDetector:
    """Watches the containers inside one value, by the identity of what they hold."""

    def __init__(self) -> None:
        self._is_opaque = False
        self._empty: list[Any] = []  # Most of a message's containers are empty, and quick to check.
        self._parts: list[Any] = []
        self._lengths: list[int] = []
        self._contents: list[Any] = []

    def add(self, footprint: Footprint, value: Any = None) -> None:
        """Watch the containers in a footprint, but not `value`, whose items the caller compares."""
        parts = footprint.parts
        if parts and parts[0] is value:
            parts = parts[2 if type(value) is dict and value else 1 :]
        self._is_opaque |= footprint.is_opaque
        if parts:
            self._empty += filterfalse(None, parts)
            parts = [*filter(None, parts)]
            self._parts += parts
            self._lengths += map(len, parts)
            self._contents += chain.from_iterable(parts)

    def extend(self, other: "MutationDetector") -> None:
        """Watch all that another detector does, for changes since that one began to."""
        self._is_opaque |= other._is_opaque
        self._empty += other._empty
        self._parts += other._parts
        self._lengths += other._lengths
        self._contents += other._contents

    def mark(self) -> Mark:
        """Return a mark to which `rewind` can go back."""
        return Mark(len(self._empty), len(self._parts), len(self._contents))

    def rewind(self, mark: Mark) -> None:
        """Stop watching what has been added since the mark."""
        empty, parts, contents = mark
        del (
            self._empty[empty:],
            self._parts[parts:],
            self._lengths[parts:],
            self._contents[contents:],
        )

    def saw_a_change(self) -> bool:
        """Return whether a watched container holds other objects than it did."""
        parts = self._parts
        return any(self._empty) or (
            bool(parts)
            and not (
                list(map(len, parts)) == self._lengths
                and all(map(is_, chain.from_iterable(parts), self._contents))
            )
        )

    def proves_unchanged(self) -> bool:
        """Return whether nothing has changed, and nothing could have changed unseen."""
        return shortcuts.are_on and not self._is_opaque and not self.saw_a_change()
