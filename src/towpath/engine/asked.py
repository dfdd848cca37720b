"""A run's questions, read on from where the last look ended, so that many answers cost no more."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from towpath.core.events import Checkpoint, HistoryPruned, RunMigrated
from towpath.core.questions import Questions
from towpath.core.status import ENDED
from towpath.journal.base import ROOT, RunRow
from towpath.journal.reader import ThreadReader
from towpath.journal.steps import present_events

_NEW_BEGINNINGS = (Checkpoint, HistoryPruned, RunMigrated)


class AskedSoFar:
    def __init__(self, reader: ThreadReader) -> None:
        self.reader = reader
        self._lock = threading.Lock()
        self._questions = Questions()
        self._created_at: float | None = None  # The id of a pruned run may be used again.
        self._last_seq = 0

    @contextmanager
    def of(self, run: RunRow) -> Iterator[Questions]:
        with self._lock:
            if run.status in ENDED:
                self._questions, self._created_at = Questions(), None
            elif self._created_at != run.created_at or not self._read_on():
                self._read_all(run)
            yield self._questions

    def _read_on(self) -> bool:
        for seq, _, event in self.reader.after(ROOT, self._last_seq):
            if isinstance(event, _NEW_BEGINNINGS):
                return False
            self._questions.add(event)
            self._last_seq = seq
        return True

    def _read_all(self, run: RunRow) -> None:
        head = self.reader.head()
        last = 0 if head is None else head.seq + head.size - 1
        self._questions = Questions(present_events(self.reader, run.first_seq, last))
        self._created_at, self._last_seq = run.created_at, last
