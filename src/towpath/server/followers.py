"""The runs that people are looking at, so that a page reads only the events that are new."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import islice

from towpath.engine.read.tail import Follower
from towpath.engine.records import Event
from towpath.engine.run import Run
from towpath.reports.report import Report

_MOST_RUNS = 16


class _Pager:
    """An event is told from all before it, so the next page goes on from where this one ended."""

    def __init__(self, run: Run) -> None:
        self.after = 0
        self._follower = Follower(run._journal, run._row())
        self._unread: Iterator[Event] = iter(())
        self._page: list[Event] = []

    def page(self, after: int, limit: int) -> list[Event]:
        self.after, self._page = after, [it for it in self._page if it.seq > after]
        for is_fresh in (False, True):
            if len(self._page) < limit:
                self._unread = self._follower.catch_up() if is_fresh else self._unread
                wanted = (event for event in self._unread if event.seq > after)
                self._page += islice(wanted, limit - len(self._page))
        return self._page[:limit]


@dataclass
class _Followed:
    """Each is put back only after a reading that has not failed in the middle of an entry."""

    follower: Follower | None = None
    pager: _Pager | None = None
    lock: threading.RLock = field(default_factory=threading.RLock)


class Followers:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._runs: dict[object, _Followed] = {}  # The last is the one that was read last.

    @contextmanager
    def reading(self, run: Run) -> Iterator[Report]:
        """Its timeline stands still until the block ends."""
        with (followed := self._followed(run)).lock:
            follower, followed.follower = (
                followed.follower or Follower(run._journal, run._row()),
                None,
            )
            report = Report.of(run, follower)
            followed.follower = follower
            yield report

    def events(self, run: Run, after: int, limit: int) -> list[Event]:
        with (followed := self._followed(run)).lock:
            pager, followed.pager = followed.pager, None
            pager = _Pager(run) if pager is None or after < pager.after else pager
            events, followed.pager = pager.page(after, limit), pager
            return events

    def _followed(self, run: Run) -> _Followed:
        key = run.id, run.created_at  # The id of a pruned run may be used again.
        with self._lock:
            followed = self._runs[key] = self._runs.pop(key, _Followed())
            if len(self._runs) > _MOST_RUNS:
                del self._runs[next(iter(self._runs))]
        return followed
