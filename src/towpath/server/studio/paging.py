"""Pages of a long list, which are named by their neighbours' numbers and so stay as it grows."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from typing import Literal, NamedTuple

Before = int | Literal["end"] | None


class Page(NamedTuple):
    """The items from `start` up to `stop`, of `total`."""

    start: int
    stop: int
    total: int
    earlier: int | None  # The page before this one comes `before` this number.
    later: int | None  # The next page comes `after` this number.

    @property
    def items(self) -> slice:
        return slice(self.start, self.stop)


def page_of(numbers: Sequence[int], size: int, after: int | None, before: Before) -> Page:
    """Return the page that comes before or after a number, or else the first.

    `numbers` are those of all the items, in order. Past either end, it is the page at that end.
    """
    total = len(numbers)
    if before is None:
        start = 0 if after is None else bisect_right(numbers, after)
        start = start if start < total else max(total - size, 0)
    else:
        start = max((total if before == "end" else bisect_left(numbers, before)) - size, 0)
    stop = min(start + size, total)
    earlier = numbers[start] if start else None
    return Page(start, stop, total, earlier, numbers[stop - 1] if stop < total else None)
