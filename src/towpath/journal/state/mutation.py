"""Proof that nothing inside a stored value has been changed in place.

"It is the same object" does not prove "it is unchanged": a node or a reducer may have altered
something deep inside it. Encoding the whole value again would prove it, but at a cost that grows
with the value. So each stored value has a witness: every list, dict and set in it, and what each
held when it was stored. Checking that they still hold the very same objects takes nanoseconds an
item. Where that fails, or cannot be known (as for an array), the bytes are compared.
"""

from itertools import chain, filterfalse
from operator import is_
from typing import Any

from towpath.journal.codec.encoding import Footprint

Mark = tuple[int, int, int]


class MutationDetector:
    def __init__(self) -> None:
        self._is_opaque = False
        self._empty: list[Any] = []  # Most parts of a message are, and these are quickest to check.
        self._parts: list[Any] = []
        self._lengths: list[int] = []
        self._contents: list[Any] = []

    def add(self, footprint: Footprint, value: Any = None) -> None:
        """`value` itself is left out, where the caller compares its items."""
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

    def mark(self) -> Mark:
        return len(self._empty), len(self._parts), len(self._contents)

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
        parts = self._parts
        return any(self._empty) or (
            bool(parts)
            and not (
                list(map(len, parts)) == self._lengths
                and all(map(is_, chain.from_iterable(parts), self._contents))
            )
        )

    def vouches(self) -> bool:
        return not self._is_opaque and not self.saw_a_change()
