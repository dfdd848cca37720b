"""Paging by offset, at a cost that does not grow with the offset.

A page is asked for by its offset, so on its own it would have to pass over all that comes before
it. A store therefore remembers where its latest searches stopped, and the next page goes on from
there if nothing under the search's prefix has changed or expired since.
"""

import time
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, TypeVar

T = TypeVar("T")

_MOST_CURSORS = 16


@dataclass(slots=True)
class _Cursor:
    """A search that has stopped after a page, and can go on from there."""

    version: int
    expires_at: float
    rest: Iterator[Any]
    offset: int  # The offset at which `page` begins.
    page: list[Any] = field(default_factory=list)  # The next page may overlap it.

    def read(self, offset: int, limit: int) -> list[Any]:
        skipped = offset - self.offset
        found = self.page[skipped:]
        start = max(skipped - len(self.page), 0)
        found += islice(self.rest, start, start + max(limit - len(found), 0))
        self.offset, self.page = offset, found
        return found[:limit]


class Cursors:
    """The cursors of one store. A thread takes one out while it reads, so none is shared."""

    def __init__(self) -> None:
        self._cursors: dict[Hashable, _Cursor] = {}

    def page(
        self,
        search: Hashable,
        version: int,
        offset: int,
        limit: int,
        results_from: Callable[[int], Iterator[T]],
        next_expiry: Callable[[], float],
    ) -> list[T]:
        """Return a page of the search's results. `version` changes whenever they may have."""
        cursor = self._cursors.pop(search, None)
        if (
            cursor is None
            or cursor.version != version
            or cursor.offset > offset
            or cursor.expires_at <= time.time()
        ):
            cursor = _Cursor(version, next_expiry(), results_from(offset), offset)
        page = cursor.read(offset, limit)
        if len(page) == limit:
            self._cursors[search] = cursor
            for oldest in list(self._cursors)[:-_MOST_CURSORS]:
                self._cursors.pop(oldest, None)
        return page
