"""The runs that people are looking at, so that a page reads only the events that are new."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from towpath.engine.follower import Follower
from towpath.engine.run import Run
from towpath.reports.report import Report

_MOST_RUNS = 16


@dataclass
class _Followed:
    follower: Follower | None = None
    lock: threading.Lock = field(default_factory=threading.Lock)


class Followers:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._runs: dict[object, _Followed] = {}  # The last is the one that was read last.

    @contextmanager
    def reading(self, run: Run) -> Iterator[Report]:
        """Its timeline stands still until the block ends."""
        key = run.id, run.created_at  # The id of a pruned run may be used again.
        with self._lock:
            followed = self._runs[key] = self._runs.pop(key, _Followed())
            if len(self._runs) > _MOST_RUNS:
                del self._runs[next(iter(self._runs))]
        with followed.lock:
            follower, followed.follower = (
                followed.follower or Follower(run._journal, run._row()),
                None,
            )
            report = Report.of(run, follower)
            followed.follower = follower  # Not if it has failed in the middle of an entry.
            yield report
